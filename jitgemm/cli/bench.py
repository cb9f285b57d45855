"""Race cuBLAS, cuDNN, torch and DeepGEMM on the shapes of real models. Needs a GPU and torch."""

import argparse
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import jitgemm
from jitgemm.bench import report
from jitgemm.bench.suites import DEFAULT_SUITES, Case, suites
from jitgemm.cli import output, parsing
from jitgemm.gpu import driver
from jitgemm.jit.parallel import fetch_all
from jitgemm.planning.resolve import resolve
from jitgemm.spec import checks
from jitgemm.spec.config import brief
from jitgemm.spec.formats import FORMATS, FP8
from jitgemm.spec.options import Options
from jitgemm.spec.shapes import parse_shape
from jitgemm.spec.target import Target
from jitgemm.spec.window import STEPS
from jitgemm.workloads.convolutions import parse_convolution

_PLAIN_DTYPES = [dtype for dtype in FORMATS if dtype not in FP8]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite", action="append", choices=list(suites()), help=f"repeatable (default: {', '.join(DEFAULT_SUITES)})"
    )
    parser.add_argument("--shape", action="append", metavar="MxNxK", help="a shape of your own; repeatable")
    parsing.add_convolution_flag(parser, "a convolution of your own; repeatable", with_steps=True)
    parser.add_argument(
        "--dtype", default="bf16", help=f"{', '.join(_PLAIN_DTYPES)}, where the suite fixes none (default: bf16)"
    )
    parser.add_argument("--tf32", action="store_true", help="with --dtype fp32, let both sides round inputs to tf32")
    parser.add_argument("--constant-b", action="store_true", help="promise that the weights are constant")
    parser.add_argument("--batch-invariant", action="store_true", help="and race jitgemm's default as well")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as .svg, .png or .pdf; needs matplotlib")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show results that were saved, and race nothing")
    parser.add_argument("--rounds", type=int, default=25, help="turns for each contender (default: 25)")
    parsing.add_config_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    # A mistake in these should not cost a finished run.
    draw = arguments.plot and _painter(arguments.plot)
    for path in filter(None, (arguments.save, arguments.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise jitgemm.ArgumentError(f"{path} cannot be written: name a file in a folder that exists")

    results = report.load(arguments.load) if arguments.load else _race(arguments)
    if arguments.json:
        output.print_json(results)
    else:
        print(f"{results['gpu']}. Speed-up is the peer's time over jitgemm's.\n")
        _print_tables(results["shapes"], results["suites"])
    if arguments.save:
        arguments.save.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    if draw:
        draw(results, arguments.plot)
    return 0


def _painter(path: Path) -> Any:
    checks.choice("--plot's suffix", path.suffix.lower(), (".svg", ".png", ".pdf"))
    try:
        from jitgemm.bench.plot import draw
    except ImportError as error:
        raise jitgemm.Error(f"--plot needs matplotlib; install jitgemm's [plot] extra ({error})") from error
    return draw


def _race(arguments: argparse.Namespace) -> dict[str, Any]:
    rounds = checks.integer("--rounds", arguments.rounds, 1, 10_000)
    problems = {case: _problem(case, arguments) for case in _cases(arguments)}
    device = driver.device(0)
    options = {case: _options(case, arguments, device.target) for case in problems}
    kernels = {case: resolve(problem, device.target, options[case])[0].kernel for case, problem in problems.items()}
    defaults = [resolve(problems[c], device.target, replace(options[c], batch_invariant=False)) for c in problems]
    try:
        from jitgemm.bench.race import against_peers
    except ImportError as error:
        raise jitgemm.Error(f"bench reaches cuBLAS through torch; install a CUDA build of it ({error})") from error

    distinct = list(dict.fromkeys([*kernels.values(), *(launches[0].kernel for launches in defaults)]))
    list(output.with_progress(fetch_all([kernel.build for kernel in distinct]), len(distinct), "compiling"))
    shapes = []
    for case in output.with_progress(problems, len(problems), "racing"):
        problem, config = problems[case], kernels[case].config
        settled = case._replace(dtype=problem.dtype, tf32=problem.traits.tf32, kernel=config.kernel)
        shapes.append(report.row(settled, config, against_peers(case, problem, options[case], rounds, device)))
    asked = {name: getattr(arguments, name) for name in ("dtype", "constant_b", "batch_invariant")}
    return {"gpu": device.name, **asked, "shapes": shapes, "suites": report.summaries(shapes)}


def _cases(arguments: argparse.Namespace) -> list[Case]:
    names = arguments.suite or (() if arguments.shape or arguments.conv else DEFAULT_SUITES)
    cases = [case for name in names for case in suites()[name]]
    for text in arguments.shape or ():
        shape = parse_shape(text)
        if shape.ms[0] != shape.ms[-1]:
            raise jitgemm.ArgumentError(f"bench takes one M for each --shape, not the range in {text}")
        cases.append(Case("custom", "", shape.ms[0], shape.n, shape.k))
    steps = {name: text for name in STEPS if (text := getattr(arguments, name)) is not None}
    if steps and not arguments.conv:
        raise jitgemm.ArgumentError(f"--{next(iter(steps))} describes a --conv, and there is none")
    for shapes in arguments.conv:
        cases.append(Case.of_convolution("custom", " ".join(shapes), parse_convolution(shapes[0], shapes[1], steps)))
    return cases


def _problem(case: Case, arguments: argparse.Namespace) -> jitgemm.Problem:
    problem = case.problem(arguments.dtype, arguments.tf32)
    if problem.dtype in FP8 and not case.scaling:  # no peer multiplies FP8 without scales
        raise jitgemm.ArgumentError(f"bench races {problem.dtype} in suites of its own, such as --suite fp8-tensor")
    if problem.tf32 and problem.dtype != "fp32":
        raise jitgemm.ArgumentError(f"--tf32 rounds fp32 inputs, and these are {problem.dtype}; add --dtype fp32")
    return problem


def _options(case: Case, arguments: argparse.Namespace, target: Target) -> Options:
    config = parsing.config_from(arguments)
    return Options(
        config=replace(config, kernel=config.kernel or case.kernel),
        sm_count=target.sm_count - case.held_sms,
        constant_b=arguments.constant_b,
        batch_invariant=arguments.batch_invariant,
        expected_m=case.m if case.grouping else None,
    )


def _print_tables(results: list[dict[str, Any]], summaries: dict[str, dict[str, float]]) -> None:
    figures = {"jitgemm us": "jitgemm_us", "Peer us": "peer_us", "Speed-up": "speedup"}
    figures |= {"jitgemm TFLOP/s": "jitgemm_tflops", "Peer TFLOP/s": "peer_tflops"}
    rows = [
        (
            *(result["suite"], result["name"], "tf32" if result["tf32"] else result["dtype"]),
            ("{groups} of {m}x{n}x{k}" if result["grouping"] else "{m}x{n}x{k}").format(**result),
            *(f"{result[key]:.{2 if key == 'speedup' else 1}f}" if result[key] else "-" for key in figures.values()),
            result["peer"] or "missing",
            brief(jitgemm.Config(**result["config"])),
        )
        for result in results
    ]
    headings = ("Suite", "Layer", "Dtype", "MxNxK", *figures, "Peer", "Config")
    output.print_table(headings, rows, range(3, 4 + len(figures)))
    if totals := [(suite, *(f"{value:.3f}" for value in summary.values())) for suite, summary in summaries.items()]:
        print()
        headings = ("Suite", "Geometric mean", "Worst", "Best", "Time over the default's")[: len(totals[0])]
        output.print_table(headings, totals, range(1, len(headings)))
    absences = Counter(absence for result in results for absence in result["missing"].items())
    for (peer, reason), shapes in absences.items():
        print(f"{peer} is missing from {shapes} of the shapes: {reason}")

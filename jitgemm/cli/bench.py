"""Race cuBLAS, cuDNN, torch, DeepGEMM, Marlin, vLLM and others on real models' shapes. Needs a GPU and torch."""

import argparse
import json
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jitgemm
from jitgemm.bench import report
from jitgemm.bench.suites import DEFAULT_SUITES, PACKED_PEERS, RANDOM, Case, random_cases, suites
from jitgemm.cli import output, parsing
from jitgemm.gpu import driver
from jitgemm.jit.parallel import fetch_all, in_parallel
from jitgemm.planning.experts import resolve_layer
from jitgemm.planning.launch import Launch, multiplying
from jitgemm.planning.resolve import resolve
from jitgemm.spec import checks
from jitgemm.spec.config import brief
from jitgemm.spec.formats import FORMATS, FP8
from jitgemm.spec.options import Options
from jitgemm.spec.shapes import parse_shape
from jitgemm.spec.target import Target
from jitgemm.spec.window import STEPS
from jitgemm.workloads.convolutions import parse_convolution
from jitgemm.workloads.packers import round_trip_builds

_PLAIN_DTYPES = [dtype for dtype in FORMATS if dtype not in FP8]
_ALL_PACKED = "packed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        action="append",
        choices=[*suites(), _ALL_PACKED],
        help=f"repeatable (default: {', '.join(DEFAULT_SUITES)})",
    )
    parser.add_argument("--seed", type=int, help=f"which shapes the {RANDOM} suite draws (default: 0)")
    parser.add_argument("--m", action="append", type=int, help="only the suites' shapes with this M; repeatable")
    parser.add_argument(
        "--layer", action="append", metavar="TEXT", help="only the suites' layers whose name holds this; repeatable"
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
        _print_by_m(results["by_m"])
        _print_random(results)
    _save(results, arguments.save)
    if draw and results["suites"]:
        draw(results, arguments.plot)
    if results["failures"]:
        raise jitgemm.Error("jitgemm failed on these; please report this:\n" + "\n".join(results["failures"]))
    return 0


def _save(results: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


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
    launches = {case: _launches(problem, device.target, options[case]) for case, problem in problems.items()}
    defaults = [_launches(problems[c], device.target, replace(options[c], batch_invariant=False)) for c in problems]
    try:
        import torch
    except ImportError as error:
        raise jitgemm.Error(f"bench reaches cuBLAS through torch; install a CUDA build of it ({error})") from error
    if not torch.cuda.is_available():
        raise jitgemm.Error("bench reaches cuBLAS through torch, and this build of torch cannot use the GPU")

    kernels = dict.fromkeys(launch.kernel for each in (*launches.values(), *defaults) for launch in each)
    arch = device.target.arch
    packers = {build.key: build for problem in problems.values() for build in round_trip_builds(problem, arch)}
    builds = [*(kernel.build for kernel in kernels), *packers.values()]
    list(output.with_progress(fetch_all(builds), len(builds), "compiling"))
    asked = {name: getattr(arguments, name) for name in ("dtype", "constant_b", "batch_invariant")}
    asked |= {"seed": _seed(arguments)} if RANDOM in (arguments.suite or ()) else {}
    rows: dict[Case, report.Row] = {}
    failures: list[str] = []

    def so_far() -> dict[str, Any]:
        shapes = [rows[case] for case in problems if case in rows]
        return {"gpu": device.name, **asked, "failures": failures, **report.summed_up(shapes)}

    for race in output.with_progress(_races(problems, options, rounds, device), _race_count(problems), "racing"):
        for case, times in race.items():
            if isinstance(times, str):
                failures.append(f"{case.suite} {case.m}x{case.n}x{case.k}: {times}")
                continue
            config = jitgemm.Config() if case.measures == "quantize" else multiplying(launches[case]).kernel.config
            settled = case._replace(dtype=problems[case].dtype, tf32=problems[case].traits.tf32, kernel=config.kernel)
            rows[case] = report.row(settled, config, times)
        _save(so_far(), arguments.save)  # so that a run that is cut short keeps what it has measured
    return so_far()


def _launches(problem: jitgemm.Problem, target: Target, options: Options) -> tuple[Launch, ...]:
    return resolve_layer(problem, target, options).launches if problem.top_k else resolve(problem, target, options)


def _race_count(problems: dict[Case, jitgemm.Problem]) -> int:
    return len({(case.m, case.n, case.k) if case.b_format and not case.top_k else case for case in problems})


def _races(
    problems: dict[Case, jitgemm.Problem], options: dict[Case, Options], rounds: int, device: driver.Device
) -> Iterator[dict[Case, report.Times | str]]:
    from jitgemm.bench import expert_race
    from jitgemm.bench.packed_race import PackedRace
    from jitgemm.bench.race import against_peers
    from jitgemm.bench.side_races import race_on_the_host, race_quantize

    by_weight: dict[tuple[int, int], dict[Case, Options]] = {}
    yield from expert_race.results({case: options[case] for case in problems if case.top_k}, rounds, device)
    for case, problem in problems.items():
        if case.top_k:
            continue
        if case.b_format:
            by_weight.setdefault((case.n, case.k), {})[case] = options[case]
        elif case.measures != "gemm":
            yield {case: (race_quantize if case.measures == "quantize" else race_on_the_host)(case, rounds)}
        else:
            yield {case: against_peers(case, problem, options[case], rounds, device)}
    with driver.on_device(device.ordinal):
        races = [PackedRace(each, device) for each in by_weight.values()]
        list(in_parallel(operator.call, [job for race in races for job in race.compiles()], None))
        while races:  # each is let go, with its memory, once it has run
            yield from races.pop(0).results(rounds)


def _seed(arguments: argparse.Namespace) -> int:
    return checks.integer("--seed", arguments.seed or 0, 0)


def _cases(arguments: argparse.Namespace) -> list[Case]:
    names = arguments.suite or (() if arguments.shape or arguments.conv else DEFAULT_SUITES)
    if arguments.seed is not None and RANDOM not in names:
        raise jitgemm.ArgumentError(f"--seed draws the shapes of the {RANDOM} suite; add --suite {RANDOM}")
    known = suites() | {RANDOM: random_cases(_seed(arguments))}
    known[_ALL_PACKED] = [case for name in PACKED_PEERS for case in known[name]]
    cases = [
        case
        for name in names
        for case in known[name]
        if case.m in (arguments.m or [case.m]) and any(text in case.name for text in arguments.layer or [""])
    ]
    if not cases and (arguments.m or arguments.layer):
        raise jitgemm.ArgumentError("--m and --layer choose among the suites' shapes, and leave none of them")
    for text in arguments.shape or ():
        shape = parse_shape(text)
        if shape.ms[0] != shape.ms[-1]:
            raise jitgemm.ArgumentError(f"bench takes one M for each --shape, not the range in {text}")
        if not shape.n:
            raise jitgemm.ArgumentError(f"{text} has no N, and so nothing to race; for quantize, pass --suite quantize")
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
    figures |= {"Plain us": "plain_us"} if any("plain_us" in result for result in results) else {}
    figures |= {"jitgemm TFLOP/s": "jitgemm_tflops", "Peer TFLOP/s": "peer_tflops"}
    rows = [
        (
            *(
                result["suite"],
                result["name"] + ", skewed" * result["is_skewed"],
                "tf32" if result["tf32"] else result["dtype"],
            ),
            "{groups} of ".format(**result) * bool(result["grouping"]) + report.shape_of(result),
            *(
                f"{result[key]:.{2 if key == 'speedup' else 1}f}" if result.get(key) else "-"
                for key in figures.values()
            ),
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


def _print_by_m(means: list[report.Row]) -> None:
    ms = sorted({mean["m"] for mean in means})
    lines: dict[tuple[str, str], dict[int, str]] = {}
    for mean in means:
        lines.setdefault((mean["suite"], mean["peer"]), {})[mean["m"]] = f"{mean['geomean']:.3f} ({mean['shapes']})"
    if lines:
        print("\nGeometric means of the speed-up, and how many weights each covers:\n")
        rows = [(*names, *(cells.get(m, "-") for m in ms)) for names, cells in lines.items()]
        output.print_table(("Suite", "Over", *(f"M = {m}" for m in ms)), rows, range(2, 2 + len(ms)))


def _print_random(results: dict[str, Any]) -> None:
    if not results["bands"]:
        return
    print(f"\nThe {RANDOM} suite by band of M, and its worst shapes:\n")
    bands = [
        (band, str(summary["shapes"]), *(f"{summary[key]:.3f}" for key in ("geomean", "worst", "best")))
        for band, summary in results["bands"].items()
    ]
    output.print_table(("Band", "Shapes", "Geometric mean", "Worst", "Best"), bands, range(1, 5))
    print()
    worst = [
        (
            *(shape["name"], report.shape_of(shape)),
            *(f"{shape[key]:.3f}" if shape[key] else "-" for key in ("speedup", "first_speedup")),
            shape["peer"],
        )
        for shape in results["worst"]
    ]
    output.print_table(("Layer", "MxNxK", "Speed-up", "In a first, shorter race", "Peer"), worst, range(1, 4))

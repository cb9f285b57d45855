"""Race cuBLAS on the shapes of real models. Needs a GPU and torch."""

import argparse
import statistics
from dataclasses import replace
from typing import Any

import jitgemm
from jitgemm.cli import output, parsing
from jitgemm.inputs.shapes import parse_shape
from jitgemm.planning.resolve import resolve
from jitgemm.runtime import driver
from jitgemm.spec import checks
from jitgemm.spec.config import chosen_fields
from jitgemm.spec.dtypes import RESULT_DTYPES
from jitgemm.spec.options import Options
from jitgemm.tuning.suites import DEFAULT_SUITES, Case, suites
from jitgemm.warming.compiling import fetch_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite", action="append", choices=list(suites()), help=f"repeatable (default: {', '.join(DEFAULT_SUITES)})"
    )
    parser.add_argument("--shape", action="append", metavar="MxNxK", help="a shape of your own; repeatable")
    parser.add_argument(
        "--dtype", default="bf16", help=f"{', '.join(RESULT_DTYPES)}, where the suite fixes none (default: bf16)"
    )
    parser.add_argument("--tf32", action="store_true", help="with --dtype fp32, let both sides round inputs to tf32")
    parser.add_argument("--constant-b", action="store_true", help="promise that the weights are constant")
    parser.add_argument("--rounds", type=int, default=25, help="turns for each contender (default: 25)")
    parsing.add_config_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    rounds = checks.integer("--rounds", arguments.rounds, 1, 10_000)
    problems = {case: _problem(case, arguments) for case in _cases(arguments)}
    options = {case: _options(case, arguments) for case in problems}
    device = driver.device(0)
    kernels = {case: resolve(problem, device.target, options[case])[0].kernel for case, problem in problems.items()}
    try:
        from jitgemm.tuning.bench import against_cublas
    except ImportError as error:
        raise jitgemm.Error(f"bench reaches cuBLAS through torch; install a CUDA build of it ({error})") from error

    distinct = list(dict.fromkeys(kernels.values()))
    list(output.with_progress(fetch_all(distinct), len(distinct), "compiling"))
    results = []
    for case in output.with_progress(problems, len(problems), "racing"):
        problem, config = problems[case], kernels[case].config
        ours, cublas = against_cublas(problem, options[case], rounds)
        settled = case._replace(dtype=problem.dtype, tf32=problem.traits.tf32, kernel=config.kernel)
        megaflops = 2 * case.m * case.n * case.k / 1e6
        rates = {"jitgemm_tflops": megaflops / ours, "cublas_tflops": megaflops / cublas}
        times = {"jitgemm_us": ours, "cublas_us": cublas, "speedup": cublas / ours}
        results.append(settled._asdict() | times | rates | {"config": chosen_fields(config)})
    summaries = {
        suite: _summary([r for r in results if r["suite"] == suite])
        for suite in dict.fromkeys(c.suite for c in problems)
    }

    if arguments.json:
        output.print_json({"gpu": device.name, "dtype": arguments.dtype, "shapes": results, "suites": summaries})
    else:
        print(f"{device.name}. Speed-up is cuBLAS's time over jitgemm's.\n")
        _print_tables(results, summaries)
    return 0


def _cases(arguments: argparse.Namespace) -> list[Case]:
    names = arguments.suite or (() if arguments.shape else DEFAULT_SUITES)
    cases = [case for name in names for case in suites()[name]]
    for text in arguments.shape or ():
        shape = parse_shape(text)
        if shape.first_m != shape.last_m:
            raise jitgemm.ArgumentError(f"bench takes one M for each --shape, not the range in {text}")
        cases.append(Case("custom", "", shape.first_m, shape.n, shape.k))
    return cases


def _problem(case: Case, arguments: argparse.Namespace) -> jitgemm.Problem:
    dtype, tf32 = (case.dtype, case.tf32) if case.dtype else (arguments.dtype, arguments.tf32)
    problem = jitgemm.Problem(case.m, case.n, case.k, dtype, tf32=tf32)
    if tf32 and problem.dtype != "fp32":
        raise jitgemm.ArgumentError(f"--tf32 rounds fp32 inputs, and these are {problem.dtype}; add --dtype fp32")
    return problem


def _options(case: Case, arguments: argparse.Namespace) -> Options:
    config = parsing.config_from(arguments)
    return Options(config=replace(config, kernel=config.kernel or case.kernel), constant_b=arguments.constant_b)


def _summary(results: list[dict[str, Any]]) -> dict[str, float]:
    speedups = [result["speedup"] for result in results]
    return {"geomean": statistics.geometric_mean(speedups), "worst": min(speedups), "best": max(speedups)}


def _print_tables(results: list[dict[str, Any]], summaries: dict[str, dict[str, float]]) -> None:
    rows = [
        (
            *(
                result["suite"],
                result["name"],
                "tf32" if result["tf32"] else result["dtype"],
                "{m}x{n}x{k}".format(**result),
            ),
            *(f"{result['jitgemm_us']:.1f}", f"{result['cublas_us']:.1f}", f"{result['speedup']:.2f}"),
            *(f"{result['jitgemm_tflops']:.1f}", f"{result['cublas_tflops']:.1f}"),
            output.brief(jitgemm.Config(**result["config"])),
        )
        for result in results
    ]
    figures = ("MxNxK", "jitgemm us", "cuBLAS us", "Speed-up", "jitgemm TFLOP/s", "cuBLAS TFLOP/s")
    output.print_table(("Suite", "Layer", "Dtype", *figures, "Config"), rows, range(3, 3 + len(figures)))
    print()
    totals = [(suite, *(f"{value:.3f}" for value in summary.values())) for suite, summary in summaries.items()]
    output.print_table(("Suite", "Geometric mean", "Worst", "Best"), totals, (1, 2, 3))

"""Race cuBLAS on the shapes of real models. Needs a GPU and torch."""

import argparse
import statistics
from typing import Any

import jitgemm
from jitgemm.api.warming import fetch_all
from jitgemm.cli import output, parsing
from jitgemm.planning.resolve import resolve
from jitgemm.runtime import driver
from jitgemm.spec import checks
from jitgemm.spec.config import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.tuning.suites import Case, suites


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suite", action="append", choices=list(suites()), help="repeatable (default: all)")
    parser.add_argument("--shape", action="append", metavar="MxNxK", help="a shape of your own; repeatable")
    parser.add_argument("--dtype", default="bf16", help="bf16 (default) or fp16")
    parser.add_argument("--constant-b", action="store_true", help="promise that the weights are constant")
    parser.add_argument("--rounds", type=int, default=25, help="turns for each contender (default: 25)")
    parsing.add_config_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    rounds = checks.integer("--rounds", arguments.rounds, 1, 10_000)
    options = Options(config=parsing.config_from(arguments), constant_b=arguments.constant_b)
    problems = {case: jitgemm.Problem(case.m, case.n, case.k, arguments.dtype) for case in _cases(arguments)}
    device = driver.device(0)
    kernels = {case: resolve(problem, device.target, options)[0].kernel for case, problem in problems.items()}
    try:
        from jitgemm.tuning.bench import against_cublas
    except ImportError as error:
        raise jitgemm.Error(f"bench reaches cuBLAS through torch; install a CUDA build of it ({error})") from error

    distinct = list(dict.fromkeys(kernels.values()))
    list(output.with_progress(fetch_all(distinct), len(distinct), "compiling"))
    results = []
    for case in output.with_progress(problems, len(problems), "racing"):
        ours, cublas = against_cublas(problems[case], options, rounds)
        times = {"jitgemm_us": ours, "cublas_us": cublas, "speedup": cublas / ours}
        results.append(case._asdict() | times | {"config": chosen_fields(kernels[case].config)})
    summaries = {
        suite: _summary([r for r in results if r["suite"] == suite])
        for suite in dict.fromkeys(c.suite for c in problems)
    }

    if arguments.json:
        output.print_json({"gpu": device.name, "dtype": arguments.dtype, "shapes": results, "suites": summaries})
    else:
        print(f"{device.name}, {arguments.dtype}. Speed-up is cuBLAS's time over jitgemm's.\n")
        _print_tables(results, summaries)
    return 0


def _cases(arguments: argparse.Namespace) -> list[Case]:
    cases = [case for name in arguments.suite or ([] if arguments.shape else suites()) for case in suites()[name]]
    for text in arguments.shape or ():
        shape = parsing.parse_shape(text)
        if shape.first_m != shape.last_m:
            raise jitgemm.ArgumentError(f"bench takes one M for each --shape, not the range in {text}")
        cases.append(Case("custom", "", shape.first_m, shape.n, shape.k))
    return cases


def _summary(results: list[dict[str, Any]]) -> dict[str, float]:
    speedups = [result["speedup"] for result in results]
    return {"geomean": statistics.geometric_mean(speedups), "worst": min(speedups), "best": max(speedups)}


def _print_tables(results: list[dict[str, Any]], summaries: dict[str, dict[str, float]]) -> None:
    rows = [
        (
            *(result["suite"], result["name"], "{m}x{n}x{k}".format(**result)),
            *(f"{result['jitgemm_us']:.1f}", f"{result['cublas_us']:.1f}", f"{result['speedup']:.2f}"),
            output.brief(jitgemm.Config(**result["config"])),
        )
        for result in results
    ]
    output.print_table(("Suite", "Layer", "MxNxK", "jitgemm us", "cuBLAS us", "Speed-up", "Config"), rows, (2, 3, 4, 5))
    print()
    totals = [(suite, *(f"{value:.3f}" for value in summary.values())) for suite, summary in summaries.items()]
    output.print_table(("Suite", "Geometric mean", "Worst", "Best"), totals, (1, 2, 3))

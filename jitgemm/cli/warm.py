"""Compile kernels into the cache ahead of time. With --target, no GPU is needed."""

import argparse
import os
import sys
import time

from jitgemm.api.warming import fetch_all, kernels_to_warm
from jitgemm.cache.folder import cache_root
from jitgemm.cli import output, parsing
from jitgemm.compiler import toolchain
from jitgemm.spec import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", action="append", required=True, metavar="MxNxK", help="M may be a range, as in 1-16384; repeatable"
    )
    parsing.add_target_flag(parser)
    parser.add_argument("--sm-count", type=int, help="warm for this cap alone (default: for any)")
    parser.add_argument("--cuda", choices=[str(major) for major in toolchain.MAJORS], help="the NVRTC to compile with")
    parser.add_argument("--jobs", type=int, help="compiles at a time (default: one for each CPU, up to 16)")
    parsing.add_problem_flags(parser)
    parsing.add_config_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    shapes = [parsing.parse_shape(text) for text in arguments.shape]
    jobs = None if arguments.jobs is None else checks.integer("--jobs", arguments.jobs, 1, 1024)
    options = parsing.options_from(arguments)
    problems = [(parsing.problem_from(arguments, shape), shape.last_m) for shape in shapes]
    target = parsing.target_from(arguments)
    if arguments.cuda:
        os.environ["JITGEMM_CUDA"] = arguments.cuda

    kernels = kernels_to_warm(problems, target, options)
    outcomes = list(output.with_progress(fetch_all(kernels, jobs), len(kernels), "warming"))
    counts = {state: sum(outcome.state == state for outcome in outcomes) for state in ("compiled", "cached", "failed")}
    for reason in dict.fromkeys(outcome.reason for outcome in outcomes if outcome.reason):
        print(f"jitgemm: {reason}", file=sys.stderr)
    if arguments.json:
        output.print_json({"kernels": len(kernels), **counts})
    else:
        summary = ", ".join(f"{count} {state}" for state, count in counts.items())
        noun = f"kernel{'s' * (len(kernels) != 1)}"
        print(f"{len(kernels)} {noun} for {target} in {cache_root()}: {summary} ({time.perf_counter() - start:.1f} s)")
    return int(counts["failed"] > 0)

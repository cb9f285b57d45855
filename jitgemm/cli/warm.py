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
from jitgemm.spec.options import Options
from jitgemm.spec.problem import ACTIVATIONS, LAYOUTS, Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", action="append", required=True, metavar="MxNxK", help="M may be a range, as in 1-16384; repeatable"
    )
    parsing.add_target_flag(parser)
    parser.add_argument("--sm-count", type=int, help="warm for this cap alone (default: for any)")
    parser.add_argument("--cuda", choices=[str(major) for major in toolchain.MAJORS], help="the NVRTC to compile with")
    parser.add_argument("--jobs", type=int, help="compiles at a time (default: one for each CPU, up to 16)")

    problem = parser.add_argument_group("problem", "as jitgemm.Problem")
    problem.add_argument("--dtype", default="bf16", help="bf16 (default) or fp16")
    problem.add_argument("--out-dtype", help="bf16, fp16 or fp32 (default: --dtype)")
    problem.add_argument("--bias-dtype", help="add a bias of this dtype")
    problem.add_argument("--c-dtype", help="add a c of this dtype")
    problem.add_argument("--activation", choices=ACTIVATIONS)
    problem.add_argument("--batch", type=int, default=1)
    for name, default in (("a", "row"), ("b", "col"), ("out", "row")):
        problem.add_argument(f"--layout-{name}", choices=LAYOUTS, default=default, help=f"(default: {default})")
        problem.add_argument(f"--align-{name}", type=int, metavar="BYTES", help="16 if padded (default: as if packed)")
    problem.add_argument("--dynamic", default="m", help="the dimensions that stay arguments (default: m)")
    problem.add_argument("--batch-invariant", action="store_true")
    parsing.add_config_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    shapes = [parsing.parse_shape(text) for text in arguments.shape]
    jobs = None if arguments.jobs is None else checks.integer("--jobs", arguments.jobs, 1, 1024)
    options = Options(
        sm_count=arguments.sm_count,
        config=parsing.config_from(arguments),
        batch_invariant=arguments.batch_invariant,
        dynamic=arguments.dynamic,
    )
    names: tuple[str, ...] = ("out_dtype", "bias_dtype", "c_dtype", "activation", "layout_a", "layout_b", "layout_out")
    names += ("align_a", "align_b", "align_out")
    traits = {name: getattr(arguments, name) for name in names}
    traits["batch"] = checks.integer("--batch", arguments.batch, 1)
    problems = [(Problem(s.first_m, s.n, s.k, arguments.dtype, **traits), s.last_m) for s in shapes]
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

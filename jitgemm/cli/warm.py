"""Compile kernels into the cache ahead of time. With --target, no GPU is needed."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from jitgemm import process, settings
from jitgemm.cli import output, parsing
from jitgemm.jit.build import Build
from jitgemm.jit.parallel import Outcome, confirmed, fetch_all, find_all
from jitgemm.settings import cache_root
from jitgemm.spec.request import Request, flags_of
from jitgemm.text import counted
from jitgemm.workloads.warming import builds_to_warm, checked_jobs, report_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parsing.add_input_flags(parser)
    parser.add_argument("--cuda", choices=settings.CUDA_MAJORS, help="the NVRTC to compile with")
    parser.add_argument("--dry-run", action="store_true", help="list what is needed and missing; compile nothing")
    parser.add_argument(
        "--check", action="store_true", help="compile nothing, and exit 1 if a kernel or a scheme is missing"
    )


def run(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    jobs = checked_jobs("--jobs", arguments.jobs)
    gaps: list[str] = []
    requests, target = parsing.requests_named(arguments, gaps.append), parsing.target_from(arguments)
    for gap in (uncovered := list(dict.fromkeys(gaps))):
        process.log.warning("%s", gap)
    if arguments.cuda:
        process.current.overrides["JITGEMM_CUDA"] = arguments.cuda

    needs = builds_to_warm(requests, target)
    only_looks = arguments.dry_run or arguments.check
    outcomes = list(find_all(needs)) if only_looks else _compile(needs, jobs)
    report = report_of(outcome.state for outcome in outcomes)
    counts = {name: count for name, count in asdict(report).items() if only_looks or name != "missing"}
    rows = _by_request(needs, outcomes) if only_looks else []
    if arguments.json:
        output.print_json(counts | ({"problems": rows, "uncovered": uncovered} if only_looks else {}))
    else:
        if shown := [row for row in rows if arguments.dry_run or row["missing"]]:
            output.print_table(list(shown[0]), ([str(cell) for cell in row.values()] for row in shown), (2, 3))
        states = ("cached", "missing") if only_looks else ("compiled", "cached", "failed")
        summary = ", ".join(f"{counts[state]} {state}" for state in states)
        summary += "; some of the model's layers are not covered" * bool(uncovered)
        seconds = time.perf_counter() - start
        print(f"{counted(len(needs), 'kernel')} for {target} in {cache_root()}: {summary} ({seconds:.1f} s)")
    return int(report.failed > 0 or (arguments.check and bool(report.missing or uncovered)))


def _compile(needs: Mapping[Build, list[Request]], jobs: int | None) -> list[Outcome]:
    try:
        outcomes = confirmed(list(output.with_progress(fetch_all(needs, jobs), len(needs), "warming")))
    except KeyboardInterrupt:
        print("jitgemm: interrupted; what was compiled is kept, and the same command resumes", file=sys.stderr)
        raise
    for reason in dict.fromkeys(outcome.reason for outcome in outcomes if outcome.reason):
        print(f"jitgemm: {reason}", file=sys.stderr)
    return outcomes


def _by_request(needs: Mapping[Build, list[Request]], outcomes: Sequence[Outcome]) -> list[dict[str, str | int]]:
    """A kernel that several requests share counts under each."""
    missing = Counter(user for outcome in outcomes if outcome.state == "missing" for user in needs[outcome.build])
    return [
        {"name": request.name, "flags": flags_of(request), "kernels": count, "missing": missing[request]}
        for request, count in Counter(user for users in needs.values() for user in users).items()
    ]

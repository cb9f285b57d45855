"""Check a seeded sample of legal configs against exact results. Needs a GPU."""

import argparse
import textwrap
from collections import Counter
from dataclasses import asdict
from typing import Any

import jitgemm
from jitgemm.cli import output
from jitgemm.gpu import driver
from jitgemm.jit.parallel import fetch_all
from jitgemm.planning import verdict
from jitgemm.selftest.cases import Case, Placement
from jitgemm.selftest.layer_cases import LayerCase
from jitgemm.selftest.runner import Result, kernels_of, results_of
from jitgemm.selftest.sample import Pair, sample
from jitgemm.spec import checks
from jitgemm.spec.fields import chosen_fields
from jitgemm.text import times


def add_arguments(parser: argparse.ArgumentParser) -> None:
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--cases", type=int, default=400, help="how many to run (default: 400)")
    extent.add_argument(
        "--all", action="store_true", help="every config in every family's search space, for each dtype"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample (default: 0)")
    parser.add_argument("--timeout", type=int, default=30, help="seconds that one case may take (default: 30)")
    parser.add_argument("--only", type=int, action="append", metavar="CASE", help="run just this case; repeatable")


def run(arguments: argparse.Namespace) -> int:
    count = checks.integer("--cases", arguments.cases, 1, 1_000_000)
    seed = checks.integer("--seed", arguments.seed, 0)
    timeout = checks.integer("--timeout", arguments.timeout, 1, 86_400)
    only = [checks.integer("--only", number, 0, 999_999) for number in arguments.only or ()]
    device = driver.device(0)
    drawn = sample(device.target, seed, None if arguments.all else max(only) + 1 if only else count)
    if only and max(only) >= len(drawn.cases):
        raise jitgemm.ArgumentError(f"--only must be below {len(drawn.cases)}, the number of cases, not {max(only)}")
    cases = {number: drawn.cases[number] for number in only or range(len(drawn.cases))}

    kernels = kernels_of(cases.values(), device.target)
    list(output.with_progress(fetch_all(kernels), len(kernels), "compiling"))
    results = list(output.with_progress(results_of(cases, device.ordinal, timeout), len(cases), "checking"))

    states = {result.number: result.state for result in results}
    on_trial = [states[number] == "right" for number, case in cases.items() if case.config.kernel == verdict.FAMILY]
    # Any case can condemn the family, but only the whole trial can clear it.
    passed = None if not on_trial or (only and all(on_trial)) else all(on_trial)
    command = f"jitgemm selftest{' --all' * arguments.all} --seed {seed}"
    report: dict[str, Any] = {
        "gpu": device.name,
        "seed": seed,
        "cases": len(cases),
        "kernels": len(kernels),
        "families": Counter(case.config.kernel for case in cases.values()),
        "states": Counter(states.values()),
        "verdicts": {} if passed is None else {verdict.FAMILY: passed},
        "pairs": [] if only else [_pair(pair, states) for pair in drawn.pairs],
        "failures": [_failure(r, cases[r.number], command) for r in results if r.state not in ("right", "skipped")],
    }
    if arguments.json:
        output.print_json(report)
    else:
        _print(report, cases)
    if passed is not None:
        verdict.record(device.target, passed)
    return 1 if report["failures"] else 0


def _pair(pair: Pair, states: dict[int, str]) -> dict[str, Any]:
    state = next((states[number] for number in pair.cases if states[number] != "right"), "right")
    shapes = {"dtype": pair.dtype, "tile": pair.tile, "warp_tile": pair.warp_tile, "convolves": pair.convolves}
    return shapes | {"state": "refused" if pair.refusal else state, "reason": pair.refusal}


def _failure(result: Result, case: Case | LayerCase, command: str) -> dict[str, Any]:
    return result._asdict() | {
        "repeat": f"{command} --only {result.number}",
        "problem": asdict(case.problem),
        "config": chosen_fields(case.config),
        "call": {
            name: getattr(case, name) for name in ("dynamic", "sm_count", "alpha", "beta") if name in case._fields
        },
        "operands": {name: at._asdict() for name, at in case._asdict().items() if isinstance(at, Placement)},
    }


def _print(report: dict[str, Any], cases: dict[int, Case | LayerCase]) -> None:
    for pair in report["pairs"]:
        kind = pair["dtype"] + " conv2d" * pair["convolves"]
        print(f"{kind} {times(pair['tile'])} / {times(pair['warp_tile'])}: {pair['state']}")
        if pair["reason"]:
            print(textwrap.indent(pair["reason"], "    "))
    for failure in report["failures"]:
        case = cases[failure["number"]]
        call = ", ".join(f"{name}={value!r}" for name, value in failure["call"].items())
        operands = [f"{name} at +{at['offset']}, strides {at['strides']}" for name, at in failure["operands"].items()]
        operands += ["c is out"] * bool(isinstance(case, Case) and case.problem.c_dtype and not case.c)
        lines = (failure["detail"], case.problem, case.config, call, "; ".join(operands), failure["repeat"])
        print(f"\nCase {failure['number']}: {failure['state']}")
        print(textwrap.indent("\n".join(map(str, filter(None, lines))), "    "))
    families, states = (", ".join(f"{n:,} {name}" for name, n in report[key].items()) for key in ("families", "states"))
    print(f"\n{report['gpu']}, seed {report['seed']}: {report['cases']:,} cases ({families})", end="")
    print(f" of {report['kernels']:,} kernels: {states}")
    for family, passed in report["verdicts"].items():
        outcome = "passed, so new processes will" if passed else "failed, so new processes will not"
        print(f"The {family} kernels {outcome} choose them on this model of GPU.")

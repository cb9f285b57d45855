"""Race configs on this GPU, and store the winners for later calls."""

import argparse
import sys
import time
from dataclasses import fields
from typing import Any

from jitgemm.cli import output, parsing
from jitgemm.errors import ArgumentError
from jitgemm.gpu import driver
from jitgemm.planning import results
from jitgemm.settings import cache_root
from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.request import flags_of, request_for_call
from jitgemm.spec.target import parse_target
from jitgemm.text import counted
from jitgemm.tuning.report import Timing, Tuned, TuneReport, checked_budget, contender_name
from jitgemm.workloads.warming import checked_jobs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parsing.add_input_flags(parser)
    parser.add_argument(
        "--budget", type=float, metavar="SECONDS", help="stop after this; spare time tries more configs"
    )
    parser.add_argument("--exhaustive", action="store_true", help="race every legal config, not the likeliest")
    parser.add_argument("--show-all", action="store_true", help="show the time of every config that raced")
    parser.add_argument("--no-store", action="store_true", help="race and report, and change no call's config")
    parser.add_argument("--list", action="store_true", help="list the stored results of every GPU; needs none")


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        return _list(arguments)
    from jitgemm.tuning.tuner import Tuner  # imports NumPy

    jobs = checked_jobs("--jobs", arguments.jobs)
    budget, requests = checked_budget("--budget", arguments.budget), parsing.requests_named(arguments)
    _check_target(arguments.target)
    tuner = Tuner(requests, 0, budget=budget, exhaustive=arguments.exhaustive, stores=not arguments.no_store, jobs=jobs)
    try:
        for stage in tuner.stages():
            for _ in output.with_progress(stage.steps, stage.total, stage.label):
                pass
    except KeyboardInterrupt:
        kept = "" if arguments.no_store else "; the results so far are stored, but run `jitgemm warm` before serving"
        print(f"jitgemm: interrupted{kept}", file=sys.stderr)
        raise
    finally:
        report = tuner.logged_report()
        (_print_json if arguments.json else _print_tables)(report, arguments)
    return int(bool(report.failures))


def _check_target(name: str | None) -> None:
    named = None if name is None else parse_target(name)
    device = driver.device(0)
    if named and (named != device.target or named.card not in (None, device.target.card)):
        raise ArgumentError(f"tune measures the GPU present, which is {device.name} and not {name}; drop --target")


def _print_json(report: TuneReport, arguments: argparse.Namespace) -> None:
    def facts(result: Tuned) -> dict[str, Any]:
        problem, timings = result.problem, [_plain(timing) for timing in result.timings]
        sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "speedup": result.speedup, "configs": len(timings)}
        return _plain(result, "problem", "timings") | sizes | ({"timings": timings} if arguments.show_all else {})

    output.print_json(_plain(report) | {"results": list(map(facts, report.results)), "speedup": report.speedup})


def _plain(record: TuneReport | Tuned | Timing, *without: str) -> dict[str, Any]:
    values = ((field.name, getattr(record, field.name)) for field in fields(record) if field.name not in without)
    return {name: chosen_fields(value) if isinstance(value, Config) else value for name, value in values}


def _print_tables(report: TuneReport, arguments: argparse.Namespace) -> None:
    for result in report.results if arguments.show_all else ():
        print(_label(result.flags))
        marks = {result.untuned_config: "untuned", result.config: "winner"}
        by_time = sorted(result.timings, key=lambda t: (t.final_us is None, t.final_us or t.heat_us or float("inf")))
        rows = (
            (
                contender_name(t.config),
                *map(_us, (t.estimated_us, t.heat_us, t.final_us)),
                t.fault or marks.get(t.config, ""),
            )
            for t in by_time
        )
        output.print_table(("Config", "Estimate, us", "Heat, us", "Final, us", ""), rows, (1, 2, 3))
        print()
    if report.results:
        rows = (
            (_label(r.flags), _us(r.untuned_us), _us(r.us), f"{r.speedup:.3f}", contender_name(r.config))
            for r in report.results
        )
        output.print_table(("Problem", "Untuned, us", "Tuned, us", "Speed-up", "Winner"), rows, (1, 2, 3))
    parts = (
        f"tuned {counted(len(report.results), 'problem')} on {report.gpu} in {report.seconds:.1f} s",
        report.speedup and f"geometric mean speed-up {report.speedup:.3f}",
        report.skipped and f"{report.skipped:,} not reached",
        report.left_out and f"{counted(report.left_out, 'expert layer')} left out",
        report.failures and counted(len(report.failures), "failure"),
        "nothing stored" if arguments.no_store else f"results are kept in {cache_root()}",
    )
    print("; ".join(str(part) for part in parts if part))


def _list(arguments: argparse.Namespace) -> int:
    if arguments.shape or arguments.conv or arguments.model or arguments.manifest or arguments.target:
        raise ArgumentError("--list shows every stored result, and takes no problems or target")
    facts, rows = [], []
    for each in sorted(results.stored(), key=_listing_order):
        root, name, result = each
        card, flags = each.card, flags_of(request_for_call(result.problem, result.options))
        facts.append({"gpu": card, "path": str(root / name), "read_only": root != cache_root()} | result.content())
        day = time.strftime("%Y-%m-%d", time.localtime(result.tuned_at))
        rows.append((card, _label(flags), _us(result.untuned_us), _us(result.us), contender_name(result.config), day))
    if arguments.json:
        output.print_json(facts)
        return 0
    if rows:
        output.print_table(("GPU", "Problem", "Untuned, us", "Tuned, us", "Winner", "Date"), rows, (2, 3))
    print(counted(len(rows), "tuning result"))
    return 0


def _listing_order(each: results.Stored) -> tuple[object, ...]:
    problem = each.result.problem
    return each.card, problem.n, problem.k, problem.m, each.result.tuned_at


def _label(flags: str) -> str:
    return flags.removeprefix("--shape ")


def _us(time: float | None) -> str:
    return "" if time is None else f"{time:.2f}"

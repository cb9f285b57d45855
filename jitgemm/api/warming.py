"""`warm`, `preload`, `tune` and `freeze`."""

import functools
import re
from collections.abc import Callable
from typing import Any, Literal

from jitgemm import forks, process, settings
from jitgemm.errors import ArgumentError
from jitgemm.gpu import driver
from jitgemm.jit.parallel import confirmed, fetch_all, find_all
from jitgemm.process import log
from jitgemm.spec import checks
from jitgemm.spec.options import OPTIONS, options_from
from jitgemm.spec.request import PROBLEM_FIELDS, Request, option_fields
from jitgemm.spec.target import Target, parse_target
from jitgemm.tuning.report import TuneReport, checked_budget
from jitgemm.workloads.sources import requests_from
from jitgemm.workloads.warming import WarmReport, builds_to_warm, checked_jobs, load_all, report_of


def warm(
    problems: Any, *, target: str | None = None, jobs: int | None = None, dry_run: bool = False, **options: Any
) -> WarmReport:
    """Compiles into the disk cache every kernel that `problems` need. It may compile even after `freeze`.

    For a packed weight, those include the kernels that pack and unpack its format.

    Args:
        problems: One or several of: a `Problem`; a shape such as "1-16384x4096x4096"; the path of a manifest, a
            recording, a config.json or a model's folder; a config.json's contents as a dict; the name of a shipped
            manifest, such as "llama-3-8b".
        target: A card such as "h100", or "sm_90a:114". With one, no GPU is needed. Defaults to the current GPU.
        jobs: Compiles at a time. Defaults to what the container's CPUs and memory allow.
        dry_run: Only counts what is `cached` and `missing`.
        m: A range of M to cover, or "all". Defaults to a problem's or shape's own, and to every M for a model.
        tp: The tensor-parallel size, or several, of the models among `problems`.
        ep: Their expert-parallel size, or several.
        max_tokens: Narrows "every M" to those up to this.
        for_: "vllm" or "sglang". Narrows a model's kernels to those that jitgemm's plugin for that server calls.
        lora: The server runs with LoRA enabled, which changes the plugin's calls.
        options: Those of `gemm`, and the fields of `Problem`, such as `dtype`. By default every SM cap is covered.
    """
    chosen = driver.current_target if target is None else functools.partial(parse_target, target)
    requests, jobs = _requests(problems, chosen, options), checked_jobs("jobs", jobs)
    builds = list(builds_to_warm(requests, chosen()))
    outcomes = []
    for outcome in find_all(builds) if checks.flag("dry_run", dry_run) else fetch_all(builds, jobs):
        outcomes.append(outcome)
        if outcome.state == "compiled":
            log.info("warming %d/%d", len(outcomes), len(builds))
    outcomes = confirmed(outcomes)
    for reason in dict.fromkeys(outcome.reason for outcome in outcomes if outcome.reason):
        log.error("%s", reason)
    return report_of(outcome.state for outcome in outcomes)


def preload(problems: Any, *, device: Any = None, jobs: int | None = None, **options: Any) -> WarmReport:
    """Loads the kernels that `warm` would compile into a GPU's context, so that no first launch reads or loads one.

    `device` is an ordinal, "cuda:1" or a `torch.device`, and defaults to the current GPU. The other arguments are
    those of `warm`. A kernel that the cache lacks is a miss, and one that cannot be compiled or loaded raises.
    """
    requests = _requests(problems, _target_of(device), options)
    return report_of(load_all(requests, _ordinal_of(device), checked_jobs("jobs", jobs)))


def tune(
    problems: Any,
    *,
    budget: float | None = None,
    exhaustive: bool = False,
    store: bool = True,
    device: Any = None,
    jobs: int | None = None,
    **options: Any,
) -> TuneReport:
    """Races configs for `problems` on a GPU, and stores the winners for later calls on that model of GPU.

    Each winner is stored as soon as it is known, so an interrupt loses none. It may compile even after `freeze`.

    Args:
        problems: As for `warm`, like `jobs` and the options. A range of M is tuned at a sample of its sizes, and a
            result serves calls that are made with the same options.
        budget: Seconds after which no more races are begun. Time that is left over goes to further configs. Without
            one, each problem gets one heat of the cost model's best few dozen.
        exhaustive: Races every legal config.
        store: If false, only reports.
        device: As for `preload`.
    """
    with forks.postponed():
        from jitgemm.tuning.tuner import Tuner  # only now, so that no other call waits for its imports

    requests = _requests(problems, _target_of(device), options)
    exhaustive, store = checks.flag("exhaustive", exhaustive), checks.flag("store", store)
    budget, jobs = checked_budget("budget", budget), checked_jobs("jobs", jobs)
    tuner = Tuner(requests, _ordinal_of(device), budget=budget, exhaustive=exhaustive, stores=store, jobs=jobs)
    for stage in tuner.stages():
        for done, _ in enumerate(stage.steps, 1):
            log.info("%s %d/%d", stage.label, done, stage.total)
    return tuner.logged_report()


def freeze(on_miss: Literal["error", "warn", "compile"] = "error") -> None:
    """From now on, a call or `preload` that needs a compile raises `MissError`. Reading the disk cache is no miss.

    With "warn" it logs a warning and compiles, and "compile" ends the freeze. This holds for every thread, and
    overrides JITGEMM_ON_MISS.
    """
    process.current.overrides["JITGEMM_ON_MISS"] = checks.choice("on_miss", on_miss, settings.MISS_POLICIES)


def _requests(problems: Any, target: Callable[[], Target], keywords: dict[str, Any]) -> list[Request]:
    scope = {name: keywords.pop(name) for name in ("m", "tp", "ep", "max_tokens", "for_", "lora") if name in keywords}
    checks.names(keywords, PROBLEM_FIELDS | OPTIONS)
    # The default of `dynamic` depends on each problem, so even "m" must be passed on.
    fields = {
        name: value for name, value in keywords.items() if name in (*PROBLEM_FIELDS, "dynamic") and value is not None
    }
    return requests_from(problems, fields | option_fields(options_from(keywords)), target=target, **scope)


def _target_of(device: Any) -> Callable[[], Target]:
    """Asked for late, so that a mistake in the input shows even where there is no GPU."""
    return lambda: driver.device(_ordinal_of(device)).target


def _ordinal_of(device: Any) -> int:
    if device is None or str(device) == "cuda":
        return driver.current_device()
    match, count = re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", str(device)), driver.call("cuDeviceGetCount")
    if not match or int(match[1]) >= count:
        raise ArgumentError(f"device must be a GPU's ordinal, from 0 to {count - 1}, or like 'cuda:0', not {device!r}")
    return int(match[1])

"""`warm`, `preload` and `freeze`."""

import logging
import re
from collections.abc import Iterable
from typing import Any, Literal

from jitgemm.api.preloading import load_all
from jitgemm.cache import misses
from jitgemm.inputs.request import PROBLEM_FIELDS, Request, check_names, option_fields
from jitgemm.inputs.sources import requests_from
from jitgemm.runtime import driver
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.errors import ArgumentError
from jitgemm.spec.options import Options
from jitgemm.spec.target import parse_target
from jitgemm.warming.compiling import confirmed, fetch_all, find_all
from jitgemm.warming.kernels import kernels_to_warm
from jitgemm.warming.report import WarmReport, report_of

_MAX_JOBS = 1024

_log = logging.getLogger("jitgemm")


def warm(
    problems: Any,
    *,
    m: range | Literal["all"] | None = None,
    target: str | None = None,
    sm_count: int | None = None,
    config: Config | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str | None = None,
    tp: int | Iterable[int] | None = None,
    ep: int | Iterable[int] | None = None,
    max_tokens: int | None = None,
    jobs: int | None = None,
    dry_run: bool = False,
    **fields: Any,
) -> WarmReport:
    """Compiles into the disk cache every kernel that `problems` need. It may compile even after `freeze`.

    Args:
        problems: One or several of: a `Problem`; a shape such as "1-16384x4096x4096"; the path of a manifest, a
            recording, a config.json or a model's folder; a config.json's contents as a dict; the name of a shipped
            manifest, such as "llama-3-8b".
        m: The values of M to cover. Defaults to a problem's or shape's own, and to every M for a model.
        target: A card such as "h100", or "sm_90a:114". With one, no GPU is needed. Defaults to the current GPU.
        sm_count: Covers this cap alone. By default every cap is covered.
        tp: The tensor-parallel size, or several, of the models among `problems`.
        ep: Their expert-parallel size, or several.
        max_tokens: Narrows "every M" to those up to this.
        jobs: Compiles at a time. Defaults to what the container's CPUs and memory allow.
        dry_run: Only counts what is `cached` and `missing`.
        fields: Those of `Problem`, such as `dtype`. The other options are those of `gemm`.
    """
    options = Options(sm_count=sm_count, config=config, constant_b=constant_b, batch_invariant=batch_invariant)
    requests = requests_of(problems, options, dynamic, fields, m=m, tp=tp, ep=ep, max_tokens=max_tokens)
    jobs = checked_jobs("jobs", jobs)
    kernels = kernels_to_warm(
        requests, driver.device(driver.current_device()).target if target is None else parse_target(target)
    )
    outcomes = []
    for outcome in find_all(kernels) if checks.flag("dry_run", dry_run) else fetch_all(kernels, jobs):
        outcomes.append(outcome)
        if outcome.state == "compiled":
            _log.info("warming %d/%d", len(outcomes), len(kernels))
    outcomes = confirmed(outcomes)
    for reason in dict.fromkeys(outcome.reason for outcome in outcomes if outcome.reason):
        _log.error("%s", reason)
    return report_of(outcome.state for outcome in outcomes)


def preload(
    problems: Any,
    *,
    device: Any = None,
    m: range | Literal["all"] | None = None,
    sm_count: int | None = None,
    config: Config | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str | None = None,
    tp: int | Iterable[int] | None = None,
    ep: int | Iterable[int] | None = None,
    max_tokens: int | None = None,
    jobs: int | None = None,
    **fields: Any,
) -> WarmReport:
    """Loads the kernels that `warm` would compile into a GPU's context, so that no first launch reads or loads one.

    `device` is an ordinal, "cuda:1" or a `torch.device`, and defaults to the current GPU. The other arguments are
    those of `warm`. A kernel that the cache lacks is a miss, and one that cannot be compiled or loaded raises.
    """
    options = Options(sm_count=sm_count, config=config, constant_b=constant_b, batch_invariant=batch_invariant)
    requests = requests_of(problems, options, dynamic, fields, m=m, tp=tp, ep=ep, max_tokens=max_tokens)
    return report_of(load_all(requests, ordinal_of(device), checked_jobs("jobs", jobs)))


def freeze(on_miss: Literal["error", "warn", "compile"] = "error") -> None:
    """From now on, a call or `preload` that needs a compile raises `MissError`. Reading the disk cache is no miss.

    With "warn" it logs a warning and compiles, and "compile" ends the freeze. This holds for every thread, and
    overrides JITGEMM_ON_MISS.
    """
    misses.chosen = checks.choice("on_miss", on_miss, misses.POLICIES)


def requests_of(
    problems: Any, options: Options, dynamic: str | None, fields: dict[str, Any], **scope: Any
) -> list[Request]:
    """`dynamic` stands apart from the options, since its default depends on each problem."""
    check_names(fields, PROBLEM_FIELDS)
    given = {name: value for name, value in (fields | {"dynamic": dynamic}).items() if value is not None}
    return requests_from(problems, given | option_fields(options), **scope)


def checked_jobs(name: str, jobs: int | None) -> int | None:
    return None if jobs is None else checks.integer(name, jobs, 1, _MAX_JOBS)


def ordinal_of(device: Any) -> int:
    if device is None or str(device) == "cuda":
        return driver.current_device()
    match, count = re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", str(device)), driver.call("cuDeviceGetCount")
    if not match or int(match[1]) >= count:
        raise ArgumentError(f"device must be a GPU's ordinal, from 0 to {count - 1}, or like 'cuda:0', not {device!r}")
    return int(match[1])

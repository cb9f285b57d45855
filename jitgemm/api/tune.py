"""`tune`. What it needs is imported on use, to keep `import jitgemm` quick."""

import dataclasses
import logging
import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from jitgemm.api import calls
from jitgemm.api.warming import checked_jobs, ordinal_of, requests_of
from jitgemm.spec import checks
from jitgemm.spec.errors import ArgumentError
from jitgemm.spec.options import Options
from jitgemm.tuning.tune_report import TuneReport

if TYPE_CHECKING:
    from jitgemm.tuning.tuner import Tuner

_log = logging.getLogger("jitgemm")


def tune(
    problems: Any,
    *,
    budget: float | None = None,
    exhaustive: bool = False,
    store: bool = True,
    device: Any = None,
    m: range | Literal["all"] | None = None,
    tp: int | Iterable[int] | None = None,
    ep: int | Iterable[int] | None = None,
    max_tokens: int | None = None,
    jobs: int | None = None,
    **options: Any,
) -> TuneReport:
    """Races configs for `problems` on a GPU, and stores the winners for later calls on that model of GPU.

    Each winner is stored as soon as it is known, so an interrupt loses none. It may compile even after `freeze`.

    Args:
        problems: As for `warm`, like `m`, `tp`, `ep`, `max_tokens` and `jobs`. A range is tuned at a ladder of M.
        budget: Seconds after which no more races are begun. Time that is left over goes to further configs. Without
            one, each problem gets one heat of the cost model's best few dozen.
        exhaustive: Races every legal config.
        store: If false, only reports.
        device: As for `preload`.
        options: Those of `gemm`, such as `sm_count` and `config`, and the fields of `Problem`, such as `dtype`. A
            result serves calls that are made with the same ones.
    """
    from jitgemm.tuning.tuner import Tuner

    dynamic = options.pop("dynamic", None)
    names = [field.name for field in dataclasses.fields(Options)]
    of_calls = Options(**{name: options.pop(name) for name in names if name in options})
    requests = requests_of(problems, of_calls, dynamic, options, m=m, tp=tp, ep=ep, max_tokens=max_tokens)
    tuner = Tuner(
        requests,
        budget=checked_budget("budget", budget),
        exhaustive=checks.flag("exhaustive", exhaustive),
        stores=checks.flag("store", store),
        jobs=checked_jobs("jobs", jobs),
        device=ordinal_of(device),
    )
    try:
        for stage in tuner.stages():
            for done, _ in enumerate(stage.steps, 1):
                _log.info("%s %d/%d", stage.label, done, stage.total)
    finally:
        if store:
            calls.prepared_calls.clear()  # so that this process's own calls are planned again
    return logged_report(tuner)


def checked_budget(name: str, seconds: Any) -> float | None:
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ArgumentError(f"{name} must be a positive number of seconds, not {seconds!r}")
    return float(seconds)


def logged_report(tuner: "Tuner") -> TuneReport:
    report = tuner.report()
    for failure in report.failures:
        _log.error("%s", failure)
    for request in tuner.unplaced():
        _log.warning("the winner for %s is not used: others that gain more fill its weight's set", request.shape)
    return report

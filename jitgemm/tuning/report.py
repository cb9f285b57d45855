"""A benchmark's results, as `jitgemm bench` prints, saves and loads them."""

import json
import statistics
from pathlib import Path
from typing import Any

from jitgemm.inputs import files
from jitgemm.spec.config import Config, chosen_fields
from jitgemm.spec.errors import ArgumentError
from jitgemm.tuning.suites import Case

Row = dict[str, Any]


def row(case: Case, config: Config, ours: float, cublas: float, default: float | None) -> Row:
    """Times are in microseconds. `default` is jitgemm's without batch_invariant, if that was raced."""
    megaflops = 2 * case.m * case.n * case.k / 1e6
    times = {"jitgemm_us": ours, "cublas_us": cublas, "speedup": cublas / ours}
    rates = {"jitgemm_tflops": megaflops / ours, "cublas_tflops": megaflops / cublas}
    also = {} if default is None else {"default_us": default}
    return case._asdict() | times | also | rates | {"config": chosen_fields(config)}


def summaries(rows: list[Row]) -> dict[str, dict[str, float]]:
    return {
        suite: _summary([r for r in rows if r["suite"] == suite]) for suite in dict.fromkeys(r["suite"] for r in rows)
    }


def load(path: Path) -> dict[str, Any]:
    """Takes what any release has saved, or printed with --json."""
    with files.within(path):
        text = files.read_text(path)
    try:
        saved = json.loads(text)
        rows = [_again(each) for each in saved["shapes"]]
        if not rows:
            raise ValueError("it holds no shapes")
        return {**saved, "gpu": str(saved["gpu"]), "shapes": rows, "suites": summaries(rows)}
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{path} is not what `jitgemm bench --save` writes: {cause}") from None


def _again(saved: Row) -> Row:
    case = Case(**{name: value for name, value in saved.items() if name in Case._fields})
    case = case._replace(suite=str(case.suite), name=str(case.name), dtype=str(case.dtype))
    return row(case, Config(**saved["config"]), saved["jitgemm_us"], saved["cublas_us"], saved.get("default_us"))


def _summary(rows: list[Row]) -> dict[str, float]:
    speedups = [each["speedup"] for each in rows]
    summary = {"geomean": statistics.geometric_mean(speedups), "worst": min(speedups), "best": max(speedups)}
    if "default_us" in rows[0]:
        summary["over_default"] = statistics.geometric_mean(each["jitgemm_us"] / each["default_us"] for each in rows)
    return summary

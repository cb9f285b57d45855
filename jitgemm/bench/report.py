"""A benchmark's results, as `jitgemm bench` prints, saves and loads them."""

import json
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.bench.suites import RANDOM, Case
from jitgemm.errors import ArgumentError
from jitgemm.spec import documents
from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields

Row = dict[str, Any]

_BANDS = {"decode": (1, 128), "mid": (129, 1500), "prefill": (1501, math.inf)}  # of M
_WORST_SHAPES = 10


class Times(NamedTuple):
    """In microseconds."""

    jitgemm: float
    peers: dict[str, float]
    missing: dict[str, str]  # why each of the other peers did not race
    default: float | None = None  # jitgemm's without batch_invariant, if that was asked for
    plain: float | None = None  # that of the same work with nothing fused
    first_speedup: float | None = None  # that of a shorter race, whose loss these times were to check

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.jitgemm if self.peers else None


def row(case: Case, config: Config, times: Times) -> Row:
    """`speedup` is over the fastest peer. The figures of a peer that is missing are None."""
    peer = min(times.peers, key=times.peers.__getitem__, default=None)
    found = case._asdict() | {"peer": peer, "peers_us": times.peers, "missing": times.missing}
    fastest = times.peers[peer] if peer else None
    for name, us in (("jitgemm", times.jitgemm), ("cublas", times.peers.get("cuBLAS")), ("peer", fastest)):
        found |= {f"{name}_us": us, f"{name}_tflops": None if us is None else case.flops / 1e6 / us}
    also = {f"{name}_us": us for name, us in (("default", times.default), ("plain", times.plain)) if us is not None}
    also |= {} if times.first_speedup is None else {"first_speedup": float(times.first_speedup)}
    return found | {"speedup": times.speedup} | also | {"config": chosen_fields(config)}


def shape_of(row: Row) -> str:
    """`quantize` has no N."""
    return "x".join(str(row[letter]) for letter in "mnk" if row[letter] or letter != "n")


def summaries(rows: list[Row]) -> dict[str, dict[str, float]]:
    """Of the shapes that had a peer."""
    rows = [each for each in rows if each["peer"]]
    return {
        suite: _summary([r for r in rows if r["suite"] == suite]) for suite in dict.fromkeys(r["suite"] for r in rows)
    }


def by_m(rows: list[Row]) -> list[Row]:
    """For packed weights and expert layers: each M's speed-up over each peer, and over the best of several."""
    speedups: dict[tuple[str, str], dict[int, list[float]]] = {}
    for each in rows:
        if (each["b_format"] or each["top_k"]) and each["peer"]:
            best = {"best": each["peer_us"]} if len(each["peers_us"]) + len(each["missing"]) > 1 else {}
            for peer, us in (best | each["peers_us"]).items():
                speedups.setdefault((each["suite"], peer), {}).setdefault(each["m"], []).append(us / each["jitgemm_us"])
    return [
        {"suite": suite, "peer": peer, "m": m, "geomean": statistics.geometric_mean(ratios), "shapes": len(ratios)}
        for (suite, peer), of_m in speedups.items()
        for m, ratios in of_m.items()
    ]


def bands(rows: list[Row]) -> dict[str, dict[str, float]]:
    """The random suite's summary for each range of M."""
    found = {band: [r for r in _random(rows) if least <= r["m"] <= most] for band, (least, most) in _BANDS.items()}
    return {band: {"shapes": len(of_band), **_summary(of_band)} for band, of_band in found.items() if of_band}


def worst(rows: list[Row]) -> list[Row]:
    """The random suite's lowest speed-ups, from the lowest up."""
    lowest = sorted(_random(rows), key=lambda each: each["speedup"])[:_WORST_SHAPES]
    return [{key: each.get(key) for key in ("name", *"mnk", "speedup", "first_speedup", "peer")} for each in lowest]


def summed_up(rows: list[Row]) -> dict[str, Any]:
    return {"shapes": rows, "suites": summaries(rows), "by_m": by_m(rows), "bands": bands(rows), "worst": worst(rows)}


def load(path: Path) -> dict[str, Any]:
    """Takes what any release has saved, or printed with --json."""
    with documents.within(path):
        text = documents.read_text(path)
    try:
        saved = json.loads(text)
        rows = [_again(each) for each in saved["shapes"]]
        failures = [str(each) for each in saved.get("failures", ())]
        if not rows and not failures:
            raise ValueError("it holds no shapes")
        return {**saved, "gpu": str(saved["gpu"]), "failures": failures, **summed_up(rows)}
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{path} is not what `jitgemm bench --save` writes: {cause}") from None


def _again(saved: Row) -> Row:
    case = Case(**{name: value for name, value in saved.items() if name in Case._fields})
    case = case._replace(suite=str(case.suite), name=str(case.name), dtype=str(case.dtype))
    peers = saved["peers_us"] if "peers_us" in saved else {"cuBLAS": saved["cublas_us"]}
    optional = (saved.get(name) for name in ("default_us", "plain_us", "first_speedup"))
    times = Times(saved["jitgemm_us"], peers, dict(saved.get("missing", {})), *optional)
    return row(case, Config(**saved["config"]), times)


def _random(rows: list[Row]) -> list[Row]:
    return [each for each in rows if each["suite"] == RANDOM and each["peer"]]


def _summary(rows: list[Row]) -> dict[str, float]:
    speedups = [each["speedup"] for each in rows]
    summary = {"geomean": statistics.geometric_mean(speedups), "worst": min(speedups), "best": max(speedups)}
    if "default_us" in rows[0]:
        summary["over_default"] = statistics.geometric_mean(each["jitgemm_us"] / each["default_us"] for each in rows)
    return summary

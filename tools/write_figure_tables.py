"""Writes the tables of speed figures, and draws docs/speed.svg, from the benchmark results in docs/figures.

python -m tools.write_figure_tables

A page marks a table's place with a line `<!-- figures: NAME -->` and a later line `<!-- end -->`.
"""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from jitgemm.bench import report
from jitgemm.bench.report import Row
from jitgemm.bench.suites import Case
from jitgemm.text import times

ROOT = Path(__file__).parent.parent
FIGURES = ROOT / "docs" / "figures"
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")

# Each file in FIGURES, with the flags of `jitgemm bench` that measure it.
RUNS = {
    "bf16": "",
    "random": "--suite random --seed 77 --rounds 15",
    "constant-b": "--suite decode --constant-b",
    "batch-invariant": "--batch-invariant",
    "packed": "--suite packed --rounds 10",
    "beside": "--suite beside",
    "swiglu": "--suite swiglu --rounds 400",
    "other": "--suite fp64 --suite tf32 --suite fp32 --suite int8 --suite mma --suite vocabulary --suite deep",
    "fp8-grouped": "--suite fp8-tensor --suite fp8-row --suite grouped-bf16",
    "deep-gemm": "--suite fp8-block-decode --suite fp8-block-prefill --suite grouped-fp8",
    "fused": "--suite epilogues --suite quantize --suite quantize-a --suite quantize-out --suite host-time",
    "moe": "--suite moe-bf16 --suite moe-lossless --suite moe-fp8 --suite moe-int4 --suite moe-mxfp4 --rounds 10",
    "convolution": "--suite few-channels --suite resnet50",
}

# What the README's table and the plot show: for each line, a run and some of its suites.
HEADLINES = {
    "bf16: decode, mid-size M, prefill": ("bf16", "decode", "mid", "prefill"),
    "bf16, beside a kernel that holds 20 SMs": ("beside", "beside"),
    "FP8: scales per tensor, per row": ("fp8-grouped", "fp8-tensor", "fp8-row"),
    "Grouped bf16": ("fp8-grouped", "grouped-bf16"),
    "Convolution: few channels, ResNet-50": ("convolution", "few-channels", "resnet50"),
}

_REGION = re.compile(r"^(<!-- figures: (\S+) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)
_LOSS, _CLEAR_LOSS = 0.99, 0.97
_TOKENS = (1, 16, 256, 4096)
_SUMMARY = ("Geometric mean", "Worst", "Best")
_STEPS = {"decode 1": "Batch 1", "decode 32": "Batch 32", "decode 128": "Batch 128", "prefill": "Prefill"}
_SERVED = {
    "llama-3-8b": "Llama-3-8B, bf16",
    "llama-3-8b-awq": "Llama-3-8B, AWQ int4",
    "llama-3-8b-gptq": "Llama-3-8B, GPTQ int4",
    "llama-3-8b-fp8-row": "Llama-3-8B, FP8 by row",
    "llama-3-8b-fp8-block": "Llama-3-8B, FP8 by block",
    "qwen3-30b-a3b": "Qwen3-30B-A3B, bf16",
}


def filled(page: str) -> str:
    """The page's text, with each marked region written anew."""
    return _REGION.sub(lambda found: f"{found[1]}\n{_REGIONS[found[2]]()}\n\n{found[3]}", page)


def compacted(path: Path) -> str:
    """One line for each shape, without what `jitgemm bench --load` works out again. No time is rounded."""
    saved = json.loads(path.read_text(encoding="utf-8"))
    kept = (*Case._fields, "jitgemm_us", "default_us", "plain_us", "first_speedup", "peers_us", "missing", "config")
    defaults = [*Case._field_defaults.items(), ("missing", {})]
    shapes = (
        {name: value for name, value in shape.items() if name in kept and (name, value) not in defaults}
        for shape in saved["shapes"]
    )
    head = json.dumps({name: value for name, value in saved.items() if name not in report.summed_up([])})
    lines = ",\n".join(json.dumps(shape, separators=(",", ":")) for shape in shapes)
    return f'{head[:-1]}, "shapes": [\n{lines}\n]}}\n'


def _suites(run: str) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row in report.load(FIGURES / f"{run}.json")["shapes"]:
        if not row["peer"]:
            raise SystemExit(f"{run}.json has no peer for {report.shape_of(row)}: {row['missing']}; measure it again")
        found.setdefault(row["suite"], []).append(row)
    return found


def _rows(run: str) -> list[Row]:
    return [row for rows in _suites(run).values() for row in rows]


def _summary(rows: list[Row]) -> dict[str, float]:
    (summary,) = report.summaries(rows).values()
    return summary


def _summary_cells(rows: list[Row]) -> list[str]:
    return [f"{_summary(rows)[name]:.2f}" for name in ("geomean", "worst", "best")]


def _span_of_m(rows: list[Row]) -> str:
    sizes = [row["m"] for row in rows]
    return " to ".join(map(str, sorted({min(sizes), max(sizes)})))


def _peers(rows: list[Row]) -> str:
    return ", ".join(f"`{peer}`" if "." in peer else peer for peer in dict.fromkeys(row["peer"] for row in rows))


def _race_cells(row: Row, unit: str = "us", digits: int = 0) -> list[str]:
    figures = (row[f"jitgemm_{unit}"], row[f"peer_{unit}"])
    return [*(f"{figure:.{max(digits, int(figure < 100))}f}" for figure in figures), f"{row['speedup']:.2f}"]


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *rest = (f"| {' | '.join(map(str, cells))} |" for cells in (headings, *rows))
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def _section(runs: Sequence[str], *blocks: str) -> str:
    commands = "\n".join(f"    jitgemm bench {RUNS[run]}".rstrip() for run in runs)
    return "\n\n".join([commands, *blocks])


def _headlines() -> str:
    lines = []
    for label, (run, *names) in HEADLINES.items():
        suites = [_suites(run)[name] for name in names]
        figures = (", ".join(f"{_summary(rows)[name]:.2f}x" for rows in suites) for name in ("geomean", "worst"))
        lines.append((label, _peers(suites[0]), *figures))
    return _table(("Workload", "Against", "Speed-up", "Worst shape"), lines)


def _bf16() -> str:
    suites = _suites("bf16") | {"decode, with `constant_b`": _rows("constant-b")}
    lines = [(name, _span_of_m(rows), len(rows), *_summary_cells(rows)) for name, rows in suites.items()]
    losses = sorted((row for row in _rows("bf16") if row["speedup"] < _LOSS), key=lambda row: row["speedup"])
    listed = ", ".join(f"{report.shape_of(row)} ({row['speedup']:.2f})" for row in losses) or "none"
    sentence = textwrap.fill(f"Shapes (MxNxK) that lose by more than {1 - _LOSS:.0%}: {listed}.", 120)
    return _section(("bf16", "constant-b"), _table(("Suite", "M", "Shapes", *_SUMMARY), lines), sentence)


def _random() -> str:
    rows = _rows("random")
    lines = [
        (band, each["shapes"], *(f"{each[name]:.2f}" for name in ("geomean", "worst", "best")))
        for band, each in report.bands(rows).items()
    ]
    listed = ", ".join(f"{report.shape_of(row)} ({row['speedup']:.2f})" for row in report.worst(rows)[:5])
    losses = sum(row["speedup"] < _CLEAR_LOSS for row in rows)
    sentence = f"{losses} of the {len(rows)} shapes lose by more than {1 - _CLEAR_LOSS:.0%}. The worst are {listed}."
    return _section(["random"], _table(("Band", "Shapes", *_SUMMARY), lines), textwrap.fill(sentence, 120))


def _batch_invariant() -> str:
    lines = []
    for name, rows in _suites("batch-invariant").items():
        ratio, shape = max((row["jitgemm_us"] / row["default_us"], report.shape_of(row)) for row in rows)
        lines.append((name, f"{_summary(rows)['over_default']:.3f}", f"{ratio:.2f}, at {shape}"))
    return _section(["batch-invariant"], _table(("Suite", "Time over the default's, geometric mean", "Worst"), lines))


def _by_shape(run: str) -> str:
    lines = [(report.shape_of(row), *_race_cells(row)) for row in _rows(run)]
    mean = ("Geometric mean", "", "", _summary_cells(_rows(run))[0])
    return _section([run], _table(("MxNxK", "jitgemm, µs", "Peer, µs", "Speed-up"), [*lines, mean]))


def _other() -> str:
    lines = [
        (row["suite"], row["dtype"], report.shape_of(row), row["kernel"], *_race_cells(row, "tflops"))
        for row in _rows("other")
    ]
    headings = ("Suite", "Dtype", "MxNxK", "Family", "jitgemm, T(FL)OP/s", "cuBLAS", "Speed-up")
    return _section(["other"], _table(headings, lines))


def _by_suite(run: str) -> str:
    lines = [
        (name, _peers(rows), _span_of_m(rows), len(rows), *_summary_cells(rows)) for name, rows in _suites(run).items()
    ]
    return _section([run], _table(("Suite", "Peer", "M", "Shapes", *_SUMMARY), lines))


def _means_by_m(wanted: Callable[[Row], bool], label: Callable[[Row], str], heading: str) -> str:
    means: dict[str, dict[int, str]] = {}
    for mean in filter(wanted, report.by_m(_rows("packed"))):
        means.setdefault(label(mean), {})[mean["m"]] = f"{mean['geomean']:.2f}x"
    ms = sorted({m for each in means.values() for m in each})
    lines = [(name, *(each.get(m, "") for m in ms)) for name, each in means.items()]
    return _table((heading, *(f"M = {m}" for m in ms)), lines)


def _packed_formats() -> str:
    return _means_by_m(
        lambda mean: mean["peer"] == "cuBLAS",
        lambda mean: mean["suite"].removeprefix("packed-"),
        "Packed weight, over bf16 cuBLAS",
    )


def _packed() -> str:
    peers = _means_by_m(
        lambda mean: mean["peer"] != "cuBLAS", lambda mean: f"`{mean['suite']}`, over {mean['peer']}", "Suite and peer"
    )
    return _section(["packed"], _packed_formats(), peers)


def _fused() -> str:
    lines = [
        (
            row["suite"],
            row["name"],
            report.shape_of(row),
            f"{row['plain_us']:.1f}",
            *_race_cells(row, digits=1),
            row["peer"],
        )
        for row in _rows("fused")
    ]
    return _section(
        ["fused"], _table(("Suite", "Work", "MxNxK", "Plain, µs", "jitgemm, µs", "Peer, µs", "Speed-up", "Peer"), lines)
    )


def _moe_summary() -> str:
    lines = []
    for name, rows in _suites("moe").items():
        means = {mean["m"]: f"{mean['geomean']:.2f}x" for mean in report.by_m(rows)}
        overall = (f"{figure}x" for figure in _summary_cells(rows)[:2])
        lines.append((name.removeprefix("moe-"), _peers(rows), *(means.get(m, "") for m in _TOKENS), *overall))
    return _table(("Expert layer", "Against vLLM's", *(f"T = {m}" for m in _TOKENS), "All", "Worst"), lines)


def _moe() -> str:
    cells: dict[tuple[str, str], list[str]] = {}
    for row in _suites("moe")["moe-bf16"]:
        routing = "skewed" if row["is_skewed"] else "even"
        cells.setdefault((row["name"], routing), []).append("{} / {}".format(*_race_cells(row)))
    headings = ("bf16: jitgemm / vLLM, µs", "Routing", *(f"T = {m}" for m in _TOKENS))
    return _section(["moe"], _moe_summary(), _table(headings, [(*names, *each) for names, each in cells.items()]))


def _served() -> list[Row]:
    return json.loads((FIGURES / "serving.json").read_text(encoding="utf-8"))


def _serving_summary() -> str:
    lines = []
    for row in (row for row in _served() if row["taken"]):
        rivals = (each for each in _served() if (each["model"], each["race"]) == (row["model"], row["race"]))
        peers = [each for each in rivals if not each["taken"]]
        name = _SERVED[row["model"]] + ", packed without loss" * (row["contender"] == "lossless")
        lines.append((name, *(f"{min(each[step] for each in peers) / row[step]:.2f}x" for step in _STEPS)))
    return _table(("Speed-up over stock vLLM", *_STEPS.values()), lines)


def _serving() -> str:
    lines = [
        (_SERVED[row["model"]], row["contender"], *(f"{row[step]:.2f}" for step in _STEPS), f"{row['load_s']:.1f}")
        for row in _served()
    ]
    return _table(("One step, ms", "Contender", *_STEPS.values(), "Loading, s"), lines)


def _convolution() -> str:
    tables = []
    for name, rows in _suites("convolution").items():
        layers = ((row, *row["convolution"][:3]) for row in rows)
        lines = [(row["name"], times(x), times(weight), stride, *_race_cells(row)) for row, x, weight, stride in layers]
        mean = ("Geometric mean", *[""] * 5, _summary_cells(rows)[0])
        headings = (f"Layer of `{name}`", "NxHxWxC", "KxRxSxC", "Stride", "jitgemm, µs", "cuDNN, µs", "Speed-up")
        tables.append(_table(headings, [*lines, mean]))
    return _section(["convolution"], *tables)


_REGIONS: dict[str, Callable[[], str]] = {
    "serving-summary": _serving_summary,
    "serving": _serving,
    "headlines": _headlines,
    "packed-formats": _packed_formats,
    "packed": _packed,
    "bf16": _bf16,
    "random": _random,
    "batch-invariant": _batch_invariant,
    "beside": lambda: _by_shape("beside"),
    "swiglu": lambda: _by_shape("swiglu"),
    "other": _other,
    "fp8-grouped": lambda: _by_suite("fp8-grouped"),
    "deep-gemm": lambda: _by_suite("deep-gemm"),
    "fused": _fused,
    "moe-summary": _moe_summary,
    "moe": _moe,
    "convolution": _convolution,
}


def main() -> None:
    from jitgemm.bench.plot import draw  # imports matplotlib

    for run, flags in RUNS.items():
        if not (path := FIGURES / f"{run}.json").exists():
            raise SystemExit(f"measure first: jitgemm bench --save {path.relative_to(ROOT)} {flags}")
        path.write_text(compacted(path), encoding="utf-8")
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    rows = [row for run, *names in HEADLINES.values() for name in names for row in _suites(run)[name]]
    gpu = report.load(FIGURES / "bf16.json")["gpu"]
    draw({"gpu": gpu, "shapes": rows, "suites": report.summaries(rows)}, ROOT / "docs" / "speed.svg")


if __name__ == "__main__":
    main()

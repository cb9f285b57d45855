"""Draws a benchmark's speed-ups: a dot for each shape, and a bar for each suite's geometric mean."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_FASTER, _SLOWER, _INK = "#2b7a3d", "#c0392b", "#222222"


def draw(report: dict[str, Any], path: Path) -> None:
    """The file's suffix chooses its format."""
    suites = report["suites"]
    figure = Figure(figsize=(8, 1.3 + 0.62 * len(suites)), layout="constrained")
    axes = figure.subplots()
    raced, labels = [shape for shape in report["shapes"] if shape["peer"]], []
    for row, (suite, summary) in enumerate(suites.items()):
        shapes = sorted((shape for shape in raced if shape["suite"] == suite), key=lambda shape: shape["m"])
        speedups = [shape["speedup"] for shape in shapes]
        heights = [row - 0.25 + 0.5 * (index + 0.5) / len(shapes) for index in range(len(shapes))]
        axes.scatter(speedups, heights, s=16, c=[_FASTER if x >= 1 else _SLOWER for x in speedups], alpha=0.7, lw=0)
        mean = summary["geomean"]
        axes.vlines(mean, row - 0.3, row + 0.3, _INK, linewidth=2)
        axes.text(mean, row - 0.33, f"{mean:.2f}x", ha="center", va="bottom", color=_INK, fontsize=9)
        first, last = shapes[0]["m"], shapes[-1]["m"]
        labels.append(f"{suite}\nM = {first}" + (f" to {last}" if last > first else ""))
    axes.axvline(1, color="#888888", linewidth=1, zorder=0)
    axes.set_yticks(range(len(suites)), labels)
    axes.set_ylim(len(suites) - 0.55, -0.7)
    peer = "cuBLAS" if all(shape["peer"] == "cuBLAS" for shape in raced) else "the fastest peer"
    axes.set_xlabel(f"Speed-up over {peer} on an {report['gpu']}\nA dot is a shape, and a bar the geometric mean")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jitgemm"}):
        figure.savefig(path, dpi=150)

"""The kernels that the tcgen05 family must get right before it is trusted. Between them they take each of its paths."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from jitgemm.kernels import FAMILIES
from jitgemm.planning import gate
from jitgemm.planning.families import menu_of
from jitgemm.spec.config import Config
from jitgemm.spec.problem import FULL_ALIGNMENT, Problem
from jitgemm.spec.target import Target
from jitgemm.tuning.selftest_cases import Subject

# The MMA's columns, the tile's K, the stages, and the problem. Each runs alone and as a pair, swapped and not.
_VARIANTS: tuple[tuple[int, int, int | None, dict[str, Any]], ...] = (
    (256, 64, None, {}),
    (16, 128, None, {"dtype": "fp16", "bias_dtype": "fp16", "activation": "relu"}),
    (96, 192, 2, {"out_dtype": "fp32", "c_dtype": "fp32", "layout_out": "col"}),
    (128, 128, 2, {"layout_a": "col", "layout_b": "row", "layout_out": "col", "scaling": "row"}),
    (256, 64, 3, {"dtype": "fp16", "layout_b": "row", "c_dtype": "bf16", "align_out": 2}),
    (160, 64, None, {"grouping": "offsets"}),
    (32, 256, 2, {"grouping": "counts", "out_dtype": "fp32", "bias_dtype": "fp32"}),
    (64, 64, None, {"grouping": "indices", "layout_out": "col"}),
    (128, 64, 3, {"grouping": "k", "layout_a": "col", "layout_b": "row", "out_dtype": "fp32", "c_dtype": "fp32"}),
    (64, 128, None, {"grouping": "k", "dtype": "fp16"}),
)


def trial_subjects(target: Target) -> Iterator[Subject]:
    if not gate.applies_to(target):
        return
    full = FULL_ALIGNMENT
    aligned = Problem(full, full, full, align_a=full, align_b=full, align_out=full)
    for (least, depth, stages, fields), swap_ab, ctas in product(_VARIANTS, (False, True), (1, 2)):
        problem, columns = replace(aligned, **fields), max(least, 16 * ctas)
        wanted = Config(
            tile=(columns, 128, depth) if swap_ab else (128, columns, depth),
            cluster=(1, ctas) if swap_ab else (ctas, 1),
            stages=stages,
            swap_ab=swap_ab,
        )
        config = menu_of(FAMILIES[gate.FAMILY], problem.traits, target, wanted).config(0)
        yield Subject(problem, replace(config, max_utilization=50 if problem.dtype == "fp16" else None), ctas)

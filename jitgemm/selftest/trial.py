"""The kernels that the tcgen05 family must get right before it is trusted. Between them they take each of its paths."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from random import Random
from typing import Any

from jitgemm.kernels import FAMILIES
from jitgemm.planning import verdict
from jitgemm.planning.families import search_space_of
from jitgemm.selftest.cases import Case, Subject, aligned_problem, case_of, cases_of
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.target import Target
from jitgemm.testing.groups import vector_for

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
    if not verdict.applies_to(target):
        return
    for (least, depth, stages, fields), swap_ab, ctas in product(_VARIANTS, (False, True), (1, 2)):
        problem, columns = replace(aligned_problem(), **fields), max(least, 16 * ctas)
        wanted = Config(
            tile=(columns, 128, depth) if swap_ab else (128, columns, depth),
            cluster=(1, ctas) if swap_ab else (ctas, 1),
            stages=stages,
            swap_ab=swap_ab,
        )
        config = search_space_of(FAMILIES[verdict.FAMILY], problem.traits, target, wanted).config(0)
        yield Subject(problem, replace(config, max_utilization=50 if problem.dtype == "fp16" else None), ctas)


def trial_cases(subject: Subject, sm_count: int, random: Random) -> list[Case]:
    return [_long_case(subject, random), *cases_of(subject, sm_count, random)[:-1]]


def _long_case(subject: Subject, random: Random) -> Case:
    """Three matrices or groups of two tiles, one of them narrowed, all on one CTA or pair.

    Every stage and accumulator is then reused in both of its phases, which random sizes leave to luck.
    """
    problem, config, ctas, _ = subject
    assert config.tile
    assert config.stages
    (tile_m, tile_n, tile_k), groups, edge = config.tile, 3, 16
    m, n = (tile_m + edge, ctas * tile_n - edge) if config.swap_ab else (ctas * tile_m - edge, tile_n + edge)
    k = ceil_div(config.stages, 2) * tile_k - edge
    vector = vector_for(problem.grouping, [k if problem.grouping == "k" else m] * groups)
    m, k = m * (groups if problem.traits.stacked else 1), k * (groups if problem.grouping == "k" else 1)
    case = case_of(subject, replace(problem, m=m, n=n, k=k, batch=groups), ctas, random)
    return case._replace(sm_count=ctas, groups=tuple(vector))

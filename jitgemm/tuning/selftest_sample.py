"""Which kernels the self-test covers. A pure function of the seed and the target."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

from jitgemm.kernels import FAMILIES
from jitgemm.kernels.family import Family, Menu
from jitgemm.planning.families import able_families, menu_of
from jitgemm.spec.config import Config
from jitgemm.spec.dtypes import DTYPES, FP8, RESULT_DTYPES, TERM_DTYPES, epilogue_dtype
from jitgemm.spec.errors import ConfigError, UnsupportedError
from jitgemm.spec.problem import FULL_ALIGNMENT, GROUPINGS, LAYOUTS, Problem
from jitgemm.spec.target import Target
from jitgemm.tuning.selftest_cases import Case, Subject, cases_of
from jitgemm.tuning.selftest_trial import trial_subjects

Triple = tuple[int, int, int]

# Each dtype of a and b, with tf32 or without.
_INPUTS = (
    ("bf16", False),
    ("fp16", False),
    ("fp32", True),
    ("fp32", False),
    ("fp64", False),
    ("int8", False),
    ("e4m3", False),
    ("e5m2", False),
)

# Tiles and warp tiles that people ask about. Each must be right, or be refused with a reason.
_PAIRS: tuple[tuple[str, Triple, Triple], ...] = (
    ("fp16", (128, 32, 16), (32, 32, 16)),
    ("fp16", (128, 32, 16), (64, 32, 16)),
    ("fp16", (128, 16, 16), (128, 16, 16)),
    ("fp16", (128, 16, 16), (32, 16, 16)),
    ("fp16", (256, 64, 32), (64, 64, 32)),
    ("fp64", (64, 64, 16), (32, 32, 16)),
    ("fp64", (128, 128, 16), (32, 64, 16)),
    ("fp64", (128, 256, 64), (64, 64, 64)),
)
_PAIRS_FAMILY = "mma"

_MOST_DRAWS = 1000


class Pair(NamedTuple):
    dtype: str
    tile: Triple
    warp_tile: Triple
    cases: range  # their numbers in the sample
    refusal: str | None


class Sample(NamedTuple):
    cases: list[Case]
    pairs: list[Pair]


def sample(target: Target, seed: int, count: int | None) -> Sample:
    """The pairs' cases, then random ones up to `count` in all, or with None those of every config on a menu.

    Between them, and uncounted, come those of the target's trial. A case keeps its number whatever the count.
    """
    random = Random(seed)
    cases: list[Case] = []
    pairs = []
    for dtype, tile, warp_tile in _PAIRS:
        start, refusal = len(cases), None
        problem, wanted = _aligned(dtype, False), Config(kernel=_PAIRS_FAMILY, tile=tile, warp_tile=warp_tile)
        try:
            (family,) = able_families(problem.traits, target, wanted)
            menu = menu_of(family, problem.traits, target, wanted)
        except (ConfigError, UnsupportedError) as error:
            refusal = str(error)
        else:
            cases += cases_of(_subject(problem, menu, random.randrange(len(menu))), target.sm_count, random)
        pairs.append(Pair(dtype, tile, warp_tile, range(start, len(cases)), refusal))

    trial = [case for subject in trial_subjects(target) for case in cases_of(subject, target.sm_count, random)]
    cases += trial

    if count is None:
        for subject in _every_subject(target):
            cases += cases_of(subject, target.sm_count, random)
    else:
        count += len(trial)
        while len(cases) < count:
            cases += cases_of(_random_subject(target, random), target.sm_count, random)[: count - len(cases)]
    return Sample(cases, pairs)


def _aligned(dtype: str, tf32: bool) -> Problem:
    full = FULL_ALIGNMENT
    return Problem(full, full, full, dtype, tf32=tf32, align_a=full, align_b=full, align_out=full)


def _subject(problem: Problem, menu: Menu, index: int) -> Subject:
    return Subject(problem, menu.config(index), menu.subset([index]).smallest_cluster)


def _families(problem: Problem, target: Target) -> list[Family]:
    """The gated one too, whatever its verdict so far."""
    return [family for family in FAMILIES.values() if not family.refusal(problem.traits, target)]


def _every_subject(target: Target) -> Iterator[Subject]:
    for dtype, tf32 in _INPUTS:
        problem = _aligned(dtype, tf32)
        for family in _families(problem, target):
            menu = menu_of(family, problem.traits, target, Config())
            yield from (_subject(problem, menu, index) for index in range(len(menu)))


def _random_subject(target: Target, random: Random) -> Subject:
    for _ in range(_MOST_DRAWS):
        problem = _random_problem(random)
        if families := _families(problem, target):
            family = random.choice((families[0], *families))  # the preferred one is what most calls get
            menu = _random_menu(family, problem, target, random)
            dynamic = random.choice(("m", "m", "k", "")) if random.random() < 0.2 else "mnk"
            return _subject(problem, menu, random.randrange(len(menu)))._replace(dynamic=dynamic)
    raise UnsupportedError(f"no kernel family runs on {target}, so there is nothing to test")


def _random_problem(random: Random) -> Problem:
    dtype, tf32 = random.choice(_INPUTS)
    out_dtype = random.choice((RESULT_DTYPES[dtype][0], random.choice(RESULT_DTYPES[dtype])))
    terms = (out_dtype, random.choice(TERM_DTYPES[epilogue_dtype(out_dtype)]))

    def alignment(of: str, chance_of_full: float) -> int:
        size = DTYPES[of].bytes
        less = random.choice((size, random.choice([each for each in (1, 2, 4, 8) if each >= size])))
        return FULL_ALIGNMENT if random.random() < chance_of_full else less

    is_fp8, scalings = dtype in FP8, ("tensor", "row") if epilogue_dtype(out_dtype) == "fp32" else ()
    scaling = random.choice((None, *scalings, "block", "block") if is_fp8 else (*[None] * 8, *scalings))
    problem = replace(
        _aligned(dtype, tf32),
        b_dtype=random.choice(FP8) if is_fp8 else None,
        scaling=scaling,
        fast_accumulation=is_fp8 and scaling != "block" and random.random() < 0.3,
        grouping=random.choice(GROUPINGS) if random.random() < 0.35 else None,
        out_dtype=out_dtype,
        layout_a=random.choice(LAYOUTS),
        layout_b=random.choice(LAYOUTS),
        layout_out=random.choice(LAYOUTS),
        align_a=alignment(dtype, 0.75),
        align_b=alignment(dtype, 0.75),
        align_out=alignment(out_dtype, 0.5),
        c_dtype=random.choice((None, None, *terms)),
        bias_dtype=random.choice((None, None, *terms)),
        activation=random.choice((None, None, "relu")),  # the others have no exact reference
    )
    if is_fp8 and (scaling == "block" or random.random() < 0.5):  # the only operands that wgmma takes
        return replace(problem, layout_a="row", layout_b="col", align_a=FULL_ALIGNMENT, align_b=FULL_ALIGNMENT)
    return problem


def _random_menu(family: Family, problem: Problem, target: Target, random: Random) -> Menu:
    """The family's menu or, more often, what it makes of one of its tiles with something else forced."""
    menu = menu_of(family, problem.traits, target, Config())
    if random.random() < 0.3:
        return menu
    base = menu.config(random.randrange(len(menu)))
    assert base.tile
    assert base.warp_tile
    shapes = Config(kernel=base.kernel, tile=base.tile, warp_tile=base.warp_tile, swap_ab=base.swap_ab)
    (tile_m, tile_n, tile_k), (warp_m, warp_n, warp_k) = base.tile, base.warp_tile
    slices = (
        replace(shapes, tile=(tile_m, tile_n, 2 * tile_k)),
        replace(shapes, warp_tile=(warp_m, warp_n, max(1, warp_k // 2))),
    )
    forced = [
        replace(shapes, split_k=random.choice((2, 3, 4, 7))),
        replace(shapes, stream_k=True),
        replace(shapes, stages=random.choice((2, 3, 5))),
        random.choice(slices),
        replace(random.choice(slices), split_k=random.choice((2, 3))),
    ]
    for wanted in random.sample(forced, 3):
        with contextlib.suppress(ConfigError):
            return menu_of(family, problem.traits, target, wanted)
    return menu

"""A spread of configs that take every path through the templates, and the kernels that the planner makes."""

import random
from dataclasses import replace
from itertools import islice

import pytest

from jitgemm import Config, ConfigError, Problem, Program
from jitgemm.kernels.wgmma.candidates import legal_layouts
from jitgemm.planning.resolve import kernels_for, resolve
from jitgemm.selftest.cases import cases_of
from jitgemm.selftest.sample import _random_subjects
from jitgemm.spec.options import Options
from jitgemm.spec.target import parse_target

SPREAD = {
    "wide": Config(tile=(128, 256, 64), cluster=(2, 1), split_k=1, swap_ab=False),
    "2x2": Config(tile=(128, 128, 64), cluster=(2, 2), split_k=1, swap_ab=False),
    "1x2-swapped": Config(tile=(208, 128, 64), cluster=(1, 2), split_k=1, swap_ab=True),
    "three-warpgroups": Config(tile=(200, 192, 64), cluster=(1, 1), split_k=1, swap_ab=True),
    "two-blocks": Config(tile=(176, 256, 64), cluster=(2, 1), split_k=1, swap_ab=True),
    "two-boxes": Config(tile=(32, 384, 64), cluster=(1, 1), split_k=1, swap_ab=True),
    "side-by-side": Config(tile=(64, 256, 64), warp_tile=(64, 128, 64), cluster=(1, 1), split_k=1, swap_ab=False),
    "narrow": Config(tile=(64, 24, 64), cluster=(1, 1), split_k=1, swap_ab=False, stages=2),
    "decode": Config(tile=(8, 64, 128), cluster=(1, 1), split_k=1, swap_ab=True),
    "one-owner": Config(tile=(8, 64, 64), cluster=(1, 1), split_k=8, swap_ab=True),
    "some-owners": Config(tile=(32, 128, 64), cluster=(1, 1), split_k=3, swap_ab=True),
    "split-and-multicast": Config(tile=(128, 128, 64), cluster=(2, 1), split_k=4, swap_ab=False),
}

# Their accumulators leave room to hold only some of a gated result's chunks.
CROWDED = {
    f"{tile[0]}x{tile[1]}": Config(tile=tile, warp_tile=warp_tile, cluster=(1, 2), split_k=1, swap_ab=swap_ab)
    for tile, warp_tile, swap_ab in (
        ((144, 256, 64), (144, 128, 64), True),
        ((160, 256, 64), (160, 128, 64), True),
        ((192, 192, 64), (192, 64, 64), True),
        ((256, 160, 64), (128, 160, 64), False),
    )
}

_NARROWS = {"elastic": True, "split_k": 1, "cluster": (1, 1)}
ELASTIC = {
    name: Config(tile=tile, warp_tile=warp_tile, swap_ab=swap_ab, **_NARROWS | more)
    for name, tile, warp_tile, swap_ab, more in (
        ("swapped", (256, 128, 64), (256, 64, 64), True, {"cluster": (1, 2)}),
        ("unswapped", (128, 256, 64), (64, 256, 64), False, {"cluster": (1, 2)}),
        ("sliced", (128, 192, 64), (64, 192, 64), False, {"cluster": (2, 1)}),
        ("two-blocks", (160, 256, 64), (160, 128, 64), True, {"cluster": (2, 1)}),
        ("three-warpgroups", (144, 192, 64), (144, 64, 64), True, {}),
        ("four-sharers", (96, 128, 64), (96, 64, 64), True, {"cluster": (4, 1)}),
        ("four-slices", (64, 128, 64), (64, 128, 64), False, {"cluster": (4, 1)}),
        ("split", (128, 128, 64), (128, 64, 64), True, {"split_k": 2}),
        ("split-unswapped", (128, 96, 64), (64, 96, 64), False, {"split_k": 3}),
    )
}


def sample(seed, gated=False):
    """A seeded problem, with ragged sizes, and a config that the rules accept for it."""
    rng = random.Random(seed)
    dtypes = ["bf16", "fp16", "fp32"]
    problem = Problem(
        *(rng.choice([rng.randint(2, 40), rng.randint(41, 700), 8 * rng.randint(1, 90)]) for _ in range(3)),
        rng.choice(dtypes[:2]),
        out_dtype=rng.choice(dtypes),
        layout_a=rng.choice(["row", "row", "col"]),
        layout_b=rng.choice(["col", "col", "row"]),
        layout_out=rng.choice(["row", "col"]),
        batch=rng.choice([1, 1, 3]),
        c_dtype=rng.choice([None, None, None, *dtypes]),
        bias_dtype=rng.choice([None, None, None, *dtypes]),
        activation=rng.choice([None, "relu"]),
        align_a=16,
        align_b=16,
        align_out=rng.choice([16, 16, 16, 4]),
    )
    if gated:
        problem = replace(problem, n=-(-problem.n // 16) * 16, layout_b="col", activation="swiglu")
    while True:
        swap_ab, depth = rng.random() < 0.5, rng.choice([64, 64, 64, 128, 192, 256])
        row_groups, column_groups = rng.choice([(1, 1), (2, 1), (2, 1), (3, 1), (1, 2), (1, 3)])
        part = (64 * rng.choice([1, 1, 1, 2, 2, 3]), rng.choice([8 * rng.randint(1, 32), 64 * rng.randint(1, 4)]))
        whole = (part[0] * row_groups, part[1] * column_groups)
        step = -1 if swap_ab else 1
        config = Config(
            tile=(*whole[::step], depth),
            warp_tile=(*part[::step], depth),
            cluster=rng.choice([(1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 3)]),
            split_k=rng.choice([1, 1, 1, 1, 2, 2, 3, 4, 5, 8]),
            stages=rng.choice([None, None, 2, 3]),
            swap_ab=swap_ab,
        )
        try:
            return problem, legal_layouts(problem.traits, config)[0].config
        except ConfigError:
            continue


def elastic_cases(seed, target):
    """The self-test's cases for a seeded elastic kernel, with any dtypes, layouts, groups, scales and epilogue."""
    subjects = _random_subjects(target, rng := random.Random(seed))
    subject = next(each for each in islice(subjects, seed % 24, None) if each.config.elastic)
    return cases_of(subject, target.sm_count, rng)


def sampled(cases, quick):
    """Parameters that are all lengthy but for those in `quick`. A dict's are named by their keys."""
    named = cases if isinstance(cases, dict) else {case: case for case in cases}
    assert set(quick) <= set(named)
    return [
        pytest.param(
            *(case if type(case) is tuple else [case]),
            id="-".join(map(str, name)) if type(name) is tuple else str(name),
            marks=() if name in quick else pytest.mark.lengthy,
        )
        for name, case in named.items()
    ]


def launches_for(problem, target="h100", **options):
    return resolve(problem, parse_target(target), Options(**options))


def kernel_for(problem, target="h100", **options):
    return launches_for(problem, target, **options)[0].kernel


def kernel_set(problem, target="h100", **options):
    """Every kernel that may serve the problem's weight."""
    return kernels_for(problem, parse_target(target), Options(**options)).kernels


def flawless(kernel):
    """Its cubin, from the real compiler, which must have found nothing that makes it slow."""
    compiled = kernel.build.compile()
    assert compiled.flaws == ()
    assert compiled.registers > 0
    return compiled.code


def constants_of(kernel):
    """As dicts and lists, which a test may change."""
    return Program("{}", "k", constants=kernel.constants).build_for(kernel.arch).constants

"""Which kernels the self-test covers. A pure function of the seed and the target."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from random import Random
from typing import NamedTuple

from jitgemm.errors import ConfigError, UnsupportedError
from jitgemm.kernels import families_for
from jitgemm.kernels.family import Family, SearchSpace
from jitgemm.planning.families import able_families, can_complete, search_space_of
from jitgemm.selftest.cases import Case, Subject, aligned_problem, case_of, cases_of
from jitgemm.selftest.layer_cases import LayerCase, layer_cases
from jitgemm.selftest.trial import trial_cases, trial_subjects
from jitgemm.spec.config import Config, Triple
from jitgemm.spec.epilogues import EPILOGUES, epilogue_of, is_gated
from jitgemm.spec.formats import DTYPES, FORMATS, FP8, TERM_DTYPES, epilogue_dtype
from jitgemm.spec.operand_kinds import KINDS
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.packing import ACTIVATIONS, PACKED_FORMATS, PANEL_ROWS, WHOLE_ROW
from jitgemm.spec.problem import Problem, geometry_fields
from jitgemm.spec.rows import GROUPINGS
from jitgemm.spec.target import Target
from jitgemm.spec.traits import GATE_RUN, LAYOUTS
from jitgemm.spec.window import Window

# Each dtype of a and b, with tf32 or without.
_INPUTS = (*((dtype, False) for dtype in FORMATS), ("fp32", True))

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

# The first few are also asked about for this layer, which has few channels.
_FRAME, _FILTERS = (1, 540, 960, 16), (16, 3, 3, 16)
_CONVOLVED_PAIRS = _PAIRS[:4]
_WIDE_LAYER = Problem.conv2d((1, 8, 8, 64), (72, 3, 3, 64), "fp16", padding=1)
_CONVOLUTIONS_SHARE = 0.2

# Elastic configs are few in a search space, but they serve most large problems.
_ELASTIC_SHARE = 0.4

_MOST_DRAWS = 1000

# These have every kind of operand.
_OPERANDS = "limit, columns, rows, elements, groups"
_WITH_OPERANDS = (
    f"plain(y, {_OPERANDS}): where(y > rows, limit * tanh(y / limit), y * columns) + elements * groups",
    f"interleaved(gate, up, {_OPERANDS}): clamp(gate, -limit, limit) * (up + columns) - rows * elements + groups",
)


class Pair(NamedTuple):
    dtype: str
    tile: Triple
    warp_tile: Triple
    cases: range  # their numbers in the sample
    refusal: str | None
    convolves: bool = False


class Sample(NamedTuple):
    cases: list[Case | LayerCase]
    pairs: list[Pair]


def sample(target: Target, seed: int, count: int | None) -> Sample:
    """The fixed cases, then random ones up to `count` in all, or with None those of every config in a search space.

    Between them, and uncounted, come those of the target's trial. A case keeps its number whatever the count.
    """
    random, sms = Random(seed), target.sm_count
    cases: list[Case | LayerCase] = []
    pairs = []
    layer = Problem.conv2d(_FRAME, _FILTERS, "fp16", padding=1)
    for problem, kernel, tile, warp_tile in (
        *((aligned_problem(dtype, False), _PAIRS_FAMILY, tile, part) for dtype, tile, part in _PAIRS),
        *((layer, "patch", tile, part) for _, tile, part in _CONVOLVED_PAIRS),
    ):
        start, refusal, wanted = len(cases), None, Config(kernel=kernel, tile=tile, warp_tile=warp_tile)
        try:
            (family,) = able_families(problem.traits, target, wanted)
            space = search_space_of(family, problem.traits, target, wanted)
        except (ConfigError, UnsupportedError) as error:
            refusal = str(error)
        else:
            subject = _subject(problem, space, random.randrange(len(space)))
            cases += [case_of(subject, layer, sms, random)] if problem is layer else cases_of(subject, sms, random)
        pairs.append(Pair(problem.dtype, tile, warp_tile, range(start, len(cases)), refusal, problem is layer))

    cases += _wide_layer_cases(target, random)
    cases += layer_cases(target, Random(seed))
    trial = [case for subject in trial_subjects(target) for case in trial_cases(subject, sms, random)]
    cases += trial

    if count is None:
        of_epilogues = [_random_subject(target, name, random) for name in _activations()]
        packed = [_packed_subject(target, name, random) for name in PACKED_FORMATS]
        for subject in (*_every_subject(target), *of_epilogues, *packed):
            cases += cases_of(subject, sms, random)
    else:
        count += len(trial)
        subjects = _random_subjects(target, random)
        while len(cases) < count:
            cases += cases_of(next(subjects), sms, random)[: count - len(cases)]
    return Sample(cases, pairs)


def _activations() -> tuple[str, ...]:
    return *EPILOGUES, *_WITH_OPERANDS


def _random_subjects(target: Target, random: Random) -> Iterator[Subject]:
    """Activations and packed formats come in turn, so that none is missed."""
    formats = cycle(PACKED_FORMATS)
    for turn, activation in enumerate(cycle(_activations())):
        yield _random_subject(target, activation, random)
        yield _packed_subject(target, next(formats), random) if turn % 2 else _random_subject(target, None, random)


def _wide_layer_cases(target: Target, random: Random) -> Iterator[Case]:
    """Few random convolutions are wide enough for the family that takes most real ones."""
    for family in _families(_WIDE_LAYER, target)[:1]:
        space = search_space_of(family, _WIDE_LAYER.traits, target, Config())
        yield from cases_of(_subject(_WIDE_LAYER, space, random.randrange(len(space))), target.sm_count, random)


def _subject(problem: Problem, space: SearchSpace, index: int) -> Subject:
    return Subject(
        problem, space.config(index), space.subset([index]).smallest_cluster, "m" if problem.window else "mnk"
    )


def _families(problem: Problem, target: Target) -> list[Family]:
    """Also one that has not passed the self-test so far."""
    able = [family for family in families_for(problem.traits).values() if not family.refusal(problem.traits, target)]
    return [family for family in able if can_complete(family, problem.traits, target, Config())]


def _every_subject(target: Target) -> Iterator[Subject]:
    layers = (_WIDE_LAYER, replace(_WIDE_LAYER, k=27))
    for problem in (*(aligned_problem(dtype, tf32) for dtype, tf32 in _INPUTS), *layers):
        for family in _families(problem, target):
            space = search_space_of(family, problem.traits, target, Config())
            yield from (_subject(problem, space, index) for index in range(len(space)))


def _random_subject(target: Target, activation: str | None, random: Random) -> Subject:
    for _ in range(_MOST_DRAWS):
        problem = (_random_convolution if random.random() < _CONVOLUTIONS_SHARE else _random_gemm)(activation, random)
        if families := _families(problem, target):
            return _subject_among(families, problem, target, random)
    raise UnsupportedError(f"no kernel family runs on {target}, so there is nothing to test")


def _subject_among(families: list[Family], problem: Problem, target: Target, random: Random) -> Subject:
    family = random.choice((families[0], *families))  # the preferred one is what most calls get
    space = _random_space(family, problem, target, random)
    dynamic = random.choice(("m", "m", "k", "")) if random.random() < 0.2 else "mnk"
    subject = _subject(problem, space, random.randrange(len(space)))
    return subject if problem.window else subject._replace(dynamic=dynamic)


def _packed_subject(target: Target, format: str, random: Random) -> Subject:
    activation = random.choice((None, random.choice(_activations())))
    problem = _random_gemm(activation, random, [(dtype, False) for dtype in ACTIVATIONS])
    problem = replace(
        problem,
        n=4 * PANEL_ROWS + random.choice((0, 0, 0, GATE_RUN, 2 * GATE_RUN)) * is_gated(activation),
        layout_a=random.choice(("row", problem.layout_a)),
        layout_b="col",
        grouping=None if problem.grouping == "k" else problem.grouping,
        b_format=format,
        group_size=None if PACKED_FORMATS[format].has_fixed_group else random.choice((128, 128, 48, 64, WHOLE_ROW)),
    )
    if families := _families(problem, target):
        return _subject_among(families, problem, target, random)
    # What no family decodes is unpacked first, and the config is then a plain kernel's.
    return _subject_among(_families(problem.unpacked, target), problem.unpacked, target, random)._replace(
        problem=problem
    )


def _operands(activation: str | None, dtypes: Sequence[str], random: Random) -> str:
    """An array is named after its kind."""
    names = epilogue_of(activation).operands if activation else ()
    return ",".join(f"{name}={name[:-1]}:{random.choice(dtypes)}" for name in names if name[:-1] in KINDS)


def _random_convolution(activation: str | None, random: Random) -> Problem:
    def both(*choices: int) -> tuple[int, int]:
        return random.choice(choices), random.choice(choices)

    dtype = random.choice([name for name, format in FORMATS.items() if format.convolves])
    channels = random.choice((1, 3, 6, 8, 16, 20, 32, 64, 64, 72, 128))
    window = Window(channels, both(1, 2, 3, 3, 5), both(1, 1, 2, 3), both(0, 1, 1, 3), both(1, 1, 1, 2))
    return Problem(
        1,
        random.choice((3, 16, 24, 64, 72, 136)) * (1 + is_gated(activation)),
        window.taps * channels,
        dtype,
        tf32=random.random() < 0.8,
        out_dtype=random.choice((dtype, *FORMATS[dtype].results)),
        bias_dtype=random.choice((None, dtype)),
        c_dtype=random.choice((None, None, dtype)),
        activation=activation,
        operands=_operands(activation, (dtype, "fp32"), random),
        **geometry_fields(window, window.span),
    )


def _random_gemm(activation: str | None, random: Random, inputs: Sequence[tuple[str, bool]] = _INPUTS) -> Problem:
    dtype, tf32 = random.choice(inputs)
    is_exact = not activation or epilogue_of(activation).is_exact
    results = [each for each in FORMATS[dtype].results if is_exact or not DTYPES[each].is_integer]
    out_dtype = random.choice((results[0], random.choice(results)))
    terms = (out_dtype, random.choice(TERM_DTYPES[epilogue_dtype(out_dtype)]))

    def alignment(of: str, chance_of_full: float) -> int:
        size = DTYPES[of].bytes
        less = random.choice((size, random.choice([each for each in (1, 2, 4, 8) if each >= size])))
        return FULL_ALIGNMENT if random.random() < chance_of_full else less

    is_fp8, scalings = dtype in FP8, FORMATS[dtype].scalings if epilogue_dtype(out_dtype) == "fp32" else ()
    scaling = random.choice((None, *scalings, "block") if is_fp8 else (*[None] * 8, *scalings))
    problem = replace(
        aligned_problem(dtype, tf32),
        n=4 * GATE_RUN + random.choice((0, 0, GATE_RUN)) * is_gated(activation),  # halves of whole runs, or not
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
        activation=activation,
        operands=_operands(activation, terms, random),
    )
    if is_fp8 and (scaling == "block" or random.random() < 0.5):  # the only operands that wgmma takes
        return replace(problem, layout_a="row", layout_b="col", align_a=FULL_ALIGNMENT, align_b=FULL_ALIGNMENT)
    return problem


def _random_space(family: Family, problem: Problem, target: Target, random: Random) -> SearchSpace:
    """The family's search space or, more often, what it makes of one of its tiles with something else forced."""
    space = search_space_of(family, problem.traits, target, Config())
    if space.elastic.any() and random.random() < _ELASTIC_SHARE:
        space = space.subset(space.elastic.nonzero()[0].tolist())
    if random.random() < 0.3:
        return space
    base = space.config(random.randrange(len(space)))
    assert base.tile
    assert base.warp_tile
    shapes = Config(
        kernel=base.kernel, tile=base.tile, warp_tile=base.warp_tile, swap_ab=base.swap_ab, elastic=base.elastic
    )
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
            return search_space_of(family, problem.traits, target, wanted)
    return space

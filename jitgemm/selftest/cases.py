"""The calls that the self-test makes to one kernel: sizes, strides and the launch's other arguments."""

from dataclasses import replace
from random import Random
from typing import NamedTuple

from jitgemm.spec.basics import ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.formats import DTYPES, scale_shapes
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.problem import LAYOUTS, Problem
from jitgemm.spec.rows import ROW_LAYOUTS

CASES_PER_KERNEL = 8

# In any one operand, since the reference is computed on the host.
_MOST_ELEMENTS = 200_000


class Subject(NamedTuple):
    """A kernel to test. The problem gives its traits and no sizes."""

    problem: Problem
    config: Config
    fewest_sms: int
    dynamic: str = "mnk"


class Placement(NamedTuple):
    """Where an operand lies, in elements: after an address aligned to 16 bytes, and along (batch, row, column)."""

    offset: int
    strides: tuple[int, int, int]


class Case(NamedTuple):
    problem: Problem
    config: Config
    dynamic: str
    sm_count: int | None
    alpha: float
    beta: float
    a: Placement
    b: Placement
    out: Placement
    c: Placement | None  # None if there is no c, or if it is `out` itself
    seed: int  # of the values
    scales: tuple[Placement, Placement] | None = None
    groups: tuple[int, ...] = ()


def aligned_problem(dtype: str = "bf16", tf32: bool = False) -> Problem:
    full = FULL_ALIGNMENT
    return Problem(full, full, full, dtype, tf32=tf32, align_a=full, align_b=full, align_out=full)


def cases_of(subject: Subject, sm_count: int, random: Random) -> list[Case]:
    # The first is the largest, so that the sizes that are compiled in span several tiles.
    first = _sized(subject, random, large=True)
    fixed = {letter: getattr(first, letter) for letter in "mnk" if letter not in subject.dynamic}
    others = [replace(_sized(subject, random, large=False), **fixed) for _ in range(CASES_PER_KERNEL - 1)]
    return [case_of(subject, problem, sm_count, random) for problem in (first, *others)]


def _sized(subject: Subject, random: Random, large: bool) -> Problem:
    assert subject.config.tile
    tile_m, tile_n, tile_k = subject.config.tile

    def extent(tile: int, most_tiles: int) -> int:
        ragged = random.randint(tile * most_tiles // 2 + 1, tile * most_tiles)
        if large:
            return ragged
        whole = tile * random.randint(1, most_tiles)
        return random.choice((1, random.randint(1, tile), whole, whole + random.choice((-1, 1)), ragged, ragged)) or 1

    # K goes round any ring of stages, and is long enough for stream-K to share out.
    m, n, k = extent(tile_m, 3), extent(tile_n, 3), extent(tile_k, 20 if large else random.choice((4, 20)))
    batch = 1 if large else random.choice((1, 1, 2, 3))
    if subject.problem.grouping:
        batch = random.choice((1, 3, 5, 5, 35)) if subject.dynamic == "mnk" else 3
    while batch * m * n > _MOST_ELEMENTS:
        m, n = (m * 3 // 4, n) if m > n else (m, n * 3 // 4)
    k = min(k, 2 * _MOST_ELEMENTS // (batch * max(m, n)))

    # The output is only as aligned as the ends of its lines are.
    traits = subject.problem.traits
    unit = traits.align_out // DTYPES[traits.out_dtype].bytes
    m, n = (m, ceil_div(n, unit) * unit) if traits.layout_out == "row" else (ceil_div(m, unit) * unit, n)
    return replace(subject.problem, m=m, n=n, k=k, batch=batch)


def case_of(subject: Subject, problem: Problem, sm_count: int, random: Random) -> Case:
    traits, batch, m, n, k = problem.traits, problem.batch, problem.m, problem.n, problem.k
    c = None
    if traits.c_dtype and (traits.c_dtype != traits.out_dtype or random.random() < 0.6):
        alignment = random.choice((FULL_ALIGNMENT, DTYPES[traits.c_dtype].bytes))
        c = _placed((batch, m, n), traits.c_dtype, random.choice(LAYOUTS), alignment, random)
        c = _broadcast(_broadcast(c, 0, 0.25, random), random.choice((1, 2)), 0.2, random)
    # A few SMs make each CTA walk several tiles, even of so small a problem.
    cap = random.choice((None, None, subject.fewest_sms, random.randint(2, 7), random.randint(1, sm_count)))
    scales = (1.0, 1.0, 2.0, -1.0, -3.0) + ((0.5,) if traits.out_dtype != "int32" else ())
    return Case(
        problem,
        replace(subject.config, swizzle=random.choice((None, None, 1, 2, 3, 8))),
        subject.dynamic,
        cap and max(cap, subject.fewest_sms),
        random.choice(scales),
        random.choice((0.0, *scales)),
        _broadcast(_placed((batch, m, k), traits.dtype, traits.layout_a, traits.align_a, random), 0, 0.25, random),
        _broadcast(_placed((batch, k, n), traits.dtype, traits.layout_b, traits.align_b, random), 0, 0.25, random),
        _placed((batch, m, n), traits.out_dtype, traits.layout_out, traits.align_out, random),
        c,
        random.getrandbits(32),
        _scales(problem, random),
        _groups(problem, random),
    )


def _scales(problem: Problem, random: Random) -> tuple[Placement, Placement] | None:
    if not problem.scaling:
        return None
    of_a, of_b = (
        _broadcast(_placed((problem.batch, rows, columns), "fp32", random.choice(LAYOUTS), 4, random), 0, 0.25, random)
        for rows, columns in scale_shapes(problem.scaling, (problem.m,), problem.n, problem.k)
    )
    return of_a, of_b


def _groups(problem: Problem, random: Random) -> tuple[int, ...]:
    """Uneven, often with empty groups, and now and then with an entry that is out of range."""
    if not problem.grouping:
        return ()
    if problem.grouping == "indices":
        indices, block = (
            list[int](),
            random.choice((1, ROW_LAYOUTS["indices"].alignments[0], ROW_LAYOUTS["indices"].alignments[0])),
        )
        while len(indices) < problem.m:
            indices += [random.randint(-1, problem.batch)] * block * random.choice((1, 3, 16))
        return tuple(indices[: problem.m])
    most = problem.k if problem.grouping == "k" else problem.m
    entries = [random.choice((0, most, *(random.randint(0, most) for _ in range(4)))) for _ in range(problem.batch)]
    if problem.grouping != "counts":
        entries.sort()
    if random.random() < 0.2:
        entries[random.randrange(problem.batch)] = random.choice((-1, most + 1, 2**31 - 1, -(2**31)))
    return tuple(entries)


def _placed(shape: tuple[int, int, int], dtype: str, layout: str, alignment: int, random: Random) -> Placement:
    """Lines at multiples of `alignment` bytes and, where that is below the full one, mostly at odd multiples."""
    batch, rows, columns = shape
    lines, length = (rows, columns) if layout == "row" else (columns, rows)
    unit = alignment // DTYPES[dtype].bytes
    step = 2 if unit == 1 and random.random() < 0.15 else 1  # the least alignment stands for any strides
    units = ceil_div(length * step, unit) + random.choice((0, 0, 1, 3))
    offset = 0
    if alignment < FULL_ALIGNMENT:
        odd_stride, odd_address = random.choice(((1, 0), (0, 1), (1, 1)))
        units, offset = units | odd_stride, unit * odd_address
    line = units * unit
    if random.random() < 0.25:  # the batch's matrices interleaved, line by line
        batch_stride, line = line, line * batch
    else:
        batch_stride = line * lines + unit * random.choice((0, 1, 5))
    return Placement(offset, (batch_stride, line, step) if layout == "row" else (batch_stride, step, line))


def _broadcast(placement: Placement, axis: int, chance: float, random: Random) -> Placement:
    if random.random() >= chance:
        return placement
    batch, row, column = (0 if index == axis else stride for index, stride in enumerate(placement.strides))
    return placement._replace(strides=(batch, row, column))

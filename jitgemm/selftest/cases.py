"""The calls that the self-test makes to one kernel: sizes, strides and the launch's other arguments."""

from dataclasses import replace
from math import log2, prod
from random import Random
from typing import NamedTuple

from jitgemm.spec.basics import ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.formats import DTYPES, Shape
from jitgemm.spec.operands import FULL_ALIGNMENT, OPERANDS, SLOTS
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.traits import LAYOUTS

CASES_PER_KERNEL = 8

# In any one operand, and in a convolution, since the reference is computed on the host.
_MOST_ELEMENTS = 200_000
_MOST_PRODUCTS = 20_000_000

_PRODUCT_DEVIATION = 4  # of two exact values


class Subject(NamedTuple):
    """A kernel to test. The problem gives its traits and no sizes."""

    problem: Problem
    config: Config
    fewest_sms: int
    dynamic: str = "mnk"


class Placement(NamedTuple):
    """Where an operand lies, in elements: after an address aligned to 16 bytes, and along each of its axes."""

    offset: int
    strides: Shape  # an operand that has no batch leaves the first out


class Case(NamedTuple):
    problem: Problem
    config: Config
    dynamic: str
    sm_count: int | None
    alpha: float
    beta: float
    seed: int  # of the values
    groups: tuple[int, ...]
    a: Placement
    b: Placement
    out: Placement
    c: Placement | None = None  # None if there is no c, or if it is `out` itself
    scale_a: Placement | None = None
    scale_b: Placement | None = None
    operands: tuple[Placement | None, ...] = ()  # the epilogue's, with None for a number

    @property
    def options(self) -> Options:
        return Options(config=self.config, sm_count=self.sm_count, dynamic=self.dynamic)


def aligned_problem(dtype: str = "bf16", tf32: bool = False) -> Problem:
    full = FULL_ALIGNMENT
    return Problem(full, full, full, dtype, tf32=tf32, align_a=full, align_b=full, align_out=full)


def cases_of(subject: Subject, sm_count: int, random: Random) -> list[Case]:
    if subject.problem.window:
        return [
            case_of(subject, _on_images(subject.problem, random), sm_count, random) for _ in range(CASES_PER_KERNEL)
        ]
    # The first is the largest, so that the sizes that are compiled in span several tiles.
    first = _sized(subject, random, large=True)
    fixed = {letter: getattr(first, letter) for letter in "mnk" if letter not in subject.dynamic}
    others = [replace(_sized(subject, random, large=False), **fixed) for _ in range(CASES_PER_KERNEL - 1)]
    if _can_gather(subject):  # which takes any layout, and leaves the same kernel to multiply
        last = others.pop()
        others.append(
            replace(last, batch=1, act_order_k=last.k + random.choice((0, 16, 100)), layout_a=random.choice(LAYOUTS))
        )
    return [case_of(subject, problem, sm_count, random) for problem in (first, *others)]


def _can_gather(subject: Subject) -> bool:
    problem = subject.problem
    is_like_a_copy = (problem.layout_a, problem.align_a) == ("row", FULL_ALIGNMENT) and "k" in subject.dynamic
    return problem.b_format in ("int4", "int8") and is_like_a_copy and not problem.grouping


def _on_images(problem: Problem, random: Random) -> Problem:
    window = problem.convolution
    assert window
    while True:
        least = (max(1, span - 2 * padding) for span, padding in zip(window.span, window.padding, strict=True))
        height, width = (side + random.choice((0, random.randrange(8), random.randrange(48))) for side in least)
        m = random.randint(1, 3) * prod(window.results((height, width)))
        if m <= max(200, _MOST_PRODUCTS // (problem.n * problem.k)):
            return replace(problem, m=m, image=(height, width))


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
    traits, halves = subject.problem.traits, 1 + subject.problem.gated
    unit = traits.align_out // DTYPES[traits.out_dtype].bytes
    m_unit, n_unit = (1, halves * unit) if traits.layout_out == "row" else (unit, halves)
    problem = replace(subject.problem, m=m + -m % m_unit, n=n + -n % n_unit, k=k, batch=batch)
    while _gate_runs(problem) != _gate_runs(subject.problem):  # or it would be another kernel
        problem = replace(problem, n=problem.n + n_unit)
    return problem


def _gate_runs(problem: Problem) -> tuple[bool, int]:
    return problem.traits.whole_gate_runs, problem.traits.gate_skew


def case_of(subject: Subject, problem: Problem, sm_count: int, random: Random) -> Case:
    traits = problem.traits
    # A few SMs make each CTA walk several tiles, even of so small a problem.
    cap = random.choice((None, None, subject.fewest_sms, random.randint(2, 7), random.randint(1, sm_count)))
    factors = (1.0, 1.0, 2.0, -1.0, -3.0) + ((0.5,) if traits.out_dtype != "int32" else ())
    alpha = random.choice(factors)
    if traits.epilogue and not traits.epilogue.is_exact:
        alpha /= 2 ** round(log2(_PRODUCT_DEVIATION * problem.k**0.5))  # to where it bends, and still exact
    names = [name for name in OPERANDS if traits.dtype_of(name) and len(OPERANDS[name].axes) == 2 and name not in SLOTS]
    if traits.c_dtype == traits.out_dtype and not traits.gated and random.random() < 0.4:
        names.remove("c")
    place = _placed_images if problem.window else _placed
    return Case(
        problem,
        replace(subject.config, swizzle=random.choice((None, None, 1, 2, 3, 8))),
        subject.dynamic,
        cap and max(cap, subject.fewest_sms),
        alpha,
        random.choice((0.0, *factors)),
        random.getrandbits(32),
        _groups(problem, random),
        **{name: place(problem, name, random) for name in names},
        operands=tuple(kind and place(problem, slot, random) for slot, kind in problem.slots.items()),
    )


def _groups(problem: Problem, random: Random) -> tuple[int, ...]:
    """Uneven, often with empty groups, and now and then with an entry that is out of range."""
    if not problem.grouping:
        return ()
    if problem.grouping == "indices":
        indices: list[int] = []
        block = 1 if random.random() < 1 / 3 else problem.rows.alignments[0]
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


def _placed(problem: Problem, name: str, random: Random) -> Placement:
    """Lines at multiples of the alignment and, where that is below the full one, mostly at odd multiples."""
    traits, (batch, rows, columns) = problem.traits, (1, *problem.shape_of(name))[-3:]
    size = DTYPES[str(traits.dtype_of(name))].bytes
    # What the kernel does not compile in may change from call to call.
    layout = getattr(traits, f"layout_{name}", None) or random.choice(LAYOUTS)
    alignment = getattr(traits, f"align_{name}", None) or random.choice((FULL_ALIGNMENT, size))
    lines, length = (rows, columns) if layout == "row" else (columns, rows)
    unit = alignment // size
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
    strides = [batch_stride, line, step] if layout == "row" else [batch_stride, step, line]
    if name != "out" and random.random() < 0.25:
        strides[0] = 0
    if name in ("c", *SLOTS) and random.random() < 0.2:
        strides[random.choice((1, 2))] = 0
    return Placement(offset, tuple(strides))


def _placed_images(problem: Problem, name: str, random: Random) -> Placement:
    """Packed, but for gaps after the input's pixels and lines, each filter, and the result's pixels."""
    if len(problem.array_shape(name)) == 1:
        return Placement(0, (1,))
    gap = FULL_ALIGNMENT // DTYPES[str(problem.traits.dtype_of(name))].bytes
    strides, gaps_after = [1], {"a": (2, 3), "b": (1,)}.get(name, (3,))
    for axis in (3, 2, 1):
        length = strides[0] * problem.array_shape(name)[axis]
        strides.insert(0, length + random.choice((0, 0, gap)) * (axis in gaps_after))
    return Placement(0, tuple(strides))

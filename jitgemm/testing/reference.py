"""What a problem's result should be, computed in float64, and how far from that a kernel may be."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from jitgemm.spec.basics import cached_property
from jitgemm.spec.formats import FP8, SCALE_BLOCK, SCALINGS, epilogue_dtype
from jitgemm.spec.problem import Problem
from jitgemm.testing.groups import groups_of
from jitgemm.testing.intervals import as_number, through
from jitgemm.testing.quantised import magnitudes, quantised
from jitgemm.testing.values import Indices, Values, rounded

# An operand's values in one of its matrices, where some rows cross some columns.
Reader = Callable[[int, Indices, Indices], Values]
Multiply = Callable[[Values, Values], Values]

_K_AT_A_TIME = 8192
_ELEMENTS_AT_A_TIME = 1 << 18

# Relative errors that are allowed, each several times what is seen. Those of sums are for each root of their length.
_EPILOGUE_ERROR = {"int32": 0.0, "fp32": 2**-19, "fp64": 2**-48}
_SUM_ERROR = {"int8": 0.0, "fp32": 2**-21, "fp64": 2**-48} | dict.fromkeys(FP8, 2**-12)
_TENSOR_CORE_SUM_ERROR = 2**-17  # they truncate
_TF32_ERROR = 2**-8

# A quantised result is compared as its codes times its scales. Small ones are off by a share of their block's largest.
_CODE_ERROR, _LEAST_CODE, _LEAST_SCALED = 2**-4 + 2**-20, 2**-12, 1e-15


class Expected(NamedTuple):
    """The least and the greatest right value of some elements of `out`. They are equal where the result is exact."""

    places: tuple[Indices, ...]  # the matrices, the rows and the columns
    low: Values
    high: Values

    def wrong_in(self, found: Values, slack: float = 0) -> Values:
        """`slack` allows a further error, as a share of 1 + |result|. NaN is wrong unless any result is right."""
        found, low, high = found.reshape(self.low.shape), self.low, self.high
        if slack:
            low, high = low - slack * (1 + np.abs(low)), high + slack * (1 + np.abs(high))
        return np.asarray(~((low <= found) & (found <= high) | np.isneginf(low) & np.isposinf(high)))

    def fault_in(self, found: Values, slack: float = 0, unwritten: float | None = None) -> str | None:
        if not (is_wrong := self.wrong_in(found, slack)).any():
            return None
        wrong = np.nonzero(is_wrong)
        value, low, high = (each.reshape(is_wrong.shape)[wrong][0] for each in (found, self.low, self.high))
        matrices, rows, columns = (places[indices] for places, indices in zip(self.places, wrong, strict=True))
        return (
            f"{len(rows):,} of {found.size:,} elements are wrong, in rows {rows.min()} to {rows.max()} and columns "
            f"{columns.min()} to {columns.max()}: out[{matrices[0]}, {rows[0]}, {columns[0]}] "
            f"{'was not written' if value == unwritten else f'is {value}'}, and should be {low}"
        ) + (f" to {high}" if high > low else "")


class Reference:
    """Operands are readers, or arrays in the shapes that a call takes. A dimension of size 1 is broadcast.

    An epilogue's operands go by their slots, and may be numbers. A packed `b` is given as its unpacked values.
    `alignment` is that of the groups' first rows. `exact_sums`
    promises values whose sums lose nothing.
    """

    def __init__(
        self,
        problem: Problem,
        operands: Mapping[str, Values | Reader | float],
        *,
        alpha: float = 1,
        beta: float = 1,
        groups: Sequence[int] = (),
        alignment: int = 1,
        exact_sums: bool = False,
    ) -> None:
        self._problem, self._traits, self._alpha, self._beta = problem, problem.traits, alpha, beta
        self._numbers = {name: each for name, each in operands.items() if isinstance(each, int | float)}
        arrays = {name: each for name, each in operands.items() if not isinstance(each, int | float)}
        self._read = {name: each if callable(each) else _reader(name, each) for name, each in arrays.items()}
        self._exact_sums = exact_sums
        parts = groups_of(problem.grouping, groups, problem.batch, problem.m, problem.k, alignment)
        self.parts = [(group, rows, depth) for group, rows, depth in parts if rows.start < rows.stop]

    def whole(self, before: Values, multiply: Multiply = np.matmul) -> Expected:
        """Every element. `before` is what `out` held, which rows of no group must keep."""
        problem = self._problem
        before = before.reshape((1, *problem.shape_of("out"))[-3:])
        low, high, columns = before.copy(), before.copy(), np.arange(problem.out_columns)
        step = max(256, _ELEMENTS_AT_A_TIME // max(problem.n, problem.k))
        for group, rows, depth in self.parts:
            for start in range(rows.start, rows.stop, step):
                at = group % len(before), slice(start, end := min(start + step, rows.stop))
                low[at], high[at] = self._bounds(group, np.arange(start, end), columns, depth, multiply)
        return Expected(tuple(map(np.arange, before.shape)), low, high)

    def sample(self, most_parts: int, most_rows: int, most_columns: int) -> list[Expected]:
        """Some elements of some of the groups, or of the batch's matrices."""
        multiply = functools.partial(np.einsum, "ik,kj->ij")  # BLAS's threads would go on spinning through a race
        found, columns = [], _spread(self._problem.out_columns, most_columns)
        for index in _spread(len(self.parts), most_parts):
            group, owned, depth = self.parts[index]
            rows = owned.start + _spread(owned.stop - owned.start, most_rows)
            low, high = self._bounds(group, rows, columns, depth, multiply)
            matrix = 0 if self._problem.stacked else group
            found.append(Expected((np.array([matrix]), rows, columns), low[None], high[None]))
        return found

    def _bounds(
        self, group: int, rows: Indices, columns: Indices, depth: slice, multiply: Multiply
    ) -> tuple[Values, Values]:
        """A kernel may round a packed weight once to the activations' dtype, or not at all."""
        readers = [exact := self._read["b"]]
        if self._problem.b_format:
            readers.append(lambda *places: rounded(exact(*places), self._problem.dtype))
        lows, highs = zip(*(self._bounds_with(b, group, rows, columns, depth, multiply) for b in readers), strict=True)
        return functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)

    def _bounds_with(
        self, read_b: Reader, group: int, rows: Indices, columns: Indices, depth: slice, multiply: Multiply
    ) -> tuple[Values, Values]:
        """The one rule for tolerance: carry the errors of sums and functions through the epilogue, and then round."""
        problem, epilogue, out_dtype = self._problem, self._traits.epilogue, self._traits.out_dtype
        sources = columns
        if problem.gated:
            halves = (2 * columns, 2 * columns + 1) if problem.interleaved else (columns, columns + problem.out_columns)
            sources = np.concatenate(halves)
        low, typical, terms = self._sums(read_b, group, rows, sources, depth, multiply)
        high, own = low, _EPILOGUE_ERROR[arithmetic := epilogue_dtype(out_dtype)]
        if not self._exact_sums:  # the sum is rounded beside c, which the bias may then cancel
            shift = (own + self._sum_error) * (typical + np.abs(low)) + own * terms
            low, high = low - shift, high + shift
        if epilogue:
            parts = (np.hsplit(each, len(epilogue.sums)) for each in (low, high))
            inputs = dict(zip(epilogue.sums, zip(*parts, strict=True), strict=True))
            for slot in problem.slots:
                given = (
                    self._read[slot](group, rows, columns)
                    if slot in self._read
                    else as_number(self._numbers[slot], arithmetic)
                )
                inputs[slot] = (value := given.astype(np.float64)), value
            bounds = through(epilogue.expression, inputs, arithmetic, own, epilogue.coarse_tanh(out_dtype) is not None)
            low, high = (np.broadcast_to(each, (len(rows), len(columns))) for each in bounds)
        low, high = rounded(low, out_dtype), rounded(high, out_dtype)
        if not problem.quantize_out:
            return low, high
        least = _LEAST_CODE * magnitudes(np.stack([low, high])).max(initial=0) + _LEAST_SCALED
        return low - _CODE_ERROR * np.abs(low) - least, high + _CODE_ERROR * np.abs(high) + least

    @cached_property
    def _largest_in_a(self) -> Values:
        problem = self._problem
        parts = product(
            range(1 if problem.stacked else problem.batch), np.array_split(np.arange(problem.m), 1 + problem.m // 256)
        )
        largest = (magnitudes(self._read["a"](*part, np.arange(problem.k))).max(initial=0) for part in parts)
        return np.array(max(largest))

    def _quantised_a(self, group: int, rows: Indices) -> Values:
        """Whole rows, as `quantize_a` leaves them."""
        problem, scaling = self._problem, str(self._problem.scaling)
        a = self._read["a"](group, rows, ks := np.arange(problem.k))
        span = SCALINGS[scaling].k or problem.k
        by_span = np.maximum.reduceat(magnitudes(a), ks[::span], axis=1)[:, ks // span]
        largest = self._largest_in_a if scaling == "tensor" else by_span
        codes, scales = quantised(a, largest, scaling, problem.multiplied.dtype)
        return np.asarray(codes.astype(np.float64) * scales)

    @property
    def _sum_error(self) -> float:
        traits = self._problem.multiplied.traits
        length = SCALE_BLOCK if traits.promotes else max(SCALE_BLOCK, self._problem.k)
        per_root = _SUM_ERROR.get("tf32" if traits.tf32 else traits.dtype, _TENSOR_CORE_SUM_ERROR)
        return per_root * math.sqrt(length) + _TF32_ERROR * traits.tf32

    def _sums(
        self, read_b: Reader, group: int, rows: Indices, columns: Indices, depth: slice, multiply: Multiply
    ) -> tuple[Values, Values | float, Values | float]:
        """What goes into the activation, how large the sums would be if nothing cancelled, and how large c and bias."""
        read, sums = self._read, np.zeros((len(rows), len(columns)))
        squares: Values | float = 0.0
        for start in range(depth.start, depth.stop, _K_AT_A_TIME):
            ks = np.arange(start, min(depth.stop, start + _K_AT_A_TIME))
            a = (self._windows(rows, ks) if self._traits.window else read["a"](group, rows, ks)).astype(np.float64)
            if self._problem.quantize_a:
                a = self._quantised_a(group, rows)[:, ks]
            b = read_b(group, ks, columns).astype(np.float64)
            if self._problem.scaling:
                per_m, per_n, per_k = (block or 2**31 for block in SCALINGS[self._problem.scaling])
                a *= 1 if self._problem.quantize_a else read["scale_a"](group, rows // per_m, ks // per_k)
                b *= read["scale_b"](group, ks // per_k, columns // per_n)
            sums += multiply(a, b)
            if not self._exact_sums:
                squares += np.outer((a * a).sum(axis=1), (b * b).mean(axis=0))
        sums *= self._alpha
        terms: Values | float = 0.0
        for name, factor in (("c", self._beta), ("bias", 1)):
            if name in read and factor:  # c is not read when beta is 0
                term = np.multiply(factor, read[name](group, rows, columns), dtype=np.float64)
                sums, terms = sums + term, terms + np.abs(term)
        return sums, abs(self._alpha) * np.sqrt(squares), terms

    def _windows(self, rows: Indices, ks: Indices) -> Values:
        """A convolution's `a`, from an operand that has a row for each pixel."""
        problem, window = self._problem, self._traits.window
        assert window
        assert problem.image
        (height, width), channels = problem.image, window.channels
        image, *result = np.unravel_index(rows[:, None], (problem.images, *problem.results))
        tap = np.unravel_index(np.arange(ks[0] // channels, ks[-1] // channels + 1), window.size)
        y, x = (result[i] * window.stride[i] - window.padding[i] + tap[i] * window.dilation[i] for i in (0, 1))
        is_inside = ((y >= 0) & (y < height) & (x >= 0) & (x < width)).ravel()
        pixels = self._read["a"](0, ((image * height + y) * width + x).ravel() * is_inside, np.arange(channels))
        pixels[~is_inside] = 0
        return pixels.reshape(len(rows), -1)[:, ks[0] % channels :][:, : len(ks)]


def _reader(name: str, array: Values) -> Reader:
    if array.ndim == 4:  # a convolution's
        array = array.reshape(len(array), -1).T if name == "b" else array.reshape(-1, array.shape[-1])
    shape = (*array.shape[:-1], 1, array.shape[-1]) if name == "bias" else array.shape
    matrices = np.ascontiguousarray(array).reshape((1, 1, 1, *shape)[-3:])

    def read(index: int, rows: Indices, columns: Indices) -> Values:  # clipping an index is what broadcasts
        lines: Values = matrices[index % len(matrices)].take(rows, 0, mode="clip")
        return lines if np.array_equal(columns, np.arange(lines.shape[1])) else lines.take(columns, 1, mode="clip")

    return read


def _spread(extent: int, count: int) -> Indices:
    """Both edges, and an index from each of the equal stretches between them."""
    if extent <= count:
        return np.arange(extent)
    bounds = np.linspace(1, extent - 1, count - 1).astype(np.int64)
    return np.array([0, *np.random.default_rng(extent).integers(bounds[:-1], bounds[1:]), extent - 1])

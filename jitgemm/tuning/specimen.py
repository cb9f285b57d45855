"""Operands for a problem, and what its result should be on a sample of rows and columns."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from jitgemm.dispatch.launcher import GemmLauncher
from jitgemm.gpu import driver
from jitgemm.gpu.streams import LEGACY_STREAM
from jitgemm.kernels.arguments import TERMS
from jitgemm.planning.resolve import Launch
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import DTYPES, FP8, SCALE_BLOCK
from jitgemm.spec.operands import FULL_ALIGNMENT, Matrix, Operands
from jitgemm.spec.problem import Problem
from jitgemm.testing import method
from jitgemm.tuning.random_memory import (
    INTEGER_DEVIATION,
    DeviceMatrix,
    Indices,
    RandomMatrix,
    Values,
    laid_out,
    span_bytes,
    uploaded,
)
from jitgemm.tuning.specimen_groups import grouped
from jitgemm.tuning.specimen_images import RandomImages

Call = Callable[[int, int], None]  # takes the number of a copy of the weight or the images, and a stream

_SAMPLED_BATCHES, _SAMPLED_ROWS, _SAMPLED_COLUMNS = 3, 32, 48
_K_AT_A_TIME = 8192
_BETA = 1.0

# Errors allowed, as shares of 1 + |result|: an ulp of the output, and what the sums and the activation may lose.
_ROUNDING = {"bf16": 2**-7, "fp16": 2**-10}
_SLACK = {"int32": 0.0, "fp64": 1e-6}
_USUAL_SLACK, _TF32_SLACK = 4e-3, 1.5e-2
_GATED_SLACK = 4  # times as much, since each factor's error is multiplied by the other factor

_ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


class Specimen:
    """The device's context must be current for as long as this is used."""

    def __init__(self, problem: Problem, device: int, workspace_bytes: int, expected_m: int | None = None) -> None:
        self._problem, self._device = problem, device
        traits, batch, m, n, k = problem.traits, problem.batch, problem.m, problem.n, problem.k
        # Groups share or cut up some operands, of which there is then only one.
        of_out = 1 if traits.stacked else batch
        of_a, of_b = (1, 1) if traits.grouping == "k" else (of_out, batch)
        a = laid_out(traits.dtype, of_a, m, k, traits.layout_a, traits.align_a)
        b = laid_out(traits.b_dtype, of_b, k, n, traits.layout_b, traits.align_b)
        out = laid_out(traits.out_dtype, of_out, m, problem.out_columns, traits.layout_out, traits.align_out)
        c = laid_out(traits.c_dtype, of_out, m, n, traits.layout_out) if traits.c_dtype else None
        bias = laid_out(traits.bias_dtype, 1, 1, n) if traits.bias_dtype else None
        scale_a, scale_b = _scales(problem, of_a, of_b)
        groups = grouped(problem, expected_m) if traits.grouping else None
        self.operands = Operands(
            a, b, out, c, bias, scale_a, scale_b, groups and laid_out("int32", 1, 1, len(groups.vector))
        )
        self._alignment = groups.alignment if groups else 1
        images = RandomImages(problem, traits.window, device) if traits.window else None
        if images:
            self.operands = self.operands._replace(a=images.windows)
        self._images = images.images if images else None

        self._a = images or RandomMatrix(a, device, seed=0)
        self._b = RandomMatrix(b, device, seed=1, copies=1 if images else method.copies_of(span_bytes(b)))
        self._inputs = list(product(self._a.addresses, self._b.addresses))
        self.copies = len(self._inputs)
        self._c, self._bias, self._scale_a, self._scale_b = (
            RandomMatrix(term, device, seed, is_scale=seed > 3) if term else None
            for seed, term in enumerate((c, bias, scale_a, scale_b), 2)
        )
        self._groups = uploaded(groups.vector, device) if groups else None
        self._out = DeviceMatrix(out, device)
        self._workspace = DeviceMatrix(laid_out("int8", 1, 1, workspace_bytes), device)
        driver.call("cuStreamSynchronize", LEGACY_STREAM)

        # Sums of about 1 overflow no dtype, bend in every activation, and do not drown c or the bias.
        deviation = math.sqrt(max(1, k)) * (INTEGER_DEVIATION**2 if DTYPES[traits.dtype].is_integer else 1)
        self._alpha = 1.0 if DTYPES[traits.out_dtype].is_integer else 1 / deviation
        self._columns = _sample(problem.out_columns, _SAMPLED_COLUMNS)
        self._expected = []
        for index in _sample(len(groups.pieces) if groups else batch, _SAMPLED_BATCHES).tolist():
            group, rows, depth = groups.pieces[index] if groups else (index, slice(0, m), slice(0, k))
            sampled = rows.start + _sample(rows.stop - rows.start, _SAMPLED_ROWS)
            self._expected.append((group, sampled, self._reference(group, sampled, depth)))

    def call_of(self, launches: Sequence[Launch]) -> Call:
        launchers = [
            GemmLauncher(launch, self.operands, self._device, self._images, group_alignment=self._alignment)
            for launch in launches
        ]
        extras = (self._c, self._bias, self._scale_a, self._scale_b, self._groups)
        terms = TERMS.pack(self._workspace.address, self._alpha, _BETA, *(x.address if x else 0 for x in extras))

        def call(copy: int, stream: int) -> None:
            for launcher in launchers:
                launcher.launch(*self._inputs[copy], self._out.address, terms, stream)

        return call

    def fault_in(self, call: Call) -> str | None:
        """Makes the call, and says what is wrong with its result."""
        self._out.poison()
        self._workspace.poison()
        call(0, 0)
        driver.call("cuStreamSynchronize", LEGACY_STREAM)
        for batch, rows, expected in self._expected:
            found = self._out.download(batch, rows, self._columns)
            right = np.abs(found - expected) <= self._tolerance * (1 + np.abs(expected))  # false for a NaN
            if not right.all():
                row, column = np.argwhere(~right)[0]
                return (
                    f"its result is wrong: out[{batch}, {rows[row]}, {self._columns[column]}] is "
                    f"{found[row, column]:.6g}, and should be {expected[row, column]:.6g}"
                )
        return None

    @property
    def _tolerance(self) -> float:
        traits = self._problem.traits
        slack = _TF32_SLACK if traits.tf32 else _SLACK.get(traits.out_dtype, _USUAL_SLACK)
        if traits.dtype in FP8:  # the tensor cores' sums are short, and lose more the longer they run unpromoted
            slack *= 2 if traits.promotes else max(2, self._problem.k / 512)
        return _ROUNDING.get(traits.out_dtype, 0) + slack * (_GATED_SLACK if traits.gated else 1)

    def _reference(self, batch: int, rows: Indices, depth: slice) -> Values:
        problem = self._problem
        values = self._before_activation(batch, rows, self._columns, depth)
        if problem.traits.gated:
            up = self._before_activation(batch, rows, self._columns + problem.out_columns, depth)
            return _ACTIVATIONS["silu"](values) * up
        return _ACTIVATIONS[problem.activation](values) if problem.activation else values

    def _before_activation(self, batch: int, rows: Indices, columns: Indices, depth: slice) -> Values:
        values = np.zeros((len(rows), len(columns)))
        for start in range(depth.start, depth.stop, _K_AT_A_TIME):
            ks = np.arange(start, min(depth.stop, start + _K_AT_A_TIME))
            a, b = self._a.values(batch, rows, ks), self._b.values(batch, ks, columns)
            if self._scale_a and self._scale_b:  # whose strides are 0 along what they do not vary with
                across = SCALE_BLOCK if self._problem.scaling == "block" else 1
                a *= self._scale_a.values(batch, rows, ks // SCALE_BLOCK)
                b *= self._scale_b.values(batch, ks // SCALE_BLOCK, columns // across)
            values += np.einsum("ik,kj->ij", a, b)  # not `@`: BLAS's threads would go on spinning through the race
        values *= self._alpha
        if self._c:
            values += _BETA * self._c.values(batch, rows, columns)
        if self._bias:
            values += self._bias.values(0, rows, columns)
        return values


def _scales(problem: Problem, of_a: int, of_b: int) -> tuple[Matrix | None, Matrix | None]:
    """Laid out as servers have them."""
    if problem.scaling is None:
        return None, None
    m, n = (1, 1) if problem.scaling == "tensor" else (problem.m, problem.n)
    blocks, n = (ceil_div(problem.k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)) if problem.scaling == "block" else (1, n)
    return laid_out("fp32", of_a, m, blocks, "col", FULL_ALIGNMENT), laid_out("fp32", of_b, blocks, n, "col")


def _sample(extent: int, count: int) -> Indices:
    """Both edges, and an index from each of the equal stretches between them."""
    if extent <= count:
        return np.arange(extent)
    bounds = np.linspace(1, extent - 1, count - 1).astype(np.int64)
    return np.array([0, *np.random.default_rng(extent).integers(bounds[:-1], bounds[1:]), extent - 1])

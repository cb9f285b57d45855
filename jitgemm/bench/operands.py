"""The tensors of a benchmark case that has scales or groups, jitgemm's call on them, and the check of a result."""

from typing import Any, NamedTuple

import torch

from jitgemm.bench import timing
from jitgemm.bench.suites import Case
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import GEMM, GROUPED
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import DTYPES, FP8, SCALE_BLOCK
from jitgemm.testing import method

# Relative. Rounding to bf16 costs about 0.0017, and the tensor cores' short FP8 sums a little more.
TOLERANCE = 4e-3

_BLOCK_SCALED_ROWS = 4
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 24, 509

# Quantising to FP8 stretches normal values to about this standard deviation.
_FP8_SPREAD = 100


class Weight(NamedTuple):
    """As a model stores it: [N, K] after any groups, with scales in that same order."""

    values: Any
    scale: Any


class CaseOperands:
    """Block scales of `a` are column-major, with columns 16 bytes apart, which suits every contender."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case, self._device = case, device
        m = case.rows + (-case.rows % _BLOCK_SCALED_ROWS if case.scaling == "block" else 0)
        rows = (case.groups, m) if case.grouping == "counts" else (m,)
        out = torch.empty(*rows, case.n, device=device, dtype=torch.bfloat16)
        self.padded = self._values(*rows, case.k), self._scale_a(rows), out  # for cuBLAS, which takes no fewer rows
        self.a, self.scale_a, self.out = map(self._unpadded, self.padded)
        self.groups = torch.tensor(case.group_vector(), dtype=torch.int32).to(device) if case.grouping else None

        self.rough_us = case.groups * timing.roofline_us(case.m, case.n, case.k, str(case.dtype))
        copies = method.copies_of(case.groups * case.n * case.k * self.a.itemsize)
        copies = 2 if 2 * self.rough_us > method.TURN_US else copies  # a turn uses every weight
        leading = (case.groups,) if case.grouping else ()
        self.weights = [Weight(each, self._scale_b(leading)) for each in self._values(copies, *leading, case.n, case.k)]
        self._samples = [self._sample(group, rows) for group, rows in enumerate(case.group_rows()) if rows]

    def ours(self, **options: Any) -> timing.Contender:
        """jitgemm's call, with `options` as for `gemm`."""
        case = self.case
        expected_m = options.pop("expected_m", None)
        options |= {"scale_a": self.scale_a, "scaling": case.scaling}
        if case.grouping:
            options |= {"grouping": case.grouping, "alignment": case.alignment, "expected_m": expected_m or case.m}

        def call(weight: Weight) -> Any:
            b, scale_b = weight.values.mT, None if weight.scale is None else weight.scale.mT
            if case.grouping:
                return execute(GROUPED, self.a, b, self.out, {"groups": self.groups, "scale_b": scale_b, **options})
            return execute(GEMM, self.a, b, self.out, {"scale_b": scale_b, **options})

        return call

    def error_of(self, contender: timing.Contender) -> float:
        """The worst group's relative error on a sample of its result. NaN if any of its elements was left out."""
        self.out.fill_(torch.nan)
        result = contender(self.weights[0])
        result = result if isinstance(result, torch.Tensor) else self.out
        errors = []
        for group, rows, picked, columns, expected in self._samples:
            block = self._rows_of(result, group, rows)
            error = (block[picked][:, columns].double() - expected).norm() / expected.norm()
            errors.append(error + 0 * block.sum(dtype=torch.float32))
        return float(torch.stack(errors).max())

    def _sample(self, group: int, rows: range) -> tuple[int, range, Any, Any, Any]:
        case, (b, scale_b) = self.case, self.weights[0]
        picked, columns = self._spaced(len(rows), _SAMPLED_ROWS), self._spaced(case.n, _SAMPLED_COLUMNS)
        x, w = _doubles(self._rows_of(self.a, group, rows), picked), _doubles(b[group] if case.grouping else b, columns)
        if case.scaling == "tensor":
            x, w = x * self.scale_a, w * scale_b
        elif case.scaling:
            across_k, across_n = (SCALE_BLOCK, SCALE_BLOCK) if case.scaling == "block" else (case.k, 1)
            blocks = torch.arange(case.k, device=self._device) // across_k
            x = x * self._rows_of(self.scale_a, group, rows)[picked][:, blocks]
            w = w * (scale_b[group] if case.grouping else scale_b)[columns // across_n][:, blocks]
        return group, rows, picked, columns, x @ w.T

    def _unpadded(self, tensor: Any) -> Any:
        return None if tensor is None else tensor[..., : self.case.rows, :]

    def _rows_of(self, tensor: Any, group: int, rows: range) -> Any:
        return (tensor[group] if self.case.grouping == "counts" else tensor)[rows.start : rows.stop]

    def _spaced(self, extent: int, most: int) -> Any:
        """Evenly spaced indices, the first and last among them."""
        return torch.linspace(0, extent - 1, min(extent, most), device=self._device).round().long()

    def _values(self, *shape: int) -> Any:
        values = torch.randn(shape, device=self._device, dtype=torch.bfloat16)
        dtype = getattr(torch, DTYPES[str(self.case.dtype)].long_name)
        if self.case.dtype in FP8:
            values.mul_(_FP8_SPREAD).clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        return values.to(dtype)

    def _scales(self, *shape: int) -> Any:
        return torch.empty(shape, device=self._device).uniform_(0.5 / _FP8_SPREAD, 1.5 / _FP8_SPREAD)

    def _scale_a(self, rows: tuple[int, ...]) -> Any:
        if self.case.scaling != "block":
            return self.case.scaling and self._scales(*((1, 1) if self.case.scaling == "tensor" else (*rows, 1)))
        *leading, m = rows
        return self._scales(*leading, ceil_div(self.case.k, SCALE_BLOCK), m).mT

    def _scale_b(self, leading: tuple[int, ...]) -> Any:
        n, k = self.case.n, self.case.k
        shapes = {"tensor": (1, 1), "row": (n, 1), "block": (ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK))}
        return self.case.scaling and self._scales(*leading, *shapes[self.case.scaling])


def _doubles(matrix: Any, rows: Any) -> Any:
    return matrix.view(torch.uint8)[rows].view(matrix.dtype).double()  # torch cannot index FP8 everywhere

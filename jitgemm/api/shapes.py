"""Checks that a call's arrays fit together, and reads them as batches of matrices."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from jitgemm.runtime.arrays.view import READ_ONLY, View, packed_strides
from jitgemm.spec.dtypes import dtype_name, result_dtype
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.matrix import Matrix, Operands
from jitgemm.spec.problem import is_gated

# The operands that a call may lack, in the order in which they travel.
EXTRAS = ("c", "bias")


class Views(NamedTuple):
    a: View
    b: View
    out: View | None
    c: View | None
    bias: View | None


class Product(NamedTuple):
    """Views that fit together. `out` is there even if it is still to be allocated."""

    a: View
    b: View
    out: View
    c: View | None
    bias: View | None
    b_transposed: bool  # whether b is [N, K]

    @property
    def views(self) -> Views:
        return Views(*self[:5])


def product_of(views: Views, out_dtype: Any, linear: bool, activation: str | None) -> Product:
    a, b, out, c, bias = views
    shape = sums = _linear_shape(a, b) if linear else _gemm_shape(a, b)
    if is_gated(activation):
        if sums[-1] % 2:
            raise ArgumentError(
                f"swiglu needs an even N, the gate's columns and then as many more, but {b.name} has N = {sums[-1]}"
            )
        shape = (*sums[:-1], sums[-1] // 2)
    if a.dtype != b.dtype:
        raise ArgumentTypeError(f"{a.name} is {a.dtype} but {b.name} is {b.dtype}; convert one of them")
    for view in views:
        if view and view.device != a.device:
            raise ArgumentError(f"{a.name} is on GPU {a.device} but {view.name} on GPU {view.device}; move one of them")

    dtype = result_dtype(a.dtype, dtype_name("out_dtype", out_dtype) if out_dtype is not None else out and out.dtype)
    out = out or View("out", shape, packed_strides(shape), dtype, a.device)
    if out.shape != shape:
        raise ArgumentError(f"out must have the result's shape {list(shape)}, not {list(out.shape)}")
    if out.dtype != dtype:
        raise ArgumentTypeError(f"out is {out.dtype} but out_dtype is {dtype}; drop out_dtype, or make them agree")
    if out.flags & READ_ONLY:
        raise ArgumentError("out is read-only; pass a writable array")
    if c and (
        len(c.shape) > len(sums) or any(x not in (1, y) for x, y in zip(c.shape[::-1], sums[::-1], strict=False))
    ):
        raise ArgumentError(f"c must broadcast to the product's shape {list(sums)}, but has shape {list(c.shape)}")
    if bias and bias.shape != sums[-1:]:
        raise ArgumentError(f"bias must have shape [N] = [{sums[-1]}], not {list(bias.shape)}")
    return Product(a, b, out, c, bias, b_transposed=linear)


def _gemm_shape(a: View, b: View) -> tuple[int, ...]:
    for view, form in ((a, "[M, K] or [batch, M, K]"), (b, "[K, N] or [batch, K, N]")):
        if len(view.shape) not in (2, 3):
            raise ArgumentError(f"{view.name} must be {form}, but has shape {list(view.shape)}")
    if a.shape[-1] != b.shape[-2]:
        hint = "; for a weight stored as [N, K], pass b.T or use linear" if a.shape[-1] == b.shape[-1] else ""
        raise ArgumentError(
            f"a {list(a.shape)} has K = {a.shape[-1]} but b {list(b.shape)} has K = {b.shape[-2]}{hint}"
        )
    batches = {view.shape[0] for view in (a, b) if len(view.shape) == 3}
    if len(batches - {1}) > 1:
        raise ArgumentError(
            f"a has a batch of {a.shape[0]} but b of {b.shape[0]}; they must be equal, or one must be 1"
        )
    return (*(batches - {1} or batches), a.shape[-2], b.shape[-1])


def _linear_shape(x: View, weight: View) -> tuple[int, ...]:
    if not x.shape or len(weight.shape) != 2:
        raise ArgumentError(
            f"x must be [..., K] and weight [N, K], but their shapes are {list(x.shape)} and {list(weight.shape)}"
        )
    if x.shape[-1] != weight.shape[1]:
        raise ArgumentError(
            f"x {list(x.shape)} has K = {x.shape[-1]} but weight {list(weight.shape)}, which is [N, K], has "
            f"K = {weight.shape[1]}"
        )
    return (*x.shape[:-1], weight.shape[0])


def readings(product: Product) -> Iterator[Operands]:
    """Each way to read the leading dimensions as one batch and one M, the one with the longest M first."""
    a, b, out, c, bias, b_transposed = product
    if b_transposed:
        b = b._replace(shape=b.shape[::-1], strides=b.strides[::-1])
    rank = max(2, len(out.shape))
    *leading, out_columns = (1, *out.shape)[-rank:]
    n, k = b.shape[-1], a.shape[-1]
    a_strides, b_strides, out_strides = (_broadcast_strides(view, rank) for view in (a, b, out))
    c_strides = _broadcast_strides(c, rank) if c else (0,) * rank

    for split in range(rank - 1):
        if any(b_strides[split:-2]):
            continue  # rows can only be stacked where they meet the same b
        batch, m = math.prod(leading[:split]), math.prod(leading[split:])
        batch_strides = [_merged(leading[:split], s[:split]) for s in (a_strides, out_strides, c_strides, b_strides)]
        row_strides = [_merged(leading[split:], s[split:-1]) for s in (a_strides, out_strides, c_strides)]
        merged = [stride for stride in batch_strides + row_strides if stride is not None]
        if len(merged) < len(batch_strides + row_strides):
            continue
        a_batch, out_batch, c_batch, b_batch, a_row, out_row, c_row = merged
        yield Operands(
            Matrix(a.dtype, batch, m, k, a_batch, a_row, a_strides[-1]),
            Matrix(b.dtype, batch, k, n, b_batch, *b_strides[-2:]),
            Matrix(out.dtype, batch, m, out_columns, out_batch, out_row, out_strides[-1]),
            Matrix(c.dtype, batch, m, n, c_batch, c_row, c_strides[-1]) if c else None,
            Matrix(bias.dtype, 1, 1, n, 0, 0, _broadcast_strides(bias, 1)[0]) if bias else None,
        )


def _broadcast_strides(view: View, rank: int) -> tuple[int, ...]:
    own = tuple(stride if extent > 1 else 0 for extent, stride in zip(view.shape, view.strides, strict=True))
    return (0,) * (rank - len(own)) + own


def _merged(extents: list[int], strides: tuple[int, ...]) -> int | None:
    """The stride of these dimensions taken as one, or None if their elements are not evenly spaced."""
    real = [(extent, stride) for extent, stride in zip(extents, strides, strict=True) if extent > 1]
    if any(outer != extent * stride for (_, outer), (extent, stride) in pairwise(real)):
        return None
    return real[-1][1] if real else 0

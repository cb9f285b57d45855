"""Works out from strides which layouts and alignments a call's kernel must have."""

from math import gcd

from jitgemm.api.shapes import Product, readings
from jitgemm.runtime.arrays.view import View, packed_strides
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.errors import UnsupportedError
from jitgemm.spec.matrix import Matrix, Operands
from jitgemm.spec.problem import FULL_ALIGNMENT, Problem

MAX_STRIDE_BYTES = 2**40


class ScatteredRows(UnsupportedError):
    """The leading dimensions do not reduce to a batch and an M."""

    copy_helps = False  # whether the first operand is among those at fault


def problem_of(
    product: Product, activation: str | None, tf32: bool, fast_accumulation: bool
) -> tuple[Problem, Operands]:
    options = list(readings(product))
    if not options:
        views = "; ".join(str(view) for view in (product.a, product.out, product.c, product.scale_a) if view)
        refusal = ScatteredRows(f"the leading dimensions do not reduce to two strides ({views}); make them contiguous")
        refusal.copy_helps = any(
            readings(product._replace(a=product.a._replace(strides=packed_strides(product.a.shape))))
        )
        raise refusal
    # Stacking a batch into M is faster, unless it leaves strides that need a slower kernel.
    operands = max(
        options,
        key=lambda o: (_layout(o.a, product.a, "row")[1], _layout(o.out, product.out, "row", is_output=True)[1]),
    )
    return problem_from(product, operands, activation, tf32, fast_accumulation), operands


def problem_from(
    product: Product, operands: Operands, activation: str | None, tf32: bool, fast_accumulation: bool
) -> Problem:
    a, b, out, c, bias, *_ = operands
    layout_a, align_a = _layout(a, product.a, "row")
    layout_b, align_b = _layout(b, product.b, "col")
    layout_out, align_out = _layout(out, product.out, "row", is_output=True)
    return Problem(
        out.rows,
        b.columns,
        a.columns,
        a.dtype,
        out_dtype=out.dtype,
        layout_a=layout_a,
        layout_b=layout_b,
        layout_out=layout_out,
        batch=product.group_count if product.grouping else out.batch,
        c_dtype=c.dtype if c else None,
        bias_dtype=bias.dtype if bias else None,
        activation=activation,
        tf32=tf32,
        b_dtype=b.dtype,
        scaling=product.scaling,
        fast_accumulation=fast_accumulation,
        grouping=product.grouping,
        # Kernels for the least alignment go element by element, and so through any strides.
        align_a=align_a or DTYPES[a.dtype].bytes,
        align_b=align_b or DTYPES[b.dtype].bytes,
        align_out=align_out or DTYPES[out.dtype].bytes,
    )


def alignment_as(layout: str, matrix: Matrix, view: View, is_output: bool = False) -> int:
    """The alignment of the matrix's lines when it is read as `layout`, or 0 if it has no such lines."""
    if 0 in (matrix.batch, matrix.rows, matrix.columns):
        return FULL_ALIGNMENT
    length, _, line_stride = matrix.lines(layout)
    size = DTYPES[matrix.dtype].bytes
    in_range = all(0 <= stride * size < MAX_STRIDE_BYTES for stride in (line_stride, matrix.batch_stride))
    if not in_range or not matrix.has_layout(layout):
        return 0
    # TMA stores whole 16-byte units, even past a line's end, so the ends of the output's lines must be aligned too.
    return matrix.alignment(layout, view.address_offset | (length * size if is_output else 0))


def _layout(matrix: Matrix, view: View, usual: str, is_output: bool = False) -> tuple[str, int]:
    """A matrix that happens to be one row or column gets the answer of its larger kin, and so shares their kernels."""
    for layout in (usual, "col" if usual == "row" else "row"):
        if alignment := alignment_as(layout, matrix, view, is_output):
            length, lines, _ = matrix.lines(layout)
            if lines == 1 and length:
                unused = [s for e, s in zip(view.shape[-2:], view.strides[-2:], strict=True) if e == 1 and s > length]
                size = DTYPES[matrix.dtype].bytes
                alignment = max(gcd(alignment, pitch * size) for pitch in (length, *unused))
            return layout, alignment
    return usual, 0

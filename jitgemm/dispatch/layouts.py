"""Works out from strides which layouts and alignments a call's kernel must have."""

from math import gcd

from jitgemm.arrays.view import View, packed_strides
from jitgemm.dispatch.product import Product, readings
from jitgemm.errors import UnsupportedError
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT, OPERANDS, Matrix, Operands
from jitgemm.spec.problem import Problem
from jitgemm.spec.request import PROBLEM_FIELDS

MAX_STRIDE_BYTES = 2**40


class Scattered(UnsupportedError):
    """No kernel reads an operand as it lies."""

    def __init__(self, message: str, operand: str | None = None) -> None:
        super().__init__(message)
        self.operand = operand  # the one of which a packed copy would do


def best_reading(product: Product) -> Operands[Matrix]:
    a, _, out, c, _, scale_a, _, _, *others = product.views
    if not (options := list(readings(product))):
        views = "; ".join(str(view) for view in (a, out, c, scale_a, *others) if view)
        copy_helps = any(readings(product.with_views(a=a._replace(strides=packed_strides(a.shape)))))
        message = f"the leading dimensions do not reduce to two strides ({views}); make them contiguous"
        message += ", with any that broadcasts expanded to the result's shape" * (not copy_helps)
        raise Scattered(message, "a" if copy_helps else None)
    # Stacking a batch into M is faster, unless it leaves strides that need a slower kernel.
    return max(options, key=lambda each: (layout_of(each.a, a, "row")[1], layout_of(each.out, out, "row", True)[1]))


def problem_from(product: Product, matrices: Operands[Matrix]) -> Problem:
    fields = product.fields.copy()
    fields["batch"] = product.group_count if matrices.groups else matrices.out.batch
    for name, matrix in matrices._asdict().items():
        if matrix and name != "out" and OPERANDS[name].dtype in PROBLEM_FIELDS:
            fields[OPERANDS[name].dtype] = matrix.dtype
        if usual := PROBLEM_FIELDS.get(f"layout_{name}"):
            layout, alignment = layout_of(matrix, getattr(product.views, name), str(usual.default), name == "out")
            # Kernels for the least alignment go element by element, and so through any strides.
            fields |= {usual.name: layout, f"align_{name}": alignment or DTYPES[matrix.dtype].bytes}
    if fields.get("quantize_a"):  # the quantiser goes through any strides, so these would only tell calls apart
        del fields["layout_a"], fields["align_a"]
    if fields.get("quantize_out"):
        del fields["layout_out"], fields["align_out"]
    if product.storage:
        fields["layout_b"] = "col"
    return Problem(matrices.out.rows, matrices.b.columns, matrices.a.columns, **fields)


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


def layout_of(matrix: Matrix, view: View, usual: str, is_output: bool = False) -> tuple[str, int]:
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

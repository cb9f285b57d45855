"""The table of a GEMM's operands, and where an operand's elements lie relative to its address."""

from math import gcd
from typing import Generic, NamedTuple, TypeVar

from jitgemm.spec.formats import DTYPES
from jitgemm.spec.window import Window

Item = TypeVar("Item")

# No kernel gains from more than this many bytes of alignment.
FULL_ALIGNMENT = 16


class Operands(NamedTuple, Generic[Item]):
    """One item, such as a view, a matrix or an address, for each operand that a call has."""

    a: Item
    b: Item
    out: Item
    c: Item | None = None
    bias: Item | None = None
    scale_a: Item | None = None
    scale_b: Item | None = None
    groups: Item | None = None
    scale_out: Item | None = None
    # An epilogue's, in the order in which it first reads them. One that is a number has no view.
    operand0: Item | None = None
    operand1: Item | None = None
    operand2: Item | None = None
    operand3: Item | None = None
    operand4: Item | None = None
    operand5: Item | None = None
    operand6: Item | None = None
    operand7: Item | None = None


class Operand(NamedTuple):
    axes: str  # of one matrix's rows and columns, or of a vector's elements
    dtype: str  # a dtype, or the field of `Traits` that holds it
    pointer: str = "const void*"
    needs: str = ""  # the field of `Traits` that is set if an optional operand is there
    batched_like: str = ""  # the operand of the row layout that says whether each group has a matrix of its own


SLOTS: tuple[str, ...] = Operands._fields[Operands._fields.index("operand0") :]

OPERANDS: dict[str, Operand] = Operands(
    a=Operand("mk", "dtype", batched_like="a"),
    b=Operand("kn", "b_dtype", batched_like="b"),
    out=Operand("mn", "out_dtype", "void*", batched_like="out"),
    c=Operand("mn", "c_dtype", needs="c_dtype", batched_like="out"),
    bias=Operand("n", "bias_dtype", needs="bias_dtype"),
    scale_a=Operand("mk", "fp32", "const float*", "scaling", "a"),
    scale_b=Operand("kn", "fp32", "const float*", "scaling", "b"),
    groups=Operand("", "int32", "const int*", "grouping"),
    scale_out=Operand("mn", "fp32", "float*", "quantize_out", "out"),
    **dict.fromkeys(SLOTS, Operand("mn", "", "u64", "operands", "out")),
)._asdict()

# The operands that a call may lack.
EXTRAS = tuple(name for name, operand in OPERANDS.items() if operand.needs)

# Those that a call takes under their own names. The others come in `operands`, or with `out`.
NAMED_EXTRAS = tuple(name for name in EXTRAS if name not in (*SLOTS, "scale_out"))


class Matrix(NamedTuple):
    """A batch of matrices. Strides count elements, and are 0 along a dimension that is broadcast or of size 1."""

    dtype: str
    batch: int
    rows: int
    columns: int
    batch_stride: int
    row_stride: int
    column_stride: int

    @property
    def transposed(self) -> "Matrix":
        dtype, batch, rows, columns, batch_stride, row_stride, column_stride = self
        return Matrix(dtype, batch, columns, rows, batch_stride, column_stride, row_stride)

    def lines(self, layout: str) -> tuple[int, int, int]:
        """(elements in a contiguous line, lines, stride between lines), reading the matrix as `layout`."""
        if layout == "row":
            return self.columns, self.rows, self.row_stride
        return self.rows, self.columns, self.column_stride

    def has_layout(self, layout: str) -> bool:
        length, _, _ = self.lines(layout)
        return length <= 1 or (self.column_stride if layout == "row" else self.row_stride) == 1

    def alignment(self, layout: str, address: int) -> int:
        """The largest power of two, up to 16, that divides the address of every line."""
        size = DTYPES[self.dtype].bytes
        return gcd(FULL_ALIGNMENT, address, self.lines(layout)[2] * size, self.batch_stride * size)


class Images(NamedTuple):
    """The NHWC array that a convolution's `a` is made from. Each size has a stride, and the channels' is 1."""

    window: Window
    shape: tuple[int, int, int]  # images, height, width
    strides: tuple[int, int, int]

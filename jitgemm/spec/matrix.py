"""Where an operand's elements lie, relative to its address."""

from math import gcd
from typing import NamedTuple

from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.problem import FULL_ALIGNMENT
from jitgemm.spec.window import Window


class Matrix(NamedTuple):
    """A batch of matrices. Strides count elements, and are 0 along a dimension that is broadcast or of size 1."""

    dtype: str
    batch: int
    rows: int
    columns: int
    batch_stride: int
    row_stride: int
    column_stride: int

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


class Groups(NamedTuple):
    """The int32 vector that describes a grouped GEMM's groups."""

    stride: int
    # With "offsets", a group begins where the last ended, rounded up to this. With "indices", rows come in blocks of
    # this many, and work is shared out by the group that a block's first row names.
    alignment: int = 1


class Images(NamedTuple):
    """The NHWC array that a convolution's `a` is made from. Each size has a stride, and the channels' is 1."""

    window: Window
    shape: tuple[int, int, int]  # images, height, width
    strides: tuple[int, int, int]


class Operands(NamedTuple):
    """With groups, an operand that they all share or cut up has a batch stride of 0."""

    a: Matrix
    b: Matrix
    out: Matrix
    c: Matrix | None
    bias: Matrix | None  # one row
    scale_a: Matrix | None = None  # along (M, blocks of K)
    scale_b: Matrix | None = None  # along (blocks of K, N or its blocks)
    groups: Groups | None = None
    images: Images | None = None  # with these, `a` has no strides of its own

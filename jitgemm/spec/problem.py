"""What is to be computed, with no arrays attached."""

from dataclasses import KW_ONLY, dataclass
from math import gcd
from typing import Any, NamedTuple

from jitgemm.spec import checks
from jitgemm.spec.dtypes import DTYPES, TERM_DTYPES, dtype_name, epilogue_dtype, result_dtype
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError

LAYOUTS = ("row", "col")
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "swiglu")

# Gated kernels like to take the gate and up halves of b in turns of this many columns.
GATE_RUN = 8

# Coordinates are signed 32-bit on the GPU, and the last cluster's tiles may overhang the matrix.
MAX_EXTENT = 2**31 - 2**16

# No kernel gains from more than this many bytes of alignment.
FULL_ALIGNMENT = 16


class Traits(NamedTuple):
    """All that a kernel compiles in about a problem, apart from its sizes."""

    dtype: str
    out_dtype: str
    layout_a: str
    layout_b: str
    layout_out: str
    align_a: int
    align_b: int
    align_out: int
    c_dtype: str | None
    bias_dtype: str | None
    activation: str | None
    tf32: bool
    whole_gate_runs: bool = False  # whether b is gated, and each half is a multiple of GATE_RUN columns
    batch_invariant: bool = False  # from the options: each result must be one sum, in the order of K

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)


def is_gated(activation: Any) -> bool:
    """Whether the first half of the product's columns gates the second half, leaving N / 2."""
    return isinstance(activation, str) and activation == "swiglu"


@dataclass(frozen=True)
class Problem:
    """`out[m, n] = activation(alpha * a[m, k] @ b[k, n] + beta * c[m, n] + bias[n])`, `batch` times over.

    `c_dtype` and `bias_dtype` are None when that term is absent. `tf32` lets fp32 inputs be rounded to
    tf32, and means nothing for others. An `align_*` is the largest power of two, up to 16,
    that divides an operand's address and strides in bytes; None stands for a packed array. The output counts as no
    more aligned than a packed one, since its lines must also end on that boundary.

    With `activation="swiglu"`, `n` counts the columns of `b`, gate and up together, and `out` has half as many.
    """

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    _: KW_ONLY
    out_dtype: str | None = None
    layout_a: str = "row"
    layout_b: str = "col"
    layout_out: str = "row"
    batch: int = 1
    c_dtype: str | None = None
    bias_dtype: str | None = None
    activation: str | None = None
    tf32: bool = False
    align_a: int | None = None
    align_b: int | None = None
    align_out: int | None = None

    def __post_init__(self) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        for name in ("m", "n", "k", "batch"):
            settle(name, checks.integer(name, getattr(self, name), 0, MAX_EXTENT))
        settle("dtype", dtype_name("dtype", self.dtype))
        for name in ("out_dtype", "c_dtype", "bias_dtype"):
            if getattr(self, name) is not None:
                settle(name, dtype_name(name, getattr(self, name)))
        for name in ("layout_a", "layout_b", "layout_out"):
            checks.choice(name, getattr(self, name), LAYOUTS)
        if self.activation is not None:
            checks.choice("activation", self.activation, ACTIVATIONS)
        if is_gated(self.activation) and self.n % 2:
            raise ArgumentError(f"swiglu needs an even N, the gate's columns and then as many more, not {self.n}")
        for name in ("align_a", "align_b", "align_out"):
            if getattr(self, name) is not None:
                settle(name, alignment := checks.integer(name, getattr(self, name), 1))
                if FULL_ALIGNMENT % alignment:
                    raise ArgumentError(f"{name} must be 1, 2, 4, 8 or 16 bytes, not {alignment}")
        settle("tf32", checks.flag("tf32", self.tf32))
        self._check_epilogue(epilogue_dtype(result_dtype(self.dtype, self.out_dtype)))

    def _check_epilogue(self, arithmetic: str) -> None:
        for name, dtype in (("c", self.c_dtype), ("bias", self.bias_dtype)):
            if dtype not in (None, *TERM_DTYPES[arithmetic]):
                raise ArgumentTypeError(
                    f"{name} is {dtype}, but this result's epilogue is in {arithmetic} and takes "
                    f"{' or '.join(TERM_DTYPES[arithmetic])}; convert {name}"
                )
        if arithmetic == "int32" and self.activation not in (None, "relu"):
            raise ArgumentError(f"an int32 result cannot hold {self.activation}; ask for a floating-point out_dtype")

    @property
    def is_empty(self) -> bool:
        return 0 in (self.m, self.n, self.batch)

    @property
    def out_columns(self) -> int:
        return self.n // 2 if is_gated(self.activation) else self.n

    @property
    def traits(self) -> Traits:
        out_dtype = result_dtype(self.dtype, self.out_dtype)
        packed_out = self._packed_alignment(self.m, self.out_columns, self.layout_out, out_dtype)
        return Traits(
            self.dtype,
            out_dtype,
            self.layout_a,
            self.layout_b,
            self.layout_out,
            self.align_a or self._packed_alignment(self.m, self.k, self.layout_a, self.dtype),
            self.align_b or self._packed_alignment(self.k, self.n, self.layout_b, self.dtype),
            gcd(self.align_out or FULL_ALIGNMENT, packed_out),
            self.c_dtype,
            self.bias_dtype,
            self.activation,
            self.tf32 and self.dtype == "fp32",
            is_gated(self.activation) and self.out_columns % GATE_RUN == 0,
        )

    def _packed_alignment(self, rows: int, columns: int, layout: str, dtype: str) -> int:
        lines, line_length = (rows, columns) if layout == "row" else (columns, rows)
        return gcd(FULL_ALIGNMENT, line_length * DTYPES[dtype].bytes) if lines else FULL_ALIGNMENT

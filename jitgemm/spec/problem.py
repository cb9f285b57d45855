"""What is to be computed, with no arrays attached."""

from dataclasses import KW_ONLY, dataclass, replace
from math import gcd, prod
from typing import Any, NamedTuple, Self, TypeVar

from jitgemm.spec import checks
from jitgemm.spec.dtypes import DTYPES, FP8, TERM_DTYPES, dtype_name, epilogue_dtype, result_dtype, sum_dtype
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.quoting import shown
from jitgemm.spec.window import MAX_IMAGE_SIDE, Pair, Window, pair, window_of

LAYOUTS = ("row", "col")
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "swiglu")

SCALINGS = ("tensor", "row", "block")
GROUPINGS = ("offsets", "counts", "indices", "k")
CONVOLVED_DTYPES = ("fp16", "bf16", "fp32")
FEW_FILTERS = 64

# Under "indices", rows come in blocks of at least this many.
LEAST_INDEXED_BLOCK = 8
MOST_GROUP_ALIGNMENT = 4096

# A block scale covers this much of K, and of b's N. FP8 sums are promoted to fp32 at the same interval.
SCALE_BLOCK = 128

# This many int8 products, each of up to 128 * 128, can overflow an int32.
WRAPPING_K = 2**31 // 128**2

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
    b_dtype: str
    scaling: str | None
    promotes: bool  # whether products move into wider sums as they go: FP8 into fp32, or int8 into fp64
    grouping: str | None
    whole_gate_runs: bool = False  # whether b is gated, and each half is a multiple of GATE_RUN columns
    batch_invariant: bool = False  # from the options: each result must be one sum, in the order of K
    window: Window | None = None
    few_filters: bool = False  # whether it is a convolution with at most FEW_FILTERS

    @property
    def sum_dtype(self) -> str:
        return "fp64" if self.promotes and self.dtype == "int8" else sum_dtype(self.dtype)

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def ragged(self) -> bool:
        """Whether the GPU says how many rows each group has."""
        return self.grouping in ("offsets", "counts", "indices")

    @property
    def stacked(self) -> bool:
        """Whether the groups' rows lie in one matrix, so that a tile may begin at any row."""
        return self.grouping in ("offsets", "indices")


def is_gated(activation: Any) -> bool:
    """Whether the first half of the product's columns gates the second half, leaving N / 2."""
    return isinstance(activation, str) and activation == "swiglu"


GEOMETRY = ("window", "image", "stride", "padding", "dilation")


def check_convolved(dtype: str) -> None:
    if dtype not in CONVOLVED_DTYPES:
        raise ArgumentTypeError(f"convolutions take {', '.join(CONVOLVED_DTYPES)}, not {dtype}; convert the inputs")


def geometry_fields(window: Window, image: Pair) -> dict[str, Any]:
    return dict(zip(GEOMETRY, (window.size, image, *window[2:]), strict=True))


@dataclass(frozen=True)
class Problem:
    """`out[m, n] = activation(alpha * a[m, k] @ b[k, n] + beta * c[m, n] + bias[n])`, `batch` times over.

    `c_dtype` and `bias_dtype` are None when that term is absent. `tf32` lets fp32 inputs be rounded to
    tf32, and means nothing for others. An `align_*` is the largest power of two, up to 16,
    that divides an operand's address and strides in bytes; None stands for a packed array. The output counts as no
    more aligned than a packed one, since its lines must also end on that boundary.

    With `activation="swiglu"`, `n` counts the columns of `b`, gate and up together, and `out` has half as many.

    `b_dtype` is for FP8 operands of two kinds. `scaling` is as for `gemm`. `fast_accumulation` leaves FP8 sums in the
    tensor cores' own precision, and means nothing for others. With a `grouping`, `batch` counts the groups: under
    "offsets" and "indices" they share the `m` rows, under "counts" each has room for `m`, and under "k" they share `k`.

    With a `window`, this is a convolution of images of the size `image`, which `Problem.conv2d` describes more simply.
    `m` counts the results' pixels, `n` their channels, and `k` the elements of one filter.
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
    b_dtype: str | None = None
    scaling: str | None = None
    fast_accumulation: bool = False
    grouping: str | None = None
    window: tuple[int, int] | None = None
    image: tuple[int, int] | None = None
    stride: tuple[int, int] | None = None
    padding: tuple[int, int] | None = None
    dilation: tuple[int, int] | None = None

    @classmethod
    def conv2d(
        cls,
        x: tuple[int, int, int, int],
        weight: tuple[int, int, int, int],
        dtype: str = "bf16",
        *,
        stride: int | Pair = 1,
        padding: int | Pair = 0,
        dilation: int | Pair = 1,
        **fields: Any,
    ) -> Self:
        """The problem that `jitgemm.conv2d` solves for packed arrays of these shapes, NHWC and KRSC."""
        x_shape = checks.integers("x", x, "NHWC", MAX_EXTENT, least=0)
        weight_shape = checks.integers("weight", weight, "KRSC", MAX_EXTENT, least=0)
        window = window_of(x_shape, weight_shape, stride, padding, dilation)
        image = pair("the image's size", x_shape[1:3], 1, MAX_IMAGE_SIDE)
        m = checks.integer("the number of pixels in the result", x[0] * prod(window.results(image)), 0, MAX_EXTENT)
        problem = cls(m, weight[0], window.taps * window.channels, dtype, **fields, **geometry_fields(window, image))
        return without_window(problem) if window.is_pointwise else problem

    def __post_init__(self) -> None:
        def settle(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        for name in ("m", "n", "k", "batch"):
            settle(name, checks.integer(name, getattr(self, name), 0, MAX_EXTENT))
        settle("dtype", dtype_name("dtype", self.dtype))
        for name in ("b_dtype", "out_dtype", "c_dtype", "bias_dtype"):
            if getattr(self, name) is not None:
                settle(name, dtype_name(name, getattr(self, name)))
        for name in ("layout_a", "layout_b", "layout_out"):
            checks.choice(name, getattr(self, name), LAYOUTS)
        for name, allowed in (("activation", ACTIVATIONS), ("scaling", SCALINGS), ("grouping", GROUPINGS)):
            if getattr(self, name) is not None:
                checks.choice(name, getattr(self, name), allowed)
        if is_gated(self.activation) and self.n % 2:
            raise ArgumentError(f"swiglu needs an even N, the gate's columns and then as many more, not {self.n}")
        for name in ("align_a", "align_b", "align_out"):
            if getattr(self, name) is not None:
                settle(name, alignment := checks.integer(name, getattr(self, name), 1))
                if FULL_ALIGNMENT % alignment:
                    raise ArgumentError(f"{name} must be 1, 2, 4, 8 or 16 bytes, not {shown(alignment)}")
        for name in ("tf32", "fast_accumulation"):
            settle(name, checks.flag(name, getattr(self, name)))
        if self.b_dtype == self.dtype:
            settle("b_dtype", None)
        if self.b_dtype and not (self.dtype in FP8 and self.b_dtype in FP8):
            raise ArgumentTypeError(
                f"a is {self.dtype} but b is {self.b_dtype}; only the two kinds of FP8 can be mixed"
            )
        self._check_epilogue(epilogue_dtype(result_dtype(self.dtype, self.out_dtype)))
        self._settle_convolution()

    def _settle_convolution(self) -> None:
        given = {name: value for name in GEOMETRY if (value := getattr(self, name)) is not None}
        if not given:
            return
        if not (self.window and self.image):
            raise ArgumentError(f"with {', '.join(given)} this is a convolution, which needs both window and image")
        for name, value in given.items():
            sides = (
                pair(name, value, 1, MAX_IMAGE_SIDE) if name == "image" else pair(name, value, int(name != "padding"))
            )
            object.__setattr__(self, name, None if sides == Window._field_defaults.get(name) else sides)
        if not self.k or self.k % prod(self.window):
            raise ArgumentError(f"K must be the window's {prod(self.window)} taps times the channels, not {self.k}")
        check_convolved(self.dtype)
        if (self.layout_a, self.layout_out, self.batch, self.scaling, self.grouping) != ("row", "row", 1, None, None):
            raise ArgumentError(
                "a convolution has its channels last and counts its images in M, so leave out layout_a, layout_out, "
                "batch, scaling and grouping"
            )
        checks.integer("the number of pixels in an image's result", prod(self.results), 1, MAX_EXTENT)

    @property
    def convolution(self) -> Window | None:
        if not self.window:
            return None
        steps = (self.stride or (1, 1), self.padding or (0, 0), self.dilation or (1, 1))
        return Window(self.k // prod(self.window), self.window, *steps)

    @property
    def results(self) -> Pair:
        """The height and width of one image's result. A GEMM's rows count as one line of pixels."""
        return window.results(self.image) if (window := self.convolution) and self.image else (1, self.m)

    @property
    def images(self) -> int:
        """How many hold the `m` results. If those end inside an image, the rest of it is not computed."""
        return -(-self.m // max(1, prod(self.results)))

    def _check_epilogue(self, arithmetic: str) -> None:
        for name, dtype in (("c", self.c_dtype), ("bias", self.bias_dtype)):
            if dtype not in (None, *TERM_DTYPES[arithmetic]):
                raise ArgumentTypeError(
                    f"{name} is {dtype}, but this result's epilogue is in {arithmetic} and takes "
                    f"{' or '.join(TERM_DTYPES[arithmetic])}; convert {name}"
                )
        if arithmetic == "int32" and self.activation not in (None, "relu"):
            raise ArgumentError(f"an int32 result cannot hold {self.activation}; ask for a floating-point out_dtype")
        if self.scaling and arithmetic != "fp32":
            raise ArgumentError(
                f"scales are fp32, and cannot go into an {arithmetic} result; ask for another out_dtype"
            )
        if self.scaling == "block" and self.dtype not in FP8:
            raise ArgumentError(f"block scales are for e4m3 and e5m2, not {self.dtype}; use scaling 'tensor' or 'row'")
        if self.scaling == "block" and self.fast_accumulation:
            raise ArgumentError("block scales are applied as sums are promoted, which fast_accumulation skips; drop it")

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
        may_wrap = self.dtype == "int8" and out_dtype != "int32" and self.k >= WRAPPING_K
        traits = Traits(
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
            self.b_dtype or self.dtype,
            self.scaling,
            not self.fast_accumulation if self.dtype in FP8 else may_wrap,
            self.grouping,
            is_gated(self.activation) and self.out_columns % GATE_RUN == 0,
        )
        if window := self.convolution:  # no vector may straddle two pixels
            align_a = gcd(self.align_a or FULL_ALIGNMENT, window.channels * DTYPES[self.dtype].bytes)
            traits = traits._replace(window=window, few_filters=self.n <= FEW_FILTERS, align_a=align_a)
        # A group's first row is only as aligned as one element, in lines that run along M.
        if traits.stacked and self.layout_a == "col":
            traits = traits._replace(align_a=DTYPES[self.dtype].bytes)
        if traits.ragged and self.layout_out == "col":
            traits = traits._replace(align_out=DTYPES[out_dtype].bytes)
        return traits

    def _packed_alignment(self, rows: int, columns: int, layout: str, dtype: str) -> int:
        lines, line_length = (rows, columns) if layout == "row" else (columns, rows)
        return gcd(FULL_ALIGNMENT, line_length * DTYPES[dtype].bytes) if lines else FULL_ALIGNMENT


AnyProblem = TypeVar("AnyProblem", bound=Problem)


def without_window(problem: AnyProblem) -> AnyProblem:
    """The plain GEMM of the same sizes, which is what a pointwise filter makes of whole images."""
    geometry: dict[str, Any] = dict.fromkeys(GEOMETRY)
    return replace(problem, **geometry)

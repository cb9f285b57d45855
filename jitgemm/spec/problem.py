"""What is to be computed, with no arrays attached."""

import functools
from dataclasses import KW_ONLY, dataclass, replace
from math import gcd, prod
from typing import Any, Self, TypeVar

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks, experts, formats, operand_kinds, quantising
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.epilogues import epilogue_of, is_gated
from jitgemm.spec.fields import between, check_fields, chosen_fields, fields_of, option
from jitgemm.spec.formats import DTYPES, FORMATS, FP8, TERM_DTYPES, dtype_name, result_dtype
from jitgemm.spec.operand_kinds import kinds_in
from jitgemm.spec.operands import FULL_ALIGNMENT, OPERANDS
from jitgemm.spec.packing import (
    ACTIVATIONS,
    PACKED_FORMATS,
    PANEL_ROWS,
    Packing,
    group_size_for,
    stored_group,
)
from jitgemm.spec.traits import FEW_FILTERS, GATE_RUN, LAYOUTS, MAX_EXTENT, SharedFields, Traits, checked_alignment
from jitgemm.spec.window import MAX_IMAGE_SIDE, MAX_WINDOW_FIELD, Pair, Window, pair, window_of

# This many int8 products, each of up to 128 * 128, can overflow an int32.
WRAPPING_K = 2**31 // 128**2


GEOMETRY = ("window", "image", "stride", "padding", "dilation")


def _sides(help: str, least: int, most: int = MAX_WINDOW_FIELD) -> Any:
    return option(None, help, functools.partial(pair, least=least, most=most), metavar="HxW")


def check_convolved(dtype: str) -> None:
    if dtype not in (allowed := [name for name, format in FORMATS.items() if format.convolves]):
        raise ArgumentTypeError(f"convolutions take {', '.join(allowed)}, not {dtype}; convert the inputs")


def geometry_fields(window: Window, image: Pair) -> dict[str, Any]:
    return dict(zip(GEOMETRY, (window.size, image, *window[2:]), strict=True))


@dataclass(frozen=True)
class Problem(SharedFields):
    """`out[m, n] = activation(alpha * a[m, k] @ b[k, n] + beta * c[m, n] + bias[n])`, `batch` times over.

    `c_dtype` and `bias_dtype` are None when that term is absent. `tf32` lets fp32 inputs be rounded to
    tf32, and means nothing for others. An `align_*` is the largest power of two, up to 16,
    that divides an operand's address and strides in bytes; None stands for a packed array. The output counts as no
    more aligned than a packed one, since its lines must also end on that boundary.

    With a gated activation, such as "swiglu", `n` counts all the columns of `b`, and `out` has half as many.

    An `Epilogue` is kept as its text. `operands` gives the kind and dtype of each of its operands that is an array, as
    in `{"gain": "column:bf16"}`. The kinds are "column", "row", "element" and "group".

    With `quantize_a`, `dtype` is that of `a` as it is passed, and `b_dtype` the weight's. With `quantize_out`, the
    result is rounded to `out_dtype` and then quantised.

    `b_dtype` is also for FP8 operands of two kinds. `scaling` is as for `gemm`. `fast_accumulation` leaves FP8 sums in
    the tensor cores' own precision, and means nothing for others. With a `grouping`, `batch` counts the groups: under
    "offsets" and "indices" they share the `m` rows, under "counts" each has room for `m`, and under "k" they share `k`.

    With a `b_format`, `b` is a `PackedWeight` of that format, `group_size` and `act_order_k`.

    With `top_k`, this is a whole expert layer, which `Problem.moe` describes more simply. `m` counts its tokens and
    `batch` its experts, and `b` is its gate_up weight.

    With a `window`, this is a convolution of images of the size `image`, which `Problem.conv2d` describes more simply.
    `m` counts the results' pixels, `n` their channels, and `k` the elements of one filter.
    """

    m: int
    n: int
    k: int
    dtype: str = option("bf16", f"one of {', '.join(FORMATS)}; by default bf16", dtype_name)
    _: KW_ONLY
    batch: int = option(1, "matrices in a batch, or with a grouping, groups", between(0, MAX_EXTENT))
    window: tuple[int, int] | None = _sides("a convolution's filter", 1)
    image: tuple[int, int] | None = _sides("a convolution's input", 1, MAX_IMAGE_SIDE)
    stride: tuple[int, int] | None = _sides("of a convolution; one number stands for both sides", 1)
    padding: tuple[int, int] | None = _sides("likewise", 0)
    dilation: tuple[int, int] | None = _sides("likewise", 1)
    top_k: int | None = option(
        None, "makes it an expert layer, of M tokens and --batch experts", between(1, experts.MAX_TOP_K)
    )
    global_experts: int | None = option(None, "the length of a layer's expert_map", between(0, MAX_EXTENT))
    weighted_input: bool = option(False, "apply the router's weights to the experts' input", checks.flag)
    down_bias_dtype: str | None = option(None, "a layer's down weight has a bias of this dtype", dtype_name)
    layout_down: str | None = option(None, "of a layer's down weight, if it differs from layout_b", LAYOUTS)
    align_down: int | None = option(None, "likewise; by default as if packed", checked_alignment, metavar="BYTES")

    @classmethod
    def moe(
        cls, tokens: int, hidden: int, width: int, experts: int, top_k: int, dtype: str = "bf16", **fields: Any
    ) -> Self:
        """The problem that `jitgemm.moe` solves. `width` is an expert's, and `activation` is by default "swiglu"."""
        fields = {"activation": "swiglu", **fields}
        n = checks.integer("width", width, 1) * (1 + is_gated(fields["activation"]))
        return cls(tokens, n, hidden, dtype, batch=experts, top_k=top_k, **fields)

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
        for name in "mnk":
            vars(self)[name] = checks.integer(name, getattr(self, name), 0, MAX_EXTENT)
        check_fields(self)
        if self.gated and self.n % 2:
            title = epilogue_of(self.activation).title
            raise ArgumentError(f"{title} needs an even N, the gate's columns and as many more, not {self.n}")
        if self.b_dtype == self.dtype:
            vars(self)["b_dtype"] = None
        if self.top_k and self.b_dtype:
            vars(self)["quantize_a"] = True
        experts.check_layer(self, MAX_EXTENT)
        self._check_quantising()
        self._check_epilogue(formats.epilogue_dtype(result_dtype(self.dtype, self.out_dtype)))
        self._settle_convolution()
        self._settle_packing()

    def _check_quantising(self) -> None:
        if self.quantize_a:
            quantising.check_dtypes(self.dtype, "packed" if self.b_format else self.b_dtype or self.dtype)
            if not self.scaling:
                raise ArgumentError("quantize_a needs a scaling, which is that of the weight too")
        elif self.b_dtype and not (self.dtype in FP8 and self.b_dtype in FP8):
            raise ArgumentTypeError(
                f"a is {self.dtype} but b is {self.b_dtype}; only the two kinds of FP8 can be mixed"
                + ", unless quantize_a is set" * bool(quantising.advice(self.dtype, self.b_dtype))
            )
        if (self.quantize_a or self.quantize_out) and (self.window or self.grouping not in (None, "offsets", "counts")):
            raise ArgumentError(
                "quantize_a and quantize_out serve plain GEMMs, and groups by offsets or counts along M"
            )
        if self.quantize_out and (rounded := result_dtype(self.dtype, self.out_dtype)) not in ACTIVATIONS:
            raise ArgumentTypeError(
                f"quantize_out rounds to {' or '.join(ACTIVATIONS)} first, not to {rounded}; set out_dtype"
            )

    def _settle_packing(self) -> None:
        if not self.b_format:
            if self.group_size is not None or self.act_order_k:
                raise ArgumentError("group_size and act_order_k describe a packed weight; name its b_format too")
            return
        vars(self).update(group_size=group_size_for(self.b_format, self.group_size, self.k), align_b=None)
        if self.dtype not in ACTIVATIONS:
            raise ArgumentTypeError(
                f"a packed weight takes activations in {' or '.join(ACTIVATIONS)}, not {self.dtype}; convert them"
            )
        if self.layout_b != "col" or self.window or self.grouping == "k":
            raise ArgumentError("a packed weight is [N, K], and serves neither convolutions nor groups along K")
        may_sort = not (self.grouping or PACKED_FORMATS[self.b_format].has_fixed_group)
        if self.act_order_k and (self.act_order_k < self.k or not may_sort):
            raise ArgumentError(f"act_order_k is for one weight of int4, int8 or e4m3, and is at least K = {self.k}")

    @property
    def packing(self) -> Packing | None:
        shape = (self.batch,) * (self.batch != 1 or bool(self.grouping or self.top_k)) + (self.n, self.k)
        return Packing(self.b_format, self.group_size, shape, self.act_order_k) if self.b_format else None

    @property
    def multiplied(self) -> Self:
        """The product that is left once `a` is quantised, or put in the order of an act-order weight's columns."""
        copied: dict[str, Any] = {"layout_a": "row", "align_a": FULL_ALIGNMENT}
        if self.quantize_a:
            codes = quantising.codes_for(str(self.b_dtype))
            return replace(self, dtype=codes, out_dtype=self.out_dtype or self.dtype, quantize_a=False, **copied)
        return replace(self, k=self.act_order_k, act_order_k=None, **copied) if self.act_order_k else self

    @property
    def unpacked(self) -> Self:
        """The plain product that is left once a packed `b` has been decoded into padded rows."""
        return replace(self.multiplied, b_format=None, group_size=None, align_b=FULL_ALIGNMENT)

    def _settle_convolution(self) -> None:
        given = {name: value for name in GEOMETRY if (value := getattr(self, name)) is not None}
        if not given:
            return
        if not (self.window and self.image):
            raise ArgumentError(f"with {', '.join(given)} this is a convolution, which needs both window and image")
        vars(self).update({name: None for name, sides in given.items() if sides == Window._field_defaults.get(name)})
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
        return ceil_div(self.m, max(1, prod(self.results)))

    def _check_epilogue(self, arithmetic: str) -> None:
        for name, dtype in (("c", self.c_dtype), ("bias", self.bias_dtype), ("down_bias", self.down_bias_dtype)):
            if dtype not in (None, *TERM_DTYPES[arithmetic]):
                raise ArgumentTypeError(
                    f"{name} is {dtype}, but this result's epilogue is in {arithmetic} and takes "
                    f"{' or '.join(TERM_DTYPES[arithmetic])}; convert {name}"
                )
        operand_kinds.check_names(epilogue := self.epilogue, kinds := kinds_in(self.operands))
        operand_kinds.check_dtypes(kinds, arithmetic)
        if arithmetic == "int32" and epilogue and not epilogue.is_exact:
            raise ArgumentError(f"an int32 result cannot hold {epilogue.title}; ask for a floating-point out_dtype")
        if self.scaling and arithmetic != "fp32":
            raise ArgumentError(
                f"scales are fp32, and cannot go into an {arithmetic} result; ask for another out_dtype"
            )
        formats.check_scaling(self.scaling, self.b_dtype or self.dtype)
        if formats.varies_along_k(self.scaling) and self.fast_accumulation:
            raise ArgumentError("block scales are applied as sums are promoted, which fast_accumulation skips; drop it")

    @property
    def is_empty(self) -> bool:
        return 0 in (self.m, self.n, self.batch)

    @property
    def out_columns(self) -> int:
        return self.n // 2 if self.gated else self.n

    def shape_of(self, name: str) -> tuple[int, ...]:
        """An operand's shape as a GEMM has it, led by the batch unless its matrices or groups share one."""
        operand, sizes = OPERANDS[name], {"m": self.m, "n": self.out_columns if name == "out" else self.n, "k": self.k}
        if name == "scale_out":
            sizes["n"] = ceil_div(self.out_columns, formats.SCALE_BLOCK)
        if kind := self.slots.get(name):
            sides = (self.m if "m" in kind.axes else 1, self.out_columns if "n" in kind.axes else 1)
            return sides if self.stacked and "m" in kind.axes else (self.batch, *sides)
        shape = tuple(sizes[axis] for axis in operand.axes) or (self.m if self.rows.groups == "M" else self.batch,)
        is_batched = operand.batched_like and "G" in getattr(self.rows, operand.batched_like)
        if operand.needs == "scaling":
            shape = formats.scale_shapes(self.scaling, (self.m,), self.n, self.k)[name == "scale_b"]
            is_batched = is_batched or (self.grouping == "k" and not formats.varies_along_k(self.scaling))
        return (self.batch, *shape) if is_batched else shape

    def array_shape(self, name: str) -> tuple[int, ...]:
        """`shape_of`, but a convolution's operands are NHWC and KRSC."""
        shape, window = self.shape_of(name), self.convolution
        if not (window and self.image and len(shape) > 1):
            return shape
        if (kind := self.slots.get(name)) and "m" not in kind.axes:
            return shape[-1:]
        inputs = {"a": (self.images, *self.image, window.channels), "b": (self.n, *window.size, window.channels)}
        return inputs.get(name, (self.images, *self.results, shape[-1]))

    @property
    def traits(self) -> Traits:
        out_dtype, window = result_dtype(self.dtype, self.out_dtype), self.convolution
        size = DTYPES[self.dtype].bytes
        align_a = self.align_a or self._packed_alignment(self.m, self.k, self.layout_a, self.dtype)
        packed_out = self._packed_alignment(self.m, self.out_columns, self.layout_out, out_dtype)
        if window:  # no vector may straddle two pixels
            align_a = gcd(self.align_a or FULL_ALIGNMENT, window.channels * size)
        # A group's first row is only as aligned as one element, in lines that run along M.
        if self.stacked and self.layout_a == "col":
            align_a = size
        if self.ragged and self.layout_out == "col":
            packed_out = DTYPES[out_dtype].bytes
        may_wrap = self.dtype == "int8" and out_dtype != "int32" and self.k >= WRAPPING_K
        shared: dict[str, Any] = {name: getattr(self, name) for name in fields_of(SharedFields)}
        shared |= {
            "b_dtype": self.b_dtype or self.dtype,
            "out_dtype": out_dtype,
            "align_a": align_a,
            "align_b": self.align_b or self._packed_alignment(self.k, self.n, self.layout_b, self.dtype),
            "align_out": gcd(self.align_out or FULL_ALIGNMENT, packed_out),
            "tf32": self.tf32 and self.dtype == "fp32",
            "fast_accumulation": self.fast_accumulation and self.dtype in FP8,
        }
        shared["activation"], shared["operands"] = operand_kinds.anonymous(self.activation, self.operands)
        if self.quantize_a:
            shared["align_b"] = self.align_b or self._packed_alignment(self.k, self.n, self.layout_b, shared["b_dtype"])
        if self.quantize_out:  # the codes go through any strides, and the values that precede them into packed rows
            shared |= {"layout_out": "row", "align_out": self._packed_alignment(1, self.out_columns, "row", out_dtype)}
        if self.b_format:
            shared |= {"align_b": FULL_ALIGNMENT, "group_size": self.group_size and stored_group(self.group_size)}
        return Traits(
            **shared,
            dtype=self.dtype,
            promotes=not self.fast_accumulation if self.dtype in FP8 else may_wrap,
            whole_gate_runs=self.gated and self.out_columns % GATE_RUN == 0,
            gate_skew=self.out_columns % PANEL_ROWS // GATE_RUN if self.halved and self.b_format else 0,
            window=window,
            few_filters=bool(window) and self.n <= FEW_FILTERS,
        )

    def __repr__(self) -> str:
        shown_fields = {name: getattr(self, name) for name in ("m", "n", "k", "dtype")} | chosen_fields(self)
        return f"Problem({', '.join(f'{name}={value!r}' for name, value in shown_fields.items())})"

    def _packed_alignment(self, rows: int, columns: int, layout: str, dtype: str) -> int:
        lines, line_length = (rows, columns) if layout == "row" else (columns, rows)
        return gcd(FULL_ALIGNMENT, line_length * DTYPES[dtype].bytes) if lines else FULL_ALIGNMENT


@dataclass(frozen=True, kw_only=True, repr=False)
class RoutedProblem(Problem):
    """One of an expert layer's two GEMMs. Its groups are the runs of sorted routes, or else single routes."""

    routing: str
    weighs_rows: bool = False
    expected_groups: int = 1

    @property
    def traits(self) -> Traits:
        traits = replace(super().traits, routing=self.routing, weighs_rows=self.weighs_rows)
        whole_vectors = gcd(traits.align_a, self.k * DTYPES[self.dtype].bytes)
        return replace(traits, align_a=whole_vectors) if traits.gathers else traits


AnyProblem = TypeVar("AnyProblem", bound=Problem)


def without_window(problem: AnyProblem) -> AnyProblem:
    """The plain GEMM of the same sizes, which is what a pointwise filter makes of whole images."""
    geometry: dict[str, Any] = dict.fromkeys(GEOMETRY)
    return replace(problem, **geometry)

"""Reads a convolution's arrays as the operands of a GEMM."""

from collections.abc import Mapping
from dataclasses import replace
from math import gcd, prod
from typing import Any

from jitgemm.arrays.view import FROM_TORCH, View, packed_strides
from jitgemm.dispatch.layouts import MAX_STRIDE_BYTES, Scattered
from jitgemm.dispatch.product import Product, merged_stride, product_of, readings
from jitgemm.errors import ArgumentError, UnsupportedError
from jitgemm.spec import checks
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT, Images, Matrix, Operands
from jitgemm.spec.problem import Problem, check_convolved, geometry_fields
from jitgemm.spec.window import MAX_IMAGE_SIDE, STEPS, Window, channels_first_advice, pair, window_of

WEIGHT_LAYOUTS = ("krsc", "kcrs")


def checked_weight_layout(layout: Any) -> str | None:
    if layout is None:
        return None
    return checks.choice("weight_layout", layout.lower() if isinstance(layout, str) else layout, WEIGHT_LAYOUTS)


def convolution_of(views: Mapping[str, View], keywords: Mapping[str, Any], fields: Mapping[str, Any]) -> Product:
    """`keywords` hold the stride, the padding, the dilation and the weight's layout."""
    x, weight, weight_layout = views["a"], views["b"], checked_weight_layout(keywords.get("weight_layout"))
    is_kcrs = len(x.shape) == len(weight.shape) == 4 and (weight_layout or _layout_of(weight, x.shape[3])) == "kcrs"
    if is_kcrs:
        weight = weight._replace(shape=channels_last(weight.shape), strides=channels_last(weight.strides))
    window = window_of(x.shape, weight.shape, *(keywords[name] for name in STEPS))
    check_convolved(x.dtype)
    if window.channels > 1 and x.strides[3] != 1 and 0 not in x.shape:
        raise UnsupportedError(f"{x}, so its channels are apart, as in NCHW; {_packing_advice(x)}")
    flat = product_of({**views, "a": _windows(x, window), "b": _filters(weight, is_kcrs)}, True, fields)
    return flat.with_views(a=x, b=weight)._replace(window=window)


def channels_last(values: tuple[int, ...]) -> tuple[int, ...]:
    return values[0], *values[2:], values[1]


def _layout_of(weight: View, channels: int) -> str:
    """KRSC, unless it is torch's and also fits torch's own order, in which the channels come second."""
    count, *filter_shape = weight.shape
    has_both_readings = filter_shape[0] == filter_shape[2] == channels and count * prod(filter_shape) > count
    if not (has_both_readings and weight.flags & FROM_TORCH):
        return "krsc"
    if channels > 1 and channels_last(weight.strides)[1:] == packed_strides(channels_last(weight.shape))[1:]:
        return "kcrs"  # torch.channels_last
    raise ArgumentError(
        f"{weight.name} has shape {list(weight.shape)}, which fits both [K, height, width, C] and torch's "
        "[K, C, height, width]; say which it is with weight_layout='krsc' or weight_layout='kcrs'"
    )


def as_gemm(product: Product, may_be_plain: bool = True) -> tuple[Product, Operands[Matrix], Images | None]:
    """The same product with a row of `a` for each window, its matrices, and the images unless it is a plain GEMM."""
    (x, weight, out, c, _, _, _, _, *others), window = product.views, product.window
    assert window
    is_plain = may_be_plain and window.is_pointwise and merged_stride(list(x.shape[:3]), x.strides[:3]) is not None
    flat = product.with_views(a=x if is_plain else _windows(x, window), b=_filters(weight))
    matrices = next(readings(flat), None)
    if not matrices or (matrices.out.batch > 1 and 0 not in out.shape):
        raise UnsupportedError(
            f"the pixels of out, of c and of an epilogue's operands must be evenly spaced, as in an NHWC array or "
            f"a slice of its channels ({'; '.join(str(view) for view in (out, c, *others) if view)}); pass "
            "contiguous arrays of the result's whole shape"
        )
    (count, height, width, _), (images, lines, pixels) = x.shape, _pixel_strides(x)
    return flat, matrices, None if is_plain else Images(window, (count, height, width), (images, lines, pixels))


def with_window(problem: Problem, images: Images) -> Problem:
    if problem.layout_out != "row":  # the least alignment goes through any strides
        problem = replace(problem, layout_out="row", align_out=DTYPES[problem.traits.out_dtype].bytes)
    return replace(problem, **geometry_fields(images.window, images.shape[1:]))


def _windows(x: View, window: Window) -> View:
    """Stands for the array of windows. It has no strides of its own, and an address as aligned as every pixel is."""
    size = DTYPES[x.dtype].bytes
    results = window.results(pair("the image's size", x.shape[1:3], 1, MAX_IMAGE_SIDE))
    strides = (stride * size if 0 <= stride * size < MAX_STRIDE_BYTES else size for stride in _pixel_strides(x))
    alignment = gcd(FULL_ALIGNMENT, x.address_offset, window.channels * size, *strides)
    shape = (x.shape[0], *results, window.taps * window.channels)
    return x._replace(shape=shape, strides=(0, 0, 0, 1), address_offset=alignment % FULL_ALIGNMENT)


def _pixel_strides(x: View) -> list[int]:
    """A dimension of size 1 may have any stride, so it gets a harmless one."""
    return [
        stride if extent > 1 else packed
        for extent, stride, packed in zip(x.shape[:3], x.strides, packed_strides(x.shape), strict=False)
    ]


def _filters(weight: View, is_kcrs: bool = False) -> View:
    """The weight as [N, K]."""
    count, height, width, channels = weight.shape
    stride = merged_stride([height, width, channels], weight.strides[1:]) if count else 1
    if stride is None:
        advice = "make its channels last in memory, as torch.channels_last does" if is_kcrs else _packing_advice(weight)
        message = f"{weight}, so a filter's elements are not evenly spaced, as in KCRS or a slice; {advice}"
        raise Scattered(message, "b" if is_kcrs else None)  # a KCRS weight is meant to be repacked
    return weight._replace(shape=(count, height * width * channels), strides=(weight.strides[0], stride))


def _packing_advice(view: View) -> str:
    """To permute a view whose shape is already right would give wrong results, where the sizes happen to fit."""
    if view.strides[1] == 1 and view.shape[1] > 1:
        return f"if its second dimension is the channels, {channels_first_advice(view.name)}"
    return f"pass {view.name}.contiguous(), or give channels_last tensors to jitgemm.integrations.torch.conv2d"

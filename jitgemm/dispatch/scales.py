"""Checks the shapes of a call's scales, and reads each as one array of a known shape."""

import math
from collections.abc import Iterator
from typing import Any

from jitgemm.arrays.view import View, packed_strides
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks
from jitgemm.spec.formats import SCALINGS, Shape, varies_along_k


def scaling_of(scaling: Any, scale_a: View | None, scale_b: View | None, quantize_a: bool) -> str | None:
    if scaling is not None:
        checks.choice("scaling", scaling, SCALINGS)
    elif not (scale_a or scale_b or quantize_a):
        return None
    if quantize_a and (scale_a or not scale_b):
        raise ArgumentError("quantize_a makes scale_a itself, so pass scale_b alone")
    if not (scale_a or quantize_a) or not scale_b:
        missing = " and ".join(name for name, view in (("scale_a", scale_a), ("scale_b", scale_b)) if not view)
        raise ArgumentError(f"a scaled call needs both scales, but lacks {missing}; pass ones for an unscaled operand")
    views = [view for view in (scale_a, scale_b) if view]
    for view in views:
        if view.dtype != "fp32":
            raise ArgumentTypeError(f"{view.name} is {view.dtype}, but scales must be fp32; convert it")
    if scaling is None and (quantize_a or any(math.prod(view.shape) != 1 for view in views)):
        shapes = " and ".join(f"{view.name} {list(view.shape)}" for view in views)
        of_a = "the scales of a and " * quantize_a
        raise ArgumentError(f"{of_a}{shapes} need their kind named; pass scaling='tensor', 'row' or 'block'")
    return scaling or "tensor"


def read_scale(view: View, scaling: str, shape: Shape, batch: Shape, lone_axis: int, cut: bool = False) -> View:
    """`view` with as many dimensions as `(*batch, *shape)`, and a size of 1 along those that share a value.

    `lone_axis` is that of K, which row scales may leave out. `cut` says that the batch's groups cut up one matrix.
    """
    for given, full in _forms(scaling, shape, batch, lone_axis, cut):
        if view.shape == given:
            return view._replace(shape=full, strides=_strides_as(view, full))
    if not varies_along_k(scaling) and math.prod(view.shape) == 1:
        rank = len(batch + shape)
        return view._replace(shape=(1,) * rank, strides=(0,) * rank)
    forms = dict.fromkeys(str(list(given)) for given, _ in _forms(scaling, shape, batch, lone_axis, cut))
    raise ArgumentError(
        f"with scaling={scaling!r}, {view.name} must have shape {' or '.join(forms)}, not {list(view.shape)}"
    )


def _forms(scaling: str, shape: Shape, batch: Shape, lone_axis: int, cut: bool) -> Iterator[tuple[Shape, Shape]]:
    """Each shape that a caller may pass, with the one that it stands for."""
    shapes = [shape]
    if len(shape) > 2:
        shapes.append((math.prod(shape[:-1]), shape[-1]))
    if not varies_along_k(scaling):
        shapes += [() if scaling == "tensor" else each[:-1] if lone_axis == -1 else each[1:] for each in shapes]
    shared = (1,) * len(batch)
    for given in shapes:
        yield given, shared + shape
        if batch and (not cut or scaling == "tensor"):
            yield batch + given, batch + shape
    if batch:
        yield shared + shape, shared + shape
        if scaling == "row":
            yield (*batch, 1, 1), (*batch, 1, 1)


def _strides_as(view: View, shape: Shape) -> Shape:
    """For a shape that only adds dimensions of size 1 to the view's, or splits some of its own."""
    if 0 in shape:
        return (0,) * len(shape)
    dimensions = zip(packed_strides(view.shape), view.strides, view.shape, strict=True)
    steps = [(step, stride) for step, stride, extent in dimensions if extent > 1]
    return tuple(
        next(stride * (wanted // step) for step, stride in steps if step <= wanted) if extent > 1 else 0
        for extent, wanted in zip(shape, packed_strides(shape), strict=True)
    )

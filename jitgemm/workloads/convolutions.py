"""A convolution as people describe it: by the shapes of its input and its weight."""

from typing import Any, NamedTuple

from jitgemm.spec import checks
from jitgemm.spec.problem import GEOMETRY, Problem
from jitgemm.spec.request import Fields
from jitgemm.spec.shapes import EVERY_M, Shape, parse_extents
from jitgemm.spec.traits import MAX_EXTENT
from jitgemm.spec.window import STEPS, Pair, window_of

# What a convolution restricts. They are checked here, since a pointwise one goes on as a plain GEMM.
_CHECKED = ("dtype", "layout_a", "layout_out", "batch", "scaling", "grouping")

# Kernels do not depend on the image, but a problem needs one.
_ANY_IMAGE = (224, 224)

Extents = tuple[int, int, int, int]


class Convolution(NamedTuple):
    x: Extents
    weight: Extents
    stride: int | Pair = 1
    padding: int | Pair = 0
    dilation: int | Pair = 1

    @property
    def steps(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STEPS}

    @property
    def out_shape(self) -> Extents:
        return self.x[0], *window_of(*self).results(self.x[1:3]), self.weight[0]

    def problem(self, dtype: str, **fields: Any) -> Problem:
        return Problem.conv2d(self.x, self.weight, dtype, **self.steps, **fields)


class Flattened(NamedTuple):
    """A convolution in the form that every request has."""

    shape: Shape
    fields: Fields


def parse_convolution(x: str, weight: str, fields: Fields) -> Convolution:
    """`fields` hold the steps, as text."""
    steps: dict[str, Any] = {name: parse_extents(fields[name], f"--{name}") for name in STEPS if name in fields}
    return Convolution(_extents(x, "--conv's input", "NHWC"), _extents(weight, "--conv's weight", "KRSC"), **steps)


def flattened(x: str, weight: str, fields: Fields) -> Flattened:
    """An `x` of "all" stands for every batch and every size of image."""
    is_any = x.strip().lower() == "all"
    layer = parse_convolution(f"1x1x1x{_extents(weight, 'the weight', 'KRSC')[3]}" if is_any else x, weight, fields)
    if is_any:
        height, width = map(max, window_of(*layer).span, _ANY_IMAGE)
        layer = layer._replace(x=(1, height, width, layer.x[3]))
    problem = layer.problem(**{"dtype": "bf16"} | {name: fields[name] for name in _CHECKED if name in fields})
    shape = Shape(EVERY_M if is_any else range(problem.m, problem.m + 1), problem.n, problem.k)
    return Flattened(shape, {name: getattr(problem, name) for name in GEOMETRY})


def _extents(text: str, name: str, axes: str) -> Extents:
    count, height, width, channels = checks.integers(name, parse_extents(text, name), axes, MAX_EXTENT)
    return count, height, width, channels

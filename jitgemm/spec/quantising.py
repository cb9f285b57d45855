"""The table of the ways to quantise, which templates/common/quantising.cuh.j2 and the reference both follow."""

from typing import NamedTuple

from jitgemm.errors import ArgumentTypeError
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import FP8, SCALE_BLOCK, Shape

INPUTS = ("bf16", "fp16", "fp32")

# The dtypes of codes, and the code that the largest magnitude under a scale gets.
LARGEST_CODES = {"e4m3": 448.0, "e5m2": 57344.0, "int8": 127.0}

RESULT_CODES = "e4m3"

_LEAST_NORMAL = 2.0**-126


class Formula(NamedTuple):
    """For the largest finite magnitude `a` and the largest code `top`, all in fp32.

    The scale is `max(max(a, least_magnitude) / top, least_scale)`.
    """

    least_magnitude: float
    least_scale: float
    codes: str  # "divide" for x / scale, "invert" for x * (1 / scale), and "stretch" for x * (top / a)


def formula_for(scaling: str, codes: str) -> Formula:
    """vLLM's CUDA kernels' own. Where those have no floor, ours is just enough to keep 1 / scale finite."""
    top = LARGEST_CODES[codes]
    if codes == "int8":
        return Formula(top * _LEAST_NORMAL, 0.0, "stretch")
    return {
        "tensor": Formula(0.0, _LEAST_NORMAL, "invert"),
        "row": Formula(0.0, 1 / (top * 512), "divide"),
        "block": Formula(1e-10, 0.0, "divide"),
    }[scaling]


# DeepGEMM's helpers, and vLLM's for weights, are torch code: s = max(a, this) * (1 / top), and x * (1 / s).
HELPERS_LEAST_MAGNITUDE = 1e-4


def codes_for(weight: str) -> str:
    """What activations are quantised to."""
    return "e4m3" if weight in FP8 else weight


def advice(dtype: str, weight: str) -> str:
    return ", or pass quantize_a=True" * (dtype in INPUTS and weight in LARGEST_CODES)


def check_dtypes(dtype: str, weight: str) -> None:
    if dtype not in INPUTS or weight not in LARGEST_CODES:
        raise ArgumentTypeError(
            f"quantize_a takes activations in {' or '.join(INPUTS)}, and a plain weight in "
            f"{' or '.join(LARGEST_CODES)}, but they are {dtype} and {weight}"
        )


def scales_shape(shape: Shape, scaling: str, weight: bool) -> Shape:
    *leading, k = shape
    if scaling == "tensor":
        return (*leading[:-1], 1, 1) if weight else (1,)
    if scaling == "row":
        return *leading, 1
    if weight:
        leading[-1] = ceil_div(leading[-1], SCALE_BLOCK)
    return *leading, ceil_div(k, SCALE_BLOCK)

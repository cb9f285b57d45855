"""Quantising on the host, bit for bit as the kernels should."""

import numpy as np

from jitgemm.spec.formats import FP8
from jitgemm.spec.quantising import HELPERS_LEAST_MAGNITUDE, LARGEST_CODES, formula_for
from jitgemm.testing.values import Values, nearest


def magnitudes(x: Values) -> Values:
    return np.where(np.isfinite(x), abs(x), 0)


def quantised(
    x: Values, largest: Values, scaling: str, dtype: str, power_of_two: bool = False, like_helpers: bool = False
) -> tuple[Values, Values]:
    """The codes' values and their scales, for the largest of the `magnitudes` that shares each element's scale."""
    x, top, (least_magnitude, least_scale, codes) = (
        x.astype(np.float32),
        np.float32(LARGEST_CODES[dtype]),
        formula_for(scaling, dtype),
    )
    like_helpers = like_helpers and scaling == "block"
    largest = np.maximum(
        largest.astype(np.float32), np.float32(HELPERS_LEAST_MAGNITUDE if like_helpers else least_magnitude)
    )
    scales = largest * (1 / top) if like_helpers else np.maximum(largest / top, np.float32(least_scale))
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales, dtype=np.float64))).astype(np.float32)
    if codes == "divide" and not like_helpers:
        scaled = x / scales
    else:
        scaled = x * (top / largest if codes == "stretch" and not power_of_two else 1 / scales)
    if dtype in FP8:
        return np.where(np.isfinite(x), nearest(np.nan_to_num(scaled).clip(-top, top), dtype), np.nan), scales
    return np.where(np.isfinite(x), np.rint(scaled), 0), scales

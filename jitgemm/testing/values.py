"""Random values for each operand, and their bits. NumPy has no bf16 or FP8."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgemm.spec.formats import DTYPES, FP8, epilogue_dtype
from jitgemm.spec.operands import OPERANDS
from jitgemm.spec.problem import Problem

Values = NDArray[Any]
Indices = NDArray[np.int64]

# Bytes of this make a NaN in every floating-point type, and -1 in an integer one.
NAN = 0xFF

# The largest exact input, by the result's dtype. The wider ranges show up a sum that is taken in too narrow a type.
_WIDE_REACH = {"fp64": 2**14, "int32": 127}
_REACH = 3

# Quantising stretches normal values to about this standard deviation, and clips them at this limit.
_QUANTISED = {"int8": (32, 127), "int32": (32, 127)} | dict.fromkeys(FP8, (100, 448))

# The bits of the mantissa, the least normal exponent, and the largest value.
_PRECISIONS = {
    "fp32": (23, -126, 2.0**128 - 2.0**104),
    "bf16": (7, -126, 2.0**128 - 2.0**120),
    "fp16": (10, -14, 65504.0),
}
_PRECISIONS |= {"e4m3": (3, -6, 448.0), "e5m2": (2, -14, 57344.0)}


def to_bits(values: Values, dtype: str) -> Values:
    """Finite values, rounded to the nearest and ties to even. FP8 rounds towards zero."""
    if dtype in FP8:  # each is some of an fp16's bits; the division makes up for e4m3's smaller exponent bias
        half = (values / (256 if dtype == "e4m3" else 1)).astype(np.float16).view(np.uint16)
        return np.asarray(half >> 8 & 0x80 | half >> (7 if dtype == "e4m3" else 8) & 0x7F, np.uint8)
    if dtype != "bf16":
        return values.astype(DTYPES[dtype].long_name).view(f"u{DTYPES[dtype].bytes}")
    wide = values.astype(np.float32).view(np.uint32)
    return np.asarray((wide + 0x7FFF + (wide >> 16 & 1)) >> 16, np.uint16)


def from_bits(bits: Values, dtype: str) -> Values:
    if dtype in FP8:
        wide, shift, factor = bits.astype(np.uint16), *((7, 256) if dtype == "e4m3" else (8, 1))
        values = ((wide & 0x80) << 8 | (wide & 0x7F) << shift).view(np.float16).astype(np.float32) * factor
        return np.where(wide & 0x7F == 0x7F, np.float32(np.nan), values)
    if dtype == "fp16":  # on which NumPy computes slowly
        return bits.view(np.float16).astype(np.float32)
    return (bits.astype(np.uint32) << 16).view(np.float32) if dtype == "bf16" else bits.view(DTYPES[dtype].long_name)


def rounded(values: Values, dtype: str) -> Values:
    """As a kernel's results are: first to the dtype of its epilogue."""
    with np.errstate(over="ignore"):
        return from_bits(to_bits(values.astype(DTYPES[epilogue_dtype(dtype)].long_name), dtype), dtype)


def exact_values(problem: Problem, name: str, shape: tuple[int, ...], generator: np.random.Generator) -> Values:
    """Small integers, and scales that are powers of two, so that every sum is exact in any order."""
    traits, reach = problem.traits, _REACH
    if OPERANDS[name].needs == "scaling":
        return generator.choice(np.array([0.5, 1, 2]), shape)
    is_linear = problem.activation in (None, "relu")  # others would saturate or overflow
    if is_linear and traits.dtype_of(name) in (traits.dtype, traits.out_dtype):
        reach = _WIDE_REACH.get(traits.out_dtype, _REACH)
    return generator.integers(-reach, reach + 1, shape, np.int16)


def normal_bits(problem: Problem, name: str, count: int) -> Values:
    """Normally distributed values, or for scales uniform ones, which are the same in every run."""
    carrier, factor = normalisation(problem)
    return _normal_bits(name, str(problem.traits.dtype_of(name)), factor if name == carrier else 1, count)


def normalisation(problem: Problem) -> tuple[str, float]:
    """What carries the factor that brings sums of `normal_bits` to about 1, and that factor.

    Such sums overflow no dtype, bend in every activation, and do not drown c or the bias.
    """
    deviation, of_b = (_QUANTISED.get(each, (1, 0))[0] for each in (problem.dtype, problem.b_dtype or problem.dtype))
    factor = 2.0 ** -round(math.log2(deviation * of_b * math.sqrt(max(1, problem.k))))
    carrier = "scale_b" if problem.scaling else "b" if deviation == 1 else "alpha"
    return carrier, 1.0 if DTYPES[problem.traits.out_dtype].is_integer else factor


@functools.lru_cache(maxsize=16)
def _normal_bits(name: str, dtype: str, factor: float, count: int) -> Values:
    generator = np.random.default_rng(list(OPERANDS).index(name))
    if OPERANDS[name].needs == "scaling":
        return to_bits(factor * generator.uniform(0.5, 1.5, count), dtype)
    deviation, limit = _QUANTISED.get(dtype, (factor, math.inf))
    values = np.clip(deviation * generator.standard_normal(count), -limit, limit)
    return to_bits(np.rint(values) if DTYPES[dtype].is_integer else values, dtype)


def nearest(values: Values, dtype: str) -> Values:
    """The nearest that a floating-point `dtype` holds, with ties to even. e4m3 saturates."""
    bits, least_exponent, largest = _PRECISIONS[dtype]
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, least_exponent) - bits)
    found = np.rint(values / step) * step
    return np.asarray(np.where(abs(found) > largest, np.copysign(largest if dtype == "e4m3" else np.inf, found), found))

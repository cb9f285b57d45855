"""The kernels that quantise an array. One serves every size and every layout."""

from typing import Any

from jitgemm import process
from jitgemm.errors import UnsupportedError
from jitgemm.kernels.copies import copying_kernel
from jitgemm.kernels.family import Kernel
from jitgemm.spec.formats import FP8
from jitgemm.spec.problem import Problem
from jitgemm.spec.quantising import HELPERS_LEAST_MAGNITUDE, LARGEST_CODES, formula_for
from jitgemm.spec.target import Target

MOST_QUANTISERS = 2  # for one array

_OLDEST_FOR_FP8 = 89


def quantising_constants(codes: str, scaling: str, is_fused: bool = False) -> dict[str, Any]:
    """For templates/common/quantising.cuh.j2, in a quantiser or in a GEMM's epilogue."""
    return formula_for(scaling, codes)._asdict() | {
        "dtype": codes,
        "scaling": scaling,
        "largest_code": LARGEST_CODES[codes],
        "helpers_least_magnitude": HELPERS_LEAST_MAGNITUDE,
        "marks_scale": codes not in FP8 and scaling == "row",
        "has_variants": not is_fused,
        "columns": "arguments.n() / COLUMNS_PER_RESULT" if is_fused else "arguments.k()",
    }


def quantisers(dtype: str, codes: str, scaling: str, grouping: str | None, target: Target) -> tuple[Kernel, ...]:
    """In the order of their launches. With a `grouping`, they pass over rows that no group owns."""
    if codes in FP8 and target.capability < _OLDEST_FOR_FP8:
        raise UnsupportedError(f"quantising to {codes} needs an Ada GPU (sm_89) or later, not {target.arch}")
    if scaling == "tensor":  # whose scale covers those rows too
        return tuple(_kernel(dtype, codes, scaling, None, measures, target.arch) for measures in (True, False))
    return (_kernel(dtype, codes, scaling, grouping, False, target.arch),)


@process.once
def _kernel(dtype: str, codes: str, scaling: str, grouping: str | None, measures: bool, arch: str) -> Kernel:
    name = f"jitgemm_{'measure' if measures else 'quantize'}_{dtype}_{codes}_{scaling}"
    constants = {"quantizes": quantising_constants(codes, scaling), "measures": measures}
    traits = Problem(1, 1, 1, dtype, grouping=grouping).traits
    return copying_kernel(name, "quantiser/kernel.cu.j2", "quantised", traits, arch, constants)

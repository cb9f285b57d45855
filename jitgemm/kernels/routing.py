"""The kernels that begin and end an expert layer. Each serves every size and every layout."""

from dataclasses import replace
from typing import Any

from jitgemm import process
from jitgemm.kernels.copies import copying_kernel
from jitgemm.kernels.family import Kernel
from jitgemm.kernels.quantiser import quantising_constants
from jitgemm.spec.experts import MAX_EXPERTS
from jitgemm.spec.problem import Problem

MOST_SORTERS = 64  # CTAs, each of which reads all the routes
COMBINED_COLUMNS = 256  # by one warp

_SORTING = {"max_experts": MAX_EXPERTS, "most_sorters": MOST_SORTERS}


@process.once
def sorter(arch: str) -> Kernel:
    return _kernel("sort_routes", "routing/sort.cu.j2", "bf16", arch, _SORTING)


@process.once
def quantising_sorter(dtype: str, codes: str, scaling: str, arch: str) -> Kernel:
    """It also quantises each token once, by row or by block."""
    constants = _SORTING | {"quantizes": quantising_constants(codes, scaling), "measures": False}
    return _kernel(f"sort_routes_{dtype}_{codes}_{scaling}", "quantiser/kernel.cu.j2", dtype, arch, constants)


@process.once
def combiner(dtype: str, arch: str) -> Kernel:
    constants = {"tile_columns": COMBINED_COLUMNS, "reads_routes_early": True}
    return _kernel(f"combine_routes_{dtype}", "routing/combine.cu.j2", dtype, arch, constants)


def _kernel(name: str, template: str, dtype: str, arch: str, constants: dict[str, Any]) -> Kernel:
    traits = replace(Problem(1, 1, 1, dtype).traits, routing="routes")
    return copying_kernel(f"jitgemm_{name}", template, "routes", traits, arch, constants)

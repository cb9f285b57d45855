"""The families for every GPU from Turing on, and for any strides: mma.sync, and the CUDA cores.

They share a loader, a main loop and an output, and differ in how a warp multiplies.
"""

import functools
from dataclasses import replace
from typing import Any

from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.family import Kernel, SearchSpace, columns_of
from jitgemm.kernels.portable import cost, instructions, rules
from jitgemm.kernels.portable.candidates import layouts
from jitgemm.kernels.portable.layout import Layout, PanelTile
from jitgemm.kernels.shared_rules import legal
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.formats import DTYPES, varies_along_k
from jitgemm.spec.packing import RUN_ROWS
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits
from jitgemm.text import times

_OLDEST_CAPABILITY = 75
_OLDEST_TO_DECODE = 80
_SUM_THREADS = 256
_PREFETCHED_BYTES_PER_SM = 64 * 1024  # about what DRAM delivers between one kernel's last load and the next one's first


class Portable:
    def __init__(self, name: str) -> None:
        self.name = name
        self.RULES = rules.rules_for(name)

    def refusal(self, traits: Traits, target: Target) -> str | None:
        if target.capability < _OLDEST_CAPABILITY:
            return f"jitgemm needs a Turing GPU (sm_75) or later, not {target.arch}"
        if self.name == "mma" and traits.dtype == "fp32" and not traits.tf32:
            return "the mma kernels multiply fp32 only with tf32=True"
        if self.name == "mma" and not instructions.available(traits.dtype, target):
            return f"{target.arch} has no mma.sync for {traits.dtype}"
        if self.name == "simt" and DTYPES[traits.dtype].bytes == 1:
            return f"the simt kernels multiply 16-bit and wider floating-point types, not {traits.dtype}"
        if varies_along_k(traits.scaling):
            return f"only the wgmma kernels apply {traits.scaling} scales"
        if traits.b_format and (self.name == "simt" or target.capability < _OLDEST_TO_DECODE):
            return f"the {self.name} kernels do not decode packed weights on {target.arch}"
        if traits.b_format and traits.halved and not traits.whole_gate_runs:
            return f"the mma kernels gate a packed weight only if each half is a multiple of {RUN_ROWS} rows"
        return None

    def search_space(self, traits: Traits, target: Target, wanted: Config) -> SearchSpace:
        passing = legal(list(layouts(self.name, traits, target, wanted)), self.RULES, wanted)
        model = functools.partial(cost.microseconds, target, traits.window.distinct_share if traits.window else 1)
        return SearchSpace(passing, columns_of(list(map(cost.features, passing))), model)

    def kernel(self, traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel:
        layout = Layout(self.name, traits, target, config)
        tile_m, tile_n, tile_k = layout.tile
        shapes = f"{times(layout.tile)}_warp{times(layout.warp_tile)}"
        types = f"{traits.dtype}_{traits.b_format}" if traits.b_format else traits.dtype
        name = f"jitgemm_{self.name}_{types}_{shapes}_stages{layout.stages}"
        # Small tiles are the ones cut into many pieces, and need every thread that they can get.
        sum_vector = min(4, layout.out_vector) if tile_m * tile_n > 64 * 64 else layout.sums_per_result
        sum_blocks = ceil_div(tile_m * tile_n, _SUM_THREADS * sum_vector)
        constants: dict[str, Any] = {
            "family": self.name,
            "operands": {"a": layout.a, "b": layout.b},
            "whole_steps": sizes.k is not None and sizes.k % tile_k == 0 and traits.grouping != "k",
            "starts_early": bool(traits.b_format) and not traits.grouping,  # groups are known only after the wait
            "gate_run": 1,
            "tma_store": False,
            "sum_threads": _SUM_THREADS,
            "sum_vector": sum_vector,
            "sum_blocks": sum_blocks,
        }
        if isinstance(layout.b, PanelTile):
            steps = ceil_div(_PREFETCHED_BYTES_PER_SM, layout.ctas_per_sm * layout.b_bytes)
            constants |= {"operands": {"a": layout.a}, "panels": layout.b, "prefetched_steps": steps}
        if layout.instruction:
            constants |= instructions.constants(traits.dtype, traits.b_dtype, layout.instruction)
        hands_over = layout.ctas_per_sm == 1  # or the next kernel crowds onto whichever SMs have room first
        fields: dict[str, Any] = {"arch": target.arch, "template": "portable/kernel.cu.j2", "hands_over": hands_over}
        kernel = Kernel.of(layout, sizes, name, _LAYOUT_CONSTANTS, constants, **fields)
        if not layout.shares_k:
            return kernel
        summing = replace(kernel, entry_suffix="_sum", threads=_SUM_THREADS, smem_bytes=0, ctas_per_tile=sum_blocks)
        return replace(kernel, partial_tile_bytes=tile_m * tile_n * layout.sum_bytes, summing=summing)


_LAYOUT_CONSTANTS = (
    *("tile", "warp_tile", "threads", "substep_k", "stages", "stage_bytes", "ctas_per_sm", "shares_k", "asynchronous"),
    *("reads_ahead", "substeps_unrolled", "staging_pitch", "staging_row_major", "out_vector", "parking", "smem_bytes"),
    "outer_products",
)

"""The Blackwell family: TMA into a ring of stages, tcgen05 into tensor memory, and a TMA store.

It has never run on a GPU, so `planning.verdict` keeps it from being chosen until the self-test has passed.
"""

import functools
from typing import Any

from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.family import Kernel, SearchSpace, TensorMapSpec, columns_of
from jitgemm.kernels.shared_rules import legal
from jitgemm.kernels.tcgen05 import cost, descriptors
from jitgemm.kernels.tcgen05.candidates import layouts
from jitgemm.kernels.tcgen05.layout import ROWS, Layout
from jitgemm.kernels.tcgen05.rules import RULES as RULES
from jitgemm.kernels.tma import LINE_BYTES, alignment_refusal
from jitgemm.spec.config import Config
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits
from jitgemm.text import times

ARCHS = {100: "sm_100a", 103: "sm_103a"}  # by compute capability
TEMPLATE = "tcgen05/kernel.cu.j2"


def refusal(traits: Traits, target: Target) -> str | None:
    if target.capability not in ARCHS:
        return f"the tcgen05 kernels need a B200-class GPU ({' or '.join(ARCHS.values())}), not {target.arch}"
    if traits.dtype not in ("bf16", "fp16"):
        return f"the tcgen05 kernels multiply bf16 and fp16, not {traits.dtype}"
    if traits.gated:
        return f"the tcgen05 kernels have no {traits.gating}"
    if traits.window:
        return "the tcgen05 kernels do not convolve"
    if traits.routing:
        return "the tcgen05 kernels do not follow an expert layer's routes"
    if traits.b_format:
        return "the tcgen05 kernels do not decode packed weights"
    return alignment_refusal(traits)


def search_space(traits: Traits, target: Target, wanted: Config) -> SearchSpace:
    passing = legal(list(layouts(traits, target, wanted)), RULES, wanted)
    model = functools.partial(cost.microseconds, sm_count=target.sm_count)
    return SearchSpace(passing, columns_of(list(map(cost.features, passing))), model)


def kernel(traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel:
    layout = Layout(traits, target, config)
    tile_k, ctas = layout.tile[2], layout.cluster_size
    rows, columns, staging = layout.row_operand, layout.column_operand, layout.staging
    tma_store = traits.align_out == FULL_ALIGNMENT
    variant = "_pair" * (ctas > 1) + "_swapped" * layout.swap_ab
    name = f"jitgemm_tcgen05_{traits.dtype}_{times(layout.tile)}_stages{layout.stages}{variant}"
    constants = {
        "multicast": False,
        "tma_store": tma_store,
        "operands": {"a": layout.a, "b": layout.b},
        "instruction": descriptors.instruction(
            traits.dtype, ROWS * ctas, layout.columns, rows.k_major, columns.k_major
        ),
        "eight_columns": descriptors.EIGHT_COLUMNS,
        "descriptors": [
            (descriptors.matrix(rows, k), descriptors.matrix(columns, k))
            for k in range(0, tile_k, descriptors.INSTRUCTION_K)
        ],
    }
    maps = (
        TensorMapSpec("a", traits.layout_a, LINE_BYTES, layout.a.box_lines),
        TensorMapSpec("b", traits.layout_b, LINE_BYTES, layout.b.box_lines, 256),
        TensorMapSpec(
            "out", traits.layout_out, staging.line_bytes, staging.lines, boxes="all" if tma_store else "none"
        ),
    )
    fields: dict[str, Any] = {"arch": ARCHS[target.capability], "template": TEMPLATE, "pins_nvrtc": True}
    return Kernel.of(layout, sizes, name, _LAYOUT_CONSTANTS, constants, tensor_maps=maps, **fields)


_LAYOUT_CONSTANTS = (
    *("tile", "cluster", "cluster_size", "swap_ab", "stages", "stage_bytes", "staging", "offsets", "arrivals"),
    *("columns", "column_unit", "cycles_per_column", "accumulators", "allocated_columns", "threads"),
)

"""The Blackwell family: TMA into a ring of stages, tcgen05 into tensor memory, and a TMA store.

It has never run on a GPU, so `planning.verdict` keeps it from being chosen until the self-test has passed.
"""

from __future__ import annotations

from jitgemm.kernels.arguments import problem_constants
from jitgemm.kernels.family import Kernel, SearchSpace, Sizes, TensorMapSpec, legal
from jitgemm.kernels.tcgen05 import descriptors
from jitgemm.kernels.tcgen05.candidates import layouts
from jitgemm.kernels.tcgen05.layout import ROWS, THREADS, Layout
from jitgemm.kernels.tcgen05.rules import RULES as RULES
from jitgemm.kernels.tma import LINE_BYTES, alignment_refusal
from jitgemm.spec.config import Config
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.problem import Traits
from jitgemm.spec.target import Target
from jitgemm.text import times

ARCHS = {100: "sm_100a", 103: "sm_103a"}  # by compute capability
TEMPLATE = "tcgen05/kernel.cu.j2"


def refusal(traits: Traits, target: Target) -> str | None:
    if target.capability not in ARCHS:
        return f"the tcgen05 kernels need a B200-class GPU ({' or '.join(ARCHS.values())}), not {target.arch}"
    if traits.dtype not in ("bf16", "fp16"):
        return f"the tcgen05 kernels multiply bf16 and fp16, not {traits.dtype}"
    if traits.gated:
        return f"the tcgen05 kernels have no {traits.activation}"
    if traits.window:
        return "the tcgen05 kernels do not convolve"
    return alignment_refusal(traits)


def search_space(traits: Traits, target: Target, wanted: Config) -> SearchSpace:
    from jitgemm.kernels.tcgen05 import cost  # imports NumPy

    passing = legal(list(layouts(traits, target, wanted)), RULES, wanted)
    features = [cost.Features.of(layout) for layout in passing]
    return SearchSpace(
        passing, features, lambda columns, w: cost.microseconds(cost.Features(*columns), w, target.sm_count)
    )


def kernel(traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel:
    layout = Layout(traits, target, config)
    (tile_m, tile_n, tile_k), ctas = layout.tile, layout.cluster_size
    rows, columns, staging = layout.row_operand, layout.column_operand, layout.staging
    tma_store = traits.align_out == FULL_ALIGNMENT
    variant = "_pair" * (ctas > 1) + "_swapped" * layout.swap_ab
    name = f"jitgemm_tcgen05_{traits.dtype}_{times(layout.tile)}_stages{layout.stages}{variant}"
    constants = problem_constants(traits, sizes) | {
        "name": name,
        "threads": THREADS,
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
    constants |= {field: getattr(layout, field) for field in _LAYOUT_CONSTANTS}
    return Kernel(
        name=name,
        arch=ARCHS[target.capability],
        template=TEMPLATE,
        constants=constants,
        traits=traits,
        sizes=sizes,
        config=config,
        cluster_tile=(tile_m * layout.cluster[0], tile_n * layout.cluster[1]),
        cluster_size=ctas,
        threads=THREADS,
        smem_bytes=layout.smem_bytes,
        ctas_per_sm=1,
        pins_nvrtc=True,
        tensor_maps=(
            TensorMapSpec("a", traits.layout_a, LINE_BYTES, layout.a.box_lines),
            TensorMapSpec("b", traits.layout_b, LINE_BYTES, layout.b.box_lines, 256),
            TensorMapSpec(
                "out", traits.layout_out, staging.line_bytes, staging.lines, boxes="all" if tma_store else "none"
            ),
        ),
    )


_LAYOUT_CONSTANTS = (
    *("tile", "cluster", "cluster_size", "swap_ab", "stages", "stage_bytes", "staging", "offsets", "arrivals"),
    *("columns", "column_unit", "cycles_per_column", "accumulators", "allocated_columns"),
)

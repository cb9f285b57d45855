"""The Hopper family: TMA into a ring of stages, wgmma, and a TMA store."""

from __future__ import annotations

from jitgemm.kernels import cluster
from jitgemm.kernels.arguments import problem_constants
from jitgemm.kernels.family import Kernel, SearchSpace, Sizes, TensorMapSpec
from jitgemm.kernels.tma import LINE_BYTES, OperandTile, alignment_refusal
from jitgemm.kernels.wgmma import im2col
from jitgemm.kernels.wgmma.candidates import legal_layouts
from jitgemm.kernels.wgmma.layout import Layout
from jitgemm.kernels.wgmma.rules import RULES as RULES
from jitgemm.spec.config import Config
from jitgemm.spec.formats import DTYPES, FORMATS
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.problem import GATE_RUN, WRAPPING_K, Traits
from jitgemm.spec.target import Target


def refusal(traits: Traits, target: Target) -> str | None:
    if target.arch != "sm_90a":
        return f"the wgmma kernels need a Hopper GPU (sm_90a), not {target.arch}"
    if traits.dtype == "fp64" or (traits.dtype == "fp32" and not traits.tf32):
        return (
            f"the wgmma kernels multiply bf16, fp16, FP8, int8, and fp32 with tf32=True, but not plain {traits.dtype}"
        )
    if DTYPES[traits.dtype].bytes != 2 and (traits.layout_a, traits.layout_b) != ("row", "col"):
        return f"wgmma reads {traits.dtype} only along K, so it needs a row-major a and a column-major b"
    if traits.dtype == "int8" and traits.promotes:
        return f"the wgmma kernels add int8 products in int32, which a K of {WRAPPING_K:,} or more can overflow"
    if traits.gated and not (traits.layout_b == "col" and traits.whole_gate_runs):
        return (
            f"for {traits.activation}, the wgmma kernels need a column-major b whose N is a multiple of {2 * GATE_RUN}"
        )
    if traits.window and (reason := im2col.refusal(traits, traits.window)):
        return reason
    return alignment_refusal(traits)


def search_space(traits: Traits, target: Target, wanted: Config) -> SearchSpace:
    from jitgemm.kernels.wgmma import cost  # imports NumPy

    layouts = legal_layouts(traits, wanted)
    features = [cost.Features.of(layout, target) for layout in layouts]
    if traits.window:
        return SearchSpace(layouts, features, im2col.model_for(traits, traits.window, target))
    return SearchSpace(
        layouts, features, lambda columns, w: cost.microseconds(cost.Features(*columns), w, target.sm_count)
    )


def kernel(traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel:
    layout = Layout.of(traits, config)
    tile_m, tile_n, tile_k = layout.tile
    along_m, along_n = layout.cluster
    tma_store = traits.align_out == FULL_ALIGNMENT
    rows, columns = (traits.b_dtype, traits.dtype) if layout.swap_ab else (traits.dtype, traits.b_dtype)
    name = (
        f"jitgemm_wgmma_{traits.dtype}_{tile_m}x{tile_n}x{tile_k}"
        f"_cluster{along_m}x{along_n}x{layout.split_k}_stages{layout.stages}{'_swapped' * layout.swap_ab}"
    )
    constants = problem_constants(traits, im2col.padded(traits, sizes)) | {
        "name": name,
        "ptx_types": f"k{32 // layout.size}.{DTYPES[traits.sum_dtype].ptx}.{FORMATS[rows].ptx}.{FORMATS[columns].ptx}",
        "sum_kind": "r" if traits.dtype == "int8" else "f",
        "tma_store": tma_store,
        "overwrites": layout.may_overwrite and bool(sizes.k),
        "gate_run": GATE_RUN,
        "operands": {"a": layout.a, "b": layout.b},
        "registers": layout.register_split,
        "roles": cluster.roles(along_m, along_n, layout.split_k),
    }
    constants |= {field: getattr(layout, field) for field in _LAYOUT_CONSTANTS}
    return Kernel(
        name=name,
        arch=target.arch,
        template="wgmma/kernel.cu.j2",
        constants=constants,
        traits=traits,
        sizes=sizes,
        config=config,
        cluster_tile=(tile_m * along_m, tile_n * along_n),
        cluster_size=layout.cluster_size,
        threads=layout.threads,
        smem_bytes=layout.offsets.end,
        ctas_per_sm=layout.ctas_per_sm,
        tensor_maps=(
            *_load_maps(
                TensorMapSpec("a", traits.layout_a, LINE_BYTES, layout.a.box_lines, 128, traits.tf32), layout.a
            ),
            # b is usually a weight coming from DRAM, where wider fetches pay.
            *_load_maps(
                TensorMapSpec("b", traits.layout_b, LINE_BYTES, layout.b.box_lines, 256, traits.tf32), layout.b
            ),
            TensorMapSpec(
                "out",
                traits.layout_out,
                layout.staging.line_bytes,
                layout.staging.box_lines,
                boxes="all" if tma_store else "none",
            ),
        ),
    )


def _load_maps(spec: TensorMapSpec, operand: OperandTile) -> tuple[TensorMapSpec, TensorMapSpec]:
    spec = spec._replace(gate_run=GATE_RUN * operand.gated)
    if operand.trimmed:
        return spec._replace(boxes="whole"), spec._replace(boxes="edge")
    return spec, spec._replace(boxes="none")


_LAYOUT_CONSTANTS = (
    *("tile", "cluster", "split_k", "swap_ab", "stages", "stage_bytes", "cluster_size", "multicast"),
    *("warpgroups", "row_warpgroups", "blocks", "columns", "threads", "ctas_per_sm", "full_arrivals", "empty_arrivals"),
    *("owners", "own_columns", "inbox_slot_bytes", "inbox_arrivals", "held_chunks", "stages_whole_tile"),
    *("lead", "passes_over", "staging", "promotion", "offsets"),
)

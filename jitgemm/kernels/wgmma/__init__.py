"""The Hopper family: TMA into a ring of stages, wgmma, and a TMA store."""

import functools
from typing import Any

import numpy as np

from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.cluster import roles
from jitgemm.kernels.elastic import Elastic
from jitgemm.kernels.family import Kernel, SearchSpace, TensorMapSpec, columns_of
from jitgemm.kernels.quantiser import quantising_constants
from jitgemm.kernels.tma import LINE_BYTES, OperandTile, alignment_refusal
from jitgemm.kernels.wgmma import correction, cost, im2col, packed_cost
from jitgemm.kernels.wgmma.candidates import legal_layouts
from jitgemm.kernels.wgmma.layout import INSTRUCTION_BYTES, Layout
from jitgemm.kernels.wgmma.parts import PART_UNIT
from jitgemm.kernels.wgmma.rules import RULES as RULES
from jitgemm.spec.config import Config
from jitgemm.spec.formats import DTYPES, FORMATS
from jitgemm.spec.problem import WRAPPING_K
from jitgemm.spec.quantising import RESULT_CODES
from jitgemm.spec.target import Target
from jitgemm.spec.traits import GATE_RUN, Traits
from jitgemm.text import times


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
        return f"for {traits.gating}, the wgmma kernels need a column-major b whose N is a multiple of {2 * GATE_RUN}"
    if traits.window and (reason := im2col.refusal(traits, traits.window)):
        return reason
    return alignment_refusal(traits)


def search_space(traits: Traits, target: Target, wanted: Config) -> SearchSpace:
    layouts = legal_layouts(traits, wanted)
    model = packed_cost if traits.b_format else cost
    columns = columns_of([model.features(layout, target) for layout in layouts])
    if traits.window:
        return SearchSpace(layouts, columns, im2col.model_for(traits, traits.window, target))
    microseconds = functools.partial(model.microseconds, sm_count=target.sm_count)
    if traits.quantize_out:
        columns.quantizes = np.array([layout.quantizes for layout in layouts], np.float32)
        return SearchSpace(layouts, columns, lambda f, w: microseconds(f, w) + cost.quantising(f, w, traits.gated))
    network = correction.network_for(traits, target)
    return SearchSpace(layouts, columns, microseconds, network and functools.partial(correction.corrected, network))


def kernel(traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel:
    layout = Layout.of(traits, config)
    cluster, staging = (*layout.cluster, layout.split_k), layout.staging
    rows, columns = (traits.b_dtype, traits.dtype) if layout.swap_ab else (traits.dtype, traits.b_dtype)
    shapes = f"{times(layout.tile)}_cluster{times(cluster)}_stages{layout.stages}{'_swapped' * layout.swap_ab}"
    shapes += "_elastic" * bool(layout.elastic)
    instruction_k = INSTRUCTION_BYTES // layout.size
    constants = {
        "sizes": im2col.padded(traits, sizes)._asdict(),
        "ptx_types": f"k{instruction_k}.{DTYPES[traits.sum_dtype].ptx}.{FORMATS[rows].ptx}.{FORMATS[columns].ptx}",
        "sum_kind": "r" if traits.dtype == "int8" else "f",
        "quantizes": quantising_constants(RESULT_CODES, "block", is_fused=True) if layout.quantizes else None,
        "overwrites": layout.may_overwrite and bool(sizes.k),
        "gate_run": GATE_RUN,
        "part_unit": PART_UNIT,
        "reads_routes_early": traits.routing == "down",
        "operands": {"a": layout.a} if layout.packed else {"a": layout.a, "b": layout.b},
        "registers": layout.register_split,
        "roles": roles(*cluster),
    }
    stores: Any = "all" if layout.tma_store else "none"
    # b is usually a weight coming from DRAM, where wider fetches pay. A packed one is reached through its pointer.
    of_b = TensorMapSpec("b", traits.layout_b, LINE_BYTES, layout.b.box_lines, 256, traits.tf32)
    of_b = of_b._replace(interleaved=traits.interleaved)
    of_a = TensorMapSpec("a", traits.layout_a, LINE_BYTES, layout.a.box_lines, 128, traits.tf32)
    maps = (
        *([of_a._replace(boxes="none")] * 2 if traits.gathers else _load_maps(of_a, layout.a)),
        *([of_b._replace(boxes="none")] * 2 if layout.packed else _load_maps(of_b, layout.b)),
        TensorMapSpec("out", traits.layout_out, staging.line_bytes, staging.box_lines, boxes=stores),
    )
    fields: dict[str, Any] = {"arch": target.arch, "template": "wgmma/kernel.cu.j2", "tensor_maps": maps}
    if layout.elastic:
        axis = layout.column_axis
        fields["elastic"] = Elastic(axis, layout.elastic, layout.cluster[axis], cost.resident_clusters(layout, target))
    name = "_".join(filter(None, ("jitgemm_wgmma", traits.dtype, traits.b_format, shapes)))
    return Kernel.of(layout, sizes, name, _LAYOUT_CONSTANTS, constants, quantizes=layout.quantizes, **fields)


def _load_maps(spec: TensorMapSpec, operand: OperandTile) -> tuple[TensorMapSpec, TensorMapSpec]:
    spec = spec._replace(gate_run=GATE_RUN * operand.gated)
    if operand.elastic:
        spec = spec._replace(sharers=operand.sharers)
        return spec._replace(elastic="wide"), spec._replace(elastic="narrow")
    if operand.trimmed:
        return spec._replace(boxes="whole"), spec._replace(boxes="edge")
    return spec, spec._replace(boxes="none")


_LAYOUT_CONSTANTS = (
    *("tile", "cluster", "split_k", "swap_ab", "stages", "stage_bytes", "cluster_size", "multicast"),
    *("warpgroups", "row_warpgroups", "blocks", "columns", "threads", "ctas_per_sm", "full_arrivals", "empty_arrivals"),
    *("owners", "own_columns", "inbox_slot_bytes", "inbox_arrivals", "held_chunks", "stages_whole_tile"),
    *("lead", "passes_over", "staging", "promotion", "decoding", "offsets", "slices", "panels", "weight_bytes"),
    *("tma_store", "staged", "defers_quantising", "gather_warps", "elastic", "group", "in_turn"),
)

"""The configs that the planner weighs: good shapes, bent to whatever the caller has fixed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from jitgemm.kernels.portable import instructions
from jitgemm.kernels.portable.layout import MAX_STAGES, Layout, completed
from jitgemm.spec.config import Config, Triple
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.packing import BLOCK_K
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

# (tile, warp tile), with K in bytes so that one search space serves every dtype. The rules drop what does not fit.
_SHAPES = (
    ((128, 256, 128), (64, 64, 128)),
    ((128, 128, 128), (64, 64, 128)),
    ((128, 128, 128), (32, 64, 128)),
    ((128, 128, 64), (64, 64, 64)),  # for GPUs with less shared memory
    ((64, 128, 128), (32, 64, 128)),
    ((64, 64, 128), (32, 32, 128)),
    ((64, 64, 512), (32, 32, 256)),
    ((32, 128, 128), (32, 32, 128)),
    ((128, 32, 128), (32, 32, 128)),
    ((32, 64, 256), (16, 32, 256)),
    ((16, 64, 256), (16, 32, 128)),
    ((64, 16, 256), (16, 16, 256)),
    ((32, 32, 128), (16, 16, 128)),
)
# The CUDA cores' largest warp tile takes the shape whose speed is the same with every NVRTC.
_SIMT_WARPS = {(64, 64): (32, 128)}

# For packed weights, with K in elements. Every warp decodes its own weights, so warps are tall and never stacked in M.
_PACKED_SHAPES = (
    # Few rows: narrow tiles fill the GPU without a second launch, and warps that slice K fill the SM.
    *(((16, 32, k), (16, 32, 128)) for k in (512, 1024, 2048)),
    *(((16, 32, k), (16, 16, 128)) for k in (256, 512, 1024)),
    *(((16, 64, k), (16, 32, 128)) for k in (256, 512, 1024)),
    *(((16, 64, k), (16, 16, 128)) for k in (128, 256, 512)),
    *(((16, 128, k), (16, 32, 128)) for k in (128, 256, 512)),
    ((16, 64, 1024), (16, 64, 128)),
    ((16, 96, 512), (16, 32, 128)),
    ((16, 192, 256), (16, 32, 128)),
    ((16, 224, 256), (16, 32, 128)),
    ((16, 256, 256), (16, 32, 128)),
    # Without slices, for batch_invariant.
    ((16, 32, 512), (16, 16, 512)),
    ((16, 64, 256), (16, 16, 256)),
    ((32, 64, 128), (32, 16, 128)),
    # More rows.
    ((32, 32, 512), (32, 16, 128)),
    *(((32, 64, k), (32, 32, 128)) for k in (256, 512)),
    *(((32, 128, k), (32, 32, 128)) for k in (128, 256)),
    ((64, 32, 512), (64, 16, 128)),
    ((64, 64, 128), (64, 16, 128)),
    ((64, 64, 256), (64, 16, 128)),
    ((64, 64, 512), (64, 32, 128)),
    *(((64, 128, k), (64, 32, 128)) for k in (128, 256)),
    ((64, 256, 128), (64, 32, 128)),
    ((128, 64, 128), (128, 16, 128)),
    ((128, 128, 128), (128, 16, 128)),
    ((128, 128, 128), (128, 32, 128)),
    ((128, 256, 128), (128, 32, 128)),
)
_MOST_BYTES_IN_FLIGHT = 96 * 1024  # of one SM's weights; more stages than that needs only take longer to fill

# Where products are added outside the tensor cores, ptxas keeps so many in flight that a larger warp tile spills.
_MOST_PROMOTED_SUMS = 32 * 32


def layouts(family: str, traits: Traits, target: Target, wanted: Config) -> Iterator[Layout]:
    instruction = wanted.instruction or (instructions.available(traits.dtype, target)[0] if family == "mma" else None)
    # Stream-K cuts K only as far as the problem leaves SMs idle, so the planner needs no fixed splits.
    streams = (False,) if wanted.split_k else (False, True)
    tiles = _tiles(family, traits, wanted)
    for (tile, warp_tile), stream_k in product(tiles, streams if wanted.stream_k is None else [wanted.stream_k]):
        config = completed(wanted, tile=tile, warp_tile=warp_tile, instruction=instruction, stream_k=stream_k)
        layout = Layout(family, traits, target, config)
        yield from _depths(layout) if traits.b_format and not wanted.stages else [layout]


def _depths(layout: Layout) -> list[Layout]:
    """The deepest ring for each count of CTAs on an SM. A narrow weight leaves a CTA alone, to keep DRAM busy."""
    deepest = {layout.ctas_per_sm: layout}
    for stages in range(layout.stages + 1, MAX_STAGES + 1):
        deeper = Layout(layout.family, layout.traits, layout.target, replace(layout.wanted, stages=stages))
        if deeper.smem_bytes > layout.target.smem_per_cta():
            break
        if deeper.ctas_per_sm * (stages - 1) * layout.b_bytes <= _MOST_BYTES_IN_FLIGHT:
            deepest[deeper.ctas_per_sm] = deeper
    return list(deepest.values())


def _tiles(family: str, traits: Traits, wanted: Config) -> list[tuple[Triple, Triple]]:
    if wanted.tile and wanted.warp_tile:
        return [(wanted.tile, wanted.warp_tile)]
    if wanted.tile:
        m, n, k = wanted.tile
        # Warp tiles of whole fragments. The whole tile stands in where there is none, for the rules to refuse.
        sides = ([side for side in range(16, 129, 16) if extent % side == 0] or [extent] for extent in (m, n))
        depths = (BLOCK_K, k) if traits.b_format and k > BLOCK_K else (k,)
        return [(wanted.tile, (x, y, z)) for x, y, z in product(*sides, depths)]
    if wanted.warp_tile:
        m, n, k = wanted.warp_tile
        cuts = ((2, 2), (2, 4), (4, 2), (1, 2), (1, 1)) if max(m, n) <= 256 else ((1, 1),)
        return [((x * m, y * n, k), wanted.warp_tile) for x, y in cuts]
    if traits.b_format:
        return list(_PACKED_SHAPES)
    size = DTYPES[traits.dtype].bytes
    others = _SIMT_WARPS if family == "simt" else {}
    return [
        ((m, n, k // size), (*others.get((x, y), (x, y)), z // size))
        for (m, n, k), (x, y, z) in _SHAPES
        if not traits.promotes or x * y <= _MOST_PROMOTED_SUMS
    ]

"""The configs that the planner weighs: good shapes, bent to whatever the caller has fixed."""

from collections.abc import Iterator
from itertools import product

from jitgemm.kernels.portable import instructions
from jitgemm.kernels.portable.layout import Layout, completed
from jitgemm.spec.config import Config, Triple
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.problem import Traits
from jitgemm.spec.target import Target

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

# Where products are added outside the tensor cores, ptxas keeps so many in flight that a larger warp tile spills.
_MOST_PROMOTED_SUMS = 32 * 32


def layouts(family: str, traits: Traits, target: Target, wanted: Config) -> Iterator[Layout]:
    instruction = wanted.instruction or (instructions.available(traits.dtype, target)[0] if family == "mma" else None)
    # Stream-K cuts K only as far as the problem leaves SMs idle, so the planner needs no fixed splits.
    streams = (False,) if wanted.split_k else (False, True)
    tiles = _tiles(traits, wanted)
    for (tile, warp_tile), stream_k in product(tiles, streams if wanted.stream_k is None else [wanted.stream_k]):
        config = completed(wanted, tile=tile, warp_tile=warp_tile, instruction=instruction, stream_k=stream_k)
        yield Layout(family, traits, target, config)


def _tiles(traits: Traits, wanted: Config) -> list[tuple[Triple, Triple]]:
    if wanted.tile and wanted.warp_tile:
        return [(wanted.tile, wanted.warp_tile)]
    if wanted.tile:
        m, n, k = wanted.tile
        # Warp tiles of whole fragments. The whole tile stands in where there is none, for the rules to refuse.
        sides = ([side for side in range(16, 129, 16) if extent % side == 0] or [extent] for extent in (m, n))
        return [(wanted.tile, (x, y, k)) for x, y in product(*sides)]
    if wanted.warp_tile:
        m, n, k = wanted.warp_tile
        cuts = ((2, 2), (2, 4), (4, 2), (1, 2), (1, 1)) if max(m, n) <= 256 else ((1, 1),)
        return [((x * m, y * n, k), wanted.warp_tile) for x, y in cuts]
    size = DTYPES[traits.dtype].bytes
    return [
        ((m, n, k // size), (x, y, z // size))
        for (m, n, k), (x, y, z) in _SHAPES
        if not traits.promotes or x * y <= _MOST_PROMOTED_SUMS
    ]

"""The configs that the planner weighs: good shapes, bent to whatever the caller has fixed."""

from collections.abc import Iterator
from itertools import product

from jitgemm.kernels.patch.layout import STEP_BYTES, Layout
from jitgemm.kernels.portable import instructions
from jitgemm.kernels.portable.layout import completed
from jitgemm.spec.config import Config, Triple
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

# The tile's M and the warp tile's, and likewise N. The rules drop what does not fit.
_PIXELS = ((64, 16), (128, 32), (256, 32), (256, 64), (512, 64), (512, 128))
_FILTERS = ((16, 16), (32, 32), (48, 48), (64, 64), (96, 48), (128, 64))
_STAGES = (2, 3)


def layouts(traits: Traits, target: Target, wanted: Config) -> Iterator[Layout]:
    instruction = wanted.instruction or instructions.available(traits.dtype, target)[0]
    tiles = _tiles(STEP_BYTES // DTYPES[traits.dtype].bytes, wanted)
    for (tile, warp_tile), stages in product(tiles, [wanted.stages] if wanted.stages else _STAGES):
        config = completed(wanted, tile=tile, warp_tile=warp_tile, instruction=instruction, stages=stages)
        yield Layout(traits, target, config)


def _tiles(depth: int, wanted: Config) -> list[tuple[Triple, Triple]]:
    if wanted.tile and wanted.warp_tile:
        return [(wanted.tile, wanted.warp_tile)]
    if wanted.tile:
        m, n, k = wanted.tile
        # The whole tile stands in where no warp tile divides it, for the rules to refuse.
        sides = ([side for side in (16, 32, 48, 64) if extent % side == 0] or [extent] for extent in (m, n))
        return [(wanted.tile, (x, y, k)) for x, y in product(*sides)]
    if wanted.warp_tile:
        m, n, k = wanted.warp_tile
        return [((warps * m, n, k), wanted.warp_tile) for warps in ((4, 8, 1) if m <= 256 else (1,))]
    return [((m, n, depth), (x, y, depth)) for (m, x), (n, y) in product(_PIXELS, _FILTERS)]

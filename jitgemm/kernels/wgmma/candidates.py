"""The configs that the planner weighs: good shapes, bent to whatever the caller has fixed."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from jitgemm.errors import ConfigError
from jitgemm.kernels.shared_rules import legal
from jitgemm.kernels.wgmma.layout import Layout, may_narrow
from jitgemm.kernels.wgmma.parts import PART_UNIT
from jitgemm.kernels.wgmma.rules import RULES
from jitgemm.spec.config import Config, Triple
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.packing import BLOCK_K
from jitgemm.spec.traits import Traits


class Shape(NamedTuple):
    tile: Triple
    warp_tile: Triple
    swap_ab: bool
    elastic: bool = False


def _shape(warpgroups: int, blocks: int, columns: int, swap_ab: bool, depth: int) -> Shape:
    """Warpgroups side by side, each with `blocks` of wgmma's 64 rows by `columns`."""
    rows = 64 * blocks
    if swap_ab:
        return Shape((columns, warpgroups * rows, depth), (columns, rows, depth), True)
    return Shape((warpgroups * rows, columns, depth), (rows, columns, depth), False)


def _usual_shapes(size: int, promotes: bool) -> Iterator[Shape]:
    # Swapped, M lies along wgmma's columns, where a tile can fit it to a multiple of 8. Depths are bf16's.
    for warpgroups, blocks, depth, tile_ms in (
        (1, 1, 256, (8, 16)),
        (1, 1, 128, (8, 16, 24, 32, 48, 64)),  # such small stages are deeper, to spread the cost of their barriers
        (1, 1, 64, (48, 64, 80, 96, 112, 128)),
        (2, 1, 64, (16, 32, 48, 64, 72, 80, 88, 96, 104, 112, 128, 144, 160, 176, 192, 200, 208, 224, 240, 256)),
        (3, 1, 64, (16, 32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 200)),
        (2, 2, 64, (80, 88, 96, 104, 112, 144, 160)),
    ):
        yield from (_shape(warpgroups, blocks, tile_m, True, depth * 2 // size) for tile_m in tile_ms)
    # Unswapped, it is N that a tile can fit. The narrowest fill the GPU without splitting K.
    for warpgroups, blocks, depth, tile_ns in (
        (1, 1, 256, (16,)),
        (1, 1, 128, (16, 32, 40, 48, 64)),
        (1, 1, 64, (48, 96, 128)),
        (2, 1, 64, (48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256)),
        (2, 2, 64, (144, 160)),
        # Promotion takes a second set of accumulators, which leaves these as the largest.
        *(((2, 2, 64, (96, 112, 128)), (3, 1, 64, (96, 112, 128))) if promotes else ()),
    ):
        yield from (_shape(warpgroups, blocks, tile_n, False, depth * 2 // size) for tile_n in tile_ns)


def _elastic_shapes(traits: Traits) -> Iterator[Shape]:
    """Their ranges of widths overlap, since a smaller tile has more stages."""
    if traits.b_format and traits.grouping:  # which leave no registers for it, and are seldom bound by the tensor cores
        return
    depth = BLOCK_K if traits.b_format else 128 // DTYPES[traits.dtype].bytes
    shapes = [(2, 1, width) for width in (96, 128, 160, 192, 208, 256)] + [(3, 1, 144), (3, 1, 192), (2, 2, 160)]
    if not traits.ragged:
        shapes += [(2, 1, 224), (3, 1, 80), (3, 1, 112), (3, 1, 176), (2, 2, 96), (2, 2, 128), (1, 1, 128), (2, 1, 64)]
    if traits.b_format or traits.promotes:
        shapes = [(2, 1, width) for width in ((128, 192, 256) if traits.b_format else (96, 128, 160))]
    for shape, swap_ab in product(shapes, (True,) if traits.b_format else (True, False)):
        if may_narrow(traits, swap_ab):
            yield _shape(*shape, swap_ab, depth)._replace(elastic=True)


def _image_shapes(size: int) -> Iterator[Shape]:
    """Convolutions have many pixels and often few channels, so they also get tall tiles."""
    for warpgroups, blocks, columns, swap_ab in (
        *((warpgroups, blocks, tile_n, False) for warpgroups, blocks in ((2, 2), (3, 1)) for tile_n in (32, 64, 128)),
        *((1, 1, tile_m, True) for tile_m in (160, 192, 256)),
    ):
        yield _shape(warpgroups, blocks, columns, swap_ab, 128 // size)


def _quantising_shapes(size: int) -> Iterator[Shape]:
    """Short tiles that are wide enough to quantise a gated result."""
    yield from (_shape(2, 2, tile_m, True, 128 // size) for tile_m in (16, 32, 48, 64))


def _packed_shapes() -> Iterator[Shape]:
    """With few rows of `a` decoding sets the pace, so further warpgroups slice K. Depths count each one's blocks."""
    cuts = [(warpgroups, slices) for warpgroups in (1, 2, 3, 4) for slices in range(1, 4 // warpgroups + 1)]
    for warpgroups, slices, depths, tile_ms in (
        *((*cut, (1, 2), (8, 16)) for cut in cuts),
        *((*cut, (1,), (32, 48, 64)) for cut in cuts),
        (1, 1, (1,), (96, 128)),
        (1, 2, (1,), (96, 128)),
        (2, 1, (1,), (80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)),
        (3, 1, (1,), (96, 128)),
    ):
        for depth, tile_m in product(depths, tile_ms):
            (m, n, k), warp_tile, *_ = _shape(warpgroups, 1, tile_m, True, depth * BLOCK_K)
            yield Shape((m, n, k * slices), warp_tile, True)


def _shapes(traits: Traits, wanted: Config) -> list[Shape]:
    """A tile that the caller names keeps its size, unless `elastic` says otherwise."""
    is_open = not (wanted.tile or wanted.warp_tile or wanted.elastic is False)
    elastic = [shape for shape in _elastic_shapes(traits) if is_open and wanted.swap_ab in (None, shape.swap_ab)]
    if wanted.elastic:
        return elastic or [shape._replace(elastic=True) for shape in _fixed_shapes(traits, wanted)]
    return [*_fixed_shapes(traits, wanted), *elastic]


def _fixed_shapes(traits: Traits, wanted: Config) -> Iterator[Shape]:
    swaps = (False, True) if wanted.swap_ab is None else (wanted.swap_ab,)
    if wanted.tile:
        m, n, k = wanted.tile
        for swap_ab in swaps:
            cuts = [(1, count) if swap_ab else (count, 1) for count in (2, 3, 1)] + [(2, 1) if swap_ab else (1, 2)]
            parts = [(m // along_m, n // along_n, k) for along_m, along_n in cuts if m % along_m == n % along_n == 0]
            yield from (
                Shape(wanted.tile, part, swap_ab) for part in ([wanted.warp_tile] if wanted.warp_tile else parts)
            )
    elif wanted.warp_tile:
        m, n, k = wanted.warp_tile
        for swap_ab, count in product(swaps, (1, 2, 3)):
            yield Shape((m, count * n, k) if swap_ab else (count * m, n, k), wanted.warp_tile, swap_ab)
    elif traits.b_format:
        yield from (shape._replace(swap_ab=swaps[-1]) for shape in _packed_shapes())
    else:
        yield from (
            shape for shape in _usual_shapes(DTYPES[traits.dtype].bytes, traits.promotes) if shape.swap_ab in swaps
        )
        if traits.quantize_out and traits.gated and True in swaps:
            yield from _quantising_shapes(DTYPES[traits.dtype].bytes)
        if traits.window:
            yield from (shape for shape in _image_shapes(DTYPES[traits.dtype].bytes) if shape.swap_ab in swaps)


def _clusters(traits: Traits, tile: Triple, wanted: Config) -> list[tuple[tuple[int, int], int]]:
    """(multicast shape, split_k) pairs. Only small tiles fetch enough to repay multicast over four CTAs."""
    area = tile[0] * tile[1]
    most = 8 if area <= 64 * 64 else 4 if area <= 96 * 128 else 2 if area <= 128 * 160 else 1
    splits = [wanted.split_k] if wanted.split_k else [split for split in (1, 2, 3, 4, 6, 8) if split <= most]
    if traits.k_parts > 1 and not wanted.split_k:
        splits = [1, traits.k_parts]
    if wanted.cluster:
        return [(wanted.cluster, split) for split in splits]
    pairs = [((1, 1), split) for split in splits]
    if tile[0] >= 64 and not traits.b_format:  # a shorter tile is meant to hold all of M
        pairs += [((2, 1), split) for split in splits if wanted.split_k or split in (1, 2, 4)] + [((1, 2), splits[0])]
        if area <= 96 * 192 and splits[0] == 1 and not (traits.grouping or traits.window):
            pairs += [((4, 1), 1)] * (tile[1] >= tile[0]) + [((1, 4), 1)] * (tile[0] >= tile[1])
    return pairs


def _layouts(traits: Traits, wanted: Config) -> Iterator[Layout]:
    for tile, warp_tile, swap_ab, elastic in _shapes(traits, wanted):
        for cluster, split_k in _clusters(traits, tile, wanted):
            # Most experts see few rows, too few for two tiles. And decoding leaves no registers for split-K.
            needless = (traits.routing and cluster[0] > 1) or (traits.b_format and split_k > 1)
            if elastic and needless and not wanted.elastic:
                continue
            yield (whole := Layout(traits, tile, warp_tile, cluster, split_k, swap_ab, wanted.stages, elastic=elastic))
            # A stage less can make room to stage a whole tile.
            stalls = traits.promotes and whole.held_chunks * 2 <= whole.staging.chunks and not whole.stages_whole_tile
            if stalls and not wanted.stages and split_k == 1 and whole.stages > 3:
                roomy = Layout(traits, tile, warp_tile, cluster, split_k, swap_ab, whole.stages - 1, elastic=elastic)
                if roomy.stages_whole_tile:
                    yield roomy
            # With half the shared memory, the next kernel's CTA can wait on the same SM.
            is_small = tile[0] <= 64 if traits.b_format else tile[0] + tile[1] <= 160 and (tile[0] < 64 or split_k == 1)
            if is_small and not wanted.stages:
                half = Layout(traits, tile, warp_tile, cluster, split_k, swap_ab, None, 2, elastic)
                if half.ctas_per_sm == 2 and half.stages * tile[2] * half.size >= 4 * 128:
                    yield half


def legal_layouts(traits: Traits, wanted: Config) -> list[Layout]:
    if wanted.stream_k or wanted.instruction:
        raise ConfigError(
            f"{wanted} breaks:\n  wgmma-fields: wgmma splits K within a cluster, and its instruction follows from the "
            "warp tile, so stream_k and instruction are for the mma family",
            ("wgmma-fields",),
        )
    layouts = legal(list(_layouts(traits, wanted)), RULES, wanted)
    if (parts := traits.k_parts) > 1:
        layouts = [each for each in layouts if each.split_k in (1, parts) and PART_UNIT % each.tile[2] == 0]
        if not layouts:
            raise ConfigError(f"{wanted} cannot sum K in this weight's {parts} parts", ("batch-invariant",))
    # An expert layer keeps to four launches where it can. Its tiles that quantise are within 2% of the others.
    return [layout for layout in layouts if traits.gathers and layout.quantizes] or layouts

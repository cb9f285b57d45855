"""The grid rule, and the order in which the grid visits its tiles."""

from math import isqrt, prod
from typing import NamedTuple

from jitgemm.kernels.elastic import Cut, Elastic, cut
from jitgemm.kernels.family import LEAST_STREAMED_STEPS
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.problem import Problem

# Cluster tiles are counted in 31 bits on the GPU.
MAX_TILES = 2**31 - 1

_PATCH_BAND = 4096  # the largest swizzle that a Config holds


class Schedule(NamedTuple):
    """The list of cluster tiles that templates/common/scheduler.cuh.j2 walks."""

    batch: int
    rows: int
    columns: int
    band_rows: int
    shared_tiles: int = 0  # the last of them, whose steps of K are laid end to end and cut into `parts`
    parts: int = 0
    most_tiles: int = 0  # where the GPU says how many there are; `rows` is then only what a group is expected to have
    cut: Cut | None = None  # of the rows or the columns, if the tiles are elastic

    @property
    def tiles(self) -> int:
        return self.most_tiles or self.batch * self.rows * self.columns

    def fields(self) -> dict[str, int]:
        last_band = (self.rows - 1) // self.band_rows
        return {
            "tiles": self.tiles,
            "group_count": self.batch,
            "whole_tiles": self.tiles - self.shared_tiles,
            "parts": self.parts,
            "last_column": self.columns - 1,
            "last_band": last_band,
            "group_tiles": self.rows * self.columns,
            "band_tiles": self.band_rows * self.columns,
            "band_rows": self.band_rows,
            "last_band_rows": self.rows - last_band * self.band_rows,
            **(self.cut._asdict() if self.cut else {}),
        }


def schedule(
    m: int, n: int, batch: int, cluster_tile: tuple[int, int], clusters: int, swizzle: int | None = None
) -> Schedule:
    """Bands as tall as makes a wave of `clusters` tiles square, since a square reads the fewest bytes."""
    tile_m, tile_n = cluster_tile
    return _in_bands(batch, ceil_div(m, tile_m), ceil_div(n, tile_n), _square_rows(cluster_tile, clusters), swizzle)


def _in_bands(batch: int, rows: int, columns: int, square: int, swizzle: int | None) -> Schedule:
    bands = max(1, (rows + square // 2) // square)
    return Schedule(batch, rows, columns, min(rows, swizzle) if swizzle else ceil_div(rows, bands))


def narrowed(
    m: int, n: int, batch: int, cluster_tile: tuple[int, int], elastic: Elastic, slots: int, swizzle: int | None = None
) -> Schedule:
    """As `schedule`, with elastic tiles cut so that they fill whole waves of `slots`."""
    axis, spans = elastic.axis, list(cluster_tile)
    counts = [ceil_div(m, spans[0]), ceil_div(n, spans[1])]
    chosen = Cut(*map(int, cut((m, n)[axis], elastic.ctas, batch * counts[1 - axis], slots, elastic.widths)))
    counts[axis], spans[axis] = chosen.count, chosen.wide * elastic.ctas
    square = _square_rows((spans[0], spans[1]), slots)
    return _in_bands(batch, counts[0], counts[1], square, swizzle)._replace(cut=chosen)


def boxes_for_groups(m: int, elastic: Elastic) -> Cut:
    """The GPU chooses each group's width. The narrow box is for those that are no wider than a group of `m` needs."""
    expected = cut(m, elastic.ctas, 1, 1, elastic.widths)
    return Cut(0, 0, elastic.widths.most, int(expected.wide))


def ragged(
    expected: Schedule, problem: Problem, cluster_tile: tuple[int, int], clusters: int, swizzle: int | None = None
) -> Schedule:
    """For groups whose sizes only the GPU knows. Bands leave room for one that is larger than expected."""
    tile_m, groups = cluster_tile[0], problem.batch
    if problem.grouping == "counts":
        rows = groups * ceil_div(problem.m, tile_m)
    else:  # each group may end in a part-empty tile, and under "indices" each row may be a group
        ends = groups if problem.grouping == "offsets" else problem.m
        rows = min(problem.m, problem.m // tile_m + ends)
    one_band = expected.band_rows == expected.rows
    band_rows = swizzle or (2 * _square_rows(cluster_tile, clusters) if one_band else expected.band_rows)
    return expected._replace(batch=groups, band_rows=band_rows, most_tiles=rows * expected.columns)


def patches(runs: Schedule, problem: Problem, patch: tuple[int, int], swizzle: int | None = None) -> Schedule:
    """For tiles that are rectangles of an image. In so tall a band, a CTA seldom needs other filters than it has."""
    rows = problem.images * prod(map(ceil_div, problem.results, patch))
    return runs._replace(rows=rows, band_rows=min(rows, swizzle or _PATCH_BAND))


def _square_rows(cluster_tile: tuple[int, int], clusters: int) -> int:
    return max(1, isqrt(clusters * cluster_tile[1] // cluster_tile[0]))


def split_evenly(whole: Schedule, steps: int, split_k: int) -> Schedule:
    """Every tile in `split_k` parts, or in as many as it has steps."""
    pieces = min(split_k, steps)
    return whole._replace(shared_tiles=whole.tiles, parts=whole.tiles * pieces) if pieces > 1 else whole


def stream(whole: Schedule, steps: int, ctas: int) -> Schedule:
    """The tiles of the last, part-empty wave, shared among all `ctas`. Earlier waves keep their order in the L2."""
    shared = whole.tiles % ctas
    parts = min(ctas, shared * steps // LEAST_STREAMED_STEPS)
    return whole._replace(shared_tiles=shared, parts=parts) if parts > shared else whole

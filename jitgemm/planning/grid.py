"""The grid rule, and the order in which the grid visits its tiles."""

from math import isqrt
from typing import NamedTuple

from jitgemm.kernels.family import LEAST_STREAMED_STEPS, ceil_div

# Cluster tiles are counted in 31 bits on the GPU.
MAX_TILES = 2**31 - 1


def clusters_to_launch(tiles: int, resident_clusters: int, cluster_size: int, sm_cap: int | None) -> int:
    """A CTA runs on one SM, so at most `sm_cap` CTAs use at most `sm_cap` SMs. Occupancy can only lower that."""
    clusters = min(tiles, resident_clusters)
    return clusters if sm_cap is None else min(clusters, sm_cap // cluster_size)


class Schedule(NamedTuple):
    """The list of cluster tiles that templates/common/scheduler.cuh walks."""

    batch: int
    rows: int
    columns: int
    band_rows: int
    shared_tiles: int = 0  # the last of them, whose steps of K are laid end to end and cut into `parts`
    parts: int = 0

    @property
    def tiles(self) -> int:
        return self.batch * self.rows * self.columns

    def fields(self) -> dict[str, int]:
        last_band = (self.rows - 1) // self.band_rows
        return {
            "tiles": self.tiles,
            "whole_tiles": self.tiles - self.shared_tiles,
            "parts": self.parts,
            "last_column": self.columns - 1,
            "last_band": last_band,
            "group_tiles": self.rows * self.columns,
            "band_tiles": self.band_rows * self.columns,
            "band_rows": self.band_rows,
            "last_band_rows": self.rows - last_band * self.band_rows,
        }


def schedule(
    m: int, n: int, batch: int, cluster_tile: tuple[int, int], clusters: int, swizzle: int | None = None
) -> Schedule:
    """Bands as tall as makes a wave of `clusters` tiles square, since a square reads the fewest bytes."""
    tile_m, tile_n = cluster_tile
    rows, columns = ceil_div(m, tile_m), ceil_div(n, tile_n)
    square = max(1, isqrt(clusters * tile_n // tile_m))
    bands = max(1, (rows + square // 2) // square)
    return Schedule(batch, rows, columns, min(rows, swizzle) if swizzle else ceil_div(rows, bands))


def split_evenly(whole: Schedule, steps: int, split_k: int) -> Schedule:
    """Every tile in `split_k` parts, or in as many as it has steps."""
    pieces = min(split_k, steps)
    return whole._replace(shared_tiles=whole.tiles, parts=whole.tiles * pieces) if pieces > 1 else whole


def stream(whole: Schedule, steps: int, ctas: int) -> Schedule:
    """The tiles of the last, part-empty wave, shared among all `ctas`. Earlier waves keep their order in the L2."""
    shared = whole.tiles % ctas
    parts = min(ctas, shared * steps // LEAST_STREAMED_STEPS)
    return whole._replace(shared_tiles=shared, parts=parts) if parts > shared else whole

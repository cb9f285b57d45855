"""The configs that the planner weighs: shapes, bent to whatever the caller has fixed."""

from collections.abc import Iterator
from dataclasses import replace

from jitgemm.kernels.tcgen05.layout import ROWS, Layout
from jitgemm.kernels.tcgen05.rules import DEPTHS
from jitgemm.spec.config import Config
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

_COLUMNS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)

# Each stage costs a wait and a commit, so a shape with room for this many is also offered twice as deep.
_MANY_STAGES = 8


def layouts(traits: Traits, target: Target, wanted: Config) -> Iterator[Layout]:
    fixed_tile = wanted.tile or wanted.warp_tile
    for swap_ab in (False, True) if wanted.swap_ab is None else (wanted.swap_ab,):
        for cluster in (wanted.cluster,) if wanted.cluster else ((1, 1), (1, 2) if swap_ab else (2, 1)):
            config = replace(wanted, swap_ab=swap_ab, cluster=cluster)
            if fixed_tile:
                yield Layout(traits, target, replace(config, tile=fixed_tile))
                continue
            for columns in _COLUMNS:
                m, n = (columns, ROWS) if swap_ab else (ROWS, columns)
                shallow = Layout(traits, target, replace(config, tile=(m, n, DEPTHS[0])))
                yield shallow
                if shallow.stages >= _MANY_STAGES and not wanted.stages:
                    yield Layout(traits, target, replace(config, tile=(m, n, DEPTHS[1])))

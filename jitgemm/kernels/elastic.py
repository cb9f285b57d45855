"""Elastic tiles: a kernel multiplies tiles of several widths, and each launch takes those that fill its waves.

A width runs along wgmma's columns. Every result is still one sum in the order of K, so the widths change no bits.
"""

from typing import Any, NamedTuple

import numpy as np


class Widths(NamedTuple):
    """The multiples of `unit` from `least` to `most`. The cost model passes columns of these, for many kernels."""

    least: Any
    most: Any
    unit: Any


class Elastic(NamedTuple):
    axis: int  # 0 for M, and 1 for N
    widths: Widths  # of one CTA's tile
    ctas: int  # that a cluster has along the axis
    resident_clusters: int  # on the whole GPU


class Cut(NamedTuple):
    """An axis in `count` cluster tiles. A CTA's part is `wide` in the first `wide_count`, and `narrow` in the rest."""

    count: Any
    wide_count: Any
    wide: Any
    narrow: Any


def cut(extent: Any, ctas: Any, strips: Any, slots: Any, widths: Widths) -> Cut:
    """As many tiles as fit in the fewest waves of `slots`, where `strips` of them lie side by side.

    Takes and gives floats, so that the cost model can pass arrays.
    """
    least, most = widths.least / widths.unit, widths.most / widths.unit
    units = np.maximum(np.ceil(extent / (ctas * widths.unit)), least)
    fewest = np.ceil(units / most)
    fitting = np.floor(np.ceil(fewest * strips / slots) * slots / strips)
    count = np.maximum(fewest, np.minimum(fitting, np.floor(units / least)))
    wide = np.maximum(np.ceil(units / count), least)
    narrow = np.maximum(wide - 1, least)
    wide_count = np.where(wide > narrow, units - narrow * count, count)
    return Cut(count, wide_count, wide * widths.unit, narrow * widths.unit)

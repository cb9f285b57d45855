"""How a problem is cut up on the GPU."""

import functools
from dataclasses import dataclass
from typing import Any

from jitgemm.spec import checks
from jitgemm.spec.fields import Check, between, check_fields, chosen_fields, option
from jitgemm.text import counted, times

Triple = tuple[int, int, int]

KERNELS = ("wgmma", "mma", "simt", "patch", "tcgen05")

# Far above anything legal: a family's rules explain the real limits.
_LARGEST = 4096


def _extents(parts: str) -> Check:
    return functools.partial(checks.integers, parts=parts, most=_LARGEST)


_COUNT = between(1, _LARGEST)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A kernel's tuning choices. The planner fills in whatever is left as None.

    Shapes follow the problem as the caller sees it, also when `swap_ab` puts `b` on the tensor core's row side.
    """

    kernel: str | None = option(None, "the family of kernels", KERNELS)
    tile: Triple | None = option(None, "the work that one CTA does per stage", _extents("MNK"), metavar="MxNxK")
    warp_tile: Triple | None = option(
        None, "one warp's part of the tile, or one warpgroup's for wgmma", _extents("MNK"), metavar="MxNxK"
    )
    instruction: Triple | None = option(None, "the mma family's instruction", _extents("MNK"), metavar="MxNxK")
    stages: int | None = option(None, "buffers in the ring of loads", _COUNT)
    cluster: tuple[int, int] | None = option(
        None, "CTAs that share their loads by multicast, or for tcgen05 their MMAs", _extents("MN"), metavar="MxN"
    )
    split_k: int | None = option(None, "CTAs that share one tile's K and add up their results", _COUNT)
    stream_k: bool | None = option(None, "share the last tiles' K evenly among all CTAs", checks.flag)
    elastic: bool | None = option(None, "let a launch narrow the tiles, so that its last wave is full", checks.flag)
    swizzle: int | None = option(None, "rows of tiles that the grid walks before it moves one column on", _COUNT)
    swap_ab: bool | None = option(None, "put b on the tensor core's row side", checks.flag)
    max_utilization: int | None = option(
        None, "cap on tcgen05's use of the tensor cores", between(1, 100), metavar="PERCENT"
    )

    def __post_init__(self) -> None:
        check_fields(self)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in chosen_fields(self).items())})"


def launch_fields(config: Config | None) -> dict[str, Any]:
    """The fields that are arguments of a launch, and so need no kernel of their own."""
    return {name: getattr(config, name, None) for name in ("swizzle", "max_utilization")}


def brief(config: Config) -> str:
    """Leaves out what is unset or switched off."""
    parts = (
        " ".join(filter(None, (config.kernel, times(config.tile or ())))),
        config.warp_tile and f"warp tile {times(config.warp_tile)}",
        config.instruction and f"instruction {times(config.instruction)}",
        config.stages and counted(config.stages, "stage"),
        config.cluster and config.cluster != (1, 1) and f"cluster {times(config.cluster)}",
        config.split_k and config.split_k > 1 and f"split-K {config.split_k}",
        config.stream_k and "stream-K",
        config.elastic and "elastic",
        config.swap_ab and "swapped",
        config.kernel == "tcgen05"
        and config.max_utilization
        and f"tensor cores at most {config.max_utilization}% busy",
    )
    return ", ".join(str(part) for part in parts if part)

"""How a problem is cut up on the GPU."""

from dataclasses import dataclass, fields
from typing import Any

from jitgemm.spec import checks

KERNELS = ("wgmma", "mma", "simt", "patch", "tcgen05")

# Far above anything legal: a family's rules explain the real limits.
_LARGEST = 4096


@dataclass(frozen=True, kw_only=True)
class Config:
    """A kernel's tuning choices. The planner fills in whatever is left as None.

    Shapes follow the problem as the caller sees it, also when `swap_ab` puts `b` on the tensor core's row side.
    """

    kernel: str | None = None
    tile: tuple[int, int, int] | None = None
    """(M, N, K) of the work that one CTA does per stage."""
    warp_tile: tuple[int, int, int] | None = None
    """(M, N, K) of one warp's part of the tile, or one warpgroup's for wgmma. A K below the tile's slices K."""
    instruction: tuple[int, int, int] | None = None
    """(M, N, K) of the tensor-core instruction, for the mma family."""
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    """CTAs along (M, N) that share their loads by multicast, or for tcgen05 their MMAs."""
    split_k: int | None = None
    """CTAs that share one tile's K and add up their results: within a cluster for wgmma, else through a workspace."""
    stream_k: bool | None = None
    """Shares the last tiles' K evenly among all CTAs, so that no wave is part empty."""
    swizzle: int | None = None
    """Rows of tiles that the grid walks before it moves one column on."""
    swap_ab: bool | None = None
    max_utilization: int | None = None
    """Percent of the time that the tcgen05 kernels may keep the tensor cores busy. Other families ignore it."""

    def __post_init__(self) -> None:
        if self.kernel is not None:
            checks.choice("kernel", self.kernel, KERNELS)
        for name, parts in (("tile", "MNK"), ("warp_tile", "MNK"), ("instruction", "MNK"), ("cluster", "MN")):
            if (shape := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.integers(name, shape, parts, _LARGEST))
        for name in ("stages", "split_k", "swizzle"):
            if (count := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.integer(name, count, 1, _LARGEST))
        if (percent := self.max_utilization) is not None:
            object.__setattr__(self, "max_utilization", checks.integer("max_utilization", percent, 1, 100))
        for name in ("stream_k", "swap_ab"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.flag(name, value))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in chosen_fields(self).items())})"


def chosen_fields(config: Config) -> dict[str, Any]:
    return {field.name: value for field in fields(config) if (value := getattr(config, field.name)) is not None}


def launch_fields(config: Config | None) -> dict[str, Any]:
    """The fields that are arguments of a launch, and so need no kernel of their own."""
    return {name: getattr(config, name, None) for name in ("swizzle", "max_utilization")}

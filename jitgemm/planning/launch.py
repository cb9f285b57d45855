"""One launch of a call, as planning leaves it: a kernel, its tiles, and its share of the workspace."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitgemm.errors import UnsupportedError
from jitgemm.kernels.family import Kernel
from jitgemm.planning import grid
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.operands import Matrix


class Copy(NamedTuple):
    """An operand that a launch finds in the workspace, in place of the caller's."""

    operand: str
    matrix: Matrix
    offset: int
    end: int


class Launch(NamedTuple):
    kernel: Kernel
    schedule: grid.Schedule
    sm_cap: int | None  # None when the whole GPU may be used
    constant_b: bool
    max_utilization: int | None = None
    copies: tuple[Copy, ...] = ()
    fields: tuple[tuple[str, int], ...] = ()  # further ones of the kernel's `Arguments`
    tiles_per_cta: int = 1  # that a CTA takes at a time
    scratch_bytes: int = 0
    in_step: bool = False

    @property
    def adds_up(self) -> bool:
        """Whether this is the second launch, which sums the parts that the first left in the workspace."""
        return bool(self.kernel.entry_suffix)

    @property
    def hands_over(self) -> bool:
        """Not where K is shared out: started early, the second launch would read all the parts through a few SMs."""
        return self.kernel.hands_over and not self.schedule.parts

    @property
    def config(self) -> Config:
        return replace(self.kernel.config, swizzle=self.schedule.band_rows, max_utilization=self.max_utilization)

    @property
    def units(self) -> int:
        """How many clusters this launch can keep busy."""
        schedule = self.schedule
        if self.adds_up:
            return schedule.shared_tiles * self.kernel.ctas_per_tile
        return ceil_div(schedule.tiles, self.tiles_per_cta) - schedule.shared_tiles + schedule.parts

    @property
    def workspace_bytes(self) -> int:
        # A slot for each part, and one more for each boundary between tiles that a part may straddle.
        schedule = self.schedule
        sums = (schedule.parts + schedule.shared_tiles) * self.kernel.partial_tile_bytes
        return max(sums, self.scratch_bytes, *(copy.end for copy in self.copies))


def multiplying(launches: Sequence[Launch]) -> Launch:
    """The launch that a config describes, which copies may precede, and a sum or a quantiser may follow."""
    return next(launch for launch in launches if not launch.kernel.copies)


def workspace_of(launches: Iterable[Launch]) -> int:
    return max((launch.workspace_bytes for launch in launches), default=0)


def check_tiles(launches: Sequence[Launch], *sizes: int) -> None:
    if (tiles := max((max(each.units, each.schedule.tiles) for each in launches), default=0)) > grid.MAX_TILES:
        raise UnsupportedError(
            f"{' x '.join(map(str, sizes))} makes {tiles:,} tiles, and one launch takes at most {grid.MAX_TILES:,}; "
            "cut the problem up"
        )

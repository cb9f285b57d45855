"""What the planner, the compiler and the runtime need from a kernel family."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from jitgemm.spec.config import Config
from jitgemm.spec.problem import Traits
from jitgemm.spec.target import Target

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.float32]

Subject = TypeVar("Subject")

# Stream-K gives no CTA less of K than this, since each part costs a trip through the workspace.
LEAST_STREAMED_STEPS = 4


class Sizes(NamedTuple):
    """The sizes that a kernel compiles in. None marks one that is an argument."""

    m: int | None
    n: int | None
    k: int | None


class Workload(NamedTuple):
    """A problem's sizes, the SMs that it may use, and whether its weights may be read early."""

    m: int
    n: int
    k: int
    batch: int
    sms: int
    constant_b: bool = False


class TensorMapSpec(NamedTuple):
    """How a kernel moves an operand by TMA: in boxes of `box_lines` lines, each `line_bytes` long and swizzled."""

    operand: Literal["a", "b", "out"]
    layout: str
    line_bytes: int
    box_lines: int
    l2_fetch_bytes: int = 128
    rounds_to_tf32: bool = False
    boxes: Literal["all", "whole", "edge", "none"] = "all"  # which of the matrix's boxes go through this map
    gate_run: int = 0  # if set, a box takes this many lines from each half of the matrix in turn

    def box_lines_for(self, lines: int) -> int:
        """The box's height in a matrix of `lines` lines, or 0 if no box goes through this map."""
        whole = self.box_lines if lines >= self.box_lines else 0
        return {"all": self.box_lines, "whole": whole, "edge": lines % self.box_lines, "none": 0}[self.boxes]


@dataclass(frozen=True, eq=False)
class Kernel:
    """One kernel, in enough detail to render, compile and launch it."""

    name: str
    arch: str
    template: str
    constants: Mapping[str, Any]
    traits: Traits
    sizes: Sizes
    config: Config
    cluster_tile: tuple[int, int]
    cluster_size: int
    threads: int
    smem_bytes: int
    ctas_per_sm: int  # as planned; the driver has the last word
    tensor_maps: tuple[TensorMapSpec, ...]  # the kernel's one parameter is these, then `Arguments`
    partial_tile_bytes: int = 0  # of one tile's sums in the workspace; 0 if K is never shared out that way
    summing: Kernel | None = None  # the cubin's second entry point, which adds up the workspace
    hands_over: bool = True  # whether the next kernel may start before this one ends
    pins_nvrtc: bool = False  # whether only the installed NVRTC's cubin will do, since a self-test vouches for that one
    entry_suffix: str = ""
    ctas_per_tile: int = 1
    patch: tuple[int, int] | None = None  # if a tile's M is a rectangle of an image, rather than a run of its pixels


@dataclass(frozen=True)
class Rule(Generic[Subject]):
    """A named condition on a config. `broken_by` returns the failing arithmetic, or None."""

    name: str
    statement: str
    broken_by: Callable[[Subject], str | None]


class RuleList(list[Rule[Subject]]):
    def add(self, name: str, statement: str) -> Callable[[Callable[[Subject], str | None]], None]:
        """A decorator that makes a rule of a check."""
        return lambda check: self.append(Rule(name, statement, check))


class Menu(Protocol):
    """Legal configs with a cost model over them."""

    smallest_cluster: int

    def __len__(self) -> int: ...

    def config(self, index: int) -> Config: ...

    def microseconds(self, workloads: Sequence[Workload]) -> Floats:
        """Estimates as [config, workload]; infinite where the cluster is larger than the SMs allowed."""

    def subset(self, indices: Sequence[int]) -> Menu: ...


class Family(Hashable, Protocol):
    @property
    def RULES(self) -> Sequence[Rule[Any]]: ...

    def refusal(self, traits: Traits, target: Target) -> str | None:
        """Why no config of this family can serve such problems, or None."""

    def menu(self, traits: Traits, target: Target, wanted: Config) -> Menu:
        """The configs worth considering that agree with `wanted`. Raises `ConfigError` if none is legal."""

    def kernel(self, traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel: ...


def register_limit(warps_per_sm: int) -> int:
    """Registers per thread. Each quarter of an SM has 512 per lane, and hands them out in eights."""
    return min(255, 512 // ceil_div(warps_per_sm, 4) // 8 * 8)


def times(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)

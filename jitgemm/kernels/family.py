"""What planning and launching need from a kernel family, and what all families share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from jitgemm import process
from jitgemm.errors import ConfigError
from jitgemm.jit.build import Build
from jitgemm.jit.modules import Function
from jitgemm.jit.program import Program
from jitgemm.jit.template import Template
from jitgemm.spec.basics import cached_property, ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.problem import Traits
from jitgemm.spec.target import Target

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.float32]

Subject = TypeVar("Subject")

_PACKAGE = Path(__file__).parent.parent

# A wheel holds the templates inside the package, and a checkout beside it.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"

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

    @cached_property
    def build(self) -> Build:
        problem = vars(self.traits) | self.sizes._asdict()
        about = {"problem": problem, "config": chosen_fields(self.config), "smem_bytes": self.smem_bytes}
        program = Program(template_named(self.template), self.name, constants=self.constants)
        return program.build_for(self.arch, about=about, reads_signature=False, pins_nvrtc=self.pins_nvrtc)

    @property
    def function(self) -> Function:
        block, cluster = (self.threads, 1, 1), (self.cluster_size, 1, 1)
        return Function(self.build, self.name + self.entry_suffix, block, cluster, self.smem_bytes)


@process.once
def template_named(name: str) -> Template:
    return Template(TEMPLATES / name)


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


class Family(Hashable, Protocol):
    @property
    def RULES(self) -> Sequence[Rule[Any]]: ...

    def refusal(self, traits: Traits, target: Target) -> str | None:
        """Why no config of this family can serve such problems, or None."""

    def search_space(self, traits: Traits, target: Target, wanted: Config) -> SearchSpace:
        """The configs worth considering that agree with `wanted`. Raises `ConfigError` if none is legal."""

    def kernel(self, traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel: ...


def register_limit(warps_per_sm: int) -> int:
    """Registers per thread. Each quarter of an SM has 512 per lane, and hands them out in eights."""
    return min(255, 512 // ceil_div(warps_per_sm, 4) // 8 * 8)


class Candidate(Protocol):
    cluster_size: int

    @property
    def config(self) -> Config: ...


Layout = TypeVar("Layout", bound=Candidate)


def legal(layouts: Sequence[Layout], rules: Sequence[Rule[Layout]], wanted: Config) -> list[Layout]:
    """The layouts that break no rule. If there are none, the error lists what the closest one breaks."""
    passing = [layout for layout in layouts if not any(rule.broken_by(layout) for rule in rules)]
    if passing:
        return passing
    closest = min(layouts, key=lambda layout: sum(bool(rule.broken_by(layout)) for rule in rules))
    broken = {rule: detail for rule in rules if (detail := rule.broken_by(closest))}
    raise ConfigError(
        f"{wanted} has no legal completion. The closest, {closest.config}, breaks:"
        + "".join(f"\n  {rule.name}: {rule.statement}, but {detail}" for rule, detail in broken.items()),
        tuple(rule.name for rule in broken),
    )


class SearchSpace:
    """Legal configs with a cost model over them.

    `model` takes the columns of `features` and a `Workload` of rows, and gives microseconds.
    """

    def __init__(self, layouts: Sequence[Candidate], features: Any, model: Callable[[Any, Any], Any]) -> None:
        import numpy as np

        self._layouts, self._model = layouts, model
        self._table = np.asarray(features, np.float32)
        self._columns = list(self._table.T.copy()[:, :, None])
        self.smallest_cluster = min(layout.cluster_size for layout in layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def config(self, index: int) -> Config:
        return self._layouts[index].config

    def microseconds(self, workloads: Sequence[Workload]) -> Floats:
        """Estimates as [config, workload]; infinite where the cluster is larger than the SMs allowed."""
        import numpy as np

        times: Floats = self._model(self._columns, Workload(*np.array(workloads, np.float32).T.copy()))
        return times

    def subset(self, indices: Sequence[int]) -> SearchSpace:
        return SearchSpace([self._layouts[index] for index in indices], self._table[list(indices)], self._model)

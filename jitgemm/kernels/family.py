"""What planning and launching need from a kernel family, and what all families share."""

import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from jitgemm import process
from jitgemm.jit.build import Build
from jitgemm.jit.modules import Function
from jitgemm.jit.program import Program
from jitgemm.jit.template import Template
from jitgemm.kernels.arguments import Sizes, problem_constants
from jitgemm.kernels.elastic import Elastic
from jitgemm.kernels.shared_rules import Rule
from jitgemm.spec.basics import cached_property, ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

Floats = NDArray[np.float32]
Features = types.SimpleNamespace  # what a cost model knows of one config, or a column of each fact for many

_PACKAGE = Path(__file__).parent.parent

# A wheel holds the templates inside the package, and a checkout beside it.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"

# Stream-K gives no CTA less of K than this, since each part costs a trip through the workspace.
LEAST_STREAMED_STEPS = 4


class Workload(NamedTuple):
    """A problem's sizes, the SMs that it may use, and whether its weights may be read early."""

    m: int
    n: int
    k: int
    batch: int
    sms: int
    constant_b: bool = False
    in_step: bool = False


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
    interleaved: bool = False  # whether those halves are the even and the odd lines
    elastic: Literal["wide", "narrow"] | None = None  # if so, a box is its CTA's slice of an elastic tile of that width
    sharers: int = 1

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
    tensor_maps: tuple[TensorMapSpec, ...] = ()  # the kernel's one parameter is these, then `Arguments`
    partial_tile_bytes: int = 0  # of one tile's sums in the workspace; 0 if K is never shared out that way
    summing: "Kernel | None" = None  # the cubin's second entry point, which adds up the workspace
    hands_over: bool = True  # whether the next kernel may start before this one ends
    pins_nvrtc: bool = False  # whether only the installed NVRTC's cubin will do, since a self-test vouches for that one
    entry_suffix: str = ""
    ctas_per_tile: int = 1
    patch: tuple[int, int] | None = None  # if a tile's M is a rectangle of an image, rather than a run of its pixels
    copies: str = ""  # if it only copies: "a" or "b" for a packed GEMM's operand, "quantised", or "routes"
    quantizes: bool = False  # whether its epilogue quantises the result, where otherwise a second launch would
    elastic: Elastic | None = None  # if a launch may narrow the tiles

    @classmethod
    def of(
        cls, layout: Any, sizes: Sizes, name: str, copied: Sequence[str], constants: dict[str, Any], **fields: Any
    ) -> Self:
        """The template sees the problem, the layout's attributes that `copied` names, and `constants`."""
        config, attributes = layout.config, {each: getattr(layout, each) for each in copied}
        constants = problem_constants(layout.traits, sizes) | {"name": name} | attributes | constants
        cluster_tile = (config.tile[0] * config.cluster[0], config.tile[1] * config.cluster[1])
        fields |= {
            each: getattr(layout, each) for each in ("traits", "cluster_size", "threads", "smem_bytes", "ctas_per_sm")
        }
        return cls(name=name, constants=constants, sizes=sizes, config=config, cluster_tile=cluster_tile, **fields)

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


class Family(Hashable, Protocol):
    @property
    def RULES(self) -> Sequence[Rule[Any]]: ...

    def refusal(self, traits: Traits, target: Target) -> str | None:
        """Why no config of this family can serve such problems, or None."""

    def search_space(self, traits: Traits, target: Target, wanted: Config) -> "SearchSpace":
        """The configs worth considering that agree with `wanted`. Raises `ConfigError` if none is legal."""

    def kernel(self, traits: Traits, sizes: Sizes, config: Config, target: Target) -> Kernel: ...


def register_limit(warps_per_sm: int) -> int:
    """Registers per thread. Each quarter of an SM has 512 per lane, and hands them out in eights."""
    return min(255, 512 // ceil_div(warps_per_sm, 4) // 8 * 8)


def columns_of(rows: Sequence[Features], dtype: Any = np.float32) -> Features:
    table = np.array([list(vars(row).values()) for row in rows], dtype)
    return Features(**dict(zip(vars(rows[0]), table.T.copy(), strict=True)))


def rows_of(columns: Features, index: Any) -> Features:
    return Features(**{name: column[index] for name, column in vars(columns).items()})


class SearchSpace:
    """Legal configs with a cost model, which takes columns of their features and a `Workload` of rows.

    A `correction` takes the same, and then the model's estimates as [config, workload].
    """

    def __init__(
        self,
        layouts: Sequence[Any],
        columns: Features,
        model: Callable[[Features, Any], Floats],
        correction: Callable[[Features, Any, Floats], Floats] | None = None,
    ) -> None:
        self._layouts, self._columns, self._model, self._correction = layouts, columns, model, correction
        self.smallest_cluster: int = min(layout.cluster_size for layout in layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    @property
    def elastic(self) -> Floats:
        """1 for each config that is, and 0 for the others."""
        return getattr(self._columns, "elastic", np.zeros(len(self), np.float32))

    def config(self, index: int) -> Config:
        config: Config = self._layouts[index].config
        return config

    def microseconds(self, workloads: Sequence[Workload]) -> Floats:
        """Estimates as [config, workload]; infinite where the cluster is larger than the SMs allowed."""
        table = np.array(workloads, np.float32).T
        times = np.empty((len(self), len(workloads)), np.float32)
        if len(workloads) == 1:  # arrays of one shape take NumPy half the time of those that it must broadcast
            times[:, 0] = self._model(self._columns, Workload(*table.repeat(len(self), axis=1)))
        else:
            for rows, features in self._parts:
                times[rows] = self._model(features, Workload(*table.copy()))
        return self._correction(self._columns, Workload(*table), times) if self._correction else times

    @cached_property
    def _parts(self) -> list[tuple[Any, Features]]:
        """Elastic configs are estimated apart, since their features vary with the workload."""
        kinds = filter(len, map(np.flatnonzero, (self.elastic == 0, self.elastic)))
        return [(rows, rows_of(self._columns, rows[:, None])) for rows in kinds]

    def subset(self, indices: list[int]) -> "SearchSpace":
        columns = rows_of(self._columns, indices)
        return SearchSpace([self._layouts[index] for index in indices], columns, self._model, self._correction)

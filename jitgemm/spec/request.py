"""A request, and its flat form: a shape and named fields, which flags, manifests and recordings all spell alike."""

import contextlib
import dataclasses
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.errors import Error
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields, fields_of
from jitgemm.spec.options import OPTIONS, Options, options_from
from jitgemm.spec.problem import Problem
from jitgemm.spec.rows import dynamic_for
from jitgemm.spec.shapes import Shape, parse_extents, parse_shape

Fields = Mapping[str, Any]

PROBLEM_FIELDS = {name: field for name, field in fields_of(Problem).items() if field.metadata}
OPTION_FIELDS = {name: field for name, field in OPTIONS.items() if name != "config"}
CONFIG_FIELDS = fields_of(Config)
FIELDS = PROBLEM_FIELDS | OPTION_FIELDS | CONFIG_FIELDS


class Companions(NamedTuple):
    """`Program`s that are launched between a model's GEMMs."""

    programs: tuple[Any, ...]
    flags: str  # with which `jitgemm warm` compiles them


class Request(NamedTuple):
    """The calls that compute `problem` at each M in `ms`. With no `sm_count` in the options, any cap may be used."""

    problem: Problem  # at the first of `ms`
    ms: range
    options: Options
    name: str = ""  # for listings and errors
    layer: Any = None  # the `Layer`, if it came from a model
    recording: Path | None = None  # if it came from one, and so stands for all the calls that share its kernels
    optional: bool = False  # if a model implied it, and a GPU that cannot run it serves the model another way
    companions: Companions | None = None

    @property
    def shape(self) -> Shape:
        return Shape(self.ms, self.problem.n, self.problem.k)


def request_of(shape: Shape, fields: Fields, name: str = "") -> Request:
    checks.names(fields, FIELDS)
    problem = Problem(shape.ms[0], shape.n, shape.k, **_parsed(fields, PROBLEM_FIELDS))
    return Request(problem, shape.ms, options_of(fields), name)


def request_for_call(problem: Problem, options: Options) -> Request:
    return Request(problem, range(problem.m, problem.m + 1), options)


def options_of(fields: Fields) -> Options:
    return options_from({**fields, "config": config_of(fields)}, fields.get("grouping"))


def config_of(fields: Fields) -> Config:
    return Config(**_parsed(fields, CONFIG_FIELDS))


def _parsed(fields: Fields, names: Collection[str]) -> dict[str, Any]:
    chosen = _among(fields, names)
    for name, value in chosen.items():
        if isinstance(value, str) and "x" in (FIELDS[name].metadata["metavar"] or ""):
            chosen[name] = parse_extents(value, name)
    return chosen


def option_fields(options: Options, grouping: str | None = None) -> dict[str, Any]:
    """Those that differ from their defaults, the config's among them."""
    defaults = Options(dynamic=dynamic_for(grouping))
    changed = {name: value for name in OPTION_FIELDS if (value := getattr(options, name)) != getattr(defaults, name)}
    return changed | chosen_fields(options.config or Config())


def flat_fields(request: Request) -> dict[str, Any]:
    """The fewest fields that give the request back. A call spells out alignments that a packed array has anyway."""
    problem = request.problem
    fields = _among(chosen_fields(problem), PROBLEM_FIELDS)
    if len(request.ms) == 1 or is_alike_at_every_m(problem):
        for name in [name for name in fields if name in ("align_a", "align_b", "align_out", "out_dtype")]:
            unsaid: dict[str, Any] = {name: None}
            with contextlib.suppress(Error):  # the default out_dtype may not suit the epilogue
                if dataclasses.replace(problem, **unsaid).traits == problem.traits:
                    del fields[name]
    return fields | option_fields(request.options, problem.grouping)


def written(request: Request) -> dict[str, Any]:
    """A call as recordings and tuning results store it."""
    return {"shape": str(request.shape), **flat_fields(request)}


def request_from(stored: Fields) -> Request:
    fields = dict(stored)
    return request_of(parse_shape(fields.pop("shape", None), "shape"), fields)


def is_alike_at_every_m(problem: Problem) -> bool:
    """A column-major array's alignment depends on M, and a single row of one is read as row-major."""
    return "col" not in (problem.layout_a, problem.layout_out)


def _among(fields: Fields, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in names}


def flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def flags_of(request: Request) -> str:
    """Quoted for a shell."""
    words = (word for name, value in flat_fields(request).items() for word in _words(name, value))
    return shlex.join(["--shape", str(request.shape), *words])


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag_of(name if value else f"no_{name}")]
    return [flag_of(name), "x".join(map(str, value)) if isinstance(value, tuple) else str(value)]

"""The table of options: the choices, beside the problem, that shape a call's kernel and launch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.fields import between, check_fields, fields_of, option
from jitgemm.spec.problem import Problem
from jitgemm.spec.rows import dynamic_for
from jitgemm.spec.traits import MAX_EXTENT


def _sm_count(name: str, value: Any) -> int:
    try:
        return checks.integer(name, value, 1, 2**64)
    except ArgumentError as error:
        raise ArgumentError(f"{error}; leave it out to use every SM") from None


def _config(name: str, value: Any) -> Config:
    if not isinstance(value, Config):
        raise ArgumentTypeError(f"{name} must be a jitgemm.Config, not {value!r}")
    return value


def _dimensions(name: str, value: Any) -> str:
    if not isinstance(value, str) or not set(value) <= set("mnk"):
        raise ArgumentError(
            f"{name} must name the dimensions that stay arguments, such as 'm', 'k' or '', not {value!r}"
        )
    return "".join(letter for letter in "mnk" if letter in value)


@dataclass(frozen=True, kw_only=True)
class Options:
    sm_count: int | None = option(None, "the most SMs that a launch may use", _sm_count)
    config: Config | None = option(None, "tuning choices to force", _config)
    constant_b: bool = option(False, "promise that no queued work writes b, so that it can be read early", checks.flag)
    in_step: bool = option(False, "plan for a model's step, where each call lies between other kernels", checks.flag)
    batch_invariant: bool = option(False, "make a row's bits independent of M, its position and sm_count", checks.flag)
    dynamic: str = option("m", "the dimensions that are not compiled in; k where groups share K", _dimensions)
    expected_m: int | None = option(None, "the rows of a typical group, to guide the planner", between(0, MAX_EXTENT))

    def __post_init__(self) -> None:
        check_fields(self)


OPTIONS = fields_of(Options)

# The fields of a problem that a call takes as keywords, beside the options.
CALL_FIELDS = {name: field for name, field in fields_of(Problem).items() if field.metadata.get("keyword")}


def options_from(keywords: Mapping[str, Any], grouping: str | None = None) -> Options:
    """From those of the keywords that are options."""
    given = {name: value for name, value in keywords.items() if name in OPTIONS}
    if given.get("dynamic") is None:
        given["dynamic"] = dynamic_for(grouping)
    return Options(**given)

"""What the caller says about all of its inputs at once."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError
from jitgemm.gpu import driver
from jitgemm.process import warn_once
from jitgemm.spec import checks
from jitgemm.spec.request import Fields, Request, request_of
from jitgemm.spec.shapes import EVERY_M, Shape
from jitgemm.spec.target import Target

SERVERS = ("vllm", "sglang")
ENGINES = (*SERVERS, "transformers")

_MAX_RANKS = 1024
_MAX_SIZES = 16


class Scope(NamedTuple):
    fields: Fields  # defaults, for whatever an input leaves unsaid
    ms: range | None = None  # in place of each input's own
    max_tokens: int | None = None
    tp: tuple[int, ...] = (1,)
    ep: tuple[int, ...] = (1,)
    engine: str | None = None  # what runs the models, if only its calls are wanted
    lora: bool = False
    target: Callable[[], Target] = driver.current_target
    survey: Callable[..., Any] | None = None  # `convert`'s own, which only a layer above this one can import
    origin: str = "config.json"  # the input that is being read
    on_uncovered: Callable[[str], None] = warn_once  # is told of each part of a model that gets no kernels

    def request(self, shape: Shape, own: Fields, name: str = "") -> Request:
        ms = self.ms or shape.ms
        return request_of(
            shape._replace(ms=ms[: self.max_tokens] if ms == EVERY_M else ms), {**self.fields, **own}, name
        )

    def allow_only(self, names: Collection[str]) -> None:
        narrowed = {"m": self.ms, "max_tokens": self.max_tokens}
        if others := [name for name, value in {**self.fields, **narrowed}.items() if value and name not in names]:
            raise ArgumentError(
                f"with {self.engine}, jitgemm chooses its own calls, so {', '.join(others)} cannot apply; the settings "
                f"that can are {', '.join(names)}"
            )


def parallel_sizes(name: str, given: Any) -> tuple[int, ...]:
    sizes = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    distinct = tuple(dict.fromkeys(checks.integer(name, size, 1, _MAX_RANKS) for size in sizes))
    if not 0 < len(distinct) <= _MAX_SIZES:
        raise ArgumentError(f"{name} must name from 1 to {_MAX_SIZES} sizes, not {len(distinct)}")
    return distinct

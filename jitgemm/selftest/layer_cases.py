"""The expert layers that every self-test runs."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

from jitgemm.errors import UnsupportedError
from jitgemm.kernels import EVERY_FAMILY
from jitgemm.planning.experts import halves_of
from jitgemm.planning.families import able_families
from jitgemm.spec.config import Config
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target

# Neither size is a whole number of tiles. The many tokens have more routes than one CTA sorts.
_HIDDEN, _WIDTH, _EXPERTS, _TOP_K, _MANY_TOKENS = 272, 144, 5, 4, 150

_FORMATS: tuple[dict[str, Any], ...] = (
    {"dtype": "fp16", "bias_dtype": "fp16", "down_bias_dtype": "fp16"},
    {"dtype": "bf16", "b_format": "int4", "group_size": 128},
    {"dtype": "bf16", "b_dtype": "e4m3", "scaling": "block"},
    {"dtype": "fp16", "b_dtype": "e4m3", "scaling": "row"},
)


class LayerCase(NamedTuple):
    problem: Problem
    config: Config
    sm_count: int | None
    seed: int  # of the values and the routes
    dynamic: str = "m"

    @property
    def options(self) -> Options:
        return Options(config=self.config, sm_count=self.sm_count, dynamic=self.dynamic)


def layer_cases(target: Target, random: Random) -> Iterator[LayerCase]:
    """One token, whose routes are sorted only if it is quantised, and many tokens with an `expert_map`."""
    for fields in _FORMATS:
        one = Problem.moe(1, _HIDDEN, _WIDTH, _EXPERTS, _TOP_K, **fields)
        many = replace(one, m=_MANY_TOKENS, global_experts=_EXPERTS + 2)
        for family in _families(one, target):
            yield LayerCase(one, Config(kernel=family), None, random.getrandbits(32))
            yield LayerCase(many, Config(kernel=family), random.choice((None, 3)), random.getrandbits(32))


def _families(layer: Problem, target: Target) -> list[str]:
    """The two that are preferred for both GEMMs. What no family decodes is unpacked first, for a plain kernel."""
    halves = halves_of(layer, Options())[:2]
    first, second = (_able(half, target) or _able(half.unpacked if half.b_format else half, target) for half in halves)
    return [name for name in first if name in second][:2]


def _able(half: Problem, target: Target) -> list[str]:
    try:
        able = able_families(half.multiplied.traits, target, Config())
    except UnsupportedError:
        return []
    return [name for name, family in EVERY_FAMILY.items() if family in able]

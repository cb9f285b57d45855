"""The race that the cost models are fitted to."""

from dataclasses import replace

from jitgemm import Config, Problem
from jitgemm.gpu import driver
from jitgemm.planning.resolve import resolve
from jitgemm.spec.options import Options
from jitgemm.spec.request import request_for_call
from jitgemm.spec.target import CARDS
from jitgemm.testing import timing
from jitgemm.tuning.tuner import operands_for

TARGET = CARDS["h100"]

_ROUNDS = 4
_TURN_US = 300


def race_configs(problem: Problem, options: Options, configs: list[Config], rough_us: float) -> dict[Config, float]:
    launches = {config: resolve(problem, TARGET, replace(options, config=config)) for config in configs}
    with driver.on_device(0):
        operands = operands_for(request_for_call(problem, options), launches, 0)
        calls = {config: operands.call_of(each) for config, each in launches.items()}
        copies = timing.copies_in_turn(operands.copies, rough_us, _TURN_US)
        return timing.race(calls, copies, timing.calls_per_turn(copies, rough_us, _TURN_US), _ROUNDS)

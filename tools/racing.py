"""The race that the cost models are fitted to."""

from dataclasses import replace

from jitgemm import Config, Problem
from jitgemm.gpu import driver
from jitgemm.planning.resolve import resolve
from jitgemm.spec.options import Options
from jitgemm.spec.target import CARDS
from jitgemm.testing import method, race
from jitgemm.tuning.specimen import Specimen

TARGET = CARDS["h100"]

_ROUNDS = 4
_TURN_US = 300


def race_configs(problem: Problem, options: Options, configs: list[Config], rough_us: float) -> dict[Config, float]:
    launches = {config: resolve(problem, TARGET, replace(options, config=config)) for config in configs}
    workspace_bytes = max(launch.workspace_bytes for each in launches.values() for launch in each)
    with driver.on_device(0):
        specimen = Specimen(problem, 0, workspace_bytes, options.expected_m)
        calls = {config: specimen.call_of(each) for config, each in launches.items()}
        # A long call does not care where its weights come from, and a turn uses every copy.
        copies = 2 if 2 * rough_us > _TURN_US else specimen.copies
        return race.race(calls, copies, method.calls_per_turn(copies, rough_us, _TURN_US), _ROUNDS)

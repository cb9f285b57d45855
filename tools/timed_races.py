"""Reads the times that measure_configs.py and measure_drawn.py write."""

import json
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import jitgemm
from jitgemm.kernels.family import Workload, columns_of
from jitgemm.kernels.wgmma import cost, packed_cost
from jitgemm.kernels.wgmma.correction import Network
from jitgemm.kernels.wgmma.layout import Layout
from tools.racing import TARGET

# A network is fitted to the first, and judged on the second.
DRAWN, BENCHMARKED = "drawn", "benchmarked"


def timings_of(network: Network, shapes: str) -> Path:
    return Path(__file__).with_name("timings") / network.name / f"{shapes}.jsonl.xz"


def unpacked(network: Network, shapes: str) -> str:
    return lzma.decompress(timings_of(network, shapes).read_bytes()).decode()


class Races:
    """Measurements as flat arrays. `race` numbers the shapes, whose configs were timed together."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.lines = [json.loads(line) for text in texts for line in text.splitlines()]
        points = [(race, line, *point) for race, line in enumerate(self.lines) for point in line["configs"]]
        traits = [jitgemm.Problem(64, 64, 64, **line.get("problem", {})).traits for line in self.lines]
        configs = [(traits[race], jitgemm.Config(**config)) for race, _, config, _ in points]
        self.model: Any = packed_cost if traits[0].b_format else cost
        # A packed kernel is also weighed against unpacking first, so its absolute time counts for more.
        self.drift = 0.6 if traits[0].b_format else 0.9
        features = {each: self.model.features(Layout.of(*each), TARGET) for each in set(configs)}
        self.features = columns_of([features[each] for each in configs], float)
        self.workloads = Workload(*np.array([line["workload"] for _, line, _, _ in points], float).T)
        self.race = np.array([race for race, *_ in points])
        self.times = np.array([time for *_, time in points])
        self.best = np.array([min(time for _, time in line["configs"]) for line in self.lines])

    def predict(self, coefficients: Any) -> Any:
        return self.model.microseconds(self.features, self.workloads, TARGET.sm_count, coefficients, in_service=False)

    def regrets(self, predicted: Any) -> Any:
        """For each shape, the measured time of the model's favourite over the best measured."""
        picks = [self.times[self.race == race][predicted[self.race == race].argmin()] for race in range(len(self.best))]
        return picks / self.best

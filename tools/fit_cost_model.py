"""Fits a wgmma cost model to the times from measure_configs.py, and prints its coefficients. Needs SciPy.

python -m tools.fit_cost_model times.jsonl [--check other.jsonl]
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

import jitgemm
from jitgemm.kernels.family import Workload, columns_of
from jitgemm.kernels.wgmma import cost, packed_cost
from jitgemm.kernels.wgmma.layout import Layout
from tools.racing import TARGET


class Races:
    """Measurements as flat arrays. `race` numbers the shapes, whose configs were timed together."""

    def __init__(self, paths: list[Path]) -> None:
        self.lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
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

    def regrets(self, coefficients: Any) -> Any:
        """For each shape, the measured time of the model's favourite over the best measured."""
        predicted = self.predict(coefficients)
        picks = [self.times[self.race == race][predicted[self.race == race].argmin()] for race in range(len(self.best))]
        return picks / self.best


def fit(races: Races) -> Any:
    # Only the order within a race matters, and mostly among its leaders: both the real ones, and those that the model
    # takes for leaders. The clock also drifts between races.
    start = logs = np.log(races.model.FITTED)
    weights = np.zeros_like(races.times)

    def residuals(logs: Any) -> Any:
        errors = np.log(races.predict(races.model.Coefficients(*np.exp(logs))) / races.times)
        offsets = np.bincount(races.race, errors * weights) / np.bincount(races.race, weights)
        return np.concatenate([(errors - races.drift * offsets[races.race]) * weights, 0.005 * (logs - start)])

    for _ in range(3):
        predicted = races.predict(races.model.Coefficients(*np.exp(logs)))
        favourites = np.array([predicted[races.race == race].min() for race in range(len(races.best))])
        closeness = (races.best[races.race] / races.times) ** 16 + (favourites[races.race] / predicted) ** 32
        weights[:] = closeness / 2 + 0.04
        logs = least_squares(residuals, logs, loss="soft_l1", f_scale=0.02, max_nfev=40).x
    return races.model.Coefficients(*np.exp(logs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, nargs="+")
    parser.add_argument("--check", type=Path, nargs="+", help="times to judge the fit on, and not to fit")
    arguments = parser.parse_args()

    races = Races(arguments.times)
    fitted = fit(races)
    for name, value in fitted._asdict().items():
        print(f"{name} = {value:.3g}")
    for label, judged in [("fitted", races)] + ([("check", Races(arguments.check))] if arguments.check else []):
        regrets = judged.regrets(fitted) - 1
        print(f"{label}: the favourite is {regrets.mean():.1%} slower than the best, and {regrets.max():.1%} at worst")


if __name__ == "__main__":
    main()

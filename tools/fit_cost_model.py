"""Fits a wgmma cost model to the times from measure_configs.py, and prints its coefficients. Needs SciPy.

python -m tools.fit_cost_model times.jsonl [--check other.jsonl]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from tools.timed_races import Races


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

    races = Races(map(Path.read_text, arguments.times))
    fitted = fit(races)
    for name, value in fitted._asdict().items():
        print(f"{name} = {value:.3g}")
    checks = [("check", Races(map(Path.read_text, arguments.check)))] if arguments.check else []
    for label, judged in [("fitted", races), *checks]:
        regrets = judged.regrets(judged.predict(fitted)) - 1
        print(f"{label}: the favourite is {regrets.mean():.1%} slower than the best, and {regrets.max():.1%} at worst")


if __name__ == "__main__":
    main()

"""Times convolutions' configs, and fits the patch and im2col coefficients to those times.

python -m tools.fit_convolution_models measure times.jsonl    # needs an H100
python -m tools.fit_convolution_models fit times.jsonl        # needs SciPy
"""

import argparse
import json
from collections.abc import Callable
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from jitgemm import Config, Problem
from jitgemm.jit.parallel import fetch_all
from jitgemm.kernels import patch, wgmma
from jitgemm.kernels.family import Workload, columns_of
from jitgemm.kernels.patch import cost as patch_cost
from jitgemm.kernels.wgmma import cost as wgmma_cost
from jitgemm.kernels.wgmma import im2col
from jitgemm.planning.ranking import ranked
from jitgemm.planning.resolve import resolve
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.workloads.convolutions import Convolution
from tools.fitted_layers import LAYERS
from tools.racing import TARGET, race_configs

CONFIGS_PER_LAYER = 24

Model = Callable[[Any], Any]  # from coefficients to each config's microseconds


def contenders(problem: Problem) -> dict[Config, float]:
    """The best estimates in the family that the planner uses."""
    family = Config(kernel=resolve(problem, TARGET, Options())[0].config.kernel)
    return dict(islice(ranked(problem, TARGET, Options(config=family)).items(), CONFIGS_PER_LAYER))


def compile_all() -> None:
    problems = [layer.problem("fp16") for layer in LAYERS]
    list(fetch_all([resolve(p, TARGET, Options(config=c))[0].kernel.build for p in problems for c in contenders(p)]))


def measure(path: Path) -> None:
    compile_all()
    for layer in LAYERS:
        estimates = contenders(problem := layer.problem("fp16"))
        times = race_configs(problem, Options(), list(estimates), min(estimates.values()))
        line = {"layer": layer, "configs": [(chosen_fields(config), us) for config, us in times.items()]}
        with path.open("a") as file:
            print(json.dumps(line), file=file)


def patch_model(problem: Problem, configs: list[Config]) -> Model:
    layouts = [patch.layout.Layout(problem.traits, TARGET, config) for config in configs]
    columns = columns_of([patch_cost.features(layout) for layout in layouts], float)
    # The planner does not know how much the images' edges waste, and the coefficients should not absorb that.
    ms = [problem.images * prod(map(ceil_div, problem.results, each.patch)) * each.tile[0] for each in layouts]
    workload = _workload(problem)._replace(m=np.array(ms))  # type: ignore[arg-type]
    return lambda coefficients: patch_cost.microseconds(TARGET, columns, workload, coefficients)


def wgmma_model(problem: Problem, configs: list[Config]) -> Model:
    traits, window = problem.traits, problem.convolution
    assert window
    columns = columns_of([wgmma_cost.features(wgmma.layout.Layout.of(traits, c), TARGET) for c in configs], float)
    return lambda coefficients: im2col.model_for(traits, window, TARGET, coefficients)(columns, _workload(problem))


def _workload(problem: Problem) -> Workload:
    return Workload(problem.m, problem.n, problem.k, 1, TARGET.sm_count)


def fit(lines: list[Any], family: str, model_of: Callable[[Problem, list[Config]], Model], first: Any) -> None:
    from scipy.optimize import least_squares

    races = []
    for line in lines:
        problem = Convolution(*line["layer"]).problem("fp16")
        points = [(fields, us) for fields, us, *_ in line["configs"] if fields["kernel"] == family]
        if problem.window and points:
            configs = [resolve(problem, TARGET, Options(config=Config(**f)))[0].kernel.config for f, _ in points]
            races.append((model_of(problem, configs), np.array([us for _, us in points])))
    if not races:
        print(f"{family}: the file has no timings")
        return

    def residuals(logs: Any) -> Any:
        # The order within a race matters most, and most among its leaders.
        errors = [(np.log(model(type(first)(*np.exp(logs))) / us), (us.min() / us) ** 4) for model, us in races]
        weighted = [(error - 0.7 * np.average(error, weights=weight)) * weight for error, weight in errors]
        return np.concatenate([*weighted, 0.01 * (logs - np.log(first))])

    fitted = type(first)(*np.exp(least_squares(residuals, np.log(first), loss="soft_l1", f_scale=0.03).x))
    print(family, *(f"\n  {name} = {value:.3g}" for name, value in fitted._asdict().items()))
    regrets = np.array([us[model(fitted).argmin()] / us.min() - 1 for model, us in races])
    print(f"the favourite is {regrets.mean():.1%} slower than the best, and {regrets.max():.1%} at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("times", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "measure":
        measure(arguments.times)
        return
    lines = [json.loads(line) for line in arguments.times.read_text().splitlines()]
    fit(lines, "patch", patch_model, patch_cost.FITTED)
    fit(lines, "wgmma", wgmma_model, im2col.Fetching())


if __name__ == "__main__":
    main()

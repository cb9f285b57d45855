"""Fits the networks that correct wgmma's cost model to the times from measure_drawn.py. Needs torch, and no GPU.

    python -m tools.fit_correction [--network 16-bit|fp8] [--check]

The planner takes the lowest of many estimates, so it would seek out one network's mistakes. Several are fitted, and
the one that ships learns their cautious verdict on far more configs than were timed. This rewrites the files in
jitgemm/kernels/wgmma/networks.
"""

import functools
import itertools
import json
from typing import Any, NamedTuple

import numpy as np
import torch

from jitgemm import Config, Problem
from jitgemm.kernels.family import Features, SearchSpace, Workload, columns_of, rows_of
from jitgemm.kernels.wgmma import correction, cost
from jitgemm.kernels.wgmma.correction import FP8, SIXTEEN_BIT, Network
from jitgemm.kernels.wgmma.layout import Layout
from jitgemm.planning.resolve import resolve
from jitgemm.spec.options import Options
from jitgemm.spec.traits import Traits
from tools import measure_drawn
from tools.racing import TARGET
from tools.timed_races import BENCHMARKED, DRAWN, Races, unpacked

# Whose races each learns from. FP8 has fewer, and shares much with 16 bits.
_SOURCES = {SIXTEEN_BIT: (SIXTEEN_BIT,), FP8: (FP8, FP8, SIXTEEN_BIT)}

_WIDTHS = (64, 32)
_STEPS, _BATCH, _RATE = 12_000, 32, 6e-3
_TEACHERS, _TEACHER_DECAY = 6, 0.3
_CAUTION = 0.5  # in standard deviations among the teachers
_LESSONS, _LESSON_CONFIGS, _LESSON_SEED = 12_000, 96, 1000

# Beside each time's error, the loss counts what a nearly greedy choice would lose.
_REGRET, _TEMPERATURE = 0.3, 0.01

# The clock differs between races, and estimates are compared with other models'. So the leaders' factors stay near 1.
_ANCHOR = 0.1


class Points(NamedTuple):
    """Flat arrays, in the order of `race`. The physical model's estimates are as a race would see them."""

    race: Any
    inputs: Any
    physical: Any
    times: Any

    @classmethod
    def of(cls, race: Any, features: Features, workloads: Workload, times: Any = None) -> "Points":
        served, raced = (cost.microseconds(features, workloads, TARGET.sm_count, in_service=each) for each in (1, 0))
        return cls(race, correction.inputs(features, workloads, served), raced, times)

    def by_race(self, values: Any) -> torch.Tensor:
        """[race, contender, ...], padded with zeros."""
        parts = torch.tensor(values, dtype=torch.float32).split(np.bincount(self.race).tolist())
        return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)


def measured(races: Races) -> Points:
    return Points.of(races.race, races.features, races.workloads, races.times)


@functools.cache
def _columns(traits: Traits, space: SearchSpace) -> Features:
    return columns_of([cost.features(Layout.of(traits, space.config(i)), TARGET) for i in range(len(space))])


def lessons(network: Network, teachers: list[correction.Layers]) -> Points:
    """Drawn races that nobody ran, with the times that the teachers expect."""
    races, rng, parts = measure_drawn.races(network, _LESSONS, _LESSON_SEED), np.random.default_rng(0), []
    for number, race in enumerate(races):
        columns = _columns(race.problem.traits, space := race.search_space)
        workload = Workload(*np.float32(race.workload)[:, None].repeat(len(space), axis=1))
        times = cost.microseconds(columns, workload, TARGET.sm_count)
        near = np.flatnonzero(correction.may_win(times))
        points = Points.of(np.full(len(near), number), rows_of(columns, near), Workload(*np.array(workload)[:, near]))
        factors = np.array([correction.factors(points.inputs, each) for each in teachers])
        points = points._replace(times=points.physical * (factors.mean(axis=0) + _CAUTION * factors.std(axis=0)))
        leaders, others = np.split(points.times.argsort(), [_LESSON_CONFIGS // 3])
        kept = np.concatenate([leaders, rng.permutation(others)])[:_LESSON_CONFIGS]
        parts.append([each[kept] for each in points])
    return Points(*map(np.concatenate, zip(*parts, strict=True)))


def fit(points: Points, steps: int, decay: float, seed: int) -> correction.Layers:
    torch.manual_seed(seed)
    linears = [torch.nn.Linear(*pair) for pair in itertools.pairwise((points.inputs.shape[1], *_WIDTHS, 1))]
    activation = torch.nn.Hardtanh(0, correction.MOST_ACTIVATION)
    network = torch.nn.Sequential(*[each for linear in linears for each in (linear, activation)][:-1])

    # Inputs are centred while fitting, which converges better.
    mean, scale = points.inputs.mean(axis=0), 1 / (points.inputs.std(axis=0) + 0.05 * correction.ONE)
    best = np.minimum.reduceat(points.times, np.unique(points.race, return_index=True)[1])
    lost = np.log(points.times / best[points.race])
    data = (points.inputs - mean) * scale, np.log(points.physical / points.times), lost, np.ones_like(lost)
    tensors = [points.by_race(each) for each in data]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=steps)
    for batch in torch.randint(len(best), (steps, _BATCH)):
        values, *known = (each[batch] for each in tensors)
        optimizer.zero_grad()
        _loss(network(values)[..., 0], *known).backward()
        optimizer.step()
        schedule.step()

    layers = [torch.vstack([each.weight.T, each.bias]).detach().numpy() for each in linears]
    layers[0][:-1] *= scale[:, None] * correction.ONE
    layers = [np.rint(layer * correction.ONE) for layer in layers]
    layers[0][-1] -= np.rint(mean @ layers[0][:-1] / correction.ONE)
    return layers


def _loss(outputs: torch.Tensor, errors: torch.Tensor, lost: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    """`errors` are the physical model's, and `lost` is each time over its race's best. Both are logarithms."""
    factors = 1 + correction.GAIN * outputs
    held = factors.clamp(correction.LEAST, correction.MOST)
    errors = errors + held.log() + 0.1 * (factors - held)  # so that a factor beyond its limits can come back
    weights = is_real * (0.15 + torch.exp(-lost / 0.06))
    weights = weights / weights.sum(1, keepdim=True)
    centred = errors - (errors * weights).sum(1, keepdim=True)
    chances = torch.softmax(-(errors + lost) / _TEMPERATURE - 1e9 * (1 - is_real), 1)
    level = (chances.detach() * (factors - 1)).sum(1).abs()
    return ((centred.abs() * weights + _REGRET * chances * lost).sum(1) + _ANCHOR * level).mean()


def losses(network: Network) -> dict[str, Any]:
    """Against each race's fastest config. A call's own kernel counts where it was among those timed."""
    races = Races([unpacked(network, BENCHMARKED)])
    points, chosen = measured(races), []
    for line in races.lines:
        times = {Config(**config): us for config, us in line["configs"]}
        (launch,) = resolve(Problem(*line["workload"][:3], **line.get("problem", {})), TARGET, Options())
        chosen += [times[config] / min(times.values())] if (config := launch.kernel.config) in times else []
    corrected = points.physical * correction.factors(points.inputs, correction.layers_of(network))
    return {
        "the favourite without the correction": races.regrets(points.physical) - 1,
        "the favourite with it": races.regrets(corrected) - 1,
        "a call's kernel": np.array(chosen) - 1,
    }


def rewrite_weights(network: Network) -> None:
    points = measured(Races(unpacked(source, DRAWN) for source in _SOURCES[network]))
    teachers = [fit(points, _STEPS, _TEACHER_DECAY, seed) for seed in range(_TEACHERS)]
    layers = fit(lessons(network, teachers), 4 * _STEPS, decay=0.01, seed=0)
    rows = (",\n".join(json.dumps(row, separators=(",", ":")) for row in each.astype(int).tolist()) for each in layers)
    network.path.write_text("[[\n" + "\n],[\n".join(rows) + "\n]]\n", encoding="utf-8")
    correction.layers_of.cache_clear()


def main() -> None:
    parser = measure_drawn.parser_for(__doc__)
    parser.add_argument("--check", action="store_true", help="only judge the present weights")
    arguments = parser.parse_args()
    for network in measure_drawn.chosen_networks(arguments):
        if not arguments.check:
            rewrite_weights(network)
        for label, lost in losses(network).items():
            figures = f"{lost.mean():.1%} on average, {np.quantile(lost, 0.99):.1%} at the 99th percentile"
            print(f"On {len(lost)} {network.name} shapes, {label} loses {figures}, and {lost.max():.1%} at worst")


if __name__ == "__main__":
    main()

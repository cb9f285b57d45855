"""The networks that correct wgmma's cost model."""

import json
import random
import tracemalloc

import numpy as np
import pytest

from jitgemm import Config, Problem
from jitgemm.bench import random_shapes
from jitgemm.kernels import wgmma
from jitgemm.kernels.family import Workload
from jitgemm.kernels.wgmma import correction, cost
from jitgemm.spec.target import CARDS, parse_target
from tests.configs import kernel_for
from tools.timed_races import BENCHMARKED, DRAWN, Races, unpacked

H100 = CARDS["h100"]


@pytest.fixture(scope="module", params=correction.NETWORKS, ids=lambda each: each.name)
def network(request):
    return request.param


@pytest.fixture(scope="module")
def layers(network):
    return correction.layers_of(network)


@pytest.fixture(scope="module")
def unseen(network):
    return Races([unpacked(network, BENCHMARKED)])


def workloads(count):
    rng = random.Random(0)
    sizes = ((rng.randint(129, 5000), 64 * rng.randint(4, 300), 64 * rng.randint(4, 200)) for _ in range(count))
    return [Workload(*each, 1, rng.choice((132, 132, 112))) for each in sizes]


def estimates(problem, target, each, override):
    """With the correction, and without."""
    corrected = wgmma.search_space(problem.traits, target, Config()).microseconds(each)
    override("correcting", lambda *_: None)
    return corrected, wgmma.search_space(problem.traits, target, Config()).microseconds(each)


def test_it_halves_the_loss_on_weights_that_it_was_not_fitted_to(unseen, layers):
    served = cost.microseconds(unseen.features, unseen.workloads, H100.sm_count)
    factors = correction.factors(correction.inputs(unseen.features, unseen.workloads, served), layers)
    without, corrected = (unseen.regrets(unseen.predict(cost.FITTED) * each) - 1 for each in (1, factors))
    assert corrected.mean() < 0.55 * without.mean()
    assert corrected.max() < 0.12 < without.max()


def test_the_planners_choice_is_near_the_fastest_that_was_timed(unseen):
    losses = []
    for line in unseen.lines[::4]:
        times = {Config(**config): us for config, us in line["configs"]}
        chosen = kernel_for(Problem(*line["workload"][:3], **line.get("problem", {}))).config
        losses += [times[chosen] / min(times.values()) - 1] if chosen in times else []
    assert len(losses) > 45
    assert np.mean(losses) < 0.02


def test_no_benchmarked_weight_is_among_those_that_it_was_fitted_to(network, unseen):
    fitted = {tuple(json.loads(line)["workload"][1:3]) for line in unpacked(network, DRAWN).splitlines()}
    benchmarked = {tuple(line["workload"][1:3]) for line in unseen.lines} | {w[1:] for w in random_shapes.weights()}
    assert len(fitted) > 1500
    assert not fitted & benchmarked


def test_fp32_holds_every_sum_exactly_whatever_the_inputs(layers):
    largest = [correction.ONE, *[correction.ONE * correction.MOST_ACTIVATION] * (len(layers) - 1)]
    for layer, value in zip(layers, largest, strict=True):
        assert (layer == np.rint(layer)).all()
        assert value * np.abs(layer).sum(axis=0, dtype=float).max() < 2**24


def test_a_points_factor_does_not_depend_on_the_others(layers):
    values = np.random.default_rng(0).integers(96, 160, (150, len(layers[0]) - 1)).astype(np.float32)
    together = correction.factors(values, layers)
    assert together.tolist() == [correction.factors(each[None], layers).item() for each in values]
    assert len(set(together.tolist())) > 100


@pytest.mark.parametrize("fields", [{}, {"activation": "swiglu"}, {"dtype": "e4m3"}, {"b_format": "int4"}], ids=str)
def test_estimates_are_the_same_for_one_workload_as_for_many(fields):
    """Or `warm` could compile another kernel than a call takes."""
    space, each = wgmma.search_space(Problem(64, 256, 256, **fields).traits, H100, Config()), workloads(40)
    assert (space.microseconds(each) == np.hstack([space.microseconds([one]) for one in each])).all()


def test_leaving_out_the_configs_that_cannot_win_changes_no_favourite(override):
    space, each = wgmma.search_space(Problem(64, 64, 64).traits, H100, Config()), workloads(40)
    some = space.microseconds(each)
    override("corrected configs", np.isfinite)
    every = space.microseconds(each)
    assert (some != every).any()
    assert (some.argmin(axis=0) == every.argmin(axis=0)).all()


@pytest.mark.parametrize("fields", [{"dtype": "fp16"}, {"dtype": "e4m3", "scaling": "tensor"}], ids=str)
def test_it_moves_an_estimate_only_within_its_limits(fields, override):
    corrected, physical = estimates(Problem(64, 64, 64, **fields), H100, workloads(40), override)
    ratios = corrected / physical
    assert correction.LEAST - 1e-6 < ratios.min() < 0.97
    assert 1.1 < ratios.max() < correction.MOST + 1e-6
    assert np.median(corrected.min(axis=0) / physical.min(axis=0)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("fields", "sm_count", "changes"),
    [
        ({}, 132, {"m": 128}),
        ({}, 132, {"n": 128}),
        ({}, 132, {"k": 0}),
        ({}, 132, {"batch": 2}),
        ({}, 132, {"sms": 64}),
        ({}, 114, {"sms": 114}),
        ({"dtype": "e4m3"}, 132, {"m": 64}),
        ({"dtype": "e4m3", "fast_accumulation": True}, 132, {}),
        ({"dtype": "int8", "out_dtype": "bf16"}, 132, {}),
        ({"out_dtype": "fp32"}, 132, {}),
        ({"layout_a": "col"}, 132, {}),
    ],
    ids=str,
)
def test_it_leaves_alone_what_is_unlike_its_races(fields, sm_count, changes, override):
    each, target = [one._replace(**changes) for one in workloads(4)], parse_target(f"sm_90a:{sm_count}")
    corrected, physical = estimates(Problem(64, 64, 64, **fields), target, each, override)
    assert (corrected == physical).all()


def test_a_long_range_of_m_takes_little_memory():
    space = wgmma.search_space(Problem(64, 64, 64).traits, H100, Config(tile=(128, 256, 64)))
    each = [Workload(m, 6144, 4096, 1, 132) for m in range(1, 16385)]
    tracemalloc.start()
    times = space.microseconds(each)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 * times.nbytes


def test_a_fit_survives_rounding_to_whole_numbers(unseen):
    pytest.importorskip("torch")
    from tools import fit_correction

    points = fit_correction.measured(unseen)
    factors = correction.factors(points.inputs, fit_correction.fit(points, steps=300, decay=0.3, seed=0))
    assert unseen.regrets(points.physical * factors).mean() < unseen.regrets(points.physical).mean() - 0.005

"""How much a weight's bounded set of kernels loses, by the cost model's own estimates."""

import itertools
import statistics
from dataclasses import replace

import pytest

from jitgemm import Config, Problem
from jitgemm.kernels import wgmma
from jitgemm.kernels.family import Workload
from jitgemm.kernels.wgmma import im2col
from jitgemm.planning.ranking import ranked
from jitgemm.planning.resolve import kernels_for, workload_of
from jitgemm.spec.options import Options
from jitgemm.spec.target import CARDS
from jitgemm.workloads.convolutions import Convolution
from tests.configs import kernel_for
from tools import fit_convolution_models as fitting

H100 = CARDS["h100"]


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (256, 7168), (28672, 4096), (1280, 8192)])
def test_the_set_loses_little_against_every_legal_config(n, k):
    problem = Problem(1, n, k)
    space = wgmma.search_space(problem.traits, H100, Config())
    ms = [*range(1, 300, 7), *range(300, 5000, 83)]
    times = space.microseconds([Workload(m, n, k, 1, 132) for m in ms])
    configs = [space.config(index) for index in range(len(space))]
    chosen = [configs.index(kernel_for(replace(problem, m=m)).config) for m in ms]
    assert statistics.mean(times[chosen, range(len(ms))] / times.min(axis=0)) < 1.02


@pytest.mark.parametrize("weight", [(4096, 4096), (7168, 2048), (1280, 8192)])
def test_some_member_of_the_set_fits_each_cap_that_servers_use(weight):
    losses = []
    for m, sm_count in itertools.product((16, 200, 777, 2048, 4096), range(100, 132, 3)):
        problem, options = Problem(m, *weight), Options(sm_count=sm_count)
        best = min(time for config, time in ranked(problem, H100, options).items() if config.kernel == "wgmma")
        losses.append(kernels_for(problem, H100, options).microseconds(workload_of(problem, H100, options)) / best)
    assert sum(losses) / len(losses) < 1.03
    assert max(losses) < 1.2


@pytest.mark.parametrize("weight", [(7168, 2048), (5120, 5120), (9216, 3072)], ids=str)
def test_one_row_into_another_tile_finds_a_kernel_near_the_best(weight):
    for m in range(129, 2050, 128):
        problem = Problem(m, *weight)
        estimates = ranked(problem, H100, Options(config=Config(kernel="wgmma")))
        assert estimates[kernel_for(problem).config] < 1.06 * min(estimates.values())


def test_the_im2col_model_is_fitted_as_the_planner_uses_it():
    problem = Convolution((8, 64, 64, 256), (64, 3, 3, 256), padding=1).problem("fp16")
    estimates = fitting.contenders(problem)
    times = fitting.wgmma_model(problem, list(estimates))(im2col.Fetching())
    assert list(times) == pytest.approx(list(estimates.values()), rel=1e-3)

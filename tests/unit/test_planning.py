import itertools
import statistics
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitgemm
from jitgemm import Config, Problem
from jitgemm.kernels import wgmma
from jitgemm.kernels.family import Workload
from jitgemm.planning.ranking import ranked
from jitgemm.planning.resolve import kernels_for, resolve, workload_of
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.spec.request import Request
from jitgemm.spec.target import CARDS, parse_target, target_of
from jitgemm.workloads.kernels import kernels_to_warm

H100 = CARDS["h100"]
extents = st.integers(1, 20_000).map(lambda x: 8 * x)
any_m = st.integers(1, 300) | st.integers(1, 20_000) | st.integers(1, 2**22)


def kernel_for(problem, target=H100, **options):
    return resolve(problem, target, Options(**options))[0].kernel


@settings(max_examples=30)
@given(extents, extents, st.sampled_from(["h100", "h100-pcie", "sm_90a:1"]), st.sampled_from(["row", "col"]), st.data())
def test_at_most_32_kernels_serve_every_m_batch_and_sm_count(n, k, card, layout_b, data):
    weight, target = Problem(1, n, k, layout_b=layout_b), parse_target(card)
    kernels = kernels_for(weight, target, Options()).kernels
    assert len(kernels) <= 32
    for m, batch, sm_count in data.draw(
        st.lists(st.tuples(any_m, st.integers(1, 4), st.integers(1, 140)), min_size=20)
    ):
        kernel = kernel_for(replace(weight, m=m, batch=batch), target, sm_count=sm_count)
        assert kernel in kernels
        assert kernel.cluster_size <= min(sm_count, target.sm_count)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (256, 7168), (28672, 4096), (1280, 8192)])
def test_the_set_loses_little_against_the_whole_menu(n, k):
    problem = Problem(1, n, k)
    space = wgmma.search_space(problem.traits, H100, Config())
    ms = [*range(1, 300, 7), *range(300, 5000, 83)]
    times = space.microseconds([Workload(m, n, k, 1, 132) for m in ms])
    configs = [space.config(index) for index in range(len(space))]
    chosen = [configs.index(kernel_for(replace(problem, m=m)).config) for m in ms]
    assert statistics.mean(times[chosen, range(len(ms))] / times.min(axis=0)) < 1.02


@pytest.mark.parametrize("dynamic", ["m", ""])
def test_a_forced_cluster_runs_on_as_few_sms_as_it_has_ctas(dynamic):
    kernel = kernel_for(Problem(64, 64, 65536), config=Config(cluster=(2, 2)), sm_count=4, dynamic=dynamic)
    assert kernel.cluster_size == 4


def test_choices_follow_the_shape():
    decode, router, prefill = (kernel_for(Problem(*x)).config for x in ((4, 8192, 4096), (4, 256, 7168), (8192,) * 3))
    assert decode.swap_ab
    assert decode.tile[0] <= 64
    assert router.split_k >= 4
    assert (prefill.split_k, prefill.tile[0] * prefill.tile[1] >= 128 * 192) == (1, True)
    assert kernel_for(Problem(4, 256, 7168), batch_invariant=True).config.split_k == 1


@pytest.mark.parametrize(
    "wanted",
    [
        Config(tile=(128, 256, 64)),
        Config(tile=(24, 64, 256)),
        Config(warp_tile=(64, 128, 64)),
        Config(cluster=(2, 2)),
        Config(split_k=5, stages=3),
        Config(kernel="wgmma", swap_ab=False),
    ],
    ids=str,
)
def test_forced_fields_are_kept_and_a_filled_in_config_comes_back_unchanged(wanted):
    config = kernel_for(Problem(300, 1024, 1024), config=wanted).config
    assert chosen_fields(wanted).items() <= chosen_fields(config).items()
    assert kernel_for(Problem(7, 512, 64), config=config).config == config


@pytest.mark.parametrize(("dynamic", "sizes"), [("m", (None, 64, 128)), ("k", (32, 64, None)), ("", (32, 64, 128))])
def test_dynamic_names_what_is_not_compiled_in(dynamic, sizes):
    assert kernel_for(Problem(32, 64, 128), dynamic=dynamic).sizes == sizes


@pytest.mark.parametrize(("last_m", "traits"), [(40, {}), (16384, {}), (40, {"layout_out": "col", "align_a": 16})])
def test_warming_a_range_covers_every_call_in_it(last_m, traits):
    problem = Problem(1, 2048, 1024, **traits)
    request = Request(problem, range(1, last_m + 1), Options())
    warmed = {kernel.name + str(kernel.constants) for kernel in kernels_to_warm([request], H100)}
    for m in range(1, last_m + 1, 1 + last_m // 150):
        for sm_count in (None, 1, 50, 112):
            kernel = kernel_for(replace(problem, m=m), sm_count=sm_count)
            assert kernel.name + str(kernel.constants) in warmed


def test_a_detected_gpu_is_the_same_target_as_its_name():
    assert target_of(90, 132) == parse_target(" H100 ") == parse_target("sm_90:132") == parse_target("h200")


def test_planning_is_quick():
    def seconds(*sizes):
        start = time.thread_time()
        jitgemm.plan(Problem(*sizes), target="h100")
        return time.thread_time() - start

    assert statistics.median(seconds(16, 4096, 4096 + 8 * step) for step in range(9)) < 0.05
    assert statistics.median(seconds(m, 4096, 4096) for m in range(100, 200)) < 0.001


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

"""What the planner chooses."""

import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitgemm
from jitgemm import Config, Problem
from tests.configs import kernel_for, kernel_set
from tests.unit.arrays import integers
from tests.unit.caches import cache_command

extents = st.integers(1, 20_000).map(lambda x: 8 * x)
any_m = st.integers(1, 300) | st.integers(1, 20_000) | st.integers(1, 2**22)


def config_for(problem, **options):
    return jitgemm.plan(problem, target="h100", **options).config


@settings(max_examples=30)
@given(extents, extents, st.sampled_from(["h100", "h100-pcie", "sm_90a:1"]), st.sampled_from(["row", "col"]), st.data())
def test_at_most_32_kernels_serve_every_m_batch_and_sm_count(n, k, card, layout_b, data):
    weight, sms = Problem(1, n, k, layout_b=layout_b), {"h100": 132, "h100-pcie": 114, "sm_90a:1": 1}[card]
    kernels = kernel_set(weight, card)
    assert len(kernels) <= 32
    for m, batch, sm_count in data.draw(
        st.lists(st.tuples(any_m, st.integers(1, 4), st.integers(1, 140)), min_size=20)
    ):
        kernel = kernel_for(replace(weight, m=m, batch=batch), card, sm_count=sm_count)
        assert kernel in kernels
        assert kernel.cluster_size <= min(sm_count, sms)


@pytest.mark.parametrize("dynamic", ["m", ""])
def test_a_forced_cluster_runs_on_as_few_sms_as_it_has_ctas(dynamic):
    config = config_for(Problem(64, 64, 65536), config=Config(cluster=(2, 2)), sm_count=4, dynamic=dynamic)
    assert (config.cluster, config.split_k) == ((2, 2), 1)


def test_choices_follow_the_shape():
    decode, router, prefill = (config_for(Problem(*x)) for x in ((4, 8192, 4096), (4, 256, 7168), (8192,) * 3))
    assert decode.swap_ab
    assert decode.tile[0] <= 64
    assert router.split_k >= 4
    assert (prefill.split_k, prefill.tile[0] * prefill.tile[1] >= 128 * 192) == (1, True)
    assert config_for(Problem(4, 4096, 14336), batch_invariant=True).split_k == 1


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
    config = config_for(Problem(300, 1024, 1024), config=wanted)
    assert all(value in (None, getattr(config, name)) for name, value in vars(wanted).items())
    assert config_for(Problem(7, 512, 64), config=config) == replace(config, swizzle=1)  # of its one row of tiles


@pytest.mark.parametrize(("dynamic", "sizes"), [("m", [None, 64, 128]), ("k", [32, 64, None]), ("", [32, 64, 128])])
def test_dynamic_names_what_is_not_compiled_in(fake_compiler, dynamic, sizes):
    jitgemm.explain(Problem(32, 64, 128), target="h100", dynamic=dynamic)
    (entry,) = cache_command("ls")
    assert [entry["about"]["problem"][name] for name in "mnk"] == sizes


@pytest.mark.parametrize(("last_m", "traits"), [(40, {}), (16384, {}), (40, {"layout_out": "col", "align_a": 16})])
def test_warming_a_range_covers_every_call_in_it(folder, last_m, traits):
    problem = Problem(1, 2048, 1024, **traits)
    jitgemm.warm(problem, m=range(1, last_m + 1), target="h100")
    warmed = {path.stem for path in folder.paths()}
    for m in range(1, last_m + 1, 1 + last_m // 150):
        for sm_count in (None, 1, 50, 112):
            kernel = kernel_for(replace(problem, m=m), sm_count=sm_count)
            assert kernel.build.key in warmed


@pytest.mark.parametrize("name", [" H100 ", "sm_90:132", "h200"])
def test_a_plan_for_any_name_of_the_gpu_runs_on_it(gpu, name):
    jitgemm.plan(Problem(8, 8, 8, "fp16", layout_b="row"), target=name)(*(gpu.array(integers(8, 8)) for _ in range(3)))
    assert len(gpu.launches) == 1


def test_planning_is_quick():
    def seconds(*sizes):
        start = time.thread_time()
        jitgemm.plan(Problem(*sizes), target="h100")
        return time.thread_time() - start

    assert min(seconds(16, 4096, 4096 + 8 * step) for step in range(9)) < 0.05
    assert min(seconds(m, 4096, 4096) for m in range(100, 200)) < 0.001

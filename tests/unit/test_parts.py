"""A narrow weight's batch-invariant sums, which every one of its kernels must cut at the same places."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, ConfigError, Problem
from jitgemm.kernels.wgmma.parts import PART_UNIT
from jitgemm.spec.options import Options
from jitgemm.spec.request import request_for_call
from jitgemm.spec.target import CARDS
from jitgemm.tuning.contest import Contest
from tests.configs import kernel_for, kernel_set
from tests.conftest import forget
from tests.unit.caches import store_result

NARROW = Problem(4, 1280, 8192)
LARGE_TILE = Config(kernel="wgmma", tile=(128, 256, 64))

HARNESS = """
#include <algorithm>
{% include "common/arguments.cuh.j2" %}
{% include "wgmma/constants.cuh.j2" %}
{% include "common/scheduler.cuh.j2" %}
extern "C" void cuts(int k, int* found) {
  for (int part = 0; part < K_PARTS; ++part) {
    const Work work = work_of({0, 0, SPLIT_K > 1 ? part : 0}, 0, 0, 0, 1, 0, k);
    found[2 * part] = TILE_K * (SPLIT_K > 1 ? work.first_step : start_of_part(part, work.end_step));
    found[2 * part + 1] = std::min(k, TILE_K * (SPLIT_K > 1 ? work.end_step : start_of_part(part + 1, work.end_step)));
  }
}
"""


def parts_of(problem, target="h100", **options):
    return kernel_for(problem, target, batch_invariant=True, **options).traits.k_parts


@pytest.mark.parametrize(("n", "k", "parts"), [(256, 7168, 8), (1280, 8192, 4), (2112, 7168, 2), (4096, 4096, 1)])
def test_every_kernel_of_a_weight_has_the_same_parts(n, k, parts):
    kernels = kernel_set(Problem(1, n, k), batch_invariant=True)
    assert {kernel.traits.k_parts for kernel in kernels} == {parts}
    assert {kernel.config.split_k for kernel in kernels} == {1, parts}
    assert all(kernel.constants["in_turn"] == (kernel.config.split_k < parts) for kernel in kernels)


def test_few_rows_split_k_and_one_sm_takes_the_parts_in_turn():
    splits = [kernel_for(NARROW, batch_invariant=True, sm_count=sms).config.split_k for sms in (None, 1)]
    assert splits == [4, 1]


def test_tiles_of_every_depth_cut_k_at_the_same_elements(on_host):
    configs = [Config(tile=(16, 64, depth), split_k=split) for depth in (64, 128, 256) for split in (1, 4)]
    libraries = [on_host(HARNESS, kernel_for(NARROW, batch_invariant=True, config=each)) for each in configs]
    for k, library in itertools.product((2048, 4096, 4104, 4160, 4544, 8960), libraries):
        library.cuts(k, (found := np.zeros((4, 2), np.int32)).ctypes)
        ends = [min(k, -(-k // PART_UNIT) * part // 4 * PART_UNIT) for part in range(5)]
        assert found.tolist() == [list(pair) for pair in itertools.pairwise(ends)]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {"config": LARGE_TILE}),
        ({}, {"config": Config(tile=(16, 64, 192))}),
        ({}, {"config": Config(kernel="mma")}),
        ({}, {"dynamic": "mk"}),
        ({}, {"target": "a100"}),
        ({"align_a": 4}, {}),
        ({"dtype": "e4m3", "b_dtype": "e4m3", "scaling": "block"}, {}),
    ],
    ids=str,
)
def test_kernels_that_cannot_keep_the_parts_all_make_one_sum(fields, options):
    kernels = kernel_set(replace(NARROW, **fields), batch_invariant=True, **options)
    assert {(kernel.traits.k_parts, kernel.config.split_k) for kernel in kernels} == {(1, 1)}


def test_the_planners_own_config_can_be_forced_but_no_other_split():
    config = jitgemm.plan(NARROW, target="h100", batch_invariant=True).config
    assert parts_of(NARROW, config=config) == config.split_k == 4
    with pytest.raises(ConfigError, match=r"batch_invariant=True forbids.*split_k=4"):
        parts_of(NARROW, config=replace(config, split_k=2))
    with pytest.raises(ConfigError, match="stages"):
        parts_of(NARROW, config=replace(config, stages=40))


@pytest.mark.parametrize("m", [4, 256, 4096])
def test_a_heat_that_several_weights_share_races_the_kernels_that_would_serve(m):
    contest = Contest(request_for_call(replace(NARROW, m=m), Options(batch_invariant=True)), CARDS["h100"], False)
    assert {contest.launches(config, any_size=True)[0].kernel.traits.k_parts for config in contest.next_heat()} == {4}


@pytest.mark.parametrize(("config", "is_kept"), [(LARGE_TILE, False), (replace(LARGE_TILE, tile=(64, 24, 64)), True)])
def test_a_tuned_config_serves_only_if_it_keeps_the_parts(cache_dir, caplog, config, is_kept):
    store_result(NARROW, replace(config, split_k=1), 1.0, batch_invariant=True)
    forget()
    kernel = kernel_for(NARROW, batch_invariant=True)
    assert kernel.traits.k_parts == 4
    assert (kernel.config.tile == config.tile) == is_kept
    assert ("tune it again" in caplog.text) != is_kept


def test_explain_names_the_parts():
    assert "sums K in 4 parts" in str(jitgemm.explain(NARROW, target="h100", batch_invariant=True))


def test_an_invariant_set_is_mostly_the_default_sets_kernels():
    weights = [Problem(1, n, k) for n, k in ((6144, 4096), (4096, 4096), (4096, 14336), (14336, 4096))]
    usual, invariant = (
        {kernel.build.key for each in weights for kernel in kernel_set(each, batch_invariant=flag)}
        for flag in (False, True)
    )
    assert len(invariant - usual) <= len(invariant) // 8

"""How launches cut elastic tiles, and the kernels' own scheduler on those cuts, built for the host."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm import Config, ConfigError, Problem, explain
from jitgemm.gpu import driver
from jitgemm.kernels.arguments import pack_arguments
from jitgemm.kernels.cluster import roles
from jitgemm.kernels.elastic import Widths, cut
from jitgemm.selftest.check import fault_in
from tests.configs import ELASTIC, elastic_cases, kernel_for, launches_for, sampled
from tests.unit import fake_packing

HARNESS = """
#include <algorithm>
using std::min;
{% include "common/arguments.cuh.j2" %}
{% include "wgmma/constants.cuh.j2" %}
{% include "common/scheduler.cuh.j2" %}
extern "C" void walk(const char* packed, const Seat* seats, int* row) {
  Arguments arguments;
  std::memcpy(&arguments, packed, sizeof arguments);
  for (u32 tile = 0; tile < arguments.tiles; ++tile)
    for (int rank = 0; rank < CLUSTER_M * CLUSTER_N; ++rank) {
      const Work w = Scheduler(arguments, seats[rank], tile, 1).work();
      for (int value : {w.group, w.m0, w.n0, w.width}) *row++ = value;
    }
}
"""


@pytest.mark.parametrize("name", ["swapped", "unswapped", "sliced", "two-blocks"])
@settings(max_examples=40)
@given(m=st.integers(1, 3000), n=st.integers(1, 3000), batch=st.integers(1, 2), sm_count=st.integers(2, 132))
def test_every_result_lies_in_one_tile(on_host, name, m, n, batch, sm_count):
    config = ELASTIC[name]
    (launch,) = launches_for(Problem(m, n, 64, batch=batch), config=config, sm_count=sm_count, dynamic="mnk")
    fields = launch.schedule.fields() | {"dynamic_m": m, "dynamic_n": n, "dynamic_k": 64}
    seats = np.array([role[:3] for role in roles(*config.cluster, 1)], np.int32)
    tiles = np.zeros((launch.schedule.tiles * len(seats), 4), np.int32)
    arguments = pack_arguments(launch.kernel.constants["arguments"], fields)
    on_host(HARNESS, launch.kernel).walk(arguments, seats.ctypes, tiles.ctypes)

    least, most, unit = launch.kernel.elastic.widths
    assert set(tiles[:, 3]) <= set(range(least, most + 1, unit))
    covered = np.zeros((batch, -(-m // 8), -(-n // 8)), int)
    for group, m0, n0, width in tiles.tolist():
        rows, columns = (width, config.tile[1]) if config.swap_ab else (config.tile[0], width)
        covered[group, m0 // 8 : (m0 + rows) // 8, n0 // 8 : (n0 + columns) // 8] += 1
    assert (covered == 1).all()


@given(st.integers(1, 2**31 - 1), st.integers(1, 2), st.integers(1, 500), st.integers(1, 132))
def test_a_cut_adds_no_wave_and_next_to_no_padding(extent, ctas, strips, slots):
    count, wide_count, wide, narrow = map(int, cut(extent, ctas, strips, slots, Widths(128, 256, 16)))
    fewest = -(-extent // (256 * ctas))
    assert -(-count * strips // slots) == -(-fewest * strips // slots)
    assert 128 <= narrow <= wide <= 256
    assert 0 <= ctas * (wide_count * wide + (count - wide_count) * narrow) - max(extent, 128 * ctas) < 16 * ctas


def test_a_last_wave_that_would_be_part_empty_is_shared_out():
    config = replace(ELASTIC["unswapped"], cluster=(1, 1))
    fixed, elastic = (
        launches_for(Problem(1280, 5888, 4096), config=replace(config, elastic=each))[0].schedule
        for each in (False, True)
    )
    assert (fixed.tiles, elastic.tiles) == (230, 260)
    assert (elastic.cut.wide, elastic.cut.narrow) == (232, 224)


def test_explain_gives_the_widths():
    config = replace(ELASTIC["unswapped"], cluster=(1, 1))
    text = str(explain(Problem(1280, 5888, 4096), target="h100", config=config))
    assert "260 tiles of 128x256 at most, with N cut into 8 of 232 and 18 of 224" in text


def test_a_tile_that_is_named_keeps_its_size():
    assert not kernel_for(Problem(1280, 3584, 4096), config=Config(tile=(128, 256, 64))).elastic


@pytest.mark.parametrize("kernel", ["mma", "simt"])
def test_only_wgmma_is_elastic(kernel):
    with pytest.raises(ConfigError, match="fixed-tiles"):
        kernel_for(Problem(256, 256, 256), config=Config(kernel=kernel, elastic=True))


@pytest.mark.parametrize("seed", sampled(range(40), quick=[0, 26]))
def test_seeded_problems_reach_the_driver_with_valid_maps(gpu, monkeypatch, seed):
    fake_packing.install(gpu, monkeypatch.setattr)
    with driver.on_device(0):
        assert [fault for case in elastic_cases(seed, driver.device(0).target) if (fault := fault_in(case, 0))] == []


def test_a_tile_must_be_a_multiple_of_the_step_between_its_widths():
    config = replace(ELASTIC["sliced"], tile=(128, 72, 64), warp_tile=(64, 72, 64))
    with pytest.raises(ConfigError, match=r"elastic-width.*it is 72, .* the unit is 16"):
        kernel_for(Problem(512, 1024, 512), config=config)

"""Runs the kernels' own scheduler, built for the host, on the arguments that a launch would pass."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm import Config, Problem
from jitgemm.jit.launcher import clusters_to_launch
from jitgemm.kernels.arguments import divisor, pack_arguments
from jitgemm.kernels.cluster import roles
from jitgemm.planning.grid import schedule
from tests.configs import launches_for, sampled
from tests.unit.fake_driver import RESIDENT_CLUSTERS

HARNESS = """
{% include "common/arguments.cuh.j2" %}
{% include "wgmma/constants.cuh.j2" %}
{% include "common/scheduler.cuh.j2" %}
extern "C" int walk(const char* packed, const Seat* seats, int clusters, int* row) {
  Arguments arguments;
  std::memcpy(&arguments, packed, sizeof arguments);
  int count = 0;
  for (int cluster = 0; cluster < clusters; ++cluster)
    for (int rank = 0; rank < CLUSTER_SIZE; ++rank)
      for (Scheduler s(arguments, seats[rank], cluster, clusters); !s.done(); s.advance(), ++count) {
        const Work w = s.work();
        const int cta = cluster * CLUSTER_SIZE + rank, last = s.on_last_tile();
        for (int value : {cta, w.group, w.m0, w.n0, w.first_step, w.end_step, last}) *row++ = value;
      }
  return count;
}
"""

SHAPES = [((1, 1), 1), ((2, 1), 1), ((1, 2), 1), ((2, 2), 1), ((1, 1), 3), ((2, 1), 4)]
TILE = (64, 128, 64)


def walk(on_host, problem, cluster, split_k, sm_count):
    """One row of (CTA, group, m0, n0, first step, end step, is last) for each tile that a CTA visits."""
    config = Config(tile=TILE, cluster=cluster, split_k=split_k, stages=4, swap_ab=False, warp_tile=TILE)
    (launch,) = launches_for(problem, config=config, sm_count=sm_count, dynamic="mnk")
    size = launch.kernel.cluster_size
    clusters = clusters_to_launch(launch.schedule.tiles, RESIDENT_CLUSTERS[size], size, launch.sm_cap)
    sizes = {"dynamic_m": problem.m, "dynamic_n": problem.n, "dynamic_k": problem.k}
    seats = np.array([role[:3] for role in roles(*cluster, split_k)], np.int32)
    rows = np.zeros((2 * launch.schedule.tiles * size, 7), np.int32)
    count = on_host(HARNESS, launch.kernel).walk(
        pack_arguments(launch.kernel.constants["arguments"], launch.schedule.fields() | sizes),
        seats.ctypes,
        clusters,
        rows.ctypes,
    )
    return rows[:count], clusters * size


@pytest.mark.parametrize(("cluster", "split_k"), SHAPES)
@pytest.mark.parametrize("step", sampled([11, 1], quick=[11]))
@settings(max_examples=12)
@given(m=st.integers(1, 2500), n=st.integers(1, 2500), k=st.integers(1, 600), batch=st.integers(1, 3))
def test_every_tile_and_step_is_covered_once_for_every_sm_count(on_host, cluster, split_k, step, m, n, k, batch):
    size = cluster[0] * cluster[1] * split_k
    grid = (batch, -(-m // TILE[0]), -(-n // TILE[1]), -(-k // TILE[2]))
    for sm_count in (*range(size, 132, step), 132):
        visits, ctas = walk(on_host, Problem(m, n, k, batch=batch, align_a=16, align_b=16), cluster, split_k, sm_count)
        assert ctas <= sm_count

        cta, group, m0, n0, first, end, last = visits.T
        inside = (m0 < m) & (n0 < n)
        changes = np.zeros((*grid[:3], grid[3] + 1), int)
        for steps, sign in ((first, 1), (end, -1)):
            np.add.at(changes, (group[inside], m0[inside] // TILE[0], n0[inside] // TILE[1], steps[inside]), sign)
        assert (changes.cumsum(-1)[..., :-1] == 1).all()

        # CTAs of one cluster wait for each other, so they must agree on how many tiles there are, and which is last.
        tiles_of = np.bincount(cta, minlength=ctas).reshape(-1, size)
        assert (tiles_of == tiles_of[:, :1]).all()
        assert tiles_of.min() >= 1
        assert (last == np.append(cta[1:] != cta[:-1], True)).all()


def test_a_wave_of_tiles_is_a_compact_patch(on_host):
    visits, _ = walk(on_host, Problem(16384, 16384, 64), (1, 1), 1, 132)
    _, first_visits = np.unique(visits[:, 0], return_index=True)
    rows, columns = (len(set(visits[first_visits, axis])) * extent for axis, extent in ((2, 64), (3, 128)))
    assert rows + columns <= 1.1 * 2 * (132 * 64 * 128) ** 0.5


def test_bands_are_of_even_height():
    assert [schedule(128 * rows, 4096, 1, (128, 256), 132).band_rows for rows in (1, 17, 32, 33)] == [1, 17, 16, 17]


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplication_is_exact(value, dividend):
    _, multiplier, shift = divisor(value)
    assert multiplier < 2**32
    multiples = (dividend // value * value, (2**31 - 1) // value * value)
    for n in (dividend, *(max(0, multiple - less) for multiple, less in itertools.product(multiples, (0, 1)))):
        assert n * multiplier >> shift == n // value

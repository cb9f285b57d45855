"""Runs the kernels' own cutting of K, built for the host, on the arguments that a launch would pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm import Config, Problem
from jitgemm.jit.launcher import clusters_to_launch
from jitgemm.kernels.arguments import pack_arguments
from tests.configs import launches_for

HARNESS = """
{% include "common/arguments.cuh.j2" %}
constexpr int TILE_M = 64, TILE_N = 64, TILE_K = 32, CLUSTER_M = 1, CLUSTER_N = 1, SPLIT_K = 1;
constexpr bool SHARES_K = true;
{% include "common/scheduler.cuh.j2" %}
{% include "common/pieces.cuh.j2" %}
// Each row: which launch, group, m0, n0, first step, end step, slot.
extern "C" int walk(const char* packed, u32 ctas, int* row) {
  Arguments arguments;
  std::memcpy(&arguments, packed, sizeof arguments);
  const Pieces pieces = {arguments};
  int count = 0;
  auto note = [&](int launch, Work w, int slot) {
    for (int value : {launch, w.group, w.m0, w.n0, w.first_step, w.end_step, slot}) *row++ = value;
    ++count;
  };
  for (u32 cta = 0; cta < ctas; ++cta)
    for (Turn turn = {cta}; pieces.take(turn, ctas);) note(0, turn.work, turn.slot);
  for (u32 tile = 0; tile < arguments.tiles - arguments.whole_tiles; ++tile) {
    const u32 first = pieces.part_at(tile * pieces.steps()), last = pieces.part_at((tile + 1) * pieces.steps() - 1);
    for (u32 part = first; part <= last; ++part)
      note(1, pieces.tile(arguments.whole_tiles + tile), Pieces::slot_of(part, tile));
  }
  return count;
}
"""


@pytest.mark.parametrize("sharing", [{"stream_k": True}, {"split_k": 2}, {"split_k": 7}], ids=str)
@settings(max_examples=120)
@given(st.integers(1, 900), st.integers(1, 900), st.integers(1, 5000), st.integers(1, 2), st.integers(1, 132))
def test_each_tiles_pieces_cover_k_once_and_are_summed_in_order(on_host, sharing, m, n, k, batch, sm_count):
    config = Config(kernel="mma", tile=(64, 64, 32), warp_tile=(32, 32, 32), **sharing)
    problem = Problem(m, n, k, batch=batch, align_a=16, align_b=16, align_out=2)
    launches = launches_for(problem, config=config, sm_count=sm_count, dynamic="mnk")
    launch, sizes = launches[0], {"dynamic_m": m, "dynamic_n": n, "dynamic_k": k}
    ctas = clusters_to_launch(launch.units, 132, 1, launch.sm_cap)
    rows = np.zeros((5 * launch.units, 7), np.int32)
    count = on_host(HARNESS, launch.kernel).walk(
        pack_arguments(launch.kernel.constants["arguments"], launch.schedule.fields() | sizes), ctas, rows.ctypes
    )

    written, summed = {}, {}
    for second, group, m0, n0, first, end, slot in rows[:count].tolist():
        (summed if second else written).setdefault((group, m0, n0), []).append((first, end, slot))
    assert set(written) == {(g, i, j) for g in range(batch) for i in range(0, m, 64) for j in range(0, n, 64)}
    assert len(launches) == 1 + bool(summed)
    for tile, pieces in written.items():
        firsts, ends, slots = zip(*sorted(pieces), strict=True)
        assert (*firsts, -(-k // 32)) == (0, *ends)
        assert list(slots) == ([slot for *_, slot in summed[tile]] if tile in summed else [-1])
    slots = [slot for pieces in summed.values() for *_, slot in pieces]
    assert len(set(slots)) == len(slots)
    assert (max(slots, default=-1) + 1) * 64 * 64 * 4 <= launch.workspace_bytes

"""Runs the kernels' scheduler for groups on the host, with a fiber for each lane of its warp."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm import Config, Problem
from jitgemm.kernels.arguments import pack_arguments
from jitgemm.kernels.cluster import roles
from jitgemm.testing.groups import groups_of
from tests.configs import launches_for

HARNESS = """
#include <ucontext.h>
#include <vector>
template <class T, class U> auto min(T a, U b) { return a < b ? a : b; }
template <class T, class U> auto max(T a, U b) { return a < b ? b : a; }
static ucontext_t fibers[33];
static u32 lane, turns[32], offered[2][32];

// The lanes run in turn, so all have offered a value by the time that this one runs again.
static const u32* exchange(u32 value) {
  const u32 me = lane;
  u32* const values = offered[turns[me]++ % 2];
  values[me] = value;
  swapcontext(&fibers[me], &fibers[lane = (me + 1) % 32]);
  lane = me;
  return values;
}
static int lane_index() { return lane; }
static void prefetch_line(const void*) {}
static int __ffs(u32 bits) { return __builtin_ffs(bits); }
template <class T> T __shfl_sync(u32, T value, int from) { return exchange(value)[from % 32u]; }
template <class T> T __shfl_up_sync(u32, T value, u32 by) {
  const u32* values = exchange(value);
  return lane < by ? value : T(values[lane - by]);
}
static u32 __ballot_sync(u32, bool vote) {
  const u32* votes = exchange(vote);
  u32 bits = 0;
  for (int i = 0; i < 32; ++i) bits |= votes[i] << i;
  return bits;
}
struct uint4 { u32 x, y, z, w; };
static struct { u32 x; } threadIdx;
static bool __syncthreads_or(bool vote) { return __ballot_sync(~0u, vote); }
{% include "common/arguments.cuh.j2" %}
{% include "wgmma/constants.cuh.j2" %}
{% include "common/scheduler.cuh.j2" %}
static Arguments arguments;
static const Seat* seats;
static int clusters;
static std::vector<int> seen[32];

{% set more = ", by_rows" if grouping == "indices" else "" %}
static void run_lane(int me) {
  lane = threadIdx.x = me;
{% if grouping == "indices" %}
  const bool by_rows = labels_change_inside_blocks(arguments, 32);
{% endif %}
  for (int cta = 0; cta < clusters * CLUSTER_SIZE; ++cta)
    for (Scheduler s(arguments, seats[cta % CLUSTER_SIZE], cta / CLUSTER_SIZE, clusters{{ more }});
         !s.done(); s.advance()) {
      const Work w = s.work();
      const int last = s.on_last_tile();
      seen[me].insert(seen[me].end(),
                      {cta, w.group, w.m0, w.rows, w.n0, w.k_begin, w.k_end, w.first_step, w.end_step, last});
    }
}

// Returns how many integers the walk made, or -1 if the lanes disagree or there is no room for them.
extern "C" int walk(const char* packed, const Seat* all_seats, int cluster_count, int* result, u32 room) {
  static char stacks[32][1 << 16];
  std::memcpy(&arguments, packed, sizeof arguments);
  seats = all_seats, clusters = cluster_count;
  for (int i = 0; i < 32; ++i) {
    getcontext(&fibers[i]);
    fibers[i].uc_stack.ss_sp = stacks[i], fibers[i].uc_stack.ss_size = sizeof stacks[i];
    fibers[i].uc_link = &fibers[i + 1];
    makecontext(&fibers[i], (void (*)())run_lane, 1, i);
    seen[i].clear(), turns[i] = 0;
  }
  swapcontext(&fibers[32], &fibers[0]);
  for (int i = 0; i < 32; ++i)
    if (seen[i] != seen[0] || turns[i] != turns[0] || seen[i].size() > room) return -1;
  std::memcpy(result, seen[0].data(), 4 * seen[0].size());
  return seen[0].size();
}
"""

TILE = (64, 64, 64)
HOSTILE = st.sampled_from((-1, -(2**31), 2**31 - 1, 10**6))


@st.composite
def calls(draw, grouping):
    count, extent = (
        draw(st.sampled_from((1, 3, 32, 33, 70))),
        draw(st.integers(1, 600 if grouping != "counts" else 200)),
    )
    alignment = draw(st.sampled_from({"offsets": (1, 1, 24, 128), "indices": (8, 24, 128)}.get(grouping, (1,))))
    entry = st.integers(0, count if grouping == "indices" else extent)
    entries = -(-extent // alignment) if grouping == "indices" else count
    vector = draw(st.lists(entry, min_size=entries, max_size=entries))
    if grouping != "counts" and draw(st.integers(0, 3)):
        vector.sort()
    for place, value in draw(st.dictionaries(st.integers(0, entries - 1), HOSTILE, max_size=2)).items():
        vector[place] = value
    if grouping == "indices":
        vector = np.repeat(vector, alignment)[:extent].tolist()
        for row, label in draw(st.dictionaries(st.integers(0, extent - 1), entry | HOSTILE, max_size=2)).items():
            vector[row] = label
    return count, extent, alignment, vector


@pytest.mark.parametrize("grouping", ["offsets", "counts", "indices", "k"])
@settings(max_examples=40)
@given(data=st.data(), n=st.integers(1, 200), clusters=st.integers(1, 9), swizzle=st.sampled_from((None, 1, 2)))
def test_every_live_tile_is_visited_once_and_nothing_else_is(on_host, grouping, data, n, clusters, swizzle):
    count, extent, alignment, vector = data.draw(calls(grouping))
    cluster = data.draw(st.sampled_from(((2, 1),) if grouping == "k" else ((2, 1), (1, 2))))
    m, k = (100, extent) if grouping == "k" else (extent, 100)
    config = Config(tile=TILE, warp_tile=TILE, cluster=cluster, split_k=1, stages=4, swap_ab=False, swizzle=swizzle)
    problem = Problem(m, n, k, batch=count, grouping=grouping, align_a=16, align_b=16, align_out=2)
    (launch,) = launches_for(problem, config=config, dynamic="mnk")
    groups = np.array(vector, np.int32).repeat(step := data.draw(st.sampled_from((1, 2))))
    fields = {"dynamic_m": m, "dynamic_n": n, "dynamic_k": k, "group_alignment": alignment}
    packed = pack_arguments(
        launch.kernel.constants["arguments"],
        launch.schedule.fields() | fields | {"groups": groups.ctypes.data, "groups_stride": step},
    )
    seats = np.array([role[:3] for role in roles(*cluster, 1)], np.int32)
    visits = np.zeros((2 * launch.schedule.tiles, 10), np.int32)  # the host's bound must hold them
    made = on_host(HARNESS, launch.kernel).walk(packed, seats.ctypes, clusters, visits.ctypes, visits.size)
    assert made >= 0
    visits = visits[: made // 10]

    columns = -(-n // TILE[1])
    expected, found = (np.zeros((count, m, columns), int) for _ in range(2))
    depths = {}
    for group, rows, depths[group] in groups_of(grouping, vector, count, m, k, alignment):
        expected[group, rows] = 1
    for _, group, m0, end, n0, k_begin, k_end, first_step, end_step, _ in visits.tolist():
        assert 0 <= group < count
        assert m0 >= 0
        assert 0 < end <= m
        assert slice(k_begin, k_end) == depths[group]
        assert set(range(first_step, end_step)) == {each // TILE[2] for each in range(k_begin, k_end)}
        if n0 < n:
            found[group, m0 : min(end, m0 + TILE[0]), n0 // TILE[1]] += 1
    assert (found == expected).all()

    # CTAs of one cluster wait for each other, so they must agree on each tile's group, and on which is last.
    cta, last = visits[:, 0], visits[:, -1]
    assert visits[cta % 2 == 0][:, [1, 3, 9]].tolist() == visits[cta % 2 == 1][:, [1, 3, 9]].tolist()
    assert (last == (cta != np.append(cta[1:], -1))).all()

"""Between one tile and the next: staggered warpgroups, overwritten sums, and the FP8 loop's unrolling."""

import pytest

from tests.gpu.exact_call import check, wgmma
from tests.gpu.test_grouped import GROUPINGS, UNEVEN, grouped

GATED = {"dtype": "bf16", "out_dtype": "bf16", "activation": "swiglu", "alpha": 0.25}
STAGGERED = {
    "two": wgmma((128, 256, 64), (64, 256, 64), stages=4),
    "swapped-pair": wgmma((256, 128, 64), (256, 64, 64), swap_ab=True, cluster=(1, 2), stages=4),
    "three": wgmma((192, 128, 64), (64, 128, 64), cluster=(2, 1), stages=3),
    "side-by-side": wgmma((64, 384, 64), (64, 192, 64), stages=2),
}


@pytest.mark.parametrize("name", STAGGERED)
@pytest.mark.parametrize("steps", [0, 1, 3, 4, 5, 13])
def test_tiles_shorter_and_longer_than_the_ring(name, steps):
    for sm_count in (2, None):
        check(3000, 2 * 1416, 64 * steps, **GATED, config=STAGGERED[name], sm_count=sm_count, dynamic="mn")


@pytest.mark.parametrize("name", STAGGERED)
@pytest.mark.parametrize("grouping", GROUPINGS[:3])
def test_groups_that_leave_some_warpgroups_idle(grouping, name):
    for sm_count in (2, None):
        grouped(grouping, UNEVEN, n=1040, **GATED, config=STAGGERED[name], sm_count=sm_count).run().verify()


@pytest.mark.parametrize("dynamic", ["m", "mnk"])
@pytest.mark.parametrize("k", [128, 384, 512, 640, 1100])
def test_every_remainder_of_the_unrolled_fp8_loop(k, dynamic):
    config = wgmma((256, 128, 128), (128, 128, 128), cluster=(1, 2))
    check(900, 520, k, scaling="block", out_dtype="bf16", config=config, sm_count=4, dynamic=dynamic)

"""Elastic tiles, at every width and in each kind of main loop and epilogue."""

import random
from dataclasses import replace

import pytest

import jitgemm
from jitgemm import Problem
from tests.configs import ELASTIC, launches_for
from tests.gpu.exact import integers
from tests.gpu.exact_call import check, wgmma
from tests.gpu.test_grouped import GROUPINGS, UNEVEN, grouped
from tests.gpu.test_packed import exactly

pytestmark = pytest.mark.hopper

BF16 = {"dtype": "bf16", "out_dtype": "bf16"}
KINDS = {
    "plain": BF16,
    "fp32-by-columns": BF16 | {"out_dtype": "fp32", "layouts": ("row", "col", "col")},
    "unaligned": BF16 | {"out_pad": 3, "batch": 2},
    "residual": BF16 | {"c_dtype": "bf16", "bias_dtype": "bf16", "beta": 2.0},
    "gated": BF16 | {"activation": "swiglu", "alpha": 0.25},
}


def at_every_width(config, batch=1):
    """Seeded (M, N, sm_count), until each width has come as a wide tile's."""
    rng, found = random.Random(0), {}
    while True:
        m, n, sm_count = 8 * rng.randint(1, 150), 16 * rng.randint(1, 70), rng.choice([4, 6, 13, 20, None])
        (launch,) = launches_for(Problem(m, n, 64, batch=batch), config=config, sm_count=sm_count, dynamic="mnk")
        (least, most, unit), cut = launch.kernel.elastic.widths, launch.schedule.cut
        if cut.wide == least or cut.wide_count < cut.count:
            found.setdefault(cut.wide, (m, n, sm_count))
        if len(found) > (most - least) // unit:
            return found.values()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ELASTIC)
def test_every_width(name, kind):
    config, options = ELASTIC[name], KINDS[kind]
    for m, n, sm_count in at_every_width(config, options.get("batch", 1)):
        check(m - (kind == "plain") * 3, n, 456, **options, config=config, sm_count=sm_count)


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("swap_ab", [False, True])
def test_fp8(swap_ab, scaling):
    config = wgmma((128, 128, 128), (128, 64, 128) if swap_ab else (64, 128, 128), swap_ab=swap_ab, cluster=(2, 1))
    for m, n, sm_count in at_every_width(replace(ELASTIC["split"], split_k=1, swap_ab=swap_ab, warp_tile=None)):
        check(m, n, 640, scaling=scaling, out_dtype="bf16", config=replace(config, elastic=True), sm_count=sm_count)


@pytest.mark.parametrize("grouping", GROUPINGS[:3])
@pytest.mark.parametrize("name", [name for name, config in ELASTIC.items() if config.swap_ab])
def test_groups(name, grouping):
    for sizes, sm_count in ((UNEVEN, None), ([130 + 23 * each for each in range(12)], 6)):
        grouped(grouping, sizes, n=520, **BF16, config=ELASTIC[name], sm_count=sm_count).run().verify()


@pytest.mark.parametrize("format", ["int4", "lossless"])
def test_packed_weights(torch, format):
    config = wgmma((192, 128, 128), (192, 64, 128), swap_ab=True, elastic=True)
    packed, values = exactly(torch, format, 512, 640)
    for m in range(90, 420, 17):
        x = integers(m, 640)
        result = jitgemm.linear(x, packed, config=config, out_dtype="fp32", sm_count=8)
        assert torch.equal(result.double(), x.double() @ values.T), m


@pytest.mark.parametrize("name", ["swapped", "unswapped"])
def test_widths_change_no_bits(torch, name):
    x, weight = (torch.randn(rows, 1024, device="cuda", dtype=torch.bfloat16) for rows in (1100, 1792))
    fixed = jitgemm.linear(x, weight, config=replace(ELASTIC[name], elastic=False), out_dtype="fp32")
    for sm_count in (8, 22, 50, 100, None):
        assert torch.equal(jitgemm.linear(x, weight, config=ELASTIC[name], out_dtype="fp32", sm_count=sm_count), fixed)

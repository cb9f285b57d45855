"""Elastic tiles, at every width and in each kind of main loop and epilogue."""

import random
from dataclasses import replace

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.gpu import driver
from jitgemm.selftest.check import fault_in
from tests.configs import ELASTIC, elastic_cases, launches_for
from tests.experts import EXTRAS, random_layer
from tests.gpu import test_moe
from tests.gpu.exact import integers
from tests.gpu.exact_call import check, wgmma
from tests.gpu.test_epilogues import FORMS, check_gemm, residual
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

each_axis = pytest.mark.parametrize(
    "config", [Config(elastic=True, swap_ab=swap_ab, split_k=1) for swap_ab in (True, False)], ids=["m", "n"]
)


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


@pytest.mark.parametrize("seed", range(40))
def test_seeded_problems_of_every_kind(seed):
    with driver.on_device(0):
        for case in elastic_cases(seed, driver.device(0).target):
            assert fault_in(case, 0) is None, case


@pytest.mark.parametrize("name", ["swapped", "unswapped", "split"])
def test_no_k_and_sizes_below_the_least_width(name):
    for m, n, k in ((1, 16, 64), (7, 1008, 72), (1000, 16, 72), (700, 1008, 0)):
        check(m, n, k, **KINDS["residual"], config=ELASTIC[name], sm_count=4)


@each_axis
@pytest.mark.parametrize("gated", FORMS)
def test_epilogue_operands(gated, config):
    check_gemm(2500, 1424, 328, 2500 + FORMS.index(gated), gated, config=config, sm_count=20)


@each_axis
def test_a_residual_may_be_the_result_itself(torch, config):
    x, weight, gain, stream = integers(900, 1400), integers(1000, 1400), integers(1000), integers(900, 1000)
    expected = (gain * (x.double() @ weight.double().T) + stream).bfloat16()
    operands = {"gain": gain, "stream": stream}
    jitgemm.linear(x, weight, out=stream, activation=residual, operands=operands, config=config, sm_count=6)
    assert torch.equal(stream, expected)


@pytest.mark.parametrize(("grouping", "alignment"), [("offsets", 24), ("indices", 128)])
def test_aligned_groups_with_block_scales(grouping, alignment):
    options = {"scaling": "block", "out_dtype": "bf16", "config": Config(elastic=True), "sm_count": 6}
    grouped(grouping, UNEVEN, alignment=alignment, **options).run().verify()


@pytest.mark.parametrize(("scaling", "codes"), [(None, None), ("block", "e4m3"), ("row", "e4m3"), ("row", "int8")])
def test_expert_layers(scaling, codes):
    for tokens, sm_count in ((2, None), (900, 7)):
        arrays = random_layer(tokens, 400, 208, 4, 3, extras=EXTRAS)
        test_moe.check(arrays, scaling=scaling, codes=codes, config=Config(elastic=True), sm_count=sm_count)

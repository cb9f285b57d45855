"""The tcgen05 family's descriptors, layout, rules and planning."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.kernels import tcgen05
from jitgemm.kernels.tcgen05 import descriptors
from jitgemm.kernels.tcgen05.layout import Layout
from jitgemm.spec.target import CARDS
from tests.configs import kernel_for, kernel_set

B200, FORCED = CARDS["b200"], Config(kernel="tcgen05")


def bits(text):
    return int(text.replace(" ", ""), 2)


# Written out from the ISA's table, highest bit first:
#    shift, -, M/16, -, N/8, transpose B and A, negate B and A, B's type, A's type, -, D's type, saturate, sparsity
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("bf16", 128, 128, True, True), "00 0 01000 0 010000 0 0 0 0 001 001 0 01 0 000"),
        (("bf16", 256, 256, True, True), "00 0 10000 0 100000 0 0 0 0 001 001 0 01 0 000"),
        (("fp16", 128, 16, False, True), "00 0 01000 0 000010 0 1 0 0 000 000 0 01 0 000"),
        (("fp16", 256, 224, True, False), "00 0 10000 0 011100 1 0 0 0 000 000 0 01 0 000"),
    ],
)
def test_instruction_descriptors(arguments, expected):
    assert descriptors.instruction(*arguments) == bits(expected)


def test_narrowing_changes_only_the_field_for_n():
    narrowed = descriptors.instruction("bf16", 256, 256, True, False) - 20 * descriptors.EIGHT_COLUMNS
    assert narrowed == bits("00 0 10000 0 001100 1 0 0 0 001 001 0 01 0 000")


# The tile is 128 x 256 x 128, so `a` takes 32,768 bytes and `b` follows it. Offsets are in bytes.
@pytest.mark.parametrize(
    ("layouts", "operand", "k", "start", "leading"),
    [
        (("row", "col"), 0, 0, 0, 16),
        (("row", "col"), 0, 48, 96, 16),
        (("row", "col"), 0, 80, 16384 + 32, 16),
        (("row", "col"), 1, 64, 32768 + 32768, 16),
        (("col", "row"), 0, 16, 2048, 16384),
        (("col", "row"), 1, 112, 32768 + 14336, 16384),
    ],
)
def test_matrix_descriptors(layouts, operand, k, start, leading):
    problem = Problem(512, 512, 512, layout_a=layouts[0], layout_b=layouts[1])
    config = replace(FORCED, tile=(128, 256, 128), cluster=(1, 1), swap_ab=False)
    # The swizzle, zeros, the offset's mode, the base offset, a constant, and then the three offsets over 16.
    expected = f"010 00000000 0 000 001 {1024 // 16:014b} 00 {leading // 16:014b} 00 {start // 16:014b}"
    assert kernel_for(problem, "b200", config=config).constants["descriptors"][k // 16][operand] == bits(expected)


def test_swapping_exchanges_the_descriptors_and_their_transposes():
    config = replace(FORCED, tile=(32, 128, 64), cluster=(1, 2), swap_ab=True)
    constants = kernel_for(Problem(32, 512, 512, layout_b="row"), "b200", config=config).constants
    assert constants["instruction"] == bits("00 0 10000 0 000100 0 1 0 0 001 001 0 01 0 000")
    assert constants["descriptors"][0] == (0x4000_4040_0200_0080, 0x4000_4040_0001_0000)  # each CTA has 16 rows of a


BROKEN = {
    "tile-depth": (Config(tile=(128, 128, 32)), "it is 32"),
    "instruction-rows": (Config(tile=(64, 64, 64)), "it is 64"),
    "instruction-columns": (Config(tile=(128, 48, 64), cluster=(2, 1)), "48 is not a multiple of 32"),
    "tensor-memory": (Config(tile=(128, 272, 64)), "2 x 272 is 544"),
    "pair": (Config(cluster=(1, 2), swap_ab=False), "it is 1x2 with swap_ab off"),
    "whole-tile": (Config(tile=(128, 128, 64), warp_tile=(64, 128, 64)), "the warp tile 64x128x64"),
    "fixed-tiles": (Config(elastic=True), "it is on"),
    "whole-k": (Config(split_k=2), "they are 2 and False"),
    "stages": (Config(stages=1), "there are 1"),
    "shared-memory": (Config(tile=(128, 256, 64), cluster=(1, 1), stages=5), r"5 x 49,152 \+ 32,768 \+ 128 is 278,656"),
}


@pytest.mark.parametrize("name", [rule.name for rule in tcgen05.RULES])
def test_each_rule_refuses_by_name_with_its_arithmetic(name):
    config, arithmetic = BROKEN[name]
    with pytest.raises(jitgemm.ConfigError, match=f"{name}: .*{arithmetic}") as caught:
        jitgemm.plan(Problem(512, 512, 512), target="b200", config=replace(config, kernel="tcgen05"))
    assert caught.value.rules == (name,)


def test_every_config_in_a_search_space_is_aligned_and_has_an_sm_to_itself():
    for a, b, out, out_dtype in product(*[("row", "col")] * 3, ("bf16", "fp32")):
        traits = Problem(512, 512, 512, out_dtype=out_dtype, layout_a=a, layout_b=b, layout_out=out).traits
        space = tcgen05.search_space(traits, B200, FORCED)
        for layout in (Layout(traits, B200, space.config(index)) for index in range(len(space))):
            staging = layout.staging
            swizzled = (layout.a.panel_bytes, layout.b.panel_bytes, staging.lines * staging.line_bytes)
            assert all(size % 1024 == 0 for size in swizzled)
            assert staging.line_bytes in (32, 64, 128)
            assert layout.columns % staging.width == 0
            assert layout.allocated_columns in (32, 64, 128, 256, 512)
            assert layout.allocated_columns >= 2 * layout.columns
            assert B200.smem_per_cta(2) < layout.smem_bytes <= B200.smem_per_cta()


def test_small_m_is_swapped_and_deep_and_large_m_takes_a_pair():
    small, large = (kernel_for(Problem(m, 28672, 4096), "b200", config=FORCED) for m in (8, 8192))
    assert (small.config.swap_ab, small.config.tile[2]) == (True, 128)
    assert small.config.tile[0] <= 32
    assert (large.cluster_tile, large.cluster_size) == ((256, 256), 2)


def test_one_bounded_set_serves_every_size_and_cap():
    kernels = kernel_set(Problem(1, 6144, 4096), "b200", config=FORCED)
    assert len(kernels) <= 32
    for m, sm_count in product((1, 100, 70000), (1, 2, 3, 147, None)):
        kernel = kernel_for(Problem(m, 6144, 4096), "b200", config=FORCED, sm_count=sm_count)
        assert kernel in kernels
        assert kernel.cluster_size <= (sm_count or 148)


@pytest.mark.parametrize(
    ("card", "fields", "reason"),
    [
        ("h100", {}, "B200-class"),
        ("rtx5090", {}, "B200-class"),
        ("b200", {"dtype": "e4m3"}, "not e4m3"),
        ("b200", {"activation": "swiglu"}, "no swiglu"),
        ("b200", {"window": (2, 2), "image": (9, 9)}, "do not convolve"),
        ("b200", {"align_a": 2}, "TMA cannot address a"),
    ],
)
def test_what_the_family_lacks_is_refused_or_left_to_the_others(cache_dir, monkeypatch, card, fields, reason):
    problem = Problem(512, 512, 512, **fields)
    with pytest.raises(jitgemm.UnsupportedError, match=reason):
        jitgemm.plan(problem, target=card, config=FORCED)
    monkeypatch.setenv("JITGEMM_TCGEN05", "1")
    assert jitgemm.plan(problem, target=card).config.kernel != "tcgen05"


def test_a_cap_on_utilisation_is_an_argument_of_the_launch(gpu):
    gpu.be_a_b200()
    a, before = gpu.array(np.ones((64, 64), np.float16)), jitgemm.stats().compiles
    for percent in (None, 70, 100):
        jitgemm.gemm(a, a, config=replace(FORCED, max_utilization=percent))
    assert [launch.fields.max_utilization for launch in gpu.launches] == [0, 70, 0]
    assert jitgemm.stats().compiles == before + 1
    assert jitgemm.plan(Problem(64, 64, 64), config=Config(max_utilization=70)).config.max_utilization == 70


@pytest.mark.parametrize("percent", [0, 101, 0.5, "80"])
def test_a_cap_that_is_no_percentage_is_refused(percent):
    with pytest.raises(jitgemm.Error, match="max_utilization"):
        Config(max_utilization=percent)

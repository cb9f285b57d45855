from dataclasses import replace

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.kernels import FAMILIES
from jitgemm.kernels.family import register_limit
from jitgemm.kernels.wgmma.layout import REGISTER_SPLITS, Layout, smem_limit
from jitgemm.kernels.wgmma.rules import RULES
from tests.configs import sample
from tools import write_rule_tables

BROKEN = {
    "tile-depth": (Config(tile=(128, 128, 32)), "it is 32"),
    "packed-rows": (Config(tile=(16, 64, 128), warp_tile=(16, 64, 64), swap_ab=True), "they are True, 1 and 64"),
    "no-slices-if-invariant": (Config(tile=(16, 64, 256), warp_tile=(16, 64, 128), swap_ab=True), "it makes 2 slices"),
    "warp-tile-divides": (
        Config(tile=(128, 192, 64), warp_tile=(128, 128, 64)),
        "128x192x64 and the warp tile 128x128x64",
    ),
    "warpgroups": (Config(tile=(256, 64, 64), warp_tile=(64, 64, 64)), "makes 4"),
    "instruction-rows": (Config(tile=(32, 64, 64), warp_tile=(32, 64, 64), swap_ab=False), "it is 32"),
    "instruction-columns": (
        Config(tile=(64, 264, 64), warp_tile=(64, 264, 64), swap_ab=False, cluster=(3, 1)),
        "it is 264",
    ),
    "mn-major-panels": (Config(tile=(64, 96, 64), swap_ab=False), "its N is 96"),
    "cluster-size": (Config(cluster=(2, 2), split_k=3), "2x2x3 is 12"),
    "multicast-slices": (Config(tile=(200, 128, 64), cluster=(1, 2)), "200 lines of a / 2 is 100"),
    "gate-runs": (Config(tile=(64, 24, 64), swap_ab=False), "they are 24 and 24"),
    "gathered-rows": (Config(tile=(128, 128, 64), cluster=(1, 2)), "it is 2"),
    "elastic-problem": (Config(tile=(128, 128, 64), swap_ab=False, elastic=True), "`swap_ab` is off"),
    "elastic-width": (
        Config(tile=(128, 128, 64), warp_tile=(128, 64, 64), swap_ab=False, elastic=True),
        "it is 128, the warp tile is 64",
    ),
    "stages": (Config(stages=1), "there are 1"),
    "shared-memory": (Config(tile=(128, 256, 64), stages=5), r"5 x 49,152 \+ 16,384 \+ 0 \+ 96 is 262,240"),
    "registers": (Config(tile=(256, 256, 64), warp_tile=(128, 256, 64), stages=2), r"256 \+ 40 exceeds the 232"),
    "instruction-registers": (Config(tile=(192, 208, 64), warp_tile=(64, 208, 64)), r"208 / 2 \+ 26 exceeds the 128"),
}
# What a problem needs for a rule to apply.
FIELDS = {
    "elastic-problem": {"layout_b": "row"},
    "mn-major-panels": {"layout_b": "row"},
    "gate-runs": {"activation": "swiglu"},
    "gathered-rows": {"top_k": 2, "batch": 4},
    "packed-rows": {"b_format": "int4"},
    "no-slices-if-invariant": {"b_format": "int4"},
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_refuses_by_name_with_its_arithmetic(rule):
    config, arithmetic = BROKEN[rule.name]
    problem, is_invariant = Problem(512, 512, 512, **FIELDS.get(rule.name, {})), "invariant" in rule.name
    plan = jitgemm.explain if problem.top_k else jitgemm.plan  # a layer has no plan
    with pytest.raises(jitgemm.ConfigError, match=f"{rule.name}: .*{arithmetic}") as caught:
        plan(problem, target="h100", config=replace(config, kernel="wgmma"), batch_invariant=is_invariant)
    assert caught.value.rules == (rule.name,)


def test_every_broken_rule_is_listed():
    config = Config(tile=(48, 20, 32), warp_tile=(48, 20, 32), swap_ab=False, stages=40)
    with pytest.raises(jitgemm.ConfigError) as caught:
        jitgemm.plan(Problem(512, 512, 512), target="h100", config=replace(config, kernel="wgmma"))
    assert {"tile-depth", "instruction-rows", "instruction-columns", "stages"} <= set(caught.value.rules)


def test_the_manual_states_each_rule():
    assert write_rule_tables.PAGE.read_text() == write_rule_tables.page()


@pytest.mark.parametrize(("groups", "split"), REGISTER_SPLITS.items())
def test_setmaxnreg_asks_for_no_more_than_the_cta_has(groups, split):
    assert split.producer + groups * split.consumer <= (groups + 1) * register_limit(4 * (groups + 1))


def test_the_buffers_of_a_legal_config_are_aligned_apart_and_within_the_sm():
    for seed in range(300):
        problem, config = sample(seed)
        layout = Layout.of(problem.traits, config)
        offsets, staging = layout.offsets, layout.staging
        sizes = (
            layout.stages * layout.stage_bytes,
            layout.warpgroups * staging.buffers * staging.chunk_bytes,
            (layout.split_k - 1) * layout.inbox_slot_bytes,
            *(0, 0),  # only a packed weight has slices' sums and stages of its own
            layout.stages * layout.promotion.stage_bytes,
            *(8 * layout.stages, 8 * layout.stages, 8, 8),
        )
        assert tuple(end - start for start, end in zip((0, *offsets), offsets, strict=False)) == sizes
        swizzled = (layout.a.panel_bytes, layout.b.offset, layout.stage_bytes, offsets.staging, staging.chunk_bytes)
        assert all(offset % 1024 == 0 for offset in swizzled)
        assert offsets.end <= smem_limit(layout.ctas_per_sm)
        assert staging.buffers >= 2


TILE = {"tile": (64, 64, 32), "warp_tile": (32, 32, 32)}
BROKEN_PORTABLE = {
    "warp-tile-divides": ({"tile": (96, 64, 32), "warp_tile": (64, 32, 32)}, "96x64x32 and the warp tile 64x32x32"),
    "instruction-shape": (TILE | {"instruction": (8, 8, 4)}, "sm_80 has 16x8x16, 16x8x8 for bf16"),
    "no-instruction": (TILE | {"instruction": (16, 8, 16), "kernel": "simt"}, "it is 16x8x16"),
    "whole-fragments": ({"tile": (64, 8, 32), "warp_tile": (32, 8, 32)}, "they are 32 and 8"),
    "whole-substeps": ({"tile": (64, 64, 8), "warp_tile": (32, 32, 8)}, "8 is not a multiple of 16"),
    "whole-blocks": ({"tile": (16, 32, 128), "warp_tile": (16, 32, 64)}, "they are 64 and 32"),
    "threads": ({"tile": (128, 128, 16), "warp_tile": (16, 16, 16)}, "is 64 warps, or 2048 threads"),
    "loads-per-thread": ({"tile": (64, 64, 288), "warp_tile": (64, 64, 288)}, "32 threads makes 72 of 16 bytes for a"),
    "stages": (TILE | {"stages": 9}, "there are 9"),
    "shared-memory": ({"tile": (128, 128, 128), "stages": 3}, "3 x 65,536 is 196,608 bytes.* sm_80 has 166,912"),
    "registers": ({"tile": (128, 128, 32), "warp_tile": (128, 64, 32)}, r"256 \+ 96 exceeds the 255"),
    "no-slices-if-invariant": ({"tile": (64, 64, 32), "warp_tile": (32, 32, 16)}, "it makes 2 slices"),
    "fixed-tiles": (TILE | {"elastic": True}, "it is on"),
    "no-cluster": (TILE | {"cluster": (2, 1)}, r"they are \(2, 1\) and False"),
    "no-sharing-if-grouped": (TILE | {"split_k": 2}, "they are 2 and"),
    "one-way-to-share-k": (TILE | {"split_k": 2, "stream_k": True}, "split_k is 2 with stream_k on"),
}


@pytest.mark.parametrize("name", sorted({rule.name for family in ("mma", "simt") for rule in FAMILIES[family].RULES}))
def test_each_portable_rule_refuses_by_name_with_its_arithmetic(name):
    fields, arithmetic = BROKEN_PORTABLE[name]
    kind = {"no-sharing-if-grouped": {"grouping": "offsets"}, "whole-blocks": {"b_format": "int4"}}.get(name, {})
    with pytest.raises(jitgemm.ConfigError, match=f"(?s){name}: .*{arithmetic}.*nearest legal") as caught:
        jitgemm.plan(
            Problem(512, 512, 512, **kind),
            target="a100",
            config=Config(**{"kernel": "mma"} | fields),
            batch_invariant="invariant" in name,
        )
    assert name in caught.value.rules

"""Warming, misses, recordings and explanations for packed weights."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main
from jitgemm.planning import packed_set
from jitgemm.planning.roofline import roofline
from jitgemm.spec.packing import PACKED_FORMATS
from jitgemm.spec.target import CARDS
from jitgemm.workloads.sources import requests_from
from jitgemm.workloads.warming import builds_to_warm, kernels_to_warm
from tests.conftest import forget
from tests.unit import fake_packing
from tests.unit.commands import calls_in, report
from tests.unit.fake_kernel import DTYPES

H100 = CARDS["h100"]
INT4 = Problem(16, 4096, 4096, b_format="int4")


@pytest.fixture
def gpu(gpu, monkeypatch):
    fake_packing.install(gpu, monkeypatch.setattr)
    return gpu


def ones(gpu, *shape):
    return gpu.array(np.ones(shape, DTYPES["bf16"]))


@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_a_weight_has_at_most_32_kernels_and_shares_its_packers(format):
    requests = requests_from(["allx4096x4096", "allx1024x4096"], {"b_format": format})
    assert 1 < len(kernels_to_warm(requests[:1], H100)) <= 32
    packers = [users for build, users in builds_to_warm(requests, H100).items() if not build.about]
    assert packers == [requests] * (3 if format == "lossless" else 5)


@pytest.mark.parametrize("format", ["lossless", "int4"])
def test_a_warmed_and_frozen_process_packs_and_multiplies(gpu, format):
    assert not jitgemm.warm("16x64x256", b_format=format).failed
    forget()
    jitgemm.freeze()
    packed = jitgemm.pack(ones(gpu, 64, 256), format)
    assert np.allclose(gpu.read(packed.unpack()), 1, 1e-3)
    assert (gpu.read(jitgemm.linear(ones(gpu, 16, 256), packed)) == 256).all()


def test_after_preload_packing_reads_no_file(gpu):
    jitgemm.preload("16x64x256", b_format="nvfp4")
    before = jitgemm.stats()
    jitgemm.linear(ones(gpu, 16, 256), packed := jitgemm.pack(ones(gpu, 64, 256), "nvfp4"))
    packed.unpack()
    assert (jitgemm.stats().compiles, jitgemm.stats().disk_hits) == (before.compiles, before.disk_hits)


@pytest.mark.parametrize("dynamic", ["m", ""])
def test_the_command_of_a_miss_in_preload_covers_packers_and_copies(gpu, dynamic):
    problem = Problem(4, 64, 256, b_format="int4", group_size=-1, act_order_k=288)
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError) as miss:
        jitgemm.preload(problem, dynamic=dynamic)
    assert main(shlex.split(miss.value.command)[1:]) == 0
    assert jitgemm.preload(problem, dynamic=dynamic).compiled == 0


@pytest.mark.parametrize("dynamic", ["m", ""])
def test_the_command_of_a_miss_covers_the_unpacking_kernel(gpu, monkeypatch, dynamic):
    monkeypatch.setattr(packed_set, "_UNPACKING_LAUNCH_US", -1e6)
    x, packed = ones(gpu, 1024, 128), jitgemm.pack(ones(gpu, 32, 128), "int8")
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError) as miss:
        jitgemm.linear(x, packed, dynamic=dynamic)
    assert main(shlex.split(miss.value.command)[1:]) == 0
    assert (gpu.read(jitgemm.linear(x, packed, dynamic=dynamic)) == 128).all()
    assert len(gpu.launches) == 2


def test_a_recording_holds_the_format(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("JITGEMM_RECORD", str(path := tmp_path / "calls.jsonl"))
    for group_size in (-1, 64):
        jitgemm.linear(ones(gpu, 4, 256), jitgemm.pack(ones(gpu, 64, 256), "int4", group_size=group_size))
    assert calls_in(path) == [f"--shape 4x64x256 --b-format int4 --group-size {size}" for size in (-1, 64)]


def test_a_manifest_holds_the_format(folder, tmp_path):
    (path := tmp_path / "m.toml").write_text(
        'b_format = "int8"\n[[problem]]\nshape = "4x64x256"\ngroup_size = 32\nact_order_k = 288\n'
    )
    assert calls_in(path) == ["--shape 4x64x256 --b-format int8 --group-size 32 --act-order-k 288"]


def test_a_models_head_is_warmed_both_packed_and_plain(folder):
    formats = {}
    for request in requests_from("deepseek-v3", {"b_format": "mxfp4"}):
        formats.setdefault(request.layer.kind, set()).add(request.problem.b_format)
    both = {kind: {"mxfp4", None} for kind in ("router", "head", "unquantised")}
    assert formats == {"dense": {"mxfp4"}, "expert": {"mxfp4"}, "moe": {"mxfp4"}, "per_head": {None}, **both}


def test_explain_names_the_format_and_the_way(folder):
    explained = jitgemm.explain(INT4, target="h100", config=Config(tile=(16, 64, 256), warp_tile=(16, 64, 128)))
    assert (explained.packed_bytes, explained.unpacks_first, explained.gathers) == (4096 * 32 * 69, False, False)
    assert "int4 in groups of 128: 9,043,968 bytes, 4.31 bits a weight" in str(explained)
    assert "decoded in each tile, whose K is cut into 2 slices" in str(explained)


def test_explain_describes_the_kernel_that_multiplies_and_not_the_copies(folder, monkeypatch, capsys):
    monkeypatch.setattr(packed_set, "_UNPACKING_LAUNCH_US", -100)
    problem = replace(INT4, m=2048, act_order_k=4224)
    explained, plan = jitgemm.explain(problem, target="h100"), jitgemm.plan(problem, target="h100")
    assert (explained.unpacks_first, explained.gathers) == (True, True)
    assert (explained.config, explained.workspace_bytes) == (plan.config, 2 * (2048 + 4096) * 4224)
    assert "for the gathered a and the unpacked weight" in str(explained)
    assert "decoding in each tile is estimated at" in str(explained)
    flags = "--target h100 --shape 2048x4096x4096 --b-format int4 --act-order-k 4224 --show cuda"
    assert "jitgemm_wgmma_bf16_" in report("explain", *flags.split())["cuda"]


def test_where_nothing_decodes_the_configs_are_the_plain_kernels(folder):
    assert jitgemm.configs(INT4, target="t4") == jitgemm.configs(INT4.unpacked, target="t4")
    assert jitgemm.configs(INT4, target="h100") != jitgemm.configs(INT4.unpacked, target="h100")
    assert "no kernel decodes it in each tile" in str(jitgemm.explain(INT4, target="t4"))


def test_the_roofline_counts_packed_bytes():
    saved_us = roofline(INT4.unpacked, H100, 132).memory_us - roofline(INT4, H100, 132).memory_us
    assert saved_us * 3.35e6 == pytest.approx(4096 * 32 * (256 - 69))

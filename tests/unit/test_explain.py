import json
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main
from jitgemm.explaining.occupancy import ctas_by_resource
from jitgemm.kernels import FAMILIES
from jitgemm.kernels.family import Kernel
from jitgemm.planning.roofline import roofline
from jitgemm.spec.config import brief
from jitgemm.spec.target import CARDS, parse_target
from tests.unit.conftest import forget_driver

pytestmark = pytest.mark.usefixtures("fake_compiler")

SQUARE, DECODE = Problem(4096, 4096, 4096), Problem(16, 4096, 4096)
PAIRED = Config(kernel="wgmma", tile=(128, 256, 64), stages=4, cluster=(2, 1), split_k=1, swap_ab=False)
H100 = ["--target", "h100"]


class Splitter:
    """A family, and its own space, that shares out K through a workspace. More parts are slower."""

    smallest_cluster = 1

    def __init__(self, splits=()):
        self.splits = splits

    def refusal(self, traits, target):
        return None

    def search_space(self, traits, target, wanted):
        return Splitter([wanted.split_k] if wanted.split_k else [2, 1])

    def kernel(self, traits, sizes, config, target):
        sources = ("splitter", target.arch, "wgmma/kernel.cu.j2", {})
        kernel = Kernel(*sources, traits, sizes, config, (64, 64), 1, 128, 40_000, 2, (), partial_tile_bytes=16384)
        return replace(kernel, summing=replace(kernel, entry_suffix="_sum", ctas_per_tile=32))

    def __len__(self):
        return len(self.splits)

    def config(self, index):
        return Config(kernel="simt", tile=(64, 64, 16), cluster=(1, 1), split_k=self.splits[index])

    def microseconds(self, workloads):
        return np.outer(self.splits, [10] * len(workloads)).astype(np.float32)

    def subset(self, indices):
        return Splitter([self.splits[index] for index in indices])


@pytest.fixture
def splitter(monkeypatch):
    families = {"wgmma": FAMILIES["wgmma"], "simt": Splitter()}
    monkeypatch.setattr("jitgemm.kernels.FAMILIES", families)


def test_configs_are_distinct_legal_and_narrowed():
    wanted = Config(kernel="wgmma", split_k=2, swizzle=1)
    configs = jitgemm.configs(DECODE, target="h100", config=wanted)
    assert len(set(configs)) == len(configs) > 20
    assert {(config.split_k, config.swizzle) for config in configs} == {(2, 1)}
    assert configs[0].tile[0] == 16
    for config in configs[::10]:
        assert jitgemm.plan(DECODE, target="h100", config=config).config == config


def test_configs_fit_within_the_cap():
    configs = jitgemm.configs(DECODE, target="h100", config=Config(kernel="wgmma"), sm_count=1)
    assert {(config.cluster, config.split_k) for config in configs} == {((1, 1), 1)}
    with pytest.raises(jitgemm.ConfigError, match="clusters of 2 SMs"):
        jitgemm.configs(SQUARE, target="h100", config=PAIRED, sm_count=1)


def test_configs_of_all_families_are_ranked_together(splitter):
    first, second, third, *_ = jitgemm.configs(SQUARE, target="h100")
    assert (first.kernel, first.split_k, second.split_k, third.kernel) == ("simt", 1, 2, "wgmma")


def test_grid_waves_and_masks():
    found = jitgemm.explain(SQUARE, target="h100", config=PAIRED)
    assert (found.grid, found.block, found.cluster) == ((132, 1, 1), (384, 1, 1), (2, 1, 1))
    assert (found.waves, found.last_wave_fill) == (4, 58 / 66)  # 256 tiles on 66 clusters
    assert found.multicast_masks == ((0b01, 0b11), (0b10, 0b11))
    assert (found.ctas_per_sm, found.occupancy_limits, found.free_sms) == (1, ("shared memory",), 0)
    assert (found.bound, found.workspace_bytes, found.warnings) == ("arithmetic", 0, ())
    assert "rank 1 sends its slice of a to 0b10 and of b to 0b11" in str(found)
    with pytest.raises(FrozenInstanceError):
        found.waves = 1


def test_a_cap_leaves_sms_free():
    found = jitgemm.explain(SQUARE, target="h100", config=PAIRED, sm_count=101)
    assert (found.grid[0], found.free_sms, found.waves, found.last_wave_fill) == (100, 32, 6, 6 / 50)


@pytest.mark.parametrize("options", [{}, {"sm_count": 7}, {"batch_invariant": True}, {"dynamic": ""}])
@pytest.mark.parametrize("problem", [SQUARE, DECODE, Problem(8, 8, 0), Problem(77, 640, 64, batch=9)])
def test_explain_describes_the_launch_that_a_plan_makes(problem, options):
    found = jitgemm.explain(problem, target="h100", **options)
    assert found.config == jitgemm.plan(problem, target="h100", **options).config


def test_a_workspace_a_family_passed_over_and_a_slow_split(splitter):
    found = jitgemm.explain(Problem(128, 128, 4096), target="a100", config=Config(split_k=4))
    assert (found.grid[0], found.waves, found.multicast_masks) == (16, 1, ())
    assert (found.workspace_bytes, found.ctas_per_sm) == ((16 + 4) * 16384, 4)
    assert found.free_sms == 0  # the second launch has 4 x 32 CTAs
    assert found.reasons[0].startswith("wgmma is passed over: the wgmma kernels need a Hopper GPU")
    (warning,) = found.warnings
    assert warning.startswith("split_k=4 is estimated 300% slower than leaving it to the planner: 40.0 us against 10.0")


def test_runners_up_and_broken_rules_are_named(splitter):
    found = jitgemm.explain(SQUARE, target="h100", config=Config(tile=(64, 64, 16)))
    assert found.reasons == (
        "wgmma is passed over: the config breaks its rules (tile-depth)",
        "config fixes tile",
        "estimated at 10.0 us, the fastest of 2 simt configs; next come",
        "20.0 us (+100.0%): simt 64x64x16, split-K 2",
    )


@pytest.mark.parametrize(
    ("card", "threads", "registers", "smem_bytes", "expected"),
    [
        ("h100", 384, 168, 213_088, (1, 1, 5, 32)),
        ("a100", 128, 65, 49_152, (3, 7, 16, 32)),
        ("t4", 256, 128, 32_768, (2, 2, 4, 16)),
        ("l40s", 96, 200, 0, (100, 2, 16, 24)),
    ],
)
def test_occupancy(card, threads, registers, smem_bytes, expected):
    assert tuple(ctas_by_resource(CARDS[card], threads, registers, smem_bytes).values()) == expected


def test_roofline():
    h100, fp32 = CARDS["h100"], replace(SQUARE, dtype="fp32")
    assert roofline(SQUARE, h100, 132)[1:] == pytest.approx((30.05, 138.97), rel=1e-3)
    assert roofline(fp32, h100, 132).arithmetic_us == pytest.approx(2051, rel=1e-3)
    assert roofline(replace(fp32, tf32=True), h100, 66).arithmetic_us == pytest.approx(555.3, rel=1e-3)
    assert (roofline(DECODE, h100, 132).bound, roofline(DECODE, h100, 2).bound) == ("memory", "arithmetic")
    assert all(roofline(SQUARE, target, 1) for target in CARDS.values())
    assert roofline(SQUARE, replace(h100, arch="sm_87"), 1) is None


def test_brief():
    config = Config(kernel="mma", tile=(128, 64, 32), warp_tile=(64, 32, 32), instruction=(16, 8, 16), stages=3)
    assert brief(replace(config, cluster=(1, 1), split_k=1, stream_k=True)) == (
        "mma 128x64x32, warp tile 64x32x32, instruction 16x8x16, 3 stages, stream-K"
    )


def test_the_commands_give_json(capsys):
    flags = [*H100, "--json", "--shape", "4096x4096x4096", "--kernel", "wgmma", "--tile", "128x256x64"]
    assert main(["explain", *flags, "--cluster", "2x1", "--no-swap-ab"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [facts[name] for name in ("grid", "block", "cluster")] == [[132, 1, 1], [384, 1, 1], [2, 1, 1]]
    assert (facts["smem_bytes"], facts["registers"], facts["config"]["stages"]) == (229_456, 1, 4)
    assert main(["configs", *flags]) == 0
    listed = [Config(**fields) for fields in json.loads(capsys.readouterr().out)]
    assert listed == jitgemm.configs(SQUARE, target="h100", config=Config(kernel="wgmma", tile=(128, 256, 64)))


@pytest.mark.parametrize("command", ["explain", "configs"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "1-8x64x64"], "one --shape with one M"),
        (["--shape", "8x64x64", "--shape", "9x64x64"], "one --shape with one M"),
        (["--shape", "8x64x64", "--dtype", "int4"], "dtype is int4"),
        (["--shape", "8x64x64", "--sm-count", "0"], "sm_count must be at least 1"),
        (["--shape", "8x64x64", "--kernel", "wgmma", "--stages", "1"], "The nearest legal configs"),
    ],
)
def test_bad_flags_exit_2(capsys, command, flags, message):
    assert main([command, *H100, *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("call", [jitgemm.explain, jitgemm.configs])
def test_the_target_is_the_gpu_present_or_must_be_named(gpu, monkeypatch, call):
    assert call(DECODE) == call(DECODE, target="h100")
    with pytest.raises(jitgemm.ArgumentTypeError, match="problem must be"):
        call((8, 8, 8))
    monkeypatch.setattr(gpu, "cuInit", lambda flags: (gpu.CUresult.CUDA_ERROR_NO_DEVICE,))
    forget_driver()
    with pytest.raises(jitgemm.ArgumentError, match='target="h100"'):
        call(DECODE)


def test_an_empty_problem_has_no_kernel():
    assert jitgemm.configs(Problem(0, 8, 8), target="h100") == []
    with pytest.raises(jitgemm.ArgumentError, match="launches no kernel"):
        jitgemm.explain(Problem(0, 8, 8), target="h100")


def test_sass_without_nvdisasm_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda *arguments, **options: None)
    assert main(["explain", *H100, "--shape", "8x64x64", "--show", "sass"]) == 1
    assert "pip install nvidia-cuda-nvdisasm" in capsys.readouterr().err


def test_groups_that_share_rows_count_them_once_in_the_roofline():
    target = parse_target("h100")
    dense = roofline(Problem(4096, 4096, 4096), target, 132)
    stacked = roofline(Problem(4096, 4096, 4096, "e4m3", scaling="block", grouping="offsets", batch=8), target, 132)
    masked = roofline(Problem(4096, 4096, 4096, grouping="counts", batch=8), target, 132, expected_m=512)
    along_k = roofline(Problem(4096, 4096, 4096, grouping="k", batch=8), target, 132)
    times = [2 * stacked.arithmetic_us, masked.arithmetic_us, along_k.arithmetic_us]
    assert times == pytest.approx([dense.arithmetic_us] * 3, rel=1e-3)


def test_a_grouped_problem_is_explained_for_the_rows_that_are_expected(fake_compiler):
    problem = Problem(4096, 4096, 2048, "e4m3", scaling="block", grouping="counts", batch=8)
    few, many = (jitgemm.explain(problem, target="h100", expected_m=m) for m in (4, 4096))
    assert (few.bound, many.bound) == ("memory", "arithmetic")
    assert few.config.tile[0] < many.config.tile[0]
    assert "8 groups by counts, each at most 4096x4096x2048 in e4m3 with block scales" in str(few)

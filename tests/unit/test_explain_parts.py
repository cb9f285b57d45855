"""The sums behind `explain`, and its reasons for a family whose estimates are known."""

from dataclasses import replace

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.explaining.occupancy import ctas_by_resource
from jitgemm.kernels import FAMILIES
from jitgemm.kernels.family import Kernel
from jitgemm.planning.roofline import roofline
from jitgemm.spec.config import brief
from jitgemm.spec.target import CARDS, parse_target

pytestmark = pytest.mark.usefixtures("fake_compiler")

SQUARE, DECODE = Problem(4096, 4096, 4096), Problem(16, 4096, 4096)


class Splitter:
    """A family, and its own space, that shares out K through a workspace. More parts are slower."""

    smallest_cluster = 1

    def __init__(self, splits=()):
        self.splits, self.elastic = splits, np.zeros(len(splits))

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


def test_configs_of_all_families_are_ranked_together(splitter):
    first, second, third, *_ = jitgemm.configs(SQUARE, target="h100")
    assert (first.kernel, first.split_k, second.split_k, third.kernel) == ("simt", 1, 2, "wgmma")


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


def test_groups_that_share_rows_count_them_once_in_the_roofline():
    target = parse_target("h100")
    dense = roofline(Problem(4096, 4096, 4096), target, 132)
    stacked = roofline(Problem(4096, 4096, 4096, "e4m3", scaling="block", grouping="offsets", batch=8), target, 132)
    masked = roofline(Problem(4096, 4096, 4096, grouping="counts", batch=8), target, 132, expected_m=512)
    along_k = roofline(Problem(4096, 4096, 4096, grouping="k", batch=8), target, 132)
    times = [2 * stacked.arithmetic_us, masked.arithmetic_us, along_k.arithmetic_us]
    assert times == pytest.approx([dense.arithmetic_us] * 3, rel=1e-3)

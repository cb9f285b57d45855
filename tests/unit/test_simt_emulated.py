"""The source of the fp32 kernels that multiply outer products, run on the host."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

import jitgemm
from jitgemm import Config
from jitgemm.selftest.cases import Subject, aligned_problem, case_of, cases_of
from tests.configs import sampled
from tests.unit.emulator import Builder, Emulated

PLANNED = Config(kernel="simt", tile=(128, 128, 32), warp_tile=(32, 128, 32), stream_k=False)
UNEVEN = replace(PLANNED, tile=(96, 160, 24), warp_tile=(48, 80, 24))  # its parts overhang the tile
TRANSPOSED = {"layout_a": "col", "layout_b": "row"}
KERNELS = {
    "stream-k": (replace(PLANNED, stream_k=True), {}),
    "split-k": (replace(PLANNED, split_k=3), {"layout_b": "row"}),
    "transposed": (PLANNED, TRANSPOSED | {"layout_out": "col"}),
    "any-strides": (PLANNED, {"layout_a": "col", "align_a": 4, "align_b": 4}),
    "wide": (replace(PLANNED, tile=(128, 256, 32)), {}),
    "shallow": (replace(PLANNED, tile=(128, 128, 16), warp_tile=(32, 128, 16)), {"layout_b": "row"}),
    "two-stages": (replace(PLANNED, stages=2), {}),
    "sliced": (replace(PLANNED, tile=(64, 128, 32), warp_tile=(32, 128, 16)), {"layout_a": "col"}),
    "uneven": (UNEVEN, {"layout_b": "row", "align_b": 8}),
    "gated": (PLANNED, {"activation": "gated(gate, up): gate - 2 * up"}),
    "gated-transposed": (UNEVEN, TRANSPOSED | {"activation": "gated(gate, up): gate - 2 * up"}),
    **{f"grouped-{way}": (PLANNED, {"grouping": way}) for way in ("offsets", "counts", "indices", "k")},
}


@pytest.fixture(scope="module")
def builder(host_compiler, tmp_path_factory):
    return Builder(host_compiler, tmp_path_factory.mktemp("emulated"), "simt.cpp")


@pytest.fixture
def h100(builder, gpu, monkeypatch):
    return Emulated(builder).installed(monkeypatch)


def subject_of(config, fields):
    return Subject(replace(aligned_problem("fp32"), **fields), config, 1)


def small_case(subject, k):
    """One SM takes every tile, so that each finds the ring as the last one left it."""
    problem = replace(subject.problem, m=132, n=136, k=k)
    return case_of(subject, problem, 132, Random(0))._replace(sm_count=1)


@pytest.mark.parametrize("k", [0, 3, 133])
def test_uneven_parts_with_fewer_steps_than_stages_and_with_more(h100, k):
    assert h100.fault_of(small_case(subject_of(*KERNELS["uneven"]), k)) is None


@pytest.mark.lengthy
@pytest.mark.parametrize("name", KERNELS)
def test_the_self_tests_cases_are_exact(h100, name):
    for case in cases_of(subject_of(*KERNELS[name]), 132, Random(name)):
        assert h100.fault_of(case) is None, case
    assert all(build.constants["outer_products"] for build in h100.kernels.values())


@pytest.mark.lengthy
def test_groups_along_k_that_are_empty_or_within_one_step(h100):
    subject = subject_of(*KERNELS["grouped-k"])
    case = small_case(subject._replace(problem=replace(subject.problem, batch=6)), 200)
    assert h100.fault_of(case._replace(groups=(0, 3, 3, 64, 199, 199))) is None


@pytest.mark.parametrize("k", sampled([128, 101], quick=[128]))
def test_products_are_added_in_the_order_of_k(h100, k):
    # With 16-bit factors, doubles hold each step exactly, so rounding it once is an FMA.
    x, weight = np.random.default_rng(0).integers(-(2**15), 2**15, (2, 70, k)).astype(np.float32)
    chain = np.zeros((70, 70), np.float32)
    for column, row in zip(np.float64(x.T), np.float64(weight.T), strict=True):
        chain = np.float32(chain + np.outer(column, row))
    assert np.array_equal(jitgemm.linear(x, weight, config=PLANNED), chain)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("wait_for_copies<STAGES - 2>", "wait_for_copies<STAGES - 1>", "in flight"),
        ("__syncthreads();  // this stage has arrived", "//", "elements are wrong"),
        ("if (k_left_ > 0) a_", "a_", "in flight"),
        ("skip < lines_left_ ? inside : 0", "inside", "outside the matrix"),
    ],
)
def test_a_planted_fault_is_caught(h100, right, wrong, complaint):
    h100.edit = lambda source: source.replace(right, wrong)
    assert complaint in h100.fault_of(small_case(subject_of(PLANNED, {}), 133))

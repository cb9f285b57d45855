"""The tcgen05 kernels' own source, run on the host. Every element is compared, and the poison round the output too."""

from dataclasses import replace
from math import ceil
from random import Random

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.kernels.tcgen05.layout import ACCUMULATORS
from jitgemm.selftest.cases import Placement, Subject, cases_of
from jitgemm.selftest.trial import trial_cases, trial_subjects
from jitgemm.spec.target import CARDS
from tests.epilogues import assert_agrees, random_function, traced
from tests.trial import tcgen05_trial
from tests.unit.emulator import Builder, EmulatedB200


@pytest.fixture(scope="module")
def builder(host_compiler, tmp_path_factory):
    return Builder(host_compiler, tmp_path_factory.mktemp("emulated"))


@pytest.fixture
def b200(builder, gpu, monkeypatch):
    return EmulatedB200(builder).installed(monkeypatch)


@pytest.mark.parametrize(
    "drawn", [slice(2, 3), pytest.param(slice(1, None), marks=pytest.mark.lengthy)], ids=["one", "all"]
)
@pytest.mark.parametrize("subject", tcgen05_trial(quick_variants=(1, 2, 4, 8)))
def test_the_self_tests_kernels_are_exact(b200, request, subject, drawn):
    cases = trial_cases(subject, 148, Random(request.node.name))
    for case in (cases[0], *cases[drawn]):
        assert b200.fault_of(case) is None, case


def test_the_self_test_takes_each_kernel_round_both_rings_twice():
    for subject in trial_subjects(CARDS["b200"]):
        long = trial_cases(subject, 148, Random(0))[0]
        problem, config, groups = long.problem, long.config, long.problem.batch
        m = problem.m // groups if problem.traits.stacked else problem.m
        k = problem.k // groups if problem.grouping == "k" else problem.k
        span_m, span_n = (side * ctas for side, ctas in zip(config.tile, config.cluster, strict=False))
        tiles = groups * ceil(m / span_m) * ceil(problem.n / span_n)
        assert long.sm_count == config.cluster[0] * config.cluster[1]
        assert tiles > 2 * ACCUMULATORS
        assert tiles * ceil(k / config.tile[2]) > 2 * config.stages


def pair_case(m=300, n=296, k=200, **fields):
    """Three stages, a narrowed tile, and more tiles than accumulators, all on one pair."""
    config = Config(kernel="tcgen05", tile=(128, 128, 64), cluster=(2, 1), stages=3, swap_ab=False)
    problem = Problem(m, n, k, align_a=16, align_b=16, **fields)
    case = cases_of(Subject(problem, config, 2), 148, Random(0))[0]
    a, b, out = Placement(0, (0, 256, 1)), Placement(0, (0, 1, 256)), Placement(0, (m * n, n, 1))
    return case._replace(problem=problem, config=config, sm_count=2, a=a, b=b, out=out)


def test_groups_along_k_that_are_empty_or_within_one_step(b200):
    case = pair_case(130, 8, 200, batch=6, grouping="k")
    assert b200.fault_of(case._replace(groups=(0, 3, 3, 64, 199, 199))) is None


def test_a_cap_on_utilisation_spaces_the_stages_out_with_the_same_kernel(b200):
    case, gaps = pair_case(100, 128), {}
    for percent in (None, 100, 50, 10):
        assert b200.fault_of(case._replace(config=replace(case.config, max_utilization=percent))) is None
        gaps[percent] = b200.shortest_stage
    full_rate = 128 * 128 * 64 // 4096
    assert max(gaps[None], gaps[100]) < 2 * full_rate <= gaps[50] < 10 * full_rate <= gaps[10]
    assert len(b200.kernels) == 1


# Each of these compiles without a word from NVRTC.
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("at(first_lane_, column)", "at(first_lane_, column ^ 64)", "elements are wrong"),
        ("if (warp == MMA_WARP) free_tensor_memory", "if (false) free_tensor_memory", "exit with tensor memory"),
        *(
            pytest.param(*each, marks=pytest.mark.lengthy)
            for each in (
                ("allocation + (lane << 16)", "allocation", "lanes that are not its own"),
                ("return allocation + ", "return ", "beyond the allocation"),
                ("live_columns(arguments_, work) / 2", "COLUMNS / 2", "elements are wrong"),
                ("mma.cta_group::2", "mma.cta_group::1", "a bad shape"),
                ("0x4000404000010", "0x4000402000010", "elements are wrong"),
                ("        fence_before_sync();\n", "", "no wait and fence"),
                ("    fence_for_tma();\n", "", "no proxy fence"),
                ("Staging::BUFFERS - 1>", "Staging::BUFFERS>", "elements are wrong"),
                ("    output.flush();\n", "", "stores in flight"),
                ("DRAINED_ARRIVALS = 256", "DRAINED_ARRIVALS = 257", "deadlock"),
            )
        ),
    ],
)
def test_a_planted_fault_is_caught(b200, right, wrong, complaint):
    b200.edit = lambda source: source.replace(right, wrong)
    assert complaint in b200.fault_of(pair_case())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.lengthy) for seed in (1, 2, 3))])
def test_a_random_expression_agrees_with_numpy(b200, seed):
    rng, function, (m, n, k) = np.random.default_rng(seed), random_function(seed), (136, 72, 64)

    def integers(*shape, dtype=np.float16):
        return rng.integers(-3, 4, shape).astype(dtype)

    x, weight = integers(m, k), integers(n, k)
    arrays = {"column": integers(n), "row": integers(m, 1, dtype=np.float32), "element": integers(m, n)}
    operands = arrays | {"other": integers(m, n, dtype=np.float32), "number": 1.5}
    options = {"alpha": 2**-3, "config": pair_case().config}
    found = jitgemm.linear(x, weight, activation=traced(function), operands=operands, **options)
    doubles = {name: np.float64(each) for name, each in operands.items()}
    assert_agrees(np.float64(found), function, False, np.float64(x) @ weight.T / 8, doubles, "fp16")

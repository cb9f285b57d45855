"""The cap on SMs, seen from inside the kernel."""

from dataclasses import replace
from functools import cache

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.dispatch.launcher import GemmLauncher
from jitgemm.dispatch.prepared import PLAIN_TERMS
from jitgemm.gpu import driver
from jitgemm.planning.resolve import resolve
from jitgemm.spec.operands import Matrix, Operands
from jitgemm.spec.options import Options
from tests.gpu.exact import integers

M, N, K = 2176, 2432, 512


@cache
def traced(kernel):
    return replace(kernel, constants=kernel.constants | {"trace_sms": True})


def sms_used(torch, sm_count, config):
    """Runs a debug build in which every CTA records %smid, and returns one SM for each CTA."""
    a, weight = integers(M, K), integers(N, K)
    out, trace = torch.empty(M, N, device="cuda"), torch.full((1024,), -1, device="cuda", dtype=torch.int32)
    problem = Problem(M, N, K, out_dtype="fp32")
    (launch,) = resolve(problem, driver.device(0).target, Options(sm_count=sm_count, config=config))
    operands = Operands(
        Matrix("bf16", 1, M, K, 0, K, 1), Matrix("bf16", 1, K, N, 0, 1, K), Matrix("fp32", 1, M, N, 0, N, 1), None, None
    )
    launcher = GemmLauncher(launch._replace(kernel=traced(launch.kernel)), operands, 0, sm_trace=trace.data_ptr())
    launcher.launch(a.data_ptr(), weight.data_ptr(), out.data_ptr(), PLAIN_TERMS, 0)
    assert torch.equal(out, a.float() @ weight.float().T)
    return trace[trace >= 0].tolist()


@pytest.mark.parametrize("stages", [2, 7], ids=["several-ctas-per-sm", "one-cta-per-sm"])
@pytest.mark.parametrize(
    ("cluster", "split_k"),
    [
        ((1, 1), 1),
        ((2, 1), 1),
        ((1, 2), 1),
        *(pytest.param(*each, marks=pytest.mark.hopper) for each in (((2, 2), 1), ((1, 1), 3))),
    ],
)
def test_a_launch_never_touches_more_sms_than_allowed(torch, cluster, split_k, stages):
    config = Config(tile=(64, 128, 64), cluster=cluster, split_k=split_k, stages=stages, swap_ab=True)
    size = cluster[0] * cluster[1] * split_k
    uncapped = sms_used(torch, None, config)
    assert len(set(uncapped)) > driver.device(0).target.sm_count * 3 // 4
    for sm_count in (1, 3, 7, 64, 113, 131):
        if sm_count < size:
            with pytest.raises(jitgemm.ConfigError, match="only"):
                sms_used(torch, sm_count, config)
        elif sm_count < driver.device(0).target.sm_count:
            sms = sms_used(torch, sm_count, config)
            assert len(set(sms)) <= sm_count
            assert len(sms) == min(sm_count // size * size, len(uncapped))


@pytest.mark.parametrize("sm_count", [1, 3, 7, 64, 113, 131])
def test_the_planners_own_choice_keeps_to_the_cap(torch, sm_count):
    assert 0 < len(set(sms_used(torch, sm_count, None))) <= sm_count

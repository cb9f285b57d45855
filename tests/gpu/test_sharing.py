"""A GPU that other work is using too."""

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.gpu import driver
from jitgemm.jit import modules
from tests.gpu.exact import integers
from tests.gpu.neighbours import holding

M, N, K = 1536, 2048, 1024  # more tiles than SMs

each_way_to_cooperate = pytest.mark.parametrize(
    "config",
    [Config(cluster=(2, 1), split_k=1), Config(cluster=(1, 1), split_k=2), Config(kernel="mma", stream_k=True)],
    ids=["multicast", "split", "stream-k"],
)


def planned(torch, config):
    """A call that allocates and loads nothing, either of which could wait for the GPU, and its check."""
    x, weight, out = integers(M, K), integers(N, K), torch.empty(M, N, device="cuda")
    plan, expected = jitgemm.plan(Problem(M, N, K, out_dtype="fp32"), config=config), x.float() @ weight.float().T
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.int8, device="cuda")
    plan(x, weight.T, out, workspace=workspace)

    def run(stream):
        plan(x, weight.T, out, workspace=workspace, stream=stream)
        driver.call("cuStreamSynchronize", stream)

    return run, out, expected


@each_way_to_cooperate
def test_a_launch_finishes_while_another_kernel_holds_sms(torch, config):
    run, out, expected = planned(torch, config)
    for sms in (2, 20, driver.device(0).target.sm_count * 3 // 8 * 2 + 2):
        out.zero_()
        with holding(torch, sms):
            run(torch.cuda.Stream().cuda_stream)
        assert torch.equal(out, expected)


@each_way_to_cooperate
def test_a_launch_finishes_in_a_small_green_context(torch, config):
    run, out, expected = planned(torch, config)
    cuda, device = driver.api(), driver.call("cuDeviceGet", 0)
    sms = driver.call("cuDeviceGetDevResource", device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    few = driver.call("cuDevSmResourceSplitByCount", 1, sms, 0, 8)[0]
    description = driver.call("cuDevResourceGenerateDesc", [few], 1)
    green = driver.call(
        "cuGreenCtxCreate", description, device, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    )
    stream = driver.call("cuGreenCtxStreamCreate", green, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    out.zero_()
    torch.cuda.synchronize()
    run(stream)
    context = driver.call("cuStreamGetCtx", stream)
    (launch, *_) = jitgemm.plan(Problem(M, N, K, out_dtype="fp32"), config=config)._launches
    resident = [
        modules.resident_clusters(launch.kernel.function, each, 0) for each in (context, driver.call("cuCtxGetCurrent"))
    ]
    assert 0 < 8 * resident[0] < resident[1]
    assert (few.sm.smCount, torch.equal(out, expected)) == (8, True)
    driver.call("cuStreamDestroy", stream)
    driver.call("cuGreenCtxDestroy", green)


@pytest.mark.parametrize("config", [None, Config(kernel="mma", split_k=2)], ids=["planned", "two-kernels"])
def test_after_preload_no_first_launch_waits_for_the_gpu(torch, cache_dir, config):
    ms = range(1, 200, 3)
    x, weight, outs = integers(ms[-1], 512), integers(256, 512), [torch.empty(m, 256, device="cuda") for m in ms]
    workspace = torch.empty(1 << 24, dtype=torch.int8, device="cuda")
    problems = [Problem(m, 256, 512, out_dtype="fp32") for m in ms]
    jitgemm.preload(problems, sm_count=1000, config=config)
    with holding(torch, 2):
        before = jitgemm.stats()  # after the holder's own compile
        for problem, out in zip(problems, outs, strict=True):
            jitgemm.plan(problem, config=config)(x[: problem.m], weight.T, out, workspace=workspace)
    assert jitgemm.stats() == before
    assert torch.equal(torch.cat(outs), torch.cat([x[:m] for m in ms]).float() @ weight.float().T)

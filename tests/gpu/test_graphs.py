"""CUDA graphs: first calls during a capture, calls beside one, and workspaces."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import jitgemm
from jitgemm import Config, Problem
from tests.conftest import forget
from tests.gpu.exact import integers
from tests.unit import arrays
from tests.unit.test_exchange import DLPackOnly

M, N, K = 32, 128, 1024
IN_A_CLUSTER, IN_A_WORKSPACE = Config(kernel="wgmma", split_k=2), Config(kernel="mma", split_k=4)
either_split = pytest.mark.parametrize("config", [IN_A_CLUSTER, IN_A_WORKSPACE], ids=["cluster", "workspace"])


def product(x, weight):
    return x.float() @ weight.float().T


def plan_with(config):
    plan = jitgemm.plan(Problem(M, N, K, out_dtype="fp32"), config=config)
    assert bool(plan.workspace_bytes) == (config is IN_A_WORKSPACE)
    return plan


def check_replays(torch, graph, x, weight, result):
    for _ in range(2):
        x.copy_(integers(*x.shape))
        graph.replay()
        assert torch.equal(result, product(x, weight))


@either_split
@pytest.mark.parametrize("caller", ["capturing", "beside"])
def test_a_first_call_during_a_capture(torch, cache_dir, config, caller):
    def call():
        return jitgemm.linear(x, weight, out_dtype="fp32", config=config)

    x, weight, out = integers(M, K), integers(N, K), torch.empty(M, N, device="cuda")
    for compiles, disk_hits in ((1, 0), (0, 1), (0, 0)):  # cold, on disk, loaded
        if disk_hits:
            forget()
        before, expected = jitgemm.stats(), product(x, weight)
        out.zero_()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            if caller == "beside":  # on raw pointers, so that all the allocating is jitgemm's
                with ThreadPoolExecutor(1) as other:
                    other.submit(plan_with(config), x.data_ptr(), weight.data_ptr(), out.data_ptr()).result()
            result = call()
        after = jitgemm.stats()
        assert (after.compiles - before.compiles, after.disk_hits - before.disk_hits) == (compiles, disk_hits)
        assert torch.equal(out, expected) == (caller == "beside")
        jitgemm.linear(integers(M, K), integers(N, K), out_dtype="fp32", config=config)  # reuses the launch's frame
        check_replays(torch, graph, x, weight, result)


def test_a_miss_a_refusal_and_a_numpy_call_leave_the_capture_whole(torch, cache_dir):
    x, weight, host = integers(M, K), integers(N, K), arrays.integers(8, 64)
    jitgemm.linear(x, weight, out_dtype="fp32")
    jitgemm.linear(host, host)
    jitgemm.freeze()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = jitgemm.linear(x, weight, out_dtype="fp32")
        with pytest.raises(jitgemm.MissError):
            jitgemm.linear(x, weight, activation="relu")
        with pytest.raises(jitgemm.ArgumentError, match="capturing a graph"):
            jitgemm.linear(host, host, stream=torch.cuda.current_stream())
        assert_array_equal(jitgemm.linear(host, host), arrays.product(host, host.T))
    check_replays(torch, graph, x, weight, result)


def test_an_out_from_another_library_can_be_captured(torch):
    x, weight, out = integers(M, K), integers(N, K), torch.empty(M, N, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        jitgemm.linear(x, weight, out=DLPackOnly(out))
    check_replays(torch, graph, x, weight, out)


def test_jitgemms_own_arrays_and_workspace_can_be_captured_after_a_warm_up_on_another_stream(torch):
    tensors = x, weight, out = integers(M, K), integers(N, K), torch.empty(M, N, device="cuda")
    ours = [jitgemm.Array(each.data_ptr(), each.shape, each.dtype, stream=0) for each in tensors]
    jitgemm.linear(*ours[:2], out=ours[2], config=IN_A_WORKSPACE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        jitgemm.linear(*ours[:2], out=ours[2], config=IN_A_WORKSPACE, stream=torch.cuda.current_stream())
    check_replays(torch, graph, x, weight, out)


@either_split
def test_two_graphs_on_two_streams_run_one_split_plan_ten_thousand_times(torch, config):
    plan, weight, lanes = plan_with(config), integers(N, K), []
    for _ in range(2):
        inputs, outs = integers(50, M, K), torch.empty(50, M, N, device="cuda")
        expected, wrong = product(inputs, weight), torch.zeros((), dtype=torch.int64, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs.fill_(float("nan"))
            for x, out in zip(inputs, outs, strict=True):
                plan(x, weight.T, out)
            wrong += (outs != expected).sum()
        lanes.append((torch.cuda.Stream(), graph, wrong, (inputs, outs, expected)))
    torch.cuda.synchronize()
    for _ in range(100):
        for stream, graph, _, _ in lanes:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for _, _, wrong, (_, outs, expected) in lanes:
        assert wrong == 0
        assert torch.equal(outs, expected)


def test_a_graphs_calls_share_a_small_workspace_that_grows(torch):
    xs, weight = [integers(m, K) for m in (1, 1, 2 * M, 1, M)], integers(N, K)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [jitgemm.linear(x, weight, out_dtype="fp32", config=IN_A_WORKSPACE) for x in xs]
    for x, result in zip(xs, results, strict=True):
        check_replays(torch, graph, x, weight, result)


def test_a_captured_workspace_stays_its_graphs_after_larger_calls_and_an_emptied_allocator(torch):
    def call(x):
        return jitgemm.linear(x, weight, out_dtype="fp32", config=IN_A_WORKSPACE)

    x, weight, workspace_bytes = integers(M, K), integers(N, K), plan_with(IN_A_WORKSPACE).workspace_bytes
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        call(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            result = call(x)
        call(integers(64 * M, K))
        torch.cuda.empty_cache()
        canaries = [torch.full((workspace_bytes,), 77, dtype=torch.int8, device="cuda") for _ in range(64)]
        for _ in range(1000):
            graph.replay()
        check_replays(torch, graph, x, weight, result)
        assert (torch.stack(canaries) == 77).all()

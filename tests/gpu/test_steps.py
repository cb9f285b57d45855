"""What the server plugins launch in a step: their norm, GEMMs with `in_step`, and both under other kernels."""

import importlib
import json

import pytest

import jitgemm
from jitgemm.gpu import driver, edges
from tests.gpu.exact import integers

pytestmark = pytest.mark.hopper


@pytest.fixture
def operators(torch):
    torch.manual_seed(0)
    return importlib.import_module("jitgemm.integrations.serving.operators")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("rows", "width"), [(1, 8), (0, 576), (37, 576), (3000, 4096), (5, 7176), (9, 16384)])
@pytest.mark.parametrize("sm_count", [None, 2])
def test_the_norm_is_within_one_rounding(torch, operators, monkeypatch, dtype, rows, width, sm_count):
    monkeypatch.setattr(operators.cap, "sm_count", sm_count)
    x, residual, weight = (
        torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in ((rows, width), (width, rows), width)
    )
    normed, total = operators.norm(x, residual.T, weight, 1e-5)
    exact = x.double() + residual.T.double()
    assert torch.equal(total, x + residual.T)
    expected = exact * (exact.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight.double()
    torch.testing.assert_close(normed.double(), expected, rtol=0.51 * torch.finfo(x.dtype).eps, atol=1e-6)


@pytest.mark.parametrize("format", [None, "lossless"])
@pytest.mark.parametrize("m", [1, 32, 300])
def test_in_step_changes_no_result(torch, format, m):
    x, weight = integers(m, 4096), integers(4096, 4096)
    given = jitgemm.pack(weight, format) if format else weight
    torch.cuda.synchronize()
    result = jitgemm.linear(x, given, in_step=True, constant_b=True, out_dtype="fp32")
    assert torch.equal(result.double(), x.double() @ weight.double().T)


@pytest.mark.parametrize("sm_count", [None, 64])
def test_a_gemm_that_starts_under_a_slow_kernel_still_waits_for_its_result(torch, operators, monkeypatch, sm_count):
    monkeypatch.setattr(operators.cap, "sm_count", sm_count)
    slow = jitgemm.Program(
        'extern "C" __global__ void slow(const short* from, short* to) {'
        " for (int i = 0; i < 200; ++i) __nanosleep(1000); to[threadIdx.x] = from[threadIdx.x]; }",
        "slow",
    )
    source, x, weight, changed = integers(1, 512), integers(1, 512), integers(512, 512), []
    call, stock = json.dumps([None, {"in_step": True}]), driver.call
    monkeypatch.setattr(edges.driver, "call", lambda name, *rest: changed.append(name) or stock(name, *rest))

    def step():
        slow.launch(source.view(torch.int16), x.view(torch.int16), grid=1, block=512)
        first = operators.linear(x, weight, None, None, 512, call)
        x.copy_(first)  # a copy's edge cannot fire early
        return first, operators.linear(
            operators.linear(x, weight, None, None, 512, call), weight, None, None, 512, call
        )

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    assert sum(name.startswith("cuGraphAddDependencies") for name in changed) == (0 if sm_count else 1)
    for _ in range(20):
        source.copy_(integers(1, 512))
        graph.replay()
        assert torch.equal(results[0], (source.double() @ weight.double().T).bfloat16())
        torch.testing.assert_close(results[1], step()[1], rtol=0.02, atol=0.02 * results[1].abs().max().item())


def test_a_graph_that_allocates_memory_can_be_captured(torch, operators):
    """The driver refuses to change such a graph's edges. Torch's cudaMallocAsync back end makes every graph one."""
    x, weight, call = integers(4, 512), integers(512, 512), json.dumps([None, {"in_step": True}])
    operators.linear(-x, weight, None, None, 512, call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        stream = torch.cuda.current_stream().cuda_stream
        driver.call("cuMemFreeAsync", driver.call("cuMemAllocAsync", 256, stream), stream)
        result = operators.linear(-x, weight, None, None, 512, call)
    graph.replay()
    assert torch.equal(result, (-x.double() @ weight.double().T).bfloat16())

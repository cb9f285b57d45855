"""`jitgemm.integrations.torch`, with real kernels."""

import copy
import importlib

import pytest

import jitgemm
from jitgemm.spec.epilogues import EPILOGUES
from tests import torch_reference as reference
from tests.gpu.exact import integers


@pytest.fixture
def ours(torch):
    torch.manual_seed(0)
    return importlib.import_module("jitgemm.integrations.torch")


def mlp(torch, dtype):
    layers = (torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 64, bias=False))
    return torch.nn.Sequential(*layers).to("cuda", dtype)


def assert_near(results, expected):
    for result, exact in zip(results, expected, strict=True):
        assert (result.double() - exact).norm() <= 0.01 * exact.norm()


@pytest.mark.parametrize("leading", [(), (0,), (3, 37)], ids=str)
def test_gradients_are_exact(torch, ours, leading):
    inputs = [integers(*shape).requires_grad_() for shape in ((*leading, 64), (136, 64), (136,))]
    grad = integers(*leading, 136)
    results = [call(*inputs, activation="relu") for call in (ours.linear, reference.linear)]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, inputs, grad)] for y in results), rtol=0, atol=0)


@pytest.mark.parametrize("activation", [each for each in EPILOGUES if each != "relu"])
def test_gradients_through_each_smooth_activation(torch, ours, activation):
    inputs = [(integers(*shape) / 4).requires_grad_() for shape in ((100, 64), (256, 64), (256,))]
    results = [call(*inputs, activation=activation) for call in (ours.linear, reference.linear)]
    assert_near(*([y, *torch.autograd.grad(y.sum(), inputs)] for y in results))


@pytest.mark.lengthy
def test_one_inductor_graph_serves_every_m_forwards_and_backwards(torch, ours):
    def model(x, call):
        return call(call(x, up), down)

    up, down = ((integers(64, 64) / 4).requires_grad_() for _ in range(2))
    compiled = torch.compile(lambda x: model(x, ours.linear), fullgraph=True, dynamic=True)
    for m in (5, 2, 333):
        x, grad = integers(m, 64).requires_grad_(), integers(m, 64)
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            results = compiled(x), model(x, reference.linear)
        assert_near(*([y, *torch.autograd.grad(y, (x, up, down), grad)] for y in results))


def test_a_converted_model_is_captured_with_no_warm_up_and_no_disk_access(torch, ours):
    stock, x = mlp(torch, torch.bfloat16), integers(2, 8, 64)
    model = ours.convert(copy.deepcopy(stock), constant_b=True, sm_count=64, max_tokens=16)
    before = jitgemm.stats()
    with torch.inference_mode():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = model(x)
        x.copy_(integers(2, 8, 64))
        graph.replay()
        assert_near([result], [stock(x).double()])
    assert jitgemm.stats() == before


def test_a_training_step_under_autocast_matches_torchs(torch, ours):
    stock, x = mlp(torch, torch.float32), integers(200, 64, dtype="fp32")
    outcomes = []
    for model in (ours.convert(copy.deepcopy(stock), warm=False), stock):
        with torch.autocast("cuda", torch.float16):
            result = model(x)
        result.float().square().sum().backward()
        outcomes.append([result, *(each.grad for each in model.parameters())])
    assert [each.dtype for each in outcomes[0]] == [each.dtype for each in outcomes[1]]
    assert_near(outcomes[0], [each.double() for each in outcomes[1]])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_grouped_gradients_are_exact(torch, is_compiled):
    from jitgemm.integrations.torch import grouped_gemm

    function = torch.compile(grouped_gemm, backend="aot_eager", fullgraph=True) if is_compiled else grouped_gemm
    for found, expected in reference.grouped_gradients(function, "cuda", bias_shape=(3, 16)):
        assert found.equal(expected)

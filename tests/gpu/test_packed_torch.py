"""`jitgemm.integrations.torch` on packed weights. The tests share their shapes, and so their kernels."""

import gc
import importlib

import pytest

import jitgemm
from tests import torch_reference as reference
from tests.gpu.exact import integers

M, N, K = 24, 128, 256


@pytest.fixture
def ours(torch):
    torch.manual_seed(0)
    torch._dynamo.reset()
    return importlib.import_module("jitgemm.integrations.torch")


def lora_inputs():
    return [integers(*shape).requires_grad_() for shape in ((M, K), (N,), (M, N))]


def with_gradients(torch, linear, weight, inputs, grad):
    x, bias, c = inputs
    y = linear(x, weight, bias, c=c, alpha=0.5, beta=2.0)
    return [y, *torch.autograd.grad(y, inputs, grad)]


def assert_near(results, expected):
    for result, exact in zip(results, expected, strict=True):
        assert (result.double() - exact).norm() <= 0.01 * exact.norm()


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_the_input_the_bias_and_c_get_gradients(torch, ours, compiles):
    weight, given = jitgemm.pack(integers(N, K), "int4"), (lora_inputs(), integers(M, N))
    linear = torch.compile(ours.linear, backend="aot_eager", fullgraph=True) if compiles else ours.linear
    expected = with_gradients(torch, reference.linear, weight.unpack(), *given)
    assert_near(with_gradients(torch, linear, weight, *given), expected)


def test_both_passes_replay_in_a_graph_and_see_an_update(torch, ours):
    weight, given = jitgemm.pack(integers(N, K), "int4"), (lora_inputs(), integers(M, N))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = with_gradients(torch, ours.linear, weight, *given)
    weight.update(integers(N, K))
    graph.replay()
    fresh = [each.detach().requires_grad_() for each in given[0]]  # the others belong to the capture's stream
    assert_near(results, with_gradients(torch, reference.linear, weight.unpack(), fresh, given[1]))


def test_experts_pass_a_gradient_to_their_rows(torch, ours):
    experts, x, grad = jitgemm.pack(integers(2, N, K), "int4"), integers(M, K).requires_grad_(), integers(M, N)
    first, second = experts.unpack()
    found = ours.grouped_gemm(x, experts, offsets=torch.tensor([5, M], dtype=torch.int32, device="cuda"))
    expected = torch.cat([reference.linear(x[:5], first), reference.linear(x[5:], second)])
    assert_near(*([y, *torch.autograd.grad(y, x, grad)] for y in (found, expected)))


def test_a_lossless_weight_may_be_dropped_before_the_backward_pass(torch, ours):
    exponents = torch.randint(-40, 40, (N, K), device="cuda")  # too far apart for 12 bits
    plain, x = (torch.randn(N, K, device="cuda") * exponents.exp2()).bfloat16(), integers(M, K).requires_grad_()
    weight = jitgemm.pack(plain, "lossless")
    assert weight.nbytes > weight.storage.nbytes
    y = ours.linear(x, weight)
    del weight
    gc.collect()
    jitgemm.pack(plain.flip(0, 1), "lossless")  # which would take the memory, had it been freed
    (grad,) = torch.autograd.grad(y, x, torch.eye(M, N, device="cuda", dtype=y.dtype))
    assert grad.equal(plain[:M])


def test_a_weight_from_numpy_is_refused(ours):
    weight = jitgemm.pack(integers(N, K).float().cpu().numpy(), "int4")
    with pytest.raises(jitgemm.ArgumentTypeError, match="not made from torch tensors"):
        ours.linear(integers(M, K), weight)

"""The torch `gemm` and `linear` take what torch's own functions take, on the fake driver."""

import pytest

import jitgemm
from tests.torch_samples import NAMES, check_samples

torch = pytest.importorskip("torch")
from jitgemm.integrations.torch import gemm  # noqa: E402


@pytest.mark.parametrize("name", NAMES)
def test_torchs_own_samples(cuda, name):
    check_samples(torch, name, "cpu", torch.float64)


@jitgemm.epilogue
def scaled(y, gain):
    return jitgemm.math.tanh(y * gain)


@pytest.mark.parametrize(("of_a", "of_b"), [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,))], ids=str)
@pytest.mark.parametrize("activation", ["relu", "gelu", scaled], ids=["relu", "gelu", "own"])
def test_a_vectors_gradients_pass_through_every_term(cuda, of_a, of_b, activation):
    result = (torch.empty(of_a) @ torch.empty(of_b)).shape
    shapes = of_a, of_b, result[-1:], of_b[1:][-1:] or (1,), result[-1:]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def call(a, b, c, bias, gain):
        return gemm(
            a, b, c, bias=bias, activation=activation, operands={"gain": gain} if activation is scaled else None
        )

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)

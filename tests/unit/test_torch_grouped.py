"""The torch operators for groups and scales, on the fake driver."""

import pytest

import jitgemm
from tests.torch_reference import grouped_gradients

torch = pytest.importorskip("torch")
from jitgemm.integrations.torch import gemm, grouped_gemm, linear  # noqa: E402

pytestmark = pytest.mark.usefixtures("host_tensors")


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def fp8(*shape):
    return torch.randint(-2, 3, shape).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("wrap", "k_major", "bias_shape", "activation"),
    [(None, True, None, None), (None, False, (3, 16), "relu"), (compiled, True, (16,), None)],
)
def test_gradients_by_offsets_are_exact_and_zero_past_the_last_group(wrap, k_major, bias_shape, activation):
    function = wrap(grouped_gemm) if wrap else grouped_gemm
    for found, expected in grouped_gradients(function, "cpu", k_major, bias_shape, activation):
        assert found.equal(expected)


def test_scaled_calls_compile_and_agree_with_eager_ones():
    x, weight, offsets = fp8(5, 128), fp8(2, 16, 128), torch.tensor([2, 5], dtype=torch.int32)
    rows, columns = torch.full((5, 1), 2.0), torch.full((16, 1), 0.25)

    def calls(x):
        return (
            linear(x, weight[1], scale_a=rows, scale_b=columns, scaling="row"),
            gemm(x, weight[1].T, scale_a=rows, scale_b=columns.T, scaling="row", fast_accumulation=True),
            gemm(x, weight[1].T, alpha=0.5),
            grouped_gemm(x, weight.mT, offsets=offsets, scale_a=rows, scale_b=columns.T, scaling="row"),
        )

    expected = (x.float() @ weight[1].float().T / 2).bfloat16()[2:]
    assert all(result[2:].equal(expected) for result in (*calls(x), *compiled(calls)(x)))


def test_a_traced_call_has_the_real_shape_and_dtype():
    groups = torch.tensor([2, 5], dtype=torch.int32)
    for a, b, name, axis in (
        (fp8(2, 5, 32), fp8(2, 16, 32).mT, "counts", "m"),
        (torch.ones(5, 8).half().T, torch.ones(5, 16).half(), "offsets", "k"),
    ):
        real = grouped_gemm(a, b, **{name: groups}, axis=axis)
        traced = grouped_gemm(a.to("meta"), b.to("meta"), **{name: groups.to("meta")}, axis=axis)
        assert (traced.shape, traced.dtype) == (real.shape, real.dtype)


def test_a_backward_pass_that_does_not_exist_is_refused():
    bias, a = torch.zeros(16, requires_grad=True), torch.ones(2, 4, 8, dtype=torch.float16, requires_grad=True)
    masked = grouped_gemm(a, a.mT, counts=torch.tensor([4, 4], dtype=torch.int32))
    for result in (masked, linear(fp8(5, 32), fp8(16, 32), bias)):
        with pytest.raises(jitgemm.UnsupportedError, match="backward pass"):
            result.sum().backward()

"""Epilogues and quantising in the torch operators, on CPU tensors and with plain torch in place of the launch."""

import pickle
import types

import pytest

import jitgemm
from tests import epilogues
from tests import torch_reference as reference

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

from jitgemm.integrations.torch import Linear, conv2d, gemm, grouped_gemm, linear, quantize  # noqa: E402
from jitgemm.spec.expression import values_of  # noqa: E402

NAMES = ("where", "minimum", "maximum", "abs", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "clamp")
TORCH = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in NAMES},
    round_to=lambda x, dtype: (
        x + (x.to({"e4m3": torch.float8_e4m3fn, "bf16": torch.bfloat16}[dtype]).double() - x).detach()
    ),
    number=lambda condition: condition.double(),
    constant=lambda value: torch.tensor(value, dtype=torch.float64),
)


@jitgemm.epilogue
def capped(y, gain, limit=2.0):
    return limit * jitgemm.math.tanh(gain * y / limit)


def finished(sums, activation=None, operands=None, out_dtype=None, **_):
    if not activation:
        return sums.to(out_dtype or sums.dtype)
    epilogue = jitgemm.epilogue(activation)
    factors = epilogues.factors(sums, {"plain": False, "gated": True}.get(epilogue.form, epilogue.form))
    inputs = dict(zip(epilogue.sums, factors, strict=True)) | epilogue.defaults | (operands or {})
    inputs = {name: torch.as_tensor(value, dtype=sums.dtype) for name, value in inputs.items()}
    return values_of(epilogue.expression, TORCH, inputs)[-1].to(out_dtype or sums.dtype).contiguous()


def groups_of(offsets, rows):
    return (torch.arange(rows)[:, None] >= offsets).sum(1)


def grouped(a, b, *, offsets, axis="m", operands=None, **options):
    groups = groups_of(offsets, a.shape[axis == "k"])
    if axis == "k":
        return torch.stack([a[:, groups == group] @ b[groups == group] for group in range(len(offsets))])
    nearest = groups.clamp(max=len(b) - 1)
    operands = {name: x[nearest, 0] if getattr(x, "ndim", 0) == 3 else x for name, x in (operands or {}).items()}
    return (
        finished(torch.einsum("mk,mkn->mn", a, b[nearest]), operands=operands, **options) * (groups < len(b))[:, None]
    )


def convolved(x, weight, *, stride, padding, dilation, bias=None, **options):
    sums = torch.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, stride, padding, dilation)
    return finished(sums.permute(0, 2, 3, 1).contiguous(), **options)


@pytest.fixture(autouse=True)
def _launches(monkeypatch):
    def dense(function):
        return lambda a, b, activation=None, **options: finished(function(a, b, **options), activation, **options)

    stand_ins = {
        "linear": dense(reference.linear),
        "gemm": dense(reference.gemm),
        "grouped_gemm": grouped,
        "conv2d": convolved,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(jitgemm, name, torch.no_grad()(function))
    torch.manual_seed(0)
    torch._dynamo.reset()


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_gradients(ours, theirs, inputs):
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(*((each, *torch.autograd.grad(each, inputs, grad)) for each in (ours, theirs)))


@pytest.mark.parametrize("seed", range(18))
def test_a_random_functions_gradients_are_those_of_the_same_function_in_torch(seed):
    function, gated = epilogues.random_function(seed), [False, True, "interleaved"][seed % 3]
    n = 6 // (1 + bool(gated))
    inputs = x, weight, bias, c, *arrays = leaves((2, 4, 5), (6, 5), (6,), (4, 6), (n,), (2, 4, 1), (2, 4, n), ())
    operands = dict(zip(epilogues.OPERANDS, (1.5, *arrays), strict=True))
    ours = linear(
        x, weight, bias, c=c, alpha=0.5, beta=2.0, activation=epilogues.traced(function, gated), operands=operands
    )
    sums = 0.5 * x @ weight.T + 2 * c + bias
    assert_same_gradients(ours, function(TORCH, *epilogues.factors(sums, gated), TORCH.constant(1.5), *arrays), inputs)


def test_ties_get_torchs_gradients():
    def function(xp, y, low):
        return xp.clamp(y, low, low + 1) + 2 * xp.maximum(y, low) + 4 * xp.minimum(low, y) + 8 * xp.abs(y)

    x, low = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in ([[-1.0, 0, 1, 2]], [0.0]))
    activation = jitgemm.epilogue(lambda y, low: function(jitgemm.math, y, low))
    ours = gemm(x, torch.eye(4, dtype=torch.float64), activation=activation, operands={"low": low})
    assert_same_gradients(ours, function(TORCH, x, low), (x,))


def test_first_and_second_derivatives():
    inputs = leaves((3, 5), (4, 5), (4,))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, weight, gain: linear(x, weight, activation=capped, operands={"gain": gain}), inputs)


@pytest.mark.parametrize("shape", [(4,), (9, 4), (3, 1, 4), (3, 1, 1)], ids=str)
def test_rows_of_no_group_add_nothing_to_an_operands_gradient(shape):
    inputs = a, b, gain = leaves((9, 5), (3, 5, 4), shape)
    offsets, shifted = torch.tensor([2, 2, 7], dtype=torch.int32), jitgemm.epilogue(lambda y, gain: capped(y + 1, gain))
    ours = grouped_gemm(a, b, offsets=offsets, activation=shifted, operands={"gain": gain})
    assert_same_gradients(
        ours, grouped(a, b, offsets=offsets, activation=shifted.text, operands={"gain": gain}), inputs
    )


@pytest.mark.parametrize("shape", [(4, 1, 1), (2, 4, 3, 3), (2, 4, 1, 1), (3,), ()], ids=str)
def test_a_convolutions_operands_are_in_torchs_order(shape):
    inputs = x, weight, gain = leaves((2, 3, 5, 5), (8, 3, 3, 3), shape)
    last = [each.contiguous(memory_format=torch.channels_last) for each in (x, weight)]
    gated = jitgemm.epilogue(lambda gate, up, gain: capped(gate, gain) * up, interleaved=True)
    sums = torch.conv2d(x, weight)
    expected = 2 * torch.tanh(gain * sums[:, ::2] / 2) * sums[:, 1::2]
    assert_same_gradients(conv2d(*last, activation=gated, operands={"gain": gain}), expected, inputs)


def test_one_full_graph_serves_every_m():
    counter, (weight, gain) = CompileCounterWithBackend("aot_eager"), leaves((4, 5), (4,))

    def layer(x, c):
        return linear(x, weight, c=c, activation=capped, operands={"limit": 3, "gain": gain})

    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for m in (3, 7, 11):
        x, c = leaves((m, 5), (m, 4))
        assert_same_gradients(compiled(x, c), 3 * torch.tanh(gain * (x @ weight.T + c) / 3), (x, c, weight, gain))
    assert counter.frame_count == 1


def test_a_compiled_function_follows_a_changing_number():
    (x, weight), activation = leaves((3, 5), (4, 5)), jitgemm.epilogue(lambda y, gain: y * gain)
    compiled = torch.compile(
        lambda gain: linear(x, weight, activation=activation, operands={"gain": gain}),
        backend="aot_eager",
        fullgraph=True,
    )
    for gain in (1.5, 2.5, 3.5):
        assert_same_gradients(compiled(gain), x @ weight.T * gain, (x, weight))


def test_a_layer_keeps_its_epilogue_through_a_pickle():
    layer, (x,) = Linear(5, 4, activation=capped, dtype=torch.float64), leaves((3, 5))
    found = pickle.loads(pickle.dumps(layer))(x, operands={"gain": 2.0})
    torch.testing.assert_close(found, 2 * torch.tanh(x @ layer.weight.T + layer.bias))


@pytest.mark.parametrize("function", [torch.tanh, torch.nn.functional.silu, lambda y: torch.where(y > 0, y, 0)])
def test_a_torch_function_is_explained(function):
    with pytest.raises(jitgemm.ArgumentTypeError, match=r"test_torch_epilogues.py, line \d+: torch cannot take"):
        jitgemm.epilogue(lambda y: function(y))


def test_a_captured_tensor_is_explained():
    gain = torch.ones(3)
    for function in (lambda y: gain * y, lambda y: y * gain):
        with pytest.raises(jitgemm.ArgumentTypeError, match="pass it in operands"):
            jitgemm.epilogue(function)


def test_quantised_results_have_their_shapes_without_a_gpu():
    x, weight = (
        torch.empty(2, 3, 300, device="meta").bfloat16(),
        torch.empty(520, 300, device="meta").to(torch.float8_e4m3fn),
    )
    options = {
        "scale_b": torch.empty(5, 3, device="meta"),
        "scaling": "block",
        "quantize_a": True,
        "activation": "swiglu",
    }
    results = (*quantize(x, "block"), linear(x, weight, **options), *linear(x, weight, quantize_out=True, **options))
    fp8, fp32 = torch.float8_e4m3fn, torch.float32
    expected = [(300, fp8), (3, fp32), (260, torch.bfloat16), (260, fp8), (3, fp32)]
    assert [(each.shape, each.dtype) for each in results] == [((2, 3, n), dtype) for n, dtype in expected]

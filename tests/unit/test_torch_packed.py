"""The torch operators for packed weights, with plain torch in place of the launches."""

import gc
import weakref

import pytest

import jitgemm
from jitgemm.spec.packing import Packing
from tests import torch_reference as reference

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from jitgemm.integrations.torch import gemm, grouped_gemm, linear, packed  # noqa: E402


class Overflow:
    """Stands for the memory that a lossless weight points into."""


def pack(*shape, overflow=None):
    """Its storage holds its values as they are."""
    weight = object.__new__(jitgemm.PackedWeight)
    weight.packing, weight._overflow = Packing("int8", 128, shape), overflow
    weight.storage = torch.randint(-2, 3, shape, dtype=torch.int8).flatten().clone()
    weight.storage.jitgemm_overflow = overflow
    return weight


def values(weight):
    return weight.storage.view(weight.packing.shape).double()


def grouped(a, b, offsets, bias=None, activation=None, **_):
    ends = offsets.tolist()
    parts = [a[first:end] @ matrix for first, end, matrix in zip([0, *ends], ends, b, strict=False)]
    return reference.activate(torch.cat(parts) + (0 if bias is None else bias), activation)


@pytest.fixture(autouse=True)
def unpackings(monkeypatch):
    seen = []

    def unpacked(storage, packing, dtype, device, sm_count):
        seen.append((packing, dtype, sm_count))
        return storage.view(packing.shape).double()

    def stand_in(compute, transposes):
        @torch.no_grad()
        def call(a, b, **options):
            if not isinstance(b, torch.Tensor):
                b = values(b).mT if transposes else values(b)
            return compute(a, b, **options)

        return call

    monkeypatch.setattr(packed, "unpacked", unpacked)
    for name, compute in (("linear", reference.linear), ("gemm", reference.gemm), ("grouped_gemm", grouped)):
        monkeypatch.setattr(jitgemm, name, stand_in(compute, name != "linear"))
    torch.manual_seed(0)
    torch._dynamo.reset()
    return seen


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def assert_same_with_gradients(found, expected, inputs):
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, inputs, grad)] for y in (found, expected)))


@pytest.mark.parametrize("activation", [None, "relu", "swiglu"])
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_the_input_the_bias_and_c_get_gradients(wrap, activation):
    weight, options = pack(6, 5), {"alpha": 0.5, "beta": 2.0, "activation": activation}
    inputs = x, bias, c = leaves((2, 3, 5), (6,), (3, 6))
    found = wrap(lambda x, bias, c: linear(x, weight, bias, c=c, **options))(*inputs)
    assert_same_with_gradients(found, reference.linear(x, values(weight), bias, c=c, **options), inputs)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_gemm_and_grouped_gemm_take_the_weight_as_its_transpose(wrap):
    experts, offsets = pack(2, 6, 5), torch.tensor([2, 7], dtype=torch.int32)
    batch, rows = leaves((2, 3, 5), (7, 5))
    found = wrap(lambda a, x: (gemm(a, experts), grouped_gemm(x, experts, offsets=offsets, activation="silu")))
    expected = batch @ values(experts).mT, grouped(rows, values(experts).mT, offsets, activation="silu")
    assert_same_with_gradients(
        *(torch.cat([y.flatten() for y in ys]) for ys in (found(batch, rows), expected)), [batch, rows]
    )


def test_second_derivatives():
    weight = pack(4, 5)
    assert torch.autograd.gradgradcheck(lambda x: linear(x, weight, activation="gelu"), leaves((3, 5)), fast_mode=True)


def test_one_graph_serves_every_m_and_every_weight_of_a_shape():
    function = compiled(lambda x, weight: linear(x, weight))
    for m in (3, 9):
        weight, (x,) = pack(6, 5), leaves((m, 5))
        with torch.compiler.set_stance("default" if m == 3 else "fail_on_recompile"):
            found = function(x, weight)
        assert_same_with_gradients(found, x @ values(weight).T, [x])


def test_a_weight_is_unpacked_only_in_the_backward_pass_and_only_for_the_input(unpackings):
    weight, (x, bias) = pack(6, 5), leaves((3, 5), (6,))
    linear(x.detach(), weight, bias).sum().backward()
    y = compiled(lambda x: linear(x, weight), "aot_eager_decomp_partition")(x)
    assert not unpackings
    y.sum().backward()
    assert unpackings == [(weight.packing, "fp64", None)]


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_the_unpacking_keeps_to_the_calls_sm_count(wrap, unpackings):
    weight, (x,) = pack(6, 5), leaves((3, 5))
    wrap(lambda x: linear(x, weight, sm_count=7))(x).sum().backward()
    assert unpackings == [(weight.packing, "fp64", 7)]


def test_a_checkpointed_layer_compiles():
    weight, (x,) = pack(6, 5), leaves((3, 5))
    found = compiled(lambda x: checkpoint(lambda x: linear(x, weight).sin(), x, use_reentrant=False))(x)
    assert_same_with_gradients(found, (x @ values(weight).T).sin(), [x])


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_the_overflow_area_lives_as_long_as_the_backward_pass_needs_it(wrap):
    weight, (x,) = pack(6, 5, overflow=Overflow()), leaves((3, 5))
    overflow, y = weakref.ref(weight._overflow), wrap(lambda x, weight: linear(x, weight))(x, weight)
    del weight
    torch._dynamo.reset()
    gc.collect()
    assert overflow()
    y.sum().backward()
    del y
    gc.collect()
    assert not overflow()


def test_the_operator_keeps_torchs_rules():
    (x, bias, c), storage = leaves((3, 5), (6,), (3, 6)), pack(6, 5).storage
    arguments = (x, storage, bias, c, 0.5, 2.0, "int8", 128, [6, 5], None, "relu", None, None, False, False, False, "m")
    torch.library.opcheck(torch.ops.jitgemm.packed_linear.default, arguments)


def test_scales_and_another_librarys_memory_are_refused():
    weight, (x,) = pack(6, 5), leaves((3, 5))
    with pytest.raises(jitgemm.ArgumentTypeError, match="its own scales"):
        linear(x, weight, scale_b=torch.ones(1))
    weight.storage = weight.storage.numpy()
    with pytest.raises(jitgemm.ArgumentTypeError, match="not made from torch tensors"):
        linear(x, weight)

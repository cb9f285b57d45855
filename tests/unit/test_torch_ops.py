"""The torch operators on CPU tensors, with plain torch in place of the launch."""

import contextlib
import inspect
import subprocess
import sys
import types

import pytest

import jitgemm
from tests import torch_reference as reference

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from jitgemm.integrations.torch import Linear, gemm, linear  # noqa: E402

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu", *reference.GATES]


@pytest.fixture
def launches(monkeypatch):
    """Each call that reached jitgemm."""
    seen = []
    defaults = {name: each.default for name, each in inspect.signature(jitgemm.gemm).parameters.items()}

    def stand_in(compute):
        def call(*operands, **options):
            seen.append(types.SimpleNamespace(arrays=operands, **defaults | options))
            with torch.no_grad():
                return compute(*operands, **options)

        return call

    monkeypatch.setattr(jitgemm, "linear", stand_in(reference.linear))
    monkeypatch.setattr(jitgemm, "gemm", stand_in(reference.gemm))
    torch.manual_seed(0)
    return seen


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@contextlib.contextmanager
def gpu_autocast(dtype):
    """`torch.autocast("cuda")` switches itself off where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def test_importing_jitgemm_imports_no_torch():
    code = "import sys, jitgemm, jitgemm.integrations; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("leading", [(), (3,), (2, 3)], ids=str)
def test_linears_first_and_second_derivatives(launches, leading, activation):
    inputs = leaves((*leading, 5), (4, 5), (4,))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *x: linear(*x, activation=activation), inputs, fast_mode=True)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize(
    ("a", "b"), [((), ()), ((2,), ()), ((), (2,)), ((2,), (2,)), ((1,), (2,)), ((2,), (1,))], ids=str
)
def test_gemms_derivatives_in_each_broadcast_and_layout(launches, a, b, activation):
    def call(a, b, c, bias):
        return gemm(a, b if b.shape[-1] == 4 else b.mT, c, bias=bias, alpha=0.5, beta=-2, activation=activation)

    for stored in ((5, 4), (4, 5)):
        assert torch.autograd.gradcheck(call, leaves((*a, 3, 5), (*b, *stored), (3, 1), (4,)), fast_mode=True)


def test_no_rows_give_gradients_of_zero(launches):
    x, weight, bias = leaves((2, 0, 5), (4, 5), (4,))
    linear(x, weight, bias).sum().backward()
    assert (x.grad.shape, weight.grad.count_nonzero(), bias.grad.count_nonzero()) == (x.shape, 0, 0)


def test_the_backward_keeps_tokens_dynamic_and_the_cap_but_not_the_promise(launches):
    x, weight = leaves((2, 3, 5), (4, 5))
    linear(x, weight, sm_count=7, constant_b=True, batch_invariant=True).sum().backward()
    assert [(each.dynamic, each.sm_count, each.constant_b, each.batch_invariant) for each in launches] == [
        ("m", 7, True, True),
        ("m", 7, False, True),
        ("k", 7, False, False),
    ]
    assert [each.arrays[0].stride() for each in launches[1:]] == [(12, 4, 1), (1, 4)]  # sum's gradient was broadcast


def test_only_the_gradients_that_are_needed_are_computed(launches):
    (x,) = leaves((3, 5))
    linear(x, torch.randn(4, 5, dtype=x.dtype)).sum().backward()
    assert len(launches) == 2


def test_a_wider_result_gives_gradients_in_the_inputs_dtypes(launches):
    inputs = leaves((3, 8), (4, 8), (4,), dtype=torch.bfloat16)
    results = [call(*inputs, activation="gelu", out_dtype=torch.float32) for call in (linear, reference.linear)]
    assert results[0].dtype == torch.float32
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in results), rtol=0.03, atol=0.03)
    assert all(each.arrays[0].dtype == each.arrays[1].dtype for each in launches)


def test_the_registrations_pass_torchs_own_checks(launches):
    options = ("swiglu", torch.float32, 7, False, False, False, "m")
    torch.library.opcheck(
        torch.ops.jitgemm.linear.default, (*leaves((2, 3, 5), (4, 5), (4,)), None, None, None, *options)
    )
    operands = leaves((2, 3, 5), (5, 4), (4,), (3, 4))
    torch.library.opcheck(torch.ops.jitgemm.gemm.default, (*operands, 0.5, 2.0, "relu", *options[1:]))


def test_meta_tensors_get_the_results_shape_and_dtype():
    x, weight = (torch.empty(shape, device="meta", dtype=torch.int8) for shape in ((2, 3, 5), (4, 5)))
    assert (linear(x, weight).shape, linear(x, weight).dtype) == ((2, 3, 4), torch.int32)
    assert gemm(x[0], weight.T.expand(6, 5, 4), activation="swiglu", out_dtype=torch.half).shape == (6, 3, 2)
    with pytest.raises(RuntimeError, match="K = 5 but the second has K = 4"):
        linear(x, weight.T)


@pytest.mark.parametrize("training", [False, True])
def test_one_full_graph_serves_every_m_and_cap(launches, training):
    weight, bias = leaves((8, 5), (8,))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x, cap: linear(x, weight, bias, activation="swiglu", sm_count=cap),
        backend=counter,
        fullgraph=True,
        dynamic=True,
    )
    for m in (7, 2, 300):
        (x,) = leaves((m, 5))
        with torch.set_grad_enabled(training):
            result, expected = compiled(x, m + 2), reference.linear(x, weight, bias, activation="swiglu")
        torch.testing.assert_close(result, expected)
        if training:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight, bias)) for y in (result, expected)))
        assert launches[-1].sm_count == m + 2
    assert counter.frame_count == 1
    torch._dynamo.reset()


@pytest.mark.parametrize("training", [False, True])
def test_plain_eager_calls_skip_the_dispatcher(launches, training):
    x, weight = leaves((3, 5), (4, 5))
    for watched in (False, True):
        mode = torch.device("cpu") if watched else contextlib.nullcontext()
        with mode, torch.set_grad_enabled(training), torch.autograd.profiler.profile() as profile:
            assert linear(x, weight).requires_grad == training
        assert ("jitgemm::linear" in {event.name for event in profile.function_events}) == watched


@pytest.mark.filterwarnings("ignore:.*(torch.jit|performance drop)")
@torch.no_grad()
def test_whatever_watches_torch_sees_the_operator(launches):
    x, weight, seen = torch.randn(3, 5), torch.randn(4, 5), []

    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    class Functions(torch.overrides.TorchFunctionMode):
        __torch_function__ = Dispatches.__torch_dispatch__

    class Subclass(torch.Tensor):
        pass

    for mode in (Dispatches, Functions):
        with mode():
            linear(x, weight)
        assert torch.ops.jitgemm.linear.default in seen
        seen.clear()
    assert type(linear(x, weight.as_subclass(Subclass))) is Subclass
    assert "jitgemm.linear" in torch.fx.symbolic_trace(lambda a, b: linear(a, b)).code
    assert "jitgemm::linear" in str(torch.jit.trace(lambda a, b: linear(a, b), (x, weight)).graph)
    torch.testing.assert_close(torch.vmap(linear, (0, None))(x, weight), x @ weight.T)
    assert launches[-1].arrays[0].shape == (5,)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode_is_refused_rather_than_wrong(launches):
    x = torch.randn(3, 5)
    with pytest.raises(jitgemm.UnsupportedError, match="forward-mode"):
        torch.func.jvp(lambda a: linear(a, x), (x,), (x,))


@pytest.mark.parametrize("call", [linear, lambda a, b, **options: gemm(a, b.T, **options)], ids=["linear", "gemm"])
def test_autocast_casts_and_withdraws_the_promise_about_a_weight_that_it_copies(launches, call):
    x, weight = leaves((3, 8), (4, 8), dtype=torch.float32)
    with gpu_autocast(torch.bfloat16):
        result = call(x, weight, constant_b=True)
        call(x, weight.bfloat16(), constant_b=True)
        assert call(x.double(), weight.double()).dtype == torch.float64
    assert [each.constant_b for each in launches[:2]] == [False, True]
    result.sum().backward()
    assert (result.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_a_layer_compiles_whole_under_autocast(launches):
    layer, x = Linear(8, 4, constant_b=True), torch.randn(3, 8)
    with gpu_autocast(torch.bfloat16), torch.no_grad():
        assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
    assert [(each.arrays[1].dtype, each.constant_b) for each in launches] == [(torch.bfloat16, False)] * 2
    torch._dynamo.reset()


def test_fp32_follows_torchs_tf32_switch(launches):
    x = torch.randn(3, 5)
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        linear(x, x)
        gemm(x, x.T)
    assert [each.tf32 for each in launches] == [True, True, False, False]


def test_a_cpu_tensor_gets_jitgemms_own_error():
    for recording in (False, True):
        with torch.set_grad_enabled(recording), pytest.raises(jitgemm.ArgumentError, match="x is on the CPU"):
            linear(*leaves((3, 5), (4, 5)))

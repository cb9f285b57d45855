"""Calls that torch could silently lose or misread, on CPU tensors that pass for the fake driver's memory."""

import ast
from pathlib import Path

import pytest

import jitgemm

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import jitgemm.integrations.torch as integration  # noqa: E402

pytestmark = pytest.mark.usefixtures("host_tensors")


@pytest.fixture(params=["gemm", "plan"])
def square(request, host_tensors):
    """Has been called before, so that it takes the warm path."""
    plan = jitgemm.plan(jitgemm.Problem(8, 8, 8, "fp32", layout_b="row"))
    weight, out = torch.ones(8, 8), torch.empty(8, 8)

    def call(x):
        return jitgemm.gemm(x, weight) if request.param == "gemm" else plan(x, weight, out)

    for _ in range(2):
        call(torch.ones(8, 8))
    return call


def test_a_tangent_is_refused(square):
    with forward_ad.dual_level():
        assert (square(torch.ones(8, 8)) == 8).all()
        with pytest.raises(jitgemm.ArgumentError, match="has a tangent"):
            square(forward_ad.make_dual(torch.ones(8, 8), torch.ones(8, 8)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [lambda f, x: make_fx(f)(x), lambda f, x: make_fx(f, pre_dispatch=True)(x), torch.jit.trace],
    ids=["make_fx", "pre-dispatch", "jit"],
)
def test_a_trace_is_refused_and_the_integration_is_traced(square, trace):
    for _ in range(2):  # on the warm path, and after a call under another mode
        with pytest.raises(jitgemm.ArgumentError, match="tracing a graph"):
            trace(square, torch.ones(8, 8))
        with FlopCounterMode(display=False):
            assert (square(torch.ones(8, 8)) == 8).all()
    traced = trace(lambda x: integration.gemm(x, x), torch.ones(8, 8))
    assert (traced(torch.full((8, 8), 2.0)) == 32).all()


def test_a_tensor_is_checked_whichever_library_comes_first(gpu):
    x, saved = gpu.array(torch.ones(8, 8).numpy().copy()), torch.ones(8, 8)
    with pytest.raises(jitgemm.ArgumentTypeError, match="lazily negated"):
        jitgemm.gemm(x, saved._neg_view())
    with pytest.raises(jitgemm.ArgumentError, match="b requires grad"):
        jitgemm.gemm(x, torch.ones(8, 8, requires_grad=True))
    loss = (torch.ones(8, 8, requires_grad=True) * saved).sum()
    jitgemm.gemm(x, x, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_weight_with_two_readings_is_refused_unless_something_settles_it():
    torch.manual_seed(0)
    x, weight = torch.randint(-2, 3, (2, 6, 7, 3)).float(), torch.randint(-2, 3, (16, 3, 3, 3)).float()
    expected = torch.conv2d(x.permute(0, 3, 1, 2), weight).permute(0, 2, 3, 1)
    krsc, problem = weight.permute(0, 2, 3, 1).contiguous(), jitgemm.Problem.conv2d(x.shape, (16, 3, 3, 3), "fp32")
    for refused in (lambda: jitgemm.conv2d(x, weight), lambda: jitgemm.plan(problem)(x, weight, expected.contiguous())):
        with pytest.raises(jitgemm.ArgumentError, match="weight_layout='krsc' or weight_layout='kcrs'"):
            refused()
    assert jitgemm.conv2d(x, weight, weight_layout="kcrs").equal(expected)
    assert jitgemm.conv2d(x, weight.to(memory_format=torch.channels_last)).equal(expected)
    assert jitgemm.conv2d(x, krsc, weight_layout="KRSC").equal(expected)
    assert jitgemm.plan(problem, weight_layout="krsc")(x, krsc, torch.empty(expected.shape)).equal(expected)
    assert (jitgemm.conv2d(x.numpy(), weight.numpy(), weight_layout="kcrs") == expected.numpy()).all()
    with pytest.raises(jitgemm.UnsupportedError, match="channels last in memory"):
        jitgemm.conv2d(x, weight, weight_layout="kcrs", sm_count=4)


def test_code_that_dynamo_traces_has_no_union_in_isinstance_which_torch_2_9_cannot_trace():
    for path in Path(integration.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance":
                assert not isinstance(node.args[1], ast.BinOp), f"{path.name}, line {node.lineno}"


@pytest.mark.parametrize(("cap", "alike"), [(8, 8.0), (1, True)])
def test_a_warm_call_refuses_a_cap_that_only_equals_an_integer(cap, alike):
    x = torch.ones(8, 8)
    for _ in range(2):
        jitgemm.linear(x, x.clone(), sm_count=cap)
    with pytest.raises(jitgemm.ArgumentTypeError, match="sm_count must be an integer"):
        jitgemm.linear(x, x.clone(), sm_count=alike)

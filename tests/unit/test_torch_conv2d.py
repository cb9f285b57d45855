"""The torch convolution on CPU tensors, with plain torch in place of the launch."""

import pytest

import jitgemm
from tests import torch_reference as reference

torch = pytest.importorskip("torch")

from jitgemm.integrations.torch import conv2d  # noqa: E402


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    seen = []

    @torch.no_grad()
    def stand_in(x, weight, bias=None, *, stride, padding, dilation, activation=None, **options):
        seen.append((x, weight, options))
        return (
            expected(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, stride, padding, dilation, activation)
            .permute(0, 2, 3, 1)
            .contiguous()
        )

    monkeypatch.setattr(jitgemm, "conv2d", stand_in)
    torch.manual_seed(0)
    return seen


def expected(x, weight, bias, stride=1, padding=0, dilation=1, activation=None):
    sums = torch.nn.functional.conv2d(x, weight, bias, stride, padding, dilation)
    return reference.activate(sums.permute(0, 2, 3, 1), activation).permute(0, 3, 1, 2)


def operands(dtype=torch.float64):
    x, weight = (
        torch.randn(shape, dtype=dtype).to(memory_format=torch.channels_last) for shape in ((2, 3, 7, 6), (4, 3, 3, 3))
    )
    return [each.requires_grad_() for each in (x, weight, torch.randn(4, dtype=dtype))]


@pytest.mark.parametrize("activation", [None, "relu", "silu", "swiglu"])
def test_results_and_gradients_match_torch(activation):
    leaves, steps = operands(), ((2, 1), 1, (1, 2))
    found, wanted = (function(*leaves, *steps, activation=activation) for function in (conv2d, expected))
    torch.testing.assert_close(found, wanted)
    grad = torch.randn_like(wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, grad) for each in (found, wanted)))


def test_channels_last_goes_in_and_comes_out_with_no_copy(launches):
    x, weight, bias = operands()
    result = conv2d(x, weight, bias, padding="same").relu_()
    assert [each.data_ptr() for each in launches[0][:2]] == [x.data_ptr(), weight.data_ptr()]
    assert result.shape == (2, 4, 7, 6)
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_the_operator_is_well_formed_and_compiles():
    leaves = operands()
    torch.library.opcheck(
        torch.ops.jitgemm.conv2d, (*leaves, [2, 1], [1, 1], [1, 1], "relu", None, None, False, False, False, "m")
    )
    compiled = torch.compile(lambda *xs: conv2d(*xs, padding=1), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*leaves), expected(*leaves, padding=1))


@pytest.mark.parametrize("allowed", [False, True])
def test_fp32_follows_the_switch_of_cudnn(launches, allowed):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        conv2d(*operands(torch.float32))
    assert launches[0][2]["tf32"] is allowed


def test_what_is_not_supported_is_named():
    x, weight, _ = operands()
    for arguments, options, words in (
        ((x.contiguous(), weight), {}, "x is laid out as NCHW.*channels_last"),
        ((x, weight.contiguous()), {}, "weight is laid out as NCHW"),
        ((x, weight), {"groups": 3}, "grouped convolution"),
        ((x, weight), {"padding": "same", "stride": 2}, "needs a stride of 1"),
        ((x[0], weight), {}, "x must be"),
        ((x, weight[:, :2]), {}, r"x \[2, 3, 7, 6\] has 3 channels but weight \[4, 2, 3, 3\] has 2.*equal$"),
        ((x, weight[:3, :1]), {}, r"grouped convolution \(3 groups\)"),
    ):
        with pytest.raises(jitgemm.ArgumentError, match=words):
            conv2d(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"dilation": 4}, "add padding"), ({"dilation": (1, 3)}, "add padding"), ({"stride": 0}, "at least 1")],
)
def test_a_mistake_is_named_while_tracing_too(options, words):
    with pytest.raises(jitgemm.ArgumentError, match=words):
        conv2d(*(each.to("meta") for each in operands()), **options)


def test_torch_fx_traces_it():
    traced, (x, weight, _) = torch.fx.symbolic_trace(lambda x, weight: conv2d(x, weight, padding=1)), operands()
    torch.testing.assert_close(traced(x, weight), expected(x, weight, None, padding=1))


def test_one_graph_serves_tall_and_wide_images():
    graphs, weight = [], operands()[1].detach()
    compiled = torch.compile(
        lambda x: conv2d(x, weight),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for image in ((9, 12), (14, 8)):
        x = torch.randn(2, *image, 3, dtype=weight.dtype).permute(0, 3, 1, 2)
        torch.testing.assert_close(compiled(x), expected(x, weight, None))
    assert len(graphs) == 1

"""`convert` on RMSNorm modules: which ones run through torch's `rms_norm`, and when."""

import copy
import importlib
import pickle

import pytest

from tests.torch_models import model_of, tokens

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from jitgemm.integrations.torch import convert, coverage  # noqa: E402
from tests.unit.test_torch_ops import gpu_autocast  # noqa: E402

FORMS = ["llama.Llama", "qwen3_moe.Qwen3Moe", "llama4.Llama4Text", "gpt_oss.GptOss", "helium.Helium", "gemma3.Gemma3"]


def norm_class(name):
    family, prefix = name.split(".")
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), f"{prefix}RMSNorm")


Llama, Gemma = norm_class("llama.Llama"), norm_class("gemma3.Gemma3")


@pytest.fixture
def fused(monkeypatch):
    """Gains an entry for each call of `rms_norm`."""
    seen, rms_norm = [], torch.rms_norm
    monkeypatch.setattr(torch, "rms_norm", lambda *arguments: (seen.append(1), rms_norm(*arguments))[1])
    return seen


def pair(kind, device, dtype=torch.bfloat16, width=64):
    stock = kind(width, eps=1e-2).to(device, dtype).requires_grad_(False)
    stock.weight.normal_()
    return convert(copy.deepcopy(stock), warm=False), stock


def rows(device, dtype=torch.bfloat16, width=64):
    """Their squares sum exactly, in any order."""
    return torch.randint(-40, 41, (3, 5, width), device=device).to(dtype) / 8


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_form_keeps_its_roundings(device, fused, name, dtype):
    norm, stock = pair(norm_class(name), device, dtype, 512)
    for x in (rows(device, dtype, 512), rows(device, dtype, 1024)[..., 512:]):  # as a fused projection's result is
        found, expected = norm(x), stock(x)
        torch.testing.assert_close(found, expected, check_stride=True, rtol=4 * torch.finfo(dtype).eps, atol=1e-6)
        assert dtype is torch.float32 or (found != expected).float().mean() < 0.01  # another form changes a quarter
    assert len(fused) == 2


def in_a_residual(norm, x, upstream):
    h = x * 1
    h += norm(h)
    return torch.autograd.grad(h, (x, norm.weight), upstream)


def out_of_place(norm, x, upstream):
    return torch.autograd.grad(x + norm(x), (x, norm.weight), upstream)


def checkpointed(norm, x, upstream):
    return torch.autograd.grad(x + checkpoint(norm, x, use_reentrant=False), (x, norm.weight), upstream)


def second_order(norm, x, upstream):
    (first,) = torch.autograd.grad(norm(x), x, upstream, create_graph=True)
    return torch.autograd.grad(first, (x, norm.weight), upstream)


@pytest.mark.parametrize("name", ["llama.Llama", "gpt_oss.GptOss", "gemma3.Gemma3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("way", [in_a_residual, checkpointed, second_order])
def test_gradients_are_those_of_the_modules_own_code(device, fused, name, dtype, way):
    norm, stock = (each.requires_grad_() for each in pair(norm_class(name), device, dtype, 512))
    x, upstream = rows(device, dtype, 512).requires_grad_(), rows(device, dtype, 512)
    exact = (second_order if way is second_order else out_of_place)(stock.double(), x.double(), upstream.double())
    for found, expected in zip(way(norm, x, upstream), exact, strict=True):
        assert found.dtype is dtype
        assert (found - expected).norm() < (0.02 if dtype is torch.bfloat16 else 1e-5) * expected.norm()
    assert bool(fused) is (way is not checkpointed)


def unit(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Narrow(Llama):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon))


class AcrossRows(Llama):
    def forward(self, x):
        y = x.float()
        return self.weight * (y * torch.rsqrt(y.pow(2).mean(-2, keepdim=True) + self.variance_epsilon)).type_as(x)


class LeftWide(Llama):
    def forward(self, x):
        x = x.float()
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)).to(x.dtype)


class InPlace(Llama):
    def forward(self, x):
        y = x.float()
        y *= torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
        return self.weight * y.type_as(x)


class Branching(Gemma):
    bias = None

    def _norm(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return y if self.bias is not None else -y


class Handling(Gemma):
    def _norm(self, x):
        try:
            return x.neg()
        except:  # noqa: E722
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class Elsewhere(Gemma):
    def _norm(self, x):
        return unit(x, self.eps)


class Noisy(Gemma):
    def _norm(self, x):
        return torch.rand(()) * x


@pytest.mark.parametrize("kind", [Narrow, AcrossRows, LeftWide, InPlace, Branching, Handling, Elsewhere, Noisy])
def test_any_other_norm_is_left(kind):
    norm, state = kind(64), torch.get_rng_state()
    assert type(convert(norm, warm=False)) is kind
    assert torch.equal(torch.get_rng_state(), state)


def under_autocast(norm, x):
    with gpu_autocast(torch.bfloat16):
        return norm(x)


def with_tensor_eps(norm, x):
    norm.eps = torch.full((5, 1), 0.5)
    return norm(x)


def with_another_method(norm, x):
    norm._norm = torch.tanh
    return norm(x)


def parametrized(norm, x):
    return nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh())(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda norm, x: norm(x.float()),
        lambda norm, x: norm.float()(x),
        lambda norm, x: norm.double()(x.double()),
        lambda norm, x: norm(x.transpose(0, 1)),
        lambda norm, x: norm(x[..., :1]),
        lambda norm, x: norm(x[:0]),
        lambda norm, x: norm(x[0, 0, 0]),
        lambda norm, x: norm(x=x),
        lambda norm, x: norm(torch.nested.as_nested_tensor([x[0], x[1, :2]], layout=torch.jagged)).values(),
        lambda norm, x: torch.vmap(norm)(x),
        lambda norm, x: torch.fx.symbolic_trace(nn.Sequential(norm))(x),
        lambda norm, x: torch.compile(norm, backend="eager", fullgraph=True)(x),
        under_autocast,
        with_tensor_eps,
        with_another_method,
        parametrized,
    ],
)
def test_an_unusual_call_runs_the_modules_own_code(device, fused, call):
    (norm, stock), x = pair(Gemma, device), rows(device)
    assert_same(call(norm, x), call(stock, x))
    assert not fused


def test_the_cpu_runs_the_modules_own_code(fused):
    (norm, stock), x = pair(Llama, "cpu"), rows("cpu")
    assert_same(norm(x), stock(x))
    assert not fused


def test_an_older_torch_keeps_its_norms(monkeypatch):
    monkeypatch.setattr("jitgemm.integrations.torch.converting.norms._IS_FUSED", False)
    kind = type("Unseen", (Llama,), {})
    assert type(convert(kind(64), warm=False)) is kind


def test_later_changes_count(device, fused, monkeypatch):
    (norm, stock), x = pair(Gemma, device), rows(device)
    for each in (norm, stock):
        each.eps, each.weight = 3.0, nn.Parameter(x[0, 0], requires_grad=False)
    for each in (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        assert_same(each(x), stock(x))
    assert_same(norm.half()(x.half()), stock.half()(x.half()))
    for name in ("_norm", "forward"):
        monkeypatch.setattr(Gemma, name, lambda self, x: -x)
        assert_same(norm(x.half()), stock(x.half()))
    assert len(fused) == 4


@torch.no_grad()
def test_a_models_norms_follow_fuse_and_skip(device, fused):
    model = model_of("qwen3_moe", device)
    wrapped, own = model.model.norm, type(model.model.norm)
    for options, count in (({}, 5), ({"skip": "*.self_attn.*"}, 3), ({"skip": "*norm"}, 0), ({}, 5)):
        fused.clear()
        convert(model, warm=False, **options)(tokens(device))
        assert len(fused) == count
    assert not any("Norm" in row.kind for row in coverage(model).rows)
    wrapped.forward = wrapped.forward  # as accelerate's hooks do
    fused.clear()
    convert(model, warm=False, fuse=False)(tokens(device))
    assert not fused
    assert type(model.model.layers[0].input_layernorm) is own

"""`Linear` and `convert`, on CPU tensors that pass for the fake driver's memory."""

import copy
import pickle

import pytest

import jitgemm
from tests import torch_reference as reference
from tests.unit.caches import RELEASED

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from jitgemm.integrations.torch import Linear, convert  # noqa: E402
from tests.unit.test_torch_ops import gpu_autocast  # noqa: E402


def mlp(dtype=torch.float16):
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 24, bias=False)).to(dtype)


def kinds(model):
    return [type(each) for each in model.modules() if isinstance(each, nn.Linear)]


def test_a_layer_takes_torchs_state_dict_and_gives_its_results_and_gradients(cuda):
    stock, ours = nn.Linear(16, 8), Linear(16, 8, sm_count=3, activation="relu")
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 5, 16, requires_grad=True)
    results = stock(x).relu(), ours(input=x)
    torch.testing.assert_close(*results)
    grads = [
        torch.autograd.grad(y.sum(), (x, *each.parameters())) for y, each in zip(results, (stock, ours), strict=True)
    ]
    torch.testing.assert_close(*grads)
    assert 0 < max(launch.ctas for launch in cuda.launches) <= 3


def test_training_on_other_token_counts_needs_no_kernel_beyond_a_bounded_set(cuda):
    layer = Linear(16, 8, dtype=torch.float16)
    compiles = jitgemm.stats().compiles
    for tokens in range(2, 60):
        layer(torch.randn(tokens, 16, dtype=torch.float16, requires_grad=True)).sum().backward()
    assert jitgemm.stats().compiles - compiles < 20  # with K compiled in, the weight's gradient alone would take 58


def test_options_survive_pickling_and_copying():
    layer = Linear(16, 8, activation="silu", sm_count=7, batch_invariant=True)
    assert b"jitgemm.integrations.torch.layer" not in pickle.dumps(layer)
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert type(twin) is Linear
        assert torch.equal(twin.weight, layer.weight)
        assert repr(twin).endswith("bias=True, activation='silu', sm_count=7, batch_invariant=True)")


def test_a_layer_that_the_first_release_pickled_opens_with_its_options(cuda):
    layer = pickle.loads((RELEASED / "linear-v0.1.pickle").read_bytes())
    assert type(layer) is Linear
    assert (layer.activation, layer.sm_count, layer.constant_b, layer.batch_invariant) == ("relu", 7, True, True)
    with torch.no_grad():
        assert layer(torch.ones(1, 2)).tolist() == [[3.5, 0]]
    assert cuda.launches[-1].fields.constant_b


@pytest.mark.parametrize("options", [{"sm_count": 0}, {"activation": "tanh"}, {"constant_b": "yes"}], ids=str)
def test_a_bad_option_is_refused_when_the_layer_is_made(options):
    with pytest.raises(jitgemm.Error, match=next(iter(options))):
        Linear(4, 4, **options)


@pytest.mark.parametrize("options", [{}, {"sm_count": 5}, {"batch_invariant": True}, {"max_tokens": 300}], ids=str)
@torch.no_grad()
def test_a_converted_model_neither_compiles_nor_reads_the_disk(cuda, options):
    stock = mlp()
    model = convert(copy.deepcopy(stock), **options)
    before = jitgemm.stats()
    for shape in ((16,), (1, 16), (7, 16), (3, 100, 16)):
        x = torch.randn(shape, dtype=torch.float16)
        torch.testing.assert_close(model(x), stock(x), rtol=0.01, atol=0.01)
    assert jitgemm.stats() == before
    assert len(cuda.launches) >= 8
    assert not any(launch.fields.constant_b for launch in cuda.launches)


@pytest.mark.parametrize("view", [lambda w: w.T.contiguous().T, lambda w: torch.cat([w, w], 1)[:, 1:17]])
@torch.no_grad()
def test_the_kernels_fit_a_weight_that_is_transposed_or_a_misaligned_view(cuda, view):
    layer = nn.Linear(16, 24, dtype=torch.float16)
    layer.weight = nn.Parameter(view(layer.weight))
    convert(layer, max_tokens=4)
    jitgemm.freeze()
    x = torch.randn(4, 16, dtype=torch.float16)
    torch.testing.assert_close(layer(x), reference.linear(x, layer.weight, layer.bias))


@torch.no_grad()
def test_converting_under_autocast_warms_its_dtype(cuda):
    with gpu_autocast(torch.float16):
        model = convert(mlp(torch.float32), max_tokens=4)
        jitgemm.freeze()
        assert model(torch.randn(4, 16)).dtype == torch.float16


@torch.no_grad()
def test_the_promise_is_passed_on_once_the_weights_have_landed(cuda):
    convert(mlp(), constant_b=True, max_tokens=1)(torch.randn(1, 16, dtype=torch.float16))
    assert len(cuda.synchronized) == 1
    assert {launch.fields.constant_b for launch in cuda.launches} == {True}


def test_conversion_keeps_parameters_ties_hooks_and_names(cuda):
    model = nn.Sequential(nn.Embedding(24, 16), shared := nn.Linear(16, 16), shared, nn.Linear(16, 24))
    model[3].weight = model[0].weight
    parameters, names, calls = list(model.parameters()), list(model.state_dict()), []
    shared.register_forward_hook(lambda *_: calls.append(None))
    assert convert(model, warm=False) is model
    assert [id(each) for each in model.parameters()] == [id(each) for each in parameters]
    assert (list(model.state_dict()), kinds(model)) == (names, [Linear, Linear])
    model(torch.arange(4))
    assert len(calls) == 2


def test_layers_that_may_do_something_else_are_left(caplog):
    wrapped, pruned, labelled = (nn.Linear(4, 4) for _ in range(3))
    wrapped.forward, labelled.activation = torch.tanh, "relu"
    torch.nn.utils.spectral_norm(pruned)
    model = nn.ModuleList([wrapped, pruned, labelled, nn.MultiheadAttention(4, 1), nn.Linear(4, 4, dtype=torch.cfloat)])
    assert Linear not in kinds(convert(model))
    assert "no linear layer that jitgemm can convert" in caplog.text


def test_skip_takes_any_of_a_layers_names():
    model = nn.ModuleDict({"mlp": (inner := mlp()), "head": inner[2]})
    assert kinds(convert(model, skip="hea?", warm=False)) == [Linear, nn.Linear]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "0 is on cpu"), ({"skip": ["lm_head"]}, "names no linear layer"), ({"max_tokens": 0}, "at least 1")],
)
def test_a_refusal_changes_nothing(options, message):
    with pytest.raises(jitgemm.ArgumentError, match=message):
        convert(model := mlp(), **options)
    assert Linear not in kinds(model)


def test_a_frozen_cache_that_lacks_a_kernel_stops_the_conversion(cuda):
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError, match="jitgemm warm"):
        convert(model := mlp())
    assert Linear not in kinds(model)

"""A converted model under the less usual ways of running a backward pass."""

import contextlib
import functools

import pytest

from tests.torch_models import distance, tokens

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tests.unit.test_torch_models import pair  # noqa: E402

# Small layers train in torch, unless they are capped or packed.
OPTIONS = pytest.mark.parametrize("options", [{}, {"sm_count": 64}, {"pack": "lossless"}], ids=str)


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


WATCHERS = {
    "a dispatch mode": lambda model: FlopCounterMode(display=False),
    "a function mode": lambda model: Passing(),
    "a hook": lambda model: model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None),
}


def checkpointed_gradient(model, ids, forwards, backwards, trains):
    model.set_attn_implementation("eager")  # torch 2.11 cannot count the operations of grouped-query SDPA
    model.train().requires_grad_(trains).gradient_checkpointing_enable({"use_reentrant": False})
    x = model.get_input_embeddings()(ids).detach().requires_grad_()
    with forwards(model):
        loss = model(inputs_embeds=x, labels=ids, use_cache=False).loss
    with backwards(model):
        loss.backward()
    return x.grad


@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("trains", [False, True], ids=["frozen", "training"])
@OPTIONS
def test_checkpointing_when_only_one_pass_is_watched(device, options, trains, watcher):
    model, stock = pair("qwen2", device, **options)
    passes = WATCHERS[watcher], contextlib.nullcontext
    expected = checkpointed_gradient(stock, tokens(device), *passes, trains)
    for each in (passes, passes[::-1]):
        assert distance(checkpointed_gradient(model, tokens(device), *each, trains), expected) < 0.05


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
@OPTIONS
def test_batched_gradients(device, options, family):
    def gradients(model):
        x = model.get_input_embeddings()(tokens(device)).detach().requires_grad_()
        attention, logits = model.model.layers[0].self_attn, model(inputs_embeds=x).logits
        upstream = torch.randn(3, *logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
        wanted = [x, attention.v_proj.bias, *[attention.v_proj.weight] * ("pack" not in options)]
        backward = functools.partial(torch.autograd.grad, logits, wanted, retain_graph=True)
        return *backward(upstream, is_grads_batched=True), *torch.vmap(backward)(upstream)

    for found, expected in zip(*map(gradients, pair(family, device, **options)), strict=True):
        assert distance(found, expected) < 0.05

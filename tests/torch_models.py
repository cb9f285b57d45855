"""Small transformers models with random weights, and ways to compare a converted model with the stock one."""

import contextlib
import copy

import pytest

import jitgemm

TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 256, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}

# By model type: its config, and the last names of the layers that should be fused.
FAMILIES = {
    "llama": (TEXT | HEADS, "q_proj k_proj v_proj gate_proj up_proj"),
    "qwen2": (TEXT | HEADS, "q_proj k_proj v_proj gate_proj up_proj"),
    "gemma3_text": (TEXT | HEADS, "q_proj k_proj v_proj gate_proj up_proj"),
    "phi3": (TEXT | HEADS, "gate_up_proj"),
    "gpt2": ({"n_embd": 128, "n_layer": 1, "n_head": 4, "vocab_size": 256}, ""),
    "falcon": ({"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 256}, ""),
    "bert": (TEXT | {"num_attention_heads": 4, "is_decoder": True}, "query key value"),
    "qwen3_moe": (
        TEXT | HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        "q_proj k_proj v_proj",
    ),
    "gpt_oss": (TEXT | HEADS | ROUTED, "q_proj k_proj v_proj"),
    "llama4_text": (TEXT | HEADS | ROUTED | {"intermediate_size_mlp": 128}, "gate_proj up_proj"),
}


def model_of(family, device, **changes):
    """In bf16, with no bias that is zero."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0] | {"initializer_range": 0.1} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model.to(device, torch.bfloat16).eval()


def tokens(device, *shape):
    import torch

    return torch.randint(1, 256, shape or (2, 5), generator=torch.Generator().manual_seed(1)).to(device)


def distance(found, exact):
    return ((found.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_as_close_as_stock(model, stock, ids):
    exact = copy.deepcopy(stock).float()
    exact.set_experts_implementation("eager")
    found, theirs, exact = (each(ids).logits for each in (model, stock, exact))
    assert (found.shape, found.dtype) == (theirs.shape, theirs.dtype)
    assert distance(found, exact) < 1.5 * distance(theirs, exact) < 0.2


@contextlib.contextmanager
def calls():
    """Lists each call of jitgemm's own functions, as (name, the second operand's shape, the activation)."""
    seen = []

    def recording(name, function):
        def call(a, b, *others, **keywords):
            seen.append((name, tuple(b.shape if hasattr(b, "shape") else b.packing.shape), keywords.get("activation")))
            return function(a, b, *others, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("linear", "gemm", "moe", "conv2d"):
            patch.setattr(jitgemm, name, recording(name, getattr(jitgemm, name)))
        yield seen

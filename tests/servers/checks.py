"""What the tests of both servers compare a plugin's layers with."""

import re

import torch

from tests.servers.tiny_models import EXPERTS, HIDDEN, TOP_K

FORMATS = {"awq": "int4", "gptq-8": "int8", "w8a16-fp8": "e4m3", "modelopt-nvfp4": "nvfp4"}
FORMATS |= dict.fromkeys(("gptq", "gptq-act-order", "w4a16", "w4a16-asymmetric"), "int4")
FORMATS |= {"fp8-tensor": "FP8 by row", "fp8-row": "FP8 by row", "fp8-block": "FP8 by block"}


def outcomes(model):
    """By the last part of each layer's name."""
    rows = (re.fullmatch(r" +(\S+) +\d+ +(taken|left) +(.*)", line) for line in model.jitgemm_table.splitlines()[1:])
    return {row[1].rpartition(".")[2]: (row[2], row[3]) for row in rows}


def tokens(count=5, width=HIDDEN):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(0)).bfloat16()


def assert_near(result, exact, scheme="bf16"):
    tolerance = 0.08 if scheme.startswith("fp8") else 0.01  # whose activations have three bits
    assert result.shape == exact.shape
    assert (result.float().cpu() - exact).norm() < tolerance * exact.norm()


def part(tensor, tp, rank, axis=0):
    return tensor.chunk(tp, axis)[rank]


def mlp_of(x, exact, name, tp=1, rank=0):
    gate, up = (x @ part(exact[f"{name}.{each}_proj.weight"], tp, rank).T for each in ("gate", "up"))
    return (torch.nn.functional.silu(gate) * up) @ part(exact[f"{name}.down_proj.weight"], tp, rank, 1).T


def result_of(layer, x, device):
    """In the servers' own models, a layer also returns a bias."""
    return result[0] if isinstance(result := layer(x.to(device)), tuple) else result


def check_block(layer, exact, scheme, tp, rank, device="cpu"):
    x, name = tokens(), "model.layers.0"
    qkv = torch.cat([part(exact[f"{name}.self_attn.{each}_proj.weight"], tp, rank) for each in "qkv"])
    assert_near(result_of(layer.self_attn.qkv_proj, x, device), x.float() @ qkv.T, scheme)
    mine, o = part(x, tp, rank, 1), part(exact[f"{name}.self_attn.o_proj.weight"], tp, rank, 1)
    assert_near(result_of(layer.self_attn.o_proj, mine, device), mine.float() @ o.T, scheme)
    assert_near(result_of(layer.mlp, x, device), mlp_of(x.float(), exact, f"{name}.mlp", tp, rank), scheme)


def logits(exact, tp, rank):
    """Of `tokens()`."""
    return tokens().float() @ part(exact.get("lm_head.weight", exact["model.embed_tokens.weight"]), tp, rank).T


def routed(exact, tp, rank, held):
    """The weights and ids that route `tokens()`, and the result of the experts that are `held`."""
    x, (weights, ids) = tokens().float(), tokens(5, EXPERTS).float().softmax(-1).topk(TOP_K)
    shares = {expert: (weights * (ids == expert)).sum(-1, keepdim=True) for expert in held}
    name = "model.layers.0.mlp.experts"
    return weights, ids.int(), sum(each * mlp_of(x, exact, f"{name}.{at}", tp, rank) for at, each in shares.items())

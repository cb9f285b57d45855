"""`jitgemm.integrations.torch.moe` against plain torch. The tests share their shapes, and so their kernels."""

import importlib

import pytest

import jitgemm

H, WIDTH, E, TOP_K = 256, 128, 4, 2


@pytest.fixture
def moe(torch):
    torch.manual_seed(0)
    torch._dynamo.reset()
    return importlib.import_module("jitgemm.integrations.torch").moe


def layer(torch, tokens):
    """The last expert has no tokens. Some routes are absent, and their weights are NaN."""
    ids = torch.randint(0, E - 1, (tokens, TOP_K), device="cuda")
    ids[::5, 0], ids[1] = -1, E
    weights = (torch.rand(tokens, TOP_K, device="cuda") + 0.25).where((ids >= 0) & (ids < E), torch.nan)
    shapes = {"x": (tokens, H), "gate_up": (E, 2 * WIDTH, H), "down": (E, H, WIDTH)}
    arrays = {name: torch.randn(shape, device="cuda") for name, shape in shapes.items()}
    arrays = {name: (each if name == "x" else each / 16).bfloat16() for name, each in arrays.items()}
    return {name: each.requires_grad_() for name, each in (arrays | {"expert_weights": weights}).items()}, ids


def in_fp32(torch, x, gate_up, down, expert_weights, expert_ids):
    result = 0
    for expert in range(E):
        gate, up = (x.float() @ gate_up[expert].float().T).chunk(2, 1)
        weights = expert_weights.where(expert_ids == expert, 0).sum(1, keepdim=True)
        result = result + weights * ((torch.nn.functional.silu(gate) * up) @ down[expert].float().T)
    return result


def with_gradients(torch, y, leaves, grad):
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad.to(y.dtype)), strict=True))}


def assert_near(torch, found, expected, leaves):
    grad = torch.randn_like(found)
    found, expected = (with_gradients(torch, y, leaves, grad) for y in (found, expected))
    errors = {
        name: ((found[name].float() - y.float()).norm() / y.float().norm()).item() for name, y in expected.items()
    }
    assert all(error < 0.02 for error in errors.values()), errors


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_the_result_and_the_gradients_are_torchs(torch, moe, compiles):
    function = torch.compile(moe, backend="aot_eager", fullgraph=True) if compiles else moe
    leaves, ids = layer(torch, 50)
    assert_near(torch, function(**leaves, expert_ids=ids), in_fp32(torch, **leaves, expert_ids=ids), leaves)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_both_passes_repeat_their_bits_and_do_not_wait_for_the_gpu(torch, moe):
    leaves, ids = layer(torch, 50)
    grad = torch.randn_like(leaves["x"])
    first = with_gradients(torch, moe(**leaves, expert_ids=ids), leaves, grad)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = with_gradients(torch, moe(**leaves, expert_ids=ids), leaves, grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [name for name in first if not first[name].equal(second[name])] == []


def test_packed_weights_pass_gradients_to_the_input_and_the_router(torch, moe):
    leaves, ids = layer(torch, 50)
    packed = {name: jitgemm.pack(leaves.pop(name).detach(), "int4") for name in ("gate_up", "down")}
    plain = {name: each.unpack() for name, each in packed.items()}
    assert_near(
        torch, moe(**leaves, **packed, expert_ids=ids), in_fp32(torch, **leaves, **plain, expert_ids=ids), leaves
    )

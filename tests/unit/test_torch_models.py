"""`convert` on transformers' models: what it takes, what it fuses, and what still works afterwards."""

import copy
import functools
import importlib
import io
import weakref

import pytest

import jitgemm
from tests.torch_models import FAMILIES, assert_as_close_as_stock, calls, distance, model_of, tokens

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from jitgemm.integrations.torch import convert, coverage, served  # noqa: E402
from tests.unit.test_torch_ops import gpu_autocast  # noqa: E402

QKV, GATE_UP = ("linear", (256, 128), None), ("linear", (256, 128), "swiglu")


def pair(family, device, **options):
    stock = model_of(family, device)
    return convert(copy.deepcopy(stock), **{"warm": False} | options), stock


def noted(model, note):
    return {name.rpartition(".")[2] for row in coverage(model).rows if note in row.note for name in row.names}


def gradients(model, ids):
    model.zero_grad()
    model(ids, labels=ids).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    assert distance(*(torch.cat([each.flatten() for each in grads.values()]) for grads in (found, expected))) < 0.03


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("pack", [None, "lossless"])
@torch.no_grad()
def test_a_family_is_taken_whole_and_runs_on_the_preloaded_kernels(device, family, pack):
    model, stock = pair(family, device, pack=pack, warm=True, max_tokens=10, sm_count=64)
    assert coverage(model).share > 0.99
    assert noted(model, "fused") == set(FAMILIES[family][1].split())
    assert bool(noted(model, "lossless")) == bool(pack)
    jitgemm.freeze()
    with calls() as seen:
        assert_as_close_as_stock(model, stock, tokens(device))
    multiplied = sum(torch.Size(shape).numel() * (1.5 if name == "moe" else 1) for name, shape, _ in seen)
    assert multiplied == sum(row.parameters for row in coverage(model).rows if row.taken)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "gpt2"])
@torch.inference_mode()
def test_converting_again_replaces_the_options_and_keeps_the_packing(device, family):
    model, stock = pair(family, device, pack="lossless", sm_count=1)
    packed = noted(model, "lossless")
    convert(model, constant_b=True, batch_invariant=True, max_tokens=10)
    jitgemm.freeze()
    assert_as_close_as_stock(model, stock, tokens(device))
    assert noted(model, "lossless") == packed
    assert {each.sm_count for each in model.modules() if hasattr(each, "sm_count")} == {None}


@pytest.mark.parametrize("pack", [None, "lossless"])
def test_a_llama_layer_is_four_gemms_and_generates_the_same_text(device, pack):
    model, stock = pair("llama", device, pack=pack)
    with calls() as seen, torch.inference_mode():
        model(tokens(device))
    assert seen == [QKV, ("linear", (128, 128), None), GATE_UP, ("linear", (128, 128), None), QKV]  # and the head
    texts = [each.generate(tokens(device, 1, 5), max_new_tokens=3, do_sample=False) for each in (model, stock)]
    assert torch.equal(*texts)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "saved"])
def test_training_gives_stocks_gradients(device, monkeypatch, family, checkpointing):
    monkeypatch.setattr(served, "_HOST_BOUND", 0)
    model, stock = pair(family, device)
    for each in (model, stock) if checkpointing else ():
        each.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        each.model.train() if family != "gpt2" else setattr(each.transformer.h[0], "training", True)
    with calls() as seen:
        assert_same_gradients(gradients(model, tokens(device)), gradients(stock, tokens(device)))
    is_fused = family != "gpt2" and checkpointing != "saved"
    assert (("gemm", (256, 128), None) in seen[-3:]) == is_fused  # the input's gradient through Q, K and V


@pytest.mark.parametrize(("limit", "options", "gemms"), [(None, {}, 0), (0, {}, 6), (None, {"sm_count": 64}, 6)])
def test_a_small_layer_trains_on_our_kernels_only_if_capped(device, monkeypatch, limit, options, gemms):
    if limit is not None:
        monkeypatch.setattr(served, "_HOST_BOUND", limit)
    model, stock = (each.train() for each in pair("llama", device, **options))
    with calls() as seen:
        assert_same_gradients(gradients(model, tokens(device)), gradients(stock, tokens(device)))
    assert [name for name, *_ in seen] == ["linear"] * gemms + ["gemm"] * 2 * gemms


def test_experts_train_on_our_kernels_only_to_keep_a_promise(device):
    for options in ({}, {"batch_invariant": True}):
        model, stock = pair("qwen3_moe", device, **options)
        with calls() as seen:
            assert_same_gradients(gradients(model, tokens(device)), gradients(stock, tokens(device)))
        assert any(name == "moe" for name, *_ in seen) == bool(options)


def test_fused_layers_follow_an_optimizer_and_have_second_derivatives(device):
    model, stock = pair("qwen2", device)
    penalties = []
    for each in (model, stock):
        each.set_attn_implementation("eager")
        optimizer, ids = torch.optim.SGD(each.parameters(), 0.1), tokens(device)
        gradients(each, ids)
        optimizer.step()
        weight = each.model.layers[0].self_attn.k_proj.weight
        (first,) = torch.autograd.grad(each(ids, labels=ids).loss, weight, create_graph=True)
        penalties.append(torch.autograd.grad(first.square().sum(), weight)[0])
    assert distance(*penalties) < 0.1
    assert "k_proj" in noted(model, "fused")


def hooked(layer):
    layer.register_forward_hook(lambda layer, inputs, output: 2 * output)


def hooked_in_place(layer):
    layer.register_forward_pre_hook(lambda layer, inputs: inputs[0].mul_(2))


def replaced(layer):
    layer.weight = torch.nn.Parameter(2 * layer.weight)


def repointed(layer):
    layer.weight.data = 2 * layer.weight


def written(layer):
    layer.weight.data *= 2


def given_a_bias(layer):
    layer.bias = torch.nn.Parameter(torch.ones_like(layer.weight[:, 0]))


def parametrized(layer):
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Tanhshrink())


def baked(layer):
    parametrized(layer)
    torch.nn.utils.parametrize.remove_parametrizations(layer, "weight")


@pytest.mark.parametrize(
    "change", [hooked, hooked_in_place, replaced, repointed, written, given_a_bias, parametrized, baked]
)
@pytest.mark.parametrize("pack", [None, "lossless"])
@torch.no_grad()
def test_a_later_change_to_a_fused_layer_counts(device, change, pack):
    model, stock = pair("llama", device, pack=pack)
    for name in ("self_attn.k_proj" if change is not given_a_bias else "self_attn.v_proj", "mlp.up_proj"):
        before = stock(tokens(device)).logits
        for each in (model, stock):
            change(each.model.layers[0].get_submodule(name))
        after = stock(tokens(device)).logits
        assert distance(model(tokens(device)).logits, after) < 0.03 < 0.1 < distance(before, after)


@torch.no_grad()
def test_the_stack_is_freed_with_its_weights_and_made_again_by_a_move(device):
    model, stock = pair("llama", device)
    whole = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage().jitgemm_whole)
    assert whole() is not None
    model.half(), stock.half()
    assert whole() is None
    with calls() as seen:
        assert distance(model(tokens(device)).logits, stock(tokens(device)).logits) < 0.01
    assert GATE_UP in seen
    assert not noted(convert(model, fuse=False, warm=False), "fused")
    assert "up_proj" in noted(convert(model, warm=False), "fused")


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("pack", [None, "lossless"])
@torch.no_grad()
def test_saving_loading_and_copying_keep_every_bit(device, tmp_path, family, pack):
    model, stock = pair(family, device, pack=pack)
    from safetensors.torch import save_model  # which comes with transformers

    logits, file = model(tokens(device)).logits, io.BytesIO()
    model.save_pretrained(tmp_path)
    save_model(model, tmp_path / "other.bin")
    torch.save(model, file)
    unpickled, twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)
    for each in twin.parameters():
        each.zero_()
    assert not twin(tokens(device)).logits.any()
    twin.load_state_dict(model.state_dict())
    for each in (type(stock).from_pretrained(tmp_path, dtype=torch.bfloat16), unpickled, twin, model):
        torch.testing.assert_close(each.state_dict(), stock.state_dict(), rtol=0, atol=0, check_device=False)
    for each in (unpickled, twin):
        assert noted(each, "lossless") == noted(model, "lossless")
        assert torch.equal(convert(each, warm=False)(tokens(device)).logits, logits)


def test_packing_frees_the_plain_weights_one_by_one_but_keeps_a_tied_one(device, monkeypatch):
    model, pack, alive = model_of("llama", device, tie_word_embeddings=True), jitgemm.pack, []
    plain = [weakref.ref(each) for each in model.model.layers.parameters() if each.dim() == 2]

    def counting(*arguments, **keywords):
        alive.append(sum(each() is not None for each in plain))
        return pack(*arguments, **keywords)

    monkeypatch.setattr(jitgemm, "pack", counting)
    convert(model, pack="int4", group_size=32, warm=False)
    assert alive == [7, 6, 5, 4, 3, 2, 1]
    assert not any(each() is not None for each in plain)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lm_head" not in noted(model, "int4")
    assert (model.dtype, model.model.layers[0].mlp.up_proj.weight.shape) == (torch.bfloat16, (128, 128))


@torch.no_grad()
def test_a_packed_model_can_be_cast_and_cast_back(device):
    model, stock = pair("qwen2", device, pack="lossless")
    logits, weight = model(tokens(device)).logits, model.lm_head.weight
    assert model.to(device).lm_head.weight is weight
    torch.testing.assert_close(model.float().state_dict(), stock.float().state_dict(), rtol=0, atol=0)
    assert not noted(model, "lossless")
    assert torch.equal(model.bfloat16()(tokens(device)).logits, logits)
    assert noted(model, "lossless, fused") == set(FAMILIES["qwen2"][1].split())


@pytest.mark.parametrize("pack", [None, "lossless"])
def test_lora_trains_and_merges(device, pack):
    peft = pytest.importorskip("peft")
    models = []
    for each in pair("llama", device, pack=pack):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["v_proj", "up_proj", "down_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(each, config))
    assert_same_gradients(*(gradients(each, tokens(device)) for each in models))
    with torch.no_grad():
        assert distance(*(each(tokens(device)).logits for each in models)) < 0.03
        model, stock = (each.merge_and_unload() for each in models)
        torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0, check_device=False)
        with calls() as seen:
            assert_as_close_as_stock(model, stock, tokens(device))
    assert GATE_UP in seen


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("pack", [None, "lossless"])
@torch.no_grad()
def test_a_converted_model_compiles_whole(device, family, pack):
    model, stock = pair(family, device, pack=pack)
    with calls() as seen:
        found = torch.compile(model, backend="aot_eager", fullgraph=True)(tokens(device), use_cache=False).logits
    torch._dynamo.reset()
    assert distance(found, stock(tokens(device)).logits) < 0.03
    assert len(seen) == {"llama": 8, "qwen3_moe": 6}[family]


@pytest.mark.parametrize(("family", "pack"), [("llama", None), ("qwen3_moe", None), ("qwen3_moe", "lossless")])
def test_flops_are_counted_as_for_the_stock_model(device, family, pack):
    counts = []
    for model in pair(family, device, pack=pack):
        model.set_experts_implementation("eager")
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(family == "llama"):
            logits = model(tokens(device)).logits
            logits.requires_grad and logits.sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@torch.no_grad()
def test_autocast_casts_a_fused_models_weights(device):
    model = convert(model_of("llama", device).float(), warm=False)
    with gpu_autocast(torch.bfloat16):
        assert model.model.layers[0].mlp(torch.ones(3, 128, device=device)).dtype == torch.bfloat16


@pytest.mark.parametrize("pack", [None, "lossless"])
@torch.no_grad()
def test_a_frozen_cache_of_just_the_calls_that_a_fused_model_makes_serves(device, caplog, pack):
    stock, ids = model_of("llama", device), tokens(device, 1, 1)
    with calls() as seen:
        convert(copy.deepcopy(stock), pack=pack, warm=False)(ids)
    made = [jitgemm.Problem(1, *shape, "bf16", activation=activation, b_format=pack) for _, shape, activation in seen]
    jitgemm.preload(made, m="all", max_tokens=1)
    jitgemm.freeze()
    assert_as_close_as_stock(convert(copy.deepcopy(stock), pack=pack, max_tokens=1), stock, ids)
    assert "cannot run one by one" in caplog.text
    with pytest.raises(jitgemm.MissError):
        convert(stock, pack=pack, max_tokens=1, fuse=False)


@torch.no_grad()
def test_a_weight_does_not_move_away_from_its_aliases(device, caplog):
    model = model_of("qwen2", device)
    state = model.state_dict()
    convert(model, warm=False)
    assert "other tensors share their weights' memory" in caplog.text
    for each in state.values():
        each.fill_(3)
    assert all((each == 3).all() for each in model.parameters())
    state["itself"] = state  # garbage that only the collector frees
    del state, each
    assert noted(convert(model, warm=False), "fused") == set(FAMILIES["qwen2"][1].split())


def new_activation(module):
    module.act_fn = torch.nn.Tanh()


def hooked_activation(module):
    hooked(module.act_fn)


def new_setting(module):
    module.limit = 0.1


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        ("llama", "mlp", new_activation),
        ("llama", "mlp", None),
        ("qwen3_moe", "mlp.experts", new_activation),
        ("qwen3_moe", "mlp.experts", hooked_activation),
        ("qwen3_moe", "mlp.experts", None),
        ("llama4_text", "feed_forward.experts", new_activation),
        ("gpt_oss", "mlp.experts", new_setting),
    ],
)
@torch.no_grad()
def test_a_later_change_to_the_code_that_an_epilogue_stands_for_counts(device, monkeypatch, family, name, change):
    model, stock = pair(family, device)
    before = stock(tokens(device)).logits
    modules = [each.model.layers[0].get_submodule(name) for each in (model, stock)]
    for each in modules if change else ():
        change(each)
    if not change:
        monkeypatch.setattr(type(modules[1]), "forward", lambda self, x, *_: 5 * x)
    after = stock(tokens(device)).logits
    for _ in range(2):
        assert distance(model(tokens(device)).logits, after) < 0.03 < 0.1 < distance(before, after)
        convert(model, warm=False)


def with_a_class_over_it(module):
    module.__class__ = type("Sharded", (type(module),), {})  # as FSDP2 does


def with_a_wrapped_forward(module):
    module.forward = functools.partial(module.forward)  # as accelerate does


@pytest.mark.parametrize("wrap", [with_a_class_over_it, with_a_wrapped_forward])
@torch.no_grad()
def test_a_fused_module_that_was_wrapped_since_can_be_converted_again(device, wrap):
    model, stock = pair("llama", device)
    wrap(model.model.layers[0].mlp), wrap(model.model.layers[0].self_attn)
    assert_as_close_as_stock(convert(model, warm=False), stock, tokens(device))


@pytest.mark.parametrize("grad", [False, True])
def test_llama_4s_router_runs_once(device, grad):
    (model, _), seen = pair("llama4_text", device), []
    model.model.layers[0].feed_forward.router.register_forward_hook(lambda *_: seen.append(None))
    with torch.set_grad_enabled(grad):
        model(tokens(device))
    assert len(seen) == 1


def test_a_frozen_cache_for_the_linear_layers_alone_still_serves(device, caplog):
    stock = model_of("qwen3_moe", device)
    convert(copy.deepcopy(stock), fuse=False, skip="*.experts", max_tokens=10)
    jitgemm.freeze()
    model = convert(copy.deepcopy(stock), max_tokens=10)
    assert "the frozen cache lacks its kernels" in caplog.text
    with torch.no_grad():
        assert_as_close_as_stock(model, stock, tokens(device))


def test_the_gpu_tests_find_those_that_they_borrow():
    """Without torch that module skips as it is imported, so a renamed test would first show on a GPU."""
    importlib.import_module("tests.gpu.test_convert")

"""The plugin in the real vLLM: which layers it takes, and what they then compute."""

from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file, save_file

import jitgemm
from tests.servers import fake_gpu, tiny_models, vllm_models
from tests.servers.checks import (
    FORMATS,
    assert_near,
    check_block,
    logits,
    mlp_of,
    outcomes,
    part,
    result_of,
    routed,
    tokens,
)
from tests.servers.tiny_models import DENSE, EXPERTS, HIDDEN, SCHEMES, SPARSE, WIDTH
from tests.servers.vllm_models import DEVICE, HAS_GPU, load, load_again
from tests.unit.conftest import cuda, fake_compiler, gpu  # noqa: F401

HAS_ACT_ORDER = version("vllm").startswith("0.26")
EXPERT_SCHEMES = [each for each in SCHEMES if each not in ("gptq-act-order", "w8a16-fp8", "w4a16-asymmetric")]


@pytest.fixture(autouse=True)
def driver(request, monkeypatch):
    monkeypatch.setenv("JITGEMM_PLUGIN", "1")
    if fake := None if HAS_GPU else request.getfixturevalue("cuda"):
        fake_gpu.install(fake, monkeypatch)
    else:  # compiling every model's whole set would take many minutes
        monkeypatch.setattr("jitgemm.integrations.serving.takeover.load_all", lambda *_: [])
    with torch.no_grad():
        yield fake


def check_dense(model, exact, scheme="bf16", tp=1, rank=0):
    check_block(model.model.layers[0], exact, scheme, tp, rank, DEVICE)
    assert_near(model.lm_head.quant_method.apply(model.lm_head, tokens().to(DEVICE)), logits(exact, tp, rank))


def experts_of(model):
    return next(each for each in model.modules() if type(each).__name__.endswith("RoutedExperts"))


def check_experts(model, exact, scheme="bf16", tp=1, rank=0, held=range(EXPERTS)):
    x, (weights, ids, expected) = tokens(), routed(exact, tp, rank, held)
    layer = experts_of(model)
    padded = torch.nn.functional.pad(x, (0, layer.moe_config.hidden_dim - HIDDEN))
    result = layer.forward_modular(*(each.to(DEVICE) for each in (padded, weights, ids)))
    assert_near(result[:, :HIDDEN], expected, scheme)


@pytest.mark.parametrize("scheme", [each for each in SCHEMES if HAS_ACT_ORDER or each != "gptq-act-order"])
def test_a_dense_model_is_taken_whole_and_survives_a_reload(tmp_path, scheme):
    exact = tiny_models.write(tmp_path / "first", scheme)
    found = outcomes(model := load(tmp_path / "first"))
    format = FORMATS.get(scheme, scheme)
    assert found["qkv_proj"] == ("taken", f"1024x512 {format}")
    assert found["gate_up_proj"] == ("taken", f"512x512 {format}, with swiglu")
    assert found["lm_head"] == ("taken", "512x512 bf16")
    assert {state for state, _ in found.values()} == {"taken"}
    check_dense(model, exact, scheme)

    layer = model.model.layers[0].mlp.down_proj
    address = layer.jitgemm.weight.memory(layer).data_ptr()
    exact = tiny_models.write(tmp_path / "second", scheme, seed=1)
    load_again(model, tmp_path / "second")
    check_dense(model, exact, scheme)
    assert layer.jitgemm.weight.memory(layer).data_ptr() == address


@pytest.mark.parametrize("scheme", EXPERT_SCHEMES)
def test_experts_are_taken_and_survive_a_reload(tmp_path, scheme):
    exact = tiny_models.write(tmp_path / "first", scheme, SPARSE)
    state, detail = outcomes(model := load(tmp_path / "first"))["routed_experts"]
    assert (state, detail.partition(" ")[2]) == ("taken", f"{FORMATS.get(scheme, scheme)}, with swiglu")
    check_experts(model, exact, scheme)
    exact = tiny_models.write(tmp_path / "second", scheme, SPARSE, seed=1)
    load_again(model, tmp_path / "second")
    check_experts(model, exact, scheme)


@pytest.mark.parametrize("scheme", ["bf16", "awq", "gptq", "w4a16", "fp8-row", "fp8-block", "nvfp4"])
def test_each_layer_computes_its_ranks_part(tmp_path, scheme):
    exact = tiny_models.write(tmp_path / "dense", scheme)
    check_dense(load(tmp_path / "dense", tp=2, rank=1), exact, scheme, 2, 1)
    exact = tiny_models.write(tmp_path / "sparse", scheme, SPARSE)
    check_experts(load(tmp_path / "sparse", tp=2, rank=1), exact, scheme, 2, 1)


def test_expert_parallelism_computes_this_ranks_experts(tmp_path):
    exact = tiny_models.write(tmp_path, config=SPARSE)
    check_experts(load(tmp_path, tp=2, rank=1, enable_expert_parallel=True), exact, held=range(EXPERTS // 2, EXPERTS))


@pytest.mark.skipif(not HAS_ACT_ORDER, reason="this vLLM refuses act-order")
def test_a_shard_of_act_order_groups_is_left(tmp_path):
    tiny_models.write(tmp_path, "gptq-act-order")
    found = outcomes(load(tmp_path, tp=2))
    assert (found["qkv_proj"][0], found["o_proj"][0]) == ("taken", "left")


def test_weights_that_vllm_quantises_as_they_load(tmp_path):
    exact = tiny_models.write(tmp_path)
    model = load(tmp_path, quantization="fp8")
    assert outcomes(model)["qkv_proj"] == ("taken", "1024x512 FP8 by row")
    check_dense(model, exact, "fp8")


def test_a_reload_does_not_make_a_layer_ask_for_quantised_input(tmp_path, monkeypatch):
    tiny_models.write(tmp_path, "fp8-row")
    layer = (model := load(tmp_path)).model.layers[0].mlp.down_proj
    asking = lambda _, layer: vars(layer).update(input_quant_key=1, _input_quant_key=1)  # noqa: E731
    monkeypatch.setattr(type(layer.scheme.fp8_linear), "process_weights_after_loading", asking)
    load_again(model, tmp_path)
    assert not [name for name in vars(layer) if "quant_key" in name]


def test_a_weight_that_the_model_keeps_a_view_of_stays_plain(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
    tiny_models.write(tmp_path)

    def load_and_view(loader, model, *_):
        attention = model.model.layers[0].self_attn
        attention.keys = attention.qkv_proj.weight.data[HIDDEN:]

    monkeypatch.setattr("vllm.model_executor.model_loader.DummyModelLoader.load_weights", load_and_view)
    found = outcomes(load(tmp_path, load_format="dummy"))
    assert (found["qkv_proj"][1], found["o_proj"][1]) == ("1024x512 bf16", "512x512 lossless")


@pytest.mark.parametrize(("tp", "rank"), [(1, 0), (2, 1)])
def test_gpt_oss_experts_with_their_biases_and_their_clamp(tmp_path, tp, rank):
    exact = tiny_models.write_gpt_oss_experts(tmp_path)
    layer, x = experts_of(load(tmp_path, tp, rank)), 4 * tokens()
    weights, ids = tokens(5, EXPERTS).float().softmax(-1).topk(2)
    gate_up, bias, down = (
        part(exact[name], tp, rank, axis) for name, axis in (("gate_up", 1), ("gate_up_bias", 1), ("down", 2))
    )
    sums = torch.einsum("th,tknh->tkn", x.float(), gate_up[ids]) + bias[ids]
    gate, up = sums[..., ::2].clamp(max=7), sums[..., 1::2].clamp(-7, 7)
    results = torch.einsum("tki,tkhi->tkh", gate * (1.702 * gate).sigmoid() * (up + 1), down[ids])
    expected = (weights[..., None] * (results + exact["down_bias"][ids] * (rank == 0))).sum(1)
    padded = torch.nn.functional.pad(x, (0, layer.moe_config.hidden_dim - HIDDEN))
    assert_near(
        layer.forward_modular(*(each.to(DEVICE) for each in (padded, weights, ids.int())))[:, :HIDDEN], expected
    )


@pytest.mark.parametrize(("config", "check"), [(DENSE, check_dense), (SPARSE, check_experts)], ids=["dense", "experts"])
def test_lossless_packing_frees_the_plain_weights(tmp_path, monkeypatch, config, check):
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
    exact = tiny_models.write(tmp_path / "first", config=config)
    model = load(tmp_path / "first")
    check(model, exact)
    held = {name.split(".")[-2] for name, each in model.named_parameters() if each.dim() > 1}
    assert held <= {"embed_tokens", "gate"}
    with pytest.raises(jitgemm.UnsupportedError, match="never stored"):
        model.state_dict()
    with pytest.raises(jitgemm.UnsupportedError, match="reload_weights"):
        model.load_weights([(name := "model.layers.0.self_attn.o_proj.weight", exact[name].bfloat16())])
    exact = tiny_models.write(tmp_path / "second", config=config, seed=1)
    load_again(model, tmp_path / "second")
    check(model, exact)


def test_weights_that_a_trainer_patches_in_place_are_not_packed(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
    patched = {"weight_transfer_config": {"backend": "sparse_nccl"}}
    exact, name = tiny_models.write(tmp_path / "plain"), "model.layers.0.self_attn.o_proj.weight"
    model, indices = load(tmp_path / "plain", **patched), torch.arange(0, HIDDEN**2, 2)
    exact[name].view(-1)[indices] *= -1
    values = exact[name].view(-1)[indices].to(DEVICE, torch.bfloat16)
    model.get_parameter(name).data.view(-1).index_copy_(0, indices.to(DEVICE), values)
    check_dense(model, exact)

    tiny_models.write(tmp_path / "quantised", "w4a16", SPARSE)
    found = outcomes(load(tmp_path / "quantised", **patched))
    assert found["qkv_proj"] == found["routed_experts"] == ("left", "a trainer patches its weights in place")


@pytest.mark.parametrize("is_stored_twice", [False, True])
def test_a_tied_head_stays_plain(tmp_path, monkeypatch, is_stored_twice):
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
    exact = tiny_models.write(tmp_path, config=DENSE | {"tie_word_embeddings": True})
    if is_stored_twice:  # which vLLM may load apart, and tie afterwards
        tensors = load_file(path := tmp_path / "model.safetensors")
        save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    check_dense(model := load(tmp_path), exact)
    assert model.model.embed_tokens.weight.shape == (512, HIDDEN)


def test_only_the_first_rank_adds_a_bias_that_is_summed(tmp_path):
    exact = tiny_models.write(tmp_path, config=DENSE | {"attention_bias": True})
    for rank in range(2):
        layer = load(tmp_path, tp=2, rank=rank).model.layers[0].self_attn.o_proj
        assert bool(layer.jitgemm.problem.bias_dtype) == (rank == 0)
        result = result_of(layer, torch.zeros(1, HIDDEN // 2, dtype=torch.bfloat16, device=DEVICE), DEVICE)
        assert torch.equal(result[0].float().cpu(), exact["model.layers.0.self_attn.o_proj.bias"] * (rank == 0))


def test_lora_keeps_the_activation_apart_and_the_experts_with_vllm(tmp_path):
    tiny_models.write(tmp_path / "dense")
    model = load(tmp_path / "dense", enable_lora=True)
    assert result_of(model.model.layers[0].mlp.gate_up_proj, tokens(), DEVICE).shape == (5, 2 * WIDTH)
    tiny_models.write(tmp_path / "sparse", config=SPARSE)
    assert outcomes(load(tmp_path / "sparse", enable_lora=True))["routed_experts"][0] == "left"


@pytest.mark.parametrize(
    ("arguments", "reason"), [({"cpu_offload_gb": 1e-9}, "offloads"), ({"dtype": "float32"}, "activations are fp32")]
)
def test_layers_are_left_with_a_reason(tmp_path, arguments, reason):
    tiny_models.write(tmp_path)
    found = outcomes(model := load(tmp_path, **arguments))
    assert all(state == "left" and reason in detail for state, detail in found.values())
    assert not any(hasattr(each, "jitgemm") for each in model.modules())


def test_the_norm_adds_the_residual(tmp_path):
    exact = tiny_models.write(tmp_path)["model.norm.weight"]
    x, residual = tokens(10).chunk(2)
    norm = load(tmp_path).model.norm
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        normed, total = norm(x.to(DEVICE), residual.to(DEVICE))
    assert "jitgemm::served_norm" in {event.name for event in profile.events()}
    assert torch.equal(total.cpu(), x + residual)
    assert_near(normed, torch.nn.functional.rms_norm(x.float() + residual.float(), [HIDDEN], exact, 1e-6))


@pytest.mark.parametrize("scheme", ["awq", "fp8-row"])
def test_each_gemm_compiles_to_one_operator_for_every_m(tmp_path, scheme):
    exact, graphs = tiny_models.write(tmp_path, scheme), []
    layer = load(tmp_path).model.layers[0]

    def both(x):
        return layer.mlp(x), layer.self_attn.qkv_proj(x)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.inference_mode():
        for count in (5, 70):
            x = tokens(count)
            assert_near(compiled(x.to(DEVICE))[0], mlp_of(x.float(), exact, "model.layers.0.mlp"), scheme)
    (graph,) = graphs
    assert [str(node.target) for node in graph.graph.nodes].count("jitgemm.served_linear.default") == 3


def test_the_compile_cache_tells_settings_apart(tmp_path, monkeypatch):
    tiny_models.write(tmp_path)
    load(tmp_path)
    before = vllm_models.envs.compile_factors()
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
    assert vllm_models.envs.compile_factors() != before


@pytest.mark.skipif(HAS_GPU, reason="reads the fake driver's launches")
class TestLaunches:
    def launch(self, driver, layer):
        layer(tokens(300))
        return driver.launches[-1]

    def test_keep_to_the_sms_that_communication_leaves(self, tmp_path, driver):
        from jitgemm.integrations.vllm import plugin

        tiny_models.write(tmp_path)
        layer, server = load(tmp_path).model.layers[0].self_attn.qkv_proj, plugin.running()
        control = object.__new__(server.find(server.release.sm_control))
        vars(control).update(total_sms=132, comm_sms=129, compute_sms=3, set_comm_sms=int, set_compute_sms=int)
        with control:
            assert self.launch(driver, layer).ctas <= 3
        assert self.launch(driver, layer).ctas > 3

    def test_read_a_plain_weight_early_only_in_a_graph(self, tmp_path, driver, monkeypatch):
        tiny_models.write(tmp_path)
        layer = load(tmp_path).model.layers[0].self_attn.o_proj
        assert not self.launch(driver, layer).fields.constant_b
        monkeypatch.setattr(jitgemm.arrays.library.library_of(tokens()), "current_stream", lambda _: 7)
        driver.capturing.add(7)
        assert self.launch(driver, layer).fields.constant_b


def test_deterministic_mode_is_batch_invariant(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    tiny_models.write(tmp_path)
    mlp, seen, linear = load(tmp_path).model.layers[0].mlp, [], jitgemm.linear
    monkeypatch.setattr(
        jitgemm, "linear", lambda *arrays, **options: seen.append(options) or linear(*arrays, **options)
    )
    assert torch.equal(mlp(tokens(200).to(DEVICE))[:3], mlp(tokens(200)[:3].to(DEVICE)))
    assert [options["batch_invariant"] for options in seen] == [True] * 4

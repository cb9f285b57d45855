"""The plugin in the real SGLang: which layers it takes, and what they then compute."""

import contextlib
import json
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import jitgemm
from tests import checkpoints
from tests.conftest import forget
from tests.servers import fake_gpu, fake_sglang, tiny_models
from tests.servers.checks import FORMATS, assert_near, check_block, logits, mlp_of, outcomes, routed, tokens
from tests.servers.tiny_models import DENSE, EXPERTS, HIDDEN, SCHEMES, SPARSE, WIDTH
from tests.unit.conftest import cuda, fake_compiler, gpu  # noqa: F401

fake_sglang.install()

IS_NEWEST = version("sglang") != "0.5.17"
# SGLang itself refuses the others on an H100.
DENSE_SCHEMES = [each for each in SCHEMES if IS_NEWEST or each not in ("mxfp4", "nvfp4")]
EXPERT_SCHEMES = sorted({*DENSE_SCHEMES} - {"gptq-act-order", "w8a16-fp8", "w4a16-asymmetric", "mxfp4"})
# SGLang's Llama does not load the scales of FP8 blocks.
QWEN = DENSE | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
SHARDED = ("bf16", "awq", "w4a16", "fp8-tensor", "fp8-block", "modelopt-nvfp4")


@pytest.fixture
def cache_dir(tmp_path_factory, monkeypatch):
    """One for all these tests, which would otherwise spend half their time storing the same kernels."""
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "kernels"))
    forget()


@pytest.fixture(autouse=True)
def driver(cuda, monkeypatch):  # noqa: F811
    monkeypatch.setenv("JITGEMM_PLUGIN", "1")
    fake_gpu.install(cuda, monkeypatch)
    return cuda


@pytest.fixture
def start(tmp_path_factory):
    """Writes a checkpoint and loads it, in place of the last one. The runner's `exact` holds its values."""
    with contextlib.ExitStack() as stack:

        def start(scheme="bf16", config=DENSE, **arguments):
            stack.close()
            exact = tiny_models.write(folder := tmp_path_factory.mktemp("model"), scheme, config)
            runner = stack.enter_context(fake_sglang.model_runner(folder, **arguments))
            runner.exact = exact
            return runner

        yield start


def block(runner):
    return runner.model.model.layers[0]


def check_dense(runner, scheme="bf16", tp=1, rank=0):
    check_block(block(runner), runner.exact, scheme, tp, rank)
    result = runner.model.logits_processor._compute_lm_head(tokens(), runner.model.lm_head)
    assert_near(result, logits(runner.exact, tp, rank))


def check_experts(runner, scheme="bf16", tp=1, rank=0, held=range(EXPERTS), factor=1):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    weights, ids, expected = routed(runner.exact, tp, rank, held)
    result = block(runner).mlp.experts(tokens(), StandardTopKOutput(weights, ids, None))
    assert_near(result, factor * expected, scheme)


def on_ranks(whole, sharded):
    cases = [(scheme, 1, 0) for scheme in whole] + [(scheme, 2, 1) for scheme in sharded]
    return pytest.mark.parametrize(("scheme", "tp", "rank"), cases)


@on_ranks(DENSE_SCHEMES, [*SHARDED, "gptq"])
def test_a_dense_model_is_taken_whole(start, scheme, tp, rank):
    runner = start(scheme, QWEN if scheme == "fp8-block" else DENSE, tp_size=tp, rank=rank)
    found = outcomes(runner.model)
    format = FORMATS.get(scheme, scheme)
    assert found["qkv_proj"] == ("taken", f"{1024 // tp}x512 {format}")
    assert found["gate_up_proj"] == ("taken", f"{512 // tp}x512 {format}, with swiglu")
    assert found["lm_head"] == ("taken", f"{512 // tp}x512 bf16")
    assert {state for state, _ in found.values()} == {"taken"}
    check_dense(runner, scheme, tp, rank)


@on_ranks(EXPERT_SCHEMES, [*SHARDED, *["gptq"] * IS_NEWEST])  # whose scales 0.5.17 does not shard
def test_experts_are_taken(start, scheme, tp, rank):
    runner = start(scheme, SPARSE, tp_size=tp, rank=rank)
    assert outcomes(runner.model)["experts"] == (
        "taken",
        f"8x{512 // tp}x512 {FORMATS.get(scheme, scheme)}, with swiglu",
    )
    check_experts(runner, scheme, tp, rank)


@pytest.mark.parametrize("scheme", ["bf16", "awq"])
def test_expert_parallelism_computes_this_ranks_experts(start, scheme):
    check_experts(start(scheme, SPARSE, tp_size=2, ep_size=2, rank=1), scheme, held=range(EXPERTS // 2, EXPERTS))


def test_experts_apply_the_routed_scaling_factor(start):
    runner = start(config=SPARSE)
    block(runner).mlp.experts.moe_runner_config.routed_scaling_factor = 2.5
    check_experts(runner, factor=2.5)


def test_gpt_oss_has_biases_padding_and_interleaved_gates(tmp_path):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    hidden, tensors, exact = 320, {}, {}
    for name, shape in {"gate_up_proj": (2 * WIDTH, hidden), "down_proj": (hidden, WIDTH)}.items():
        case, bias = checkpoints.gpt_oss(f"{name}_", (EXPERTS, *shape)), tokens(EXPERTS, shape[0])
        parts = {part: torch.from_numpy(array) for part, array in case.tensors.items()} | {f"{name}_bias": bias}
        tensors |= {f"model.layers.0.mlp.experts.{part}": each for part, each in parts.items()}
        exact[name] = torch.from_numpy(case.expected).float(), bias.float()
    config = DENSE | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_size": hidden}
    config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 1, "swiglu_limit": 7.0, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": case.config}))
    save_file(tensors, tmp_path / "model.safetensors")

    x, ids = tokens(EXPERTS, hidden) / 16, torch.arange(EXPERTS, dtype=torch.int32)[:, None]
    y = (exact["gate_up_proj"][0] @ x.float()[..., None])[..., 0] + exact["gate_up_proj"][1]
    gate, up = y[:, ::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
    y = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    with fake_sglang.model_runner(tmp_path, moe_runner_backend="marlin") as runner:
        assert outcomes(runner.model)["experts"] == ("taken", "8x512x512 mxfp4, with its activation")
        result = block(runner).mlp.experts(x, StandardTopKOutput(torch.ones(EXPERTS, 1), ids, None))
    assert_near(result, (exact["down_proj"][0] @ y[..., None])[..., 0] + exact["down_proj"][1])


def test_weights_that_sglang_quantises_as_they_load(start, monkeypatch):
    def by_rows(weight, _):  # in place of SGLang's kernel
        scales = weight.float().abs().amax(1, keepdim=True) / 448
        return (weight / scales).to(torch.float8_e4m3fn), scales

    monkeypatch.setattr("sglang.srt.layers.quantization.fp8.per_token_group_quant_fp8", by_rows)
    runner = start(quantization="fp8")
    assert outcomes(runner.model)["qkv_proj"] == ("taken", "1024x512 FP8 by row")
    check_dense(runner, "fp8")


def test_input_that_is_quantised_already_goes_to_sglangs_gemm_and_is_activated(start, monkeypatch):
    layer, (gate, up) = block(start("fp8-tensor")).mlp.gate_up_proj, tokens(10, WIDTH).chunk(2)
    monkeypatch.setattr("sglang.srt.layers.quantization.fp8.Fp8LinearMethod.apply", lambda *_: torch.cat((gate, up), 1))
    result = layer((tokens().to(torch.float8_e4m3fn), torch.ones(1)))[0]
    assert torch.equal(result, torch.nn.functional.silu(gate) * up)


@pytest.mark.skipif(not IS_NEWEST, reason="its norms do not quantise")
def test_no_norm_quantises_for_a_taken_layer(start):
    from sglang.srt.layers import layernorm

    layer = block(start("fp8-tensor")).self_attn.qkv_proj
    layer.input_scale, layer.quant_method.quant_config.activation_scheme = torch.nn.Parameter(torch.ones(1)), "static"
    assert layernorm._fp8_static_input_scale.__wrapped__(layer) is layer.input_scale
    assert layernorm._fp8_static_input_scale(layer) is None


def test_layers_are_taken_while_sglang_logs_its_kernels_calls(start, monkeypatch):
    def watch(method, name, **_):
        setattr(method, name, getattr(method, name))

    monkeypatch.setattr("sglang.srt.layers.linear.wrap_method_with_debug_kernel_once", watch)
    check_dense(start())


@pytest.mark.skipif(not IS_NEWEST, reason="it makes no such copies")
def test_a_copy_that_borrows_a_taken_layers_method_runs_in_sglang(start, monkeypatch):
    from sglang.srt.model_executor.model_runner import _gather_block_fp8_linear

    layer = block(start("fp8-block", QWEN)).self_attn.o_proj
    copy = _gather_block_fp8_linear(layer, SimpleNamespace(all_gather=lambda each, dim: torch.cat((each, each), dim)))
    monkeypatch.setattr("sglang.srt.layers.quantization.fp8.Fp8LinearMethod.apply", lambda _, given, *__: given.weight)
    assert copy.quant_method.apply(copy, tokens()).shape == (2 * HIDDEN, HIDDEN)


def test_a_vision_encoder_is_left(tmp_path):
    text = {name: each for name, each in DENSE.items() if name not in ("architectures", "model_type")}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}, "rope_theta": 1e6}
    vision = {
        "depth": 1,
        "hidden_size": 128,
        "num_heads": 2,
        "out_hidden_size": HIDDEN,
        "deepstack_visual_indexes": [0],
    }
    config = {"architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl", "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text, "vision_config": vision}))
    with fake_sglang.model_runner(tmp_path, load_format="dummy") as runner:
        found = outcomes(runner.model)
    assert found["linear_fc1"] == ("left", "it is outside the language model")
    assert found["o_proj"][0] == found["lm_head"][0] == "taken"


def test_only_the_first_rank_adds_a_bias_that_is_summed(start):
    for rank in range(2):
        runner = start(config=DENSE | {"attention_bias": True}, tp_size=2, rank=rank)
        layer, bias = block(runner).self_attn.o_proj, runner.exact["model.layers.0.self_attn.o_proj.bias"]
        assert bool(layer.jitgemm.problem.bias_dtype) == (rank == 0)
        assert torch.equal(layer(torch.zeros(1, HIDDEN // 2).bfloat16())[0][0].float(), bias * (rank == 0))


class TestWhatIsLeft:
    @pytest.fixture
    def processed(self, monkeypatch):
        """The layers that SGLang goes on to repack for Marlin, which takes a GPU."""
        seen = []
        for method in ("awq.awq.AWQLinearMethod", "gptq.gptq.GPTQMarlinLinearMethod"):
            path = f"sglang.srt.layers.quantization.{method}.process_weights_after_loading"
            monkeypatch.setattr(path, lambda _, layer: seen.append(layer))
        return seen

    def test_every_layer_in_fp32(self, start):
        model = start(dtype="float32").model
        assert {*outcomes(model).values()} == {("left", "its activations are fp32")}
        assert not any(hasattr(each, "jitgemm") for each in model.modules())

    def test_every_layer_whose_bits_must_match_a_trainers(self, start):
        runner = start(rl_on_policy_target="fsdp")
        assert {*outcomes(runner.model).values()} == {("left", "SGLang's rl_on_policy_target is fsdp")}

    def test_a_shard_of_act_order_groups(self, start, processed):
        runner = start("gptq-act-order", tp_size=2)
        found, layer = outcomes(runner.model), block(runner)
        assert (found["qkv_proj"][0], found["o_proj"][0]) == ("taken", "left")
        assert processed == [layer.self_attn.o_proj, layer.mlp.down_proj]

    def test_weights_that_sleep_would_discard_are_not_packed(self, start, processed, monkeypatch):
        from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

        monkeypatch.setattr(
            TorchMemorySaverAdapter, "create", lambda enable, real=TorchMemorySaverAdapter.create: real(False)
        )
        monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
        found = outcomes(start("awq", enable_memory_saver=True).model)
        assert found["qkv_proj"] == ("left", "SGLang's enable_memory_saver is True")
        assert found["lm_head"] == ("taken", "512x512 bf16")
        assert len(processed) == 4

    def test_a_layer_that_the_model_merges_into_another_as_it_loads(self, start, monkeypatch):
        from sglang.srt.models.llama import LlamaForCausalLM

        def load_and_merge(model, weights, load=LlamaForCausalLM.load_weights):  # as MiniMax-M3 does
            load(model, weights)
            model.model.layers[0].self_attn.qkv_proj.quant_method = None

        monkeypatch.setattr(LlamaForCausalLM, "load_weights", load_and_merge)
        found = outcomes(start().model)
        assert found["qkv_proj"] == ("left", "the model has merged it into a layer of its own")
        assert found["o_proj"][0] == "taken"

    def test_an_fp32_head(self, start):
        runner = start(enable_fp32_lm_head=True)
        assert outcomes(runner.model)["lm_head"] == ("left", "SGLang computes the logits in fp32")

    def test_under_lora_the_activation_and_the_experts(self, start, monkeypatch):
        monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
        lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["gate_up_proj", "qkv_proj"]}
        runner = start(**lora)
        assert block(runner).mlp.gate_up_proj.base_layer.jitgemm.problem.activation is None
        activation = block(runner).mlp.act_fn
        activation.forward = activation.forward_native
        check_dense(runner)
        assert outcomes(start(config=SPARSE, **lora).model)["experts"] == ("left", "SGLang's enable_lora is True")


class TestUpdates:
    @pytest.fixture(params=["", "lossless"])
    def packing(self, request, monkeypatch):
        monkeypatch.setenv("JITGEMM_PLUGIN_PACK", request.param)

    def addresses(self, runner):
        layers = [each for each in runner.model.modules() if hasattr(each, "jitgemm")]
        return [weight.memory(layer).data_ptr() for layer in layers for weight in layer.jitgemm.weights]

    def from_disk(self, runner, folder, scheme, config):
        before, runner.exact = self.addresses(runner), tiny_models.write(folder, scheme, config, seed=1)
        assert runner.weight_updater.update_weights_from_disk(str(folder), "auto")[0]
        assert self.addresses(runner) == before

    @pytest.mark.parametrize(("config", "check"), [(DENSE, check_dense), (SPARSE, check_experts)])
    def test_from_disk(self, start, tmp_path, packing, config, check):
        self.from_disk(runner := start(config=config), tmp_path / "second", "bf16", config)
        check(runner)

    def test_of_fp8_blocks_from_disk(self, start, tmp_path):
        self.from_disk(runner := start("fp8-block", SPARSE), tmp_path / "second", "fp8-block", SPARSE)
        check_experts(runner, "fp8")

    def test_of_experts_with_a_scale_for_each_projection(self, start):
        runner = start("fp8-tensor", SPARSE)
        name = "model.layers.0.mlp.experts.{}.up_proj.weight"
        scales = 3 * block(runner).mlp.experts.w13_weight_scale[:, 1]
        assert runner.weight_updater.update_weights_from_tensor(
            [(f"{name.format(at)}_scale", scales[at]) for at in range(EXPERTS)]
        )[0]
        check_experts(runner, "fp8", factor=3)

    @pytest.mark.parametrize(
        ("config", "check", "names"),
        [
            (DENSE, check_dense, ["self_attn.k_proj", "mlp.up_proj", "self_attn.q_proj"]),
            (SPARSE, check_experts, [f"mlp.experts.{at}.down_proj" for at in range(0, EXPERTS, 2)]),
        ],
    )
    def test_of_a_few_tensors_keep_the_rest(self, start, packing, config, check, names):
        runner = start(config=config, tp_size=2, rank=1)
        changed = {name: -runner.exact[name] for name in (f"model.layers.0.{each}.weight" for each in names)}
        runner.exact |= changed
        assert runner.weight_updater.update_weights_from_tensor(
            [(name, each.bfloat16()) for name, each in changed.items()]
        )[0]
        check(runner, "bf16", 2, 1)

    def test_that_bypass_sglangs_updater(self, start, packing):
        runner, name = start(), "lm_head.weight"
        runner.exact[name] *= -1
        runner.model.load_weights([(name, runner.exact[name].bfloat16())])
        check_dense(runner)

    @pytest.mark.skipif(not IS_NEWEST, reason="it has no sessions")
    @pytest.mark.parametrize("scheme", ["bf16", "w4a16"])
    def test_sessions_leave_the_weights_as_they_are(self, start, packing, scheme):
        runner = start(scheme, SPARSE)
        runner.weight_updater.begin_weight_update()
        assert runner.weight_updater.end_weight_update(run_post_load=True) is None
        check_experts(runner)

    def test_of_packed_codes_are_refused_before_any_write(self, start, tmp_path):
        runner = start("awq")
        tiny_models.write(tmp_path / "second", "awq", seed=1)
        succeeded, message = runner.weight_updater.update_weights_from_disk(str(tmp_path / "second"), "auto")
        assert not succeeded
        assert "without JITGEMM_PLUGIN" in message
        check_dense(runner)


class TestLosslessPacking:
    @pytest.fixture(autouse=True)
    def _lossless(self, monkeypatch):
        monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")

    @pytest.mark.parametrize("config", [DENSE, SPARSE], ids=["dense", "experts"])
    def test_frees_the_plain_weights_and_never_gives_them_out(self, start, config):
        runner = start(config=config)
        assert {name.split(".")[-2] for name, each in runner.model.named_parameters() if each.dim() > 1} <= {
            "embed_tokens",
            "gate",
        }
        with pytest.raises(jitgemm.UnsupportedError, match="never stored"):
            runner.model.state_dict()
        succeeded, message = runner.weight_exporter.send_weights_to_remote_instance("127.0.0.1", "0", "absent")
        assert (succeeded, "has packed" in message) == (False, True)

    def test_keeps_a_tied_head_plain(self, start):
        check_dense(runner := start(config=DENSE | {"tie_word_embeddings": True}))
        assert runner.model.model.embed_tokens.weight.shape == (512, HIDDEN)

    def test_writes_into_a_callers_tensor(self, start):
        layer, result = block(start()).self_attn.o_proj, torch.zeros(5, HIDDEN).bfloat16()
        layer(tokens(), output_tensor=result)
        assert torch.equal(result, layer(tokens())[0])


def test_an_mlp_compiles_to_two_operators(start, monkeypatch):
    runner, graphs = start("awq"), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or Dynamo saves its random state
    mlp = torch.compile(
        block(runner).mlp, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for count in (5, 70):
        assert_near(mlp(tokens(count)), mlp_of(tokens(count).float(), runner.exact, "model.layers.0.mlp"))
    (graph,) = graphs
    assert [str(node.target) for node in graph.graph.nodes].count("jitgemm.served_linear.default") == 2


def test_the_compile_cache_tells_settings_apart(start, monkeypatch):
    from sglang.srt.compilation.backend import CompilerManager

    start()
    manager = SimpleNamespace(compiler=SimpleNamespace(compute_hash=lambda: "stock"))
    before = CompilerManager.compute_hash(manager)
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
    assert len({"stock", before, CompilerManager.compute_hash(manager)}) == 3


def test_launches_keep_to_the_sms_that_communication_leaves(start, driver, monkeypatch):
    from sglang.srt.layers import deep_gemm_wrapper

    def ctas():
        layer(tokens(300))
        return driver.launches[-1].ctas

    layer = block(start()).self_attn.qkv_proj
    monkeypatch.setattr("deep_gemm.get_num_sms", lambda: 132)
    with deep_gemm_wrapper.configure_deep_gemm_num_sms(3), deep_gemm_wrapper.configure_deep_gemm_num_sms(None):
        assert ctas() <= 3
    assert ctas() > 3


def test_deterministic_mode_is_batch_invariant(start, monkeypatch):
    monkeypatch.setattr("sglang.srt.batch_invariant_ops.enable_batch_invariant_mode", lambda: None)
    mlp, seen, linear = block(start(enable_deterministic_inference=True)).mlp, [], jitgemm.linear
    monkeypatch.setattr(
        jitgemm, "linear", lambda *arrays, **options: seen.append(options) or linear(*arrays, **options)
    )
    mlp(tokens())
    assert [options["batch_invariant"] for options in seen] == [True] * 2


class TestTheSwitch:
    @pytest.fixture
    def load_plugins(self, start, monkeypatch):
        """As a new process would."""
        from sglang.srt import plugins

        from jitgemm.integrations.sglang import plugin

        start()
        monkeypatch.setattr(plugin, "install", plugin.install.__wrapped__)
        monkeypatch.setattr(plugins, "_plugins_loaded", False)
        return plugins.load_plugins

    def test_stops_the_server_if_a_hook_is_missing_and_changes_nothing(self, load_plugins, monkeypatch):
        from sglang.srt.model_loader import loader

        before = loader._initialize_model
        monkeypatch.delattr("sglang.srt.compilation.backend.CompilerManager.compute_hash")
        with pytest.raises(SystemExit, match=r"supports SGLang 0\.5\.17 and 1\.0\.1.* lacks .*compute_hash"):
            load_plugins()
        assert loader._initialize_model is before

    def test_stops_another_release(self, load_plugins, monkeypatch):
        monkeypatch.setattr("sglang.__version__", "1.0.10")
        with pytest.raises(SystemExit, match=r"but this is '1\.0\.10'"):
            load_plugins()

    @pytest.mark.parametrize("variable", ["JITGEMM_PLUGIN", "JITGEMM_PLUGIN_PACK"])
    def test_stops_at_a_mistyped_value(self, load_plugins, monkeypatch, variable):
        monkeypatch.setenv(variable, "losless")
        with pytest.raises(SystemExit, match=variable):
            load_plugins()

    def test_off_it_imports_nothing(self, monkeypatch):
        monkeypatch.delenv("JITGEMM_PLUGIN")
        code = """
import sys
from importlib.metadata import entry_points
entry_points(group="sglang.srt.plugins")["jitgemm"].load()()
assert not [name for name in sys.modules if name.startswith(("torch", "sglang", "jitgemm.integrations.s"))]
"""
        subprocess.run([sys.executable, "-c", code], check=True)

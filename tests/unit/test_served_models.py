"""`warm --for vllm` and `--for sglang`. tests/servers holds them to the real servers."""

import json
import shlex

import pytest

import jitgemm
from jitgemm import Problem
from jitgemm.cli import main
from jitgemm.spec.target import CARDS
from jitgemm.workloads import served
from jitgemm.workloads.sources import requests_from
from jitgemm.workloads.warming import builds_to_warm
from tests.conftest import forget
from tests.processes import result, start
from tests.unit import fake_packing
from tests.unit.commands import calls_in
from tests.unit.models import LLAMA, MODELS

SMALL = LLAMA | {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"vocab_size": 1000, "num_hidden_layers": 2}
QWEN = MODELS["qwen3-30b-a3b"]["config"]
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
ROW = {"b_dtype": "e4m3", "scaling": "row", "quantize_a": True}


def problems(config, for_="vllm", tp=1, ep=1, lora=False, **fields):
    """By the name of each layer."""
    found = {}
    for each in requests_from(config, fields, tp=tp, ep=ep, for_=for_, lora=lora, target=lambda: CARDS["h100"]):
        for name in each.name.split("; "):
            found.setdefault(name.split(" (")[0], []).append(each.problem)
    return found


def formats(config, **settings):
    return {name: [each.b_format for each in found] for name, found in problems(config, **settings).items()}


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_llama_is_five_weights(cache_dir, server):
    calls = calls_in("llama-3-8b", "--for", server, "--tp", 8)
    assert [call.removesuffix(" --in-step") for call in calls] == [
        "--shape allx768x4096",
        "--shape allx4096x512",
        "--shape allx3584x4096 --activation swiglu",
        "--shape allx4096x1792",
        "--shape allx16032x4096",
    ]


def test_a_known_architecture_imports_no_torch(cache_dir):
    code = """
class Refusing:
    def find_spec(self, name, *_):
        assert name not in ("torch", "transformers"), name
sys.meta_path.insert(0, Refusing())
config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}, "vision_config": {}}
print(jitgemm.warm(["llama-3-8b", config], target="h100", for_="vllm", dry_run=True).kernels)
"""
    assert result(start(code)) > 0


def test_the_vocabulary_is_padded_and_both_kinds_of_rank_are_covered():
    found = problems(SMALL | {"attention_bias": True}, tp=2)
    assert found["padded lm_head"] == [Problem(1, 512, 256)]
    assert "lm_head" not in found
    assert [each.bias_dtype for each in found["o_proj"]] == ["bf16", None]


def test_the_plugins_packing_leaves_out_what_others_read(monkeypatch):
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", "lossless")
    found = formats(MODELS["deepseek-v3"]["config"], tp=8)
    packed = {name for name, each in found.items() if each == ["lossless"]}
    shared = {"shared_experts.gate_up_proj", "shared_experts.down_proj"}
    assert packed == {"o_proj", "gate_up_proj", "down_proj", "moe", "lm_head", *shared}
    assert found.keys() - packed == {"fused_qkv_a_proj", "q_b_proj", "kv_b_proj", "router"}
    assert formats(LLAMA | {"tie_word_embeddings": True})["lm_head"] == formats(LLAMA, lora=True)["lm_head"] == [None]
    assert formats(MODELS["gemma"]["config"])["lm_head"] == [None]


def test_each_layer_has_the_checkpoints_format_and_no_other():
    ignored = {"modules_to_not_convert": ["self_attn", "model.layers.0.mlp.down_proj"]}
    assert formats(SMALL | {"quantization_config": AWQ | ignored}) == {
        "qkv_proj": [None],
        "o_proj": [None],
        "gate_up_proj": ["int4"],
        "down_proj": [None, "int4"],
        "padded lm_head": [None],
    }


def test_fp8_by_tensor_is_served_by_row_and_experts_are_one_layer():
    found = problems(QWEN | {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["gate"]}}, tp=4, ep=2)
    assert found["qkv_proj"] == [Problem(1, 1280, 2048, **ROW)]
    assert found["moe"] == [Problem.moe(1, 2048, 384, 64, 8, global_experts=128, **ROW)]
    assert found.keys() == {"qkv_proj", "o_proj", "router", "moe", "lm_head"}
    assert found["router"] == [Problem(1, 128, 2048)]


def test_a_model_that_the_server_quantises_has_padded_experts():
    found = problems(QWEN, tp=4, dtype="e4m3", scaling="block")
    assert found["moe"] == [Problem.moe(1, 2048, 256, 128, 8, b_dtype="e4m3", scaling="block")]
    assert [each.scaling for each in found["router"]] == [None, "block"]


def test_lora_keeps_the_activation_apart_and_the_experts_with_the_server():
    assert problems(SMALL, lora=True)["gate_up_proj"] == [Problem(1, 1024, 256)]
    assert "moe" not in problems(QWEN, lora=True)


@pytest.mark.parametrize(
    ("name", "server", "dtype"),
    [("llama-3-8b", "vllm", "bf16"), ("llama-3-8b", "sglang", "fp16"), ("gemma", "sglang", "bf16")],
)
def test_a_model_in_fp32_has_the_dtype_that_the_server_gives_it(name, server, dtype):
    assert problems(MODELS[name]["config"] | {"torch_dtype": "float32"}, server)["o_proj"][0].dtype == dtype


def test_vllm_runs_an_fp32_embedding_model_in_fp16():
    config = LLAMA | {"architectures": ["LlamaModel"], "torch_dtype": "float32"}
    assert problems(config)["o_proj"][0].dtype == "fp16"


def test_gemmas_gate_is_the_tanh_gelu_whatever_its_first_configs_say():
    config = MODELS["gemma"]["config"] | {"hidden_act": "gelu", "hidden_activation": None}
    assert problems(config)["gate_up_proj"][0].activation == "geglu_tanh"


def test_sglang_gives_only_the_first_gemma_the_exact_gelu():
    configs = (MODELS["gemma"]["config"] | {"model_type": each} for each in ("gemma", "gemma2"))
    assert [problems(each, "sglang")["gate_up_proj"][0].activation for each in configs] == ["geglu", "geglu_tanh"]


def test_sglangs_experts_have_the_exact_gelu():
    config = QWEN | {"hidden_act": "gelu_pytorch_tanh"}
    assert [problems(config, each)["moe"][0].activation for each in ("vllm", "sglang")] == ["geglu_tanh", "geglu"]


def test_a_shared_expert_that_sglang_routes_with_the_rest_needs_no_other_kernel(cache_dir):
    usual, wider = (requests_from(Problem.moe(1, 256, 128, 16 + extra, 8 + extra), {}, m="all") for extra in (0, 1))
    assert [each.key for each in builds_to_warm(usual, CARDS["h100"])] == [
        each.key for each in builds_to_warm(wider, CARDS["h100"])
    ]


def test_a_server_goes_by_the_class():
    config = MODELS["deepseek-v3"]["config"] | {"architectures": ["DeepseekV3ForCausalLM"]}
    assert problems(config | {"model_type": "kimi_k2"}) == problems(config)


def test_a_layer_that_the_plugin_leaves_is_named_and_is_no_gap(cache_dir, caplog):
    config, gaps = SMALL | {"quantization_config": AWQ | {"quant_method": "gptq", "desc_act": True}}, []
    requests = requests_from(config, {}, tp=2, for_="vllm", target=lambda: CARDS["h100"], on_uncovered=gaps.append)
    assert [each.problem.act_order_k for each in requests] == [256, 256, None]
    assert "leaves down_proj to the server" in caplog.text
    assert gaps == []


def test_experts_whose_routing_is_not_known_are_a_gap(cache_dir):
    gaps = []
    for config in (QWEN, QWEN | {"num_experts_per_tok": None}):
        requests_from(config, {}, for_="vllm", target=lambda: CARDS["h100"], on_uncovered=gaps.append)
    assert ["the experts" in each for each in gaps] == [True]


def test_deterministic_mode_is_passed_on(cache_dir):
    assert all("--batch-invariant" in call for call in calls_in("llama-3-8b", "--for", "vllm", "--batch-invariant"))


def test_preload_loads_the_plugins_norm_and_a_miss_names_its_command(gpu, tmp_path, monkeypatch):
    fake_packing.install(gpu, monkeypatch.setattr)  # which lets the fake driver load a Program
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    jitgemm.warm(SMALL, for_="sglang")  # which has the same GEMMs, and no norm
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError, match="1 of the") as miss:
        jitgemm.preload(tmp_path, for_="vllm")
    assert main(shlex.split(miss.value.command)[1:]) == 0
    forget()
    jitgemm.freeze()
    jitgemm.preload(tmp_path, for_="vllm")
    before = jitgemm.stats().disk_hits
    served.served_norm(256, "bf16", CARDS["h100"]).function_on(0, 1)
    assert jitgemm.stats().disk_hits == before


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (LLAMA, {"for_": "tgi"}, "for_ must be one of 'vllm'"),
        (LLAMA, {"for_": "vllm", "max_tokens": 8}, "max_tokens cannot apply"),
        (LLAMA, {"for_": "vllm", "sm_count": 8, "b_format": "int4"}, "b_format, sm_count cannot apply"),
        (LLAMA, {"for_": "vllm", "scaling": "row"}, "needs an FP8 dtype"),
        (LLAMA, {"for_": "vllm", "target": "a100"}, "would take no layer.*sm_80"),
        (LLAMA, {"for_": "vllm", "dtype": "fp32"}, "would take no layer.*fp32"),
        (LLAMA, {"for_": "vllm", "ep": 2}, "no input is a model that has any"),
        (LLAMA, {"for_": "transformers"}, "jitgemm warm --for transformers"),
        (LLAMA, {"lora": True}, "applies only to warming for vllm or sglang"),
        ("allx64x64", {"for_": "vllm"}, "no input is a model"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(cache_dir, source, keywords, message):
    with pytest.raises(jitgemm.ArgumentError, match=message):
        jitgemm.warm(source, **{"target": "h100", "dry_run": True} | keywords)

"""The layers that are read from a config.json."""

import sys

import pytest

import jitgemm
from jitgemm.spec.shapes import EVERY_M
from jitgemm.workloads.manifest import shipped
from jitgemm.workloads.models.architectures import ARCHITECTURES
from jitgemm.workloads.models.model import Model
from jitgemm.workloads.sources import requests_from
from tests.unit.arrays import integers
from tests.unit.models import LLAMA, MODELS

# What servers run, and transformers has no weight for.
SERVERS_OWN = ("qkv", "absorbed", "padded", "eh_proj")


def weights(layers):
    return {f"{layer.n}x{layer.k}{'+bias' * layer.bias}" for layer in layers}


def sharded(name, tp):
    return {layer.name: (layer.n, layer.k) for layer in Model(MODELS[name]["config"]).layers(tp)}


@pytest.mark.parametrize("name", MODELS)
def test_the_layers_are_those_that_transformers_builds(name):
    def is_built(layer):  # it fuses the gate and up projections of experts, and of nothing else
        is_expert = layer.kind == "expert"
        return not any(word in layer.name for word in (*SERVERS_OWN, "gate_proj" if is_expert else "gate_up"))

    assert weights(filter(is_built, Model(MODELS[name]["config"]).layers(1))) == set(MODELS[name]["weights"])


def test_every_architecture_is_checked_against_transformers():
    checked = [Model(model["config"]).architecture for model in MODELS.values()]
    assert [name for name, architecture in ARCHITECTURES.items() if architecture not in checked] == []


def test_llama_is_fused_and_apart_for_every_m_with_an_fp32_head():
    requests = [request for request in requests_from(LLAMA, {}) if not request.options.batch_invariant]
    assert {(request.ms, request.options.sm_count, request.problem.dtype) for request in requests} == {
        (EVERY_M, None, "bf16")
    }
    assert [(request.problem.n, request.problem.k, request.problem.out_dtype) for request in requests] == [
        *((n, 4096, None) for n in (6144, 4096, 1024, 28672, 14336)),
        (4096, 14336, None),
        (128256, 4096, None),
        (128256, 4096, "fp32"),
    ]


@pytest.mark.parametrize(
    ("name", "tp", "expected"),
    [
        ("llama-3-8b", 8, {"qkv_proj": (768, 4096), "o_proj": (4096, 512), "lm_head": (16032, 4096)}),
        ("llama-3-70b", 8, {"gate_up_proj": (7168, 8192), "down_proj": (8192, 3584)}),
        ("llama-3-70b", 16, {"qkv_proj": (768, 8192), "k_proj, v_proj": (128, 8192)}),
        ("gemma", 2, {"qkv_proj": (1536, 2048)}),
        ("llama with biases", 1, {"padded lm_head": (32064, 768), "lm_head": (32003, 768)}),
        ("llama with biases", 4, {"padded lm_head": (8016, 768), "lm_head": None}),
        ("mixtral-8x7b", 2, {"router": (8, 4096), "experts.gate_up_proj": (14336, 4096), "down_proj": None}),
        (
            "deepseek-v3",
            8,
            {
                "fused_qkv_a_proj": (2112, 7168),
                "q_b_proj": (3072, 1536),
                "kv_b_proj": (4096, 512),
                "o_proj": (7168, 2048),
                "router": (256, 7168),
                "experts.down_proj": (7168, 256),
                "shared_experts.gate_up_proj": (512, 7168),
                "whole shared_experts.gate_up_proj": (4096, 7168),
                "eh_proj": (7168, 14336),
                "lm_head": (16160, 7168),
            },
        ),
    ],
)
def test_a_rank_holds_its_share(name, tp, expected):
    assert {layer: sharded(name, tp).get(layer) for layer in expected} == expected


def test_only_the_first_rank_adds_the_bias_of_a_summed_layer():
    layers = Model(MODELS["llama with biases"]["config"]).layers(2)
    assert weights(layer for layer in layers if layer.name == "o_proj") == {"768x384", "768x384+bias"}


def test_deepseeks_router_and_per_head_products_come_in_each_form():
    requests = requests_from(MODELS["deepseek-v3"]["config"], {}, tp=8)
    assert [each.problem.out_dtype for each in requests if each.layer.kind == "router"] == [None, None, "fp32", "fp32"]
    per_head = [each.problem for each in requests if each.layer.kind == "per_head"]
    assert {(p.batch, p.n, p.k, p.layout_b) for p in per_head} == {
        (16, n, k, layout) for n, k in ((512, 128), (128, 512)) for layout in ("row", "col")
    }


@pytest.mark.parametrize(
    ("name", "activation", "gates"),
    [
        ("llama-3-8b", "swiglu", [(28672, 4096)]),
        ("llama-3-8b", "geglu_tanh", [(28672, 4096)]),
        ("llama-3-8b", "silu", [(14336, 4096)]),
        ("deepseek-v3", "swiglu", [(36864, 7168), (4096, 7168)]),
    ],
)
def test_an_activation_adds_the_gates_and_changes_no_other_layer(name, activation, gates):
    plain, asked = (
        [request.problem for request in requests_from(MODELS[name]["config"], fields) if not request.problem.top_k]
        for fields in ({}, {"activation": activation})
    )
    assert [problem for problem in asked if problem.activation is None] == plain
    assert [(each.n, each.k) for each in asked if each.activation == activation and not each.grouping] == gates


def test_a_models_activation_is_checked():
    with pytest.raises(jitgemm.ArgumentError, match=r"activation must be.*swiglu"):
        requests_from(LLAMA, {"activation": "tanh"})


def test_a_warmed_model_serves_interleaved_heads_frozen(gpu):
    small = {"hidden_size": 64, "num_attention_heads": 2, "kv_lora_rank": 64, "qk_nope_head_dim": 32}
    jitgemm.warm(MODELS["deepseek-v3"]["config"] | small, dtype="fp16", max_tokens=5, sm_count=132)
    jitgemm.freeze()
    q, kv_b, out = integers(5, 2, 96), integers(2, 160, 64), integers(5, 2, 64)
    jitgemm.gemm(*map(gpu.array, (q[..., :32].transpose(1, 0, 2), kv_b[:, :32])), out=gpu.array(out.transpose(1, 0, 2)))
    assert gpu.launches


@pytest.mark.parametrize(
    ("change", "fields", "dtype"),
    [
        ({"torch_dtype": "float16"}, {}, "fp16"),
        ({"torch_dtype": None, "dtype": "torch.float16"}, {}, "fp16"),
        ({"torch_dtype": None}, {}, "bf16"),
        ({"torch_dtype": "float8_e4m3fn"}, {"dtype": "fp16"}, "fp16"),
    ],
)
def test_the_dtype_is_the_callers_or_else_the_configs_and_the_bias_follows_it(change, fields, dtype):
    problem = requests_from(MODELS["qwen2.5-7b"]["config"] | change, fields)[0].problem
    assert (problem.dtype, problem.bias_dtype) == (dtype, dtype)


def test_a_model_in_fp32_says_that_it_may_be_served_otherwise(caplog):
    assert len({request.problem for request in requests_from(LLAMA | {"torch_dtype": "float32"}, {})}) == 8
    assert "in fp32" in caplog.text


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def test_without_the_extra_a_tower_is_left_out_with_a_warning(no_extra, cache_dir, caplog):
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    assert requests_from(config | {"vision_config": {}}, {}) == requests_from(config, {})
    assert "all but the language model" in caplog.text
    assert "jitgemm[models]" in caplog.text


@pytest.mark.parametrize(
    ("config", "tp", "message"),
    [
        (
            LLAMA | {"model_type": "falcon", "architectures": ["FalconForCausalLM"]},
            1,
            "'FalconForCausalLM' and model_type 'falcon'",
        ),
        (LLAMA | {"architectures": ["LlamaForCausalLMEagle3"]}, 1, "architectures 'LlamaForCausalLMEagle3' needs the"),
        (LLAMA | {"model_type": "llama4"}, 1, r"model_type 'llama4' needs the \[models\] extra"),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3n_text"}}, 1, "text_config.model_type 'gemma3n"),
        ({"model_type": "gemma3", "text_config": {"head_dim": "128"}}, 1, "text_config.head_dim must be an integer"),
        ({"model_type": "gemma3", "text_config": []}, 1, "text_config must be a JSON object"),
        ({"hidden_size": 4096}, 1, "neither model_type nor architectures"),
        ({"model_type": "llama"}, 1, "hidden_size is missing"),
        (LLAMA | {"vocab_size": 10**12}, 1, "vocab_size must be at most"),
        (LLAMA | {"intermediate_size": 2**30}, 1, "gate_up_proj: n must be at most"),
        (LLAMA | {"num_attention_heads": 0}, 1, "num_attention_heads must be at least 1"),
        (LLAMA | {"num_attention_heads": 8192}, 1, "leaves nothing of hidden_size"),
        (LLAMA | {"attention_bias": "false"}, 1, "attention_bias must be True or False"),
        (LLAMA | {"torch_dtype": "auto"}, 1, "torch_dtype is 'auto'.*--dtype bf16"),
        (LLAMA, 3, "num_attention_heads is 32, which tp = 3 does not divide"),
        (MODELS["qwen2.5-7b"]["config"], 14, "num_key_value_heads is 4, which tp = 14"),
        (LLAMA, [2, 0], "tp must be at least 1"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused_by_field(no_extra, config, tp, message):
    with pytest.raises(jitgemm.Error, match=message):
        requests_from(config, {}, tp=tp)


@pytest.mark.parametrize("name", shipped())
def test_a_shipped_manifest_is_its_models_config(name):
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    config = MODELS[name]["config"] | (blocks if name == "deepseek-v3" else {})
    named, from_config = (requests_from(source, {}, tp=[1, 2, 4]) for source in (name, config))
    assert [each._replace(name="") for each in named] == [each._replace(name="") for each in from_config]

"""`warm --for sglang` compiles what the plugin preloads in the real SGLang."""

import json

import pytest

import jitgemm
from tests.conftest import forget
from tests.servers import fake_sglang, tiny_models
from tests.servers.test_sglang import QWEN, cuda, driver, fake_compiler, gpu  # noqa: F401
from tests.servers.tiny_models import DENSE, EXPERTS, SPARSE, TOP_K, WIDTH


@pytest.mark.parametrize(
    ("scheme", "config", "packing", "tp", "ep"),
    [
        *[("bf16", DENSE, "", tp, 1) for tp in (1, 2)],
        *[("bf16", SPARSE, "lossless", tp, 1) for tp in (1, 2)],
        *[("awq", DENSE | {"tie_word_embeddings": True}, "lossless", tp, 1) for tp in (1, 2)],
        *[("fp8-block", SPARSE, "", tp, 1) for tp in (1, 2)],
        ("fp8-tensor", QWEN, "", 2, 1),
        ("w4a16", SPARSE, "", 2, 2),
    ],
)
def test_a_warmed_server_starts_frozen(tmp_path, monkeypatch, scheme, config, packing, tp, ep):
    monkeypatch.setenv("JITGEMM_PLUGIN_PACK", packing)
    monkeypatch.setenv("JITGEMM_CUDA", "13")  # as the fake compiler is
    exact = tiny_models.write(folder := tmp_path / "model", scheme, config)
    jitgemm.warm(folder, for_="sglang", tp=tp, ep=ep)
    forget()
    jitgemm.freeze()
    with fake_sglang.model_runner(folder, tp - 1, tp_size=tp, ep_size=ep) as runner:
        assert " left " not in runner.model.jitgemm_table
        if scheme == "bf16":  # an update also unpacks
            assert runner.weight_updater.update_weights_from_tensor([("lm_head.weight", exact["lm_head.weight"])])[0]
    assert jitgemm.stats().disk_hits


SHARED = DENSE | {"n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": WIDTH}
SHARED |= {"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_hidden_layers": 2}
GLM = SHARED | {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
DEEPSEEK = SHARED | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "q_lora_rank": 256}
DEEPSEEK |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "intermediate_size": 3 * WIDTH}
GPT_OSS = DENSE | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "head_dim": 64}
GPT_OSS |= {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K, "swiglu_limit": 7.0}


@pytest.mark.parametrize(
    ("config", "tp", "arguments", "held"),
    [
        (GLM, 1, {}, f"{EXPERTS + 1}x512x512 bf16, with swiglu"),
        (GPT_OSS, 1, {"moe_runner_backend": "triton"}, f"{EXPERTS}x512x512 bf16, with its activation"),
        (DEEPSEEK, (2, 1), {"tp_size": 2, "moe_dense_tp_size": 1}, "1536x512 bf16"),
    ],
    ids=["a shared expert among the rest", "fp32 biases", "a whole MLP with its activation apart"],
)
def test_layers_that_sglang_holds_in_its_own_way_are_warmed(tmp_path, monkeypatch, config, tp, arguments, held):
    monkeypatch.setenv("JITGEMM_CUDA", "13")
    (tmp_path / "config.json").write_text(json.dumps(config))
    jitgemm.warm(tmp_path, for_="sglang", tp=tp)
    forget()
    jitgemm.freeze()
    with fake_sglang.model_runner(tmp_path, load_format="dummy", **arguments) as runner:
        assert f"taken  {held}\n" in runner.model.jitgemm_table

"""The layers of the models that transformers builds."""

import json
import socket

import pytest

import jitgemm
from jitgemm import Problem
from jitgemm.spec.target import CARDS
from jitgemm.workloads.models import sharding
from jitgemm.workloads.models.model import Model
from jitgemm.workloads.sources import requests_from
from tests.families import DECODER, FAMILIES, LATENT, TOWER, config_of, forward, model_of
from tests.unit.models import MODELS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def shapes(config, tp=1, ep=1):
    return {layer.name: (layer.n, layer.k) for layer in Model(config).layers(tp, ep) if layer.is_served}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_linear_call_of_a_forward_pass_is_among_the_requests(name):
    config, seen = config_of(name), set()

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is torch.nn.functional.linear:
                seen.add((*arguments[1].shape, "col", any(each is not None for each in arguments[2:])))
            elif function is torch.addmm:
                seen.add((*arguments[2].shape[::-1], "row", True))
            return function(*arguments, **keywords or {})

    model = model_of(config)
    with Watching():
        forward(model)
    problems = [request.problem for request in requests_from(config, {})]
    assert seen
    assert seen <= {(each.n, each.k, each.layout_b, bool(each.bias_dtype)) for each in problems}


@pytest.mark.parametrize("name", ["llama with biases", "qwen2.5-7b", "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3"])
@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (4, 1), (4, 2)])
def test_a_built_model_is_cut_and_fused_as_the_one_written_by_hand(name, tp, ep):
    from jitgemm.workloads.models.survey import weights_in

    def held(layers):
        kept = (each for each in layers if each.is_served and each.kind != "per_head")
        return {(x.n, x.k, x.kind, x.bias, x.gate, x.groups, x.top_k, x.global_experts, x.hidden_act) for x in kept}

    model = Model(MODELS[name]["config"] | {"num_hidden_layers": 4})
    assert held(sharding.layers_of(list(weights_in(model.built())), tp, ep)) == held(model.layers(tp, ep))


@pytest.mark.parametrize(
    ("name", "tp", "expected"),
    [
        ("Phi3ForCausalLM", 2, {"qkv_proj": (128, 128), "gate_up_proj": (192, 128), "down_proj": (128, 96)}),
        ("Phi3ForCausalLM", 4, {"qkv_proj": (96, 128), "o_proj": (128, 32), "padded lm_head": (64, 128)}),
        ("GptOssForCausalLM", 4, {"qkv_proj": (96, 128), "router": (8, 128), "experts.down_proj": (128, 48)}),
        ("Qwen3NextForCausalLM", 2, {"qkv_proj": (192, 128), "in_proj_qkvz": (192, 128), "out_proj": (128, 64)}),
        ("Gemma3ForConditionalGeneration", 2, {"qkv_proj": (128, 128), "tower fc1": (48, 64)}),
    ],
)
def test_a_rank_holds_its_share(name, tp, expected):
    found = shapes(config_of(name), tp)
    assert {layer: found.get(layer) for layer in expected} == expected


def test_a_tower_is_also_warmed_whole():
    layers = Model(config_of("Gemma3ForConditionalGeneration")).layers(2)
    assert {layer.n for layer in layers if layer.name == "tower fc1"} == {96, 48}


def test_mla_has_its_per_head_products_in_any_model():
    assert shapes(config_of("DeepseekV2ForCausalLM", **LATENT), 2)["absorbed k_b_proj"] == (32, 16)


def test_experts_are_a_moe_layer_in_each_layout_that_holds_them():
    problems = [each.problem for each in requests_from(config_of("Llama4ForCausalLM"), {}, tp=2, ep=2)]
    expected = {Problem.moe(1, 128, 192, 4, 1, global_experts=8, layout_b=layout) for layout in ("row", "col")}
    assert {each for each in problems if each.top_k} == expected


def test_experts_with_a_function_of_their_own_ask_for_it(cache_dir, caplog):
    assert not any(each.problem.top_k for each in requests_from(config_of("GptOssForCausalLM"), {}))
    assert "pass a gated activation" in caplog.text


def test_an_ignore_list_may_have_the_names_of_an_older_transformers():
    ignored = ["vision_tower", *(f"language_model.model.layers.{number}.mlp.down_proj" for number in (0, 1))]
    scheme = {"quant_method": "fp8", "modules_to_not_convert": ignored}
    text = DECODER | {"model_type": "olmo2"}
    config = config_of("LlavaForConditionalGeneration", text_config=text, vision_config=TOWER)
    requests = requests_from(config | {"quantization_config": scheme}, {})
    names = {name for each in requests if each.problem.scaling for name in each.name.split("; ")}
    assert "gate_up_proj" in names
    assert not names & {"down_proj", "tower fc1"}


@pytest.mark.parametrize("change", [{"architectures": None}, {"architectures": ["PHI3_forCausalLM"]}])
def test_the_class_may_be_missing_or_spelled_otherwise(change):
    assert shapes(config_of("Phi3ForCausalLM") | change) == shapes(config_of("Phi3ForCausalLM"))


@pytest.mark.parametrize(
    ("name", "change", "tp", "message"),
    [
        ("Phi3ForCausalLM", {"architectures": ["Phi3Eagle"]}, 1, "does not know architectures 'Phi3Eagle'"),
        ("Phi3ForCausalLM", {"architectures": ["pipeline"]}, 1, "does not know architectures 'pipeline'"),
        ("SiglipTextModel", {"architectures": None}, 1, "architectures is missing"),
        ("Phi3ForCausalLM", {"hidden_size": "wide"}, 1, "cannot read this config.*hidden_size"),
        ("Phi3ForCausalLM", {"intermediate_size": -1}, 1, "cannot build this model"),
        ("Phi3ForCausalLM", {"num_hidden_layers": 10**9}, 1, "num_hidden_layers must be at most"),
        ("Phi3ForCausalLM", {}, 3, "which tp = 3 does not divide"),
        ("BertModel", {}, 2, "no plan that cuts encoder.layer.0.attention"),
    ],
)
def test_what_cannot_be_built_or_cut_is_refused(name, change, tp, message):
    with pytest.raises(jitgemm.ArgumentError, match=message):
        requests_from(config_of(name) | change, {}, tp=tp)


def test_a_checkpoints_own_code_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = config_of("Phi3ForCausalLM") | {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"_attn_implementation_internal": "someone/kernel"}))
    assert requests_from(tmp_path, {})
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(jitgemm.ArgumentError, match="never runs a checkpoint's own code"):
        requests_from(tmp_path, {})
    assert not (tmp_path / "ran").exists()


def test_a_config_that_names_a_backbone_on_the_hub_stays_offline(monkeypatch):
    import huggingface_hub

    asked = []

    def refuse(*arguments, **_):
        asked.append(arguments)
        raise OSError("this test has no network")

    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(jitgemm.ArgumentError, match="offline"):
        requests_from({"model_type": "upernet", "backbone": "someone/backbone", "use_pretrained_backbone": True}, {})
    assert (asked, huggingface_hub.is_offline_mode()) == ([], False)


def served(config, tp=1):
    requests = requests_from(config, {}, tp=tp, for_="vllm", target=lambda: CARDS["h100"])
    return [request.problem for request in requests]


def test_a_server_may_or_may_not_fuse_the_activation_of_a_built_model():
    assert {each.activation for each in served(config_of("Phi3ForCausalLM")) if each.n == 384} == {None, "swiglu"}


def test_a_server_leaves_the_tower_and_holds_conv1d_transposed():
    text = DECODER | {"model_type": "olmo2"}
    assert {
        each.k for each in served(config_of("LlavaForConditionalGeneration", text_config=text, vision_config=TOWER))
    } == {128, 192}
    assert {each.layout_b for each in served(config_of("GPT2LMHeadModel"), 2)} == {"col"}


def test_gpt_osss_experts_are_warmed_at_each_padding():
    config = config_of("GptOssForCausalLM", hidden_size=320) | {"quantization_config": {"quant_method": "mxfp4"}}
    layers = [each for each in served(config, 2) if each.top_k]
    assert {(each.n, each.k) for each in layers} == {(256, 320), (256, 384), (256, 512)}
    assert {(each.b_format, each.interleaved, each.down_bias_dtype) for each in layers} == {("mxfp4", True, "bf16")}


def test_a_config_class_that_a_server_has_registered_is_not_used(monkeypatch):
    expected = shapes(config := config_of("Phi3ForCausalLM"))
    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, "phi3", transformers.BertConfig)
    assert shapes(config) == expected


def test_experts_are_found_whatever_their_class_is_called():
    model = Model(MODELS["deepseek-v3"]["config"] | {"num_hidden_layers": 4}).built()
    before, experts = Model.weights_in(model), model.model.layers[3].mlp.experts
    experts.__class__ = type("NaiveMoe", (type(experts),), {})  # as in the transformers that SGLang 0.5.17 pins
    assert Model.weights_in(model) == before
    assert any(each.layer.top_k for each in before)

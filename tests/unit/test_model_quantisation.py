"""Where a model's quantisation is read from, and which kernels each scheme and each layer get."""

import json

import pytest

import jitgemm
from jitgemm import Problem
from jitgemm.cli import main
from jitgemm.packing.checkpoints import read_layers
from jitgemm.spec.target import CARDS
from jitgemm.workloads.models.names import Names
from jitgemm.workloads.sources import requests_from
from jitgemm.workloads.warming import servable
from tests.checkpoints import CASES, WHOLE, K, N
from tests.unit.commands import report

SMALL = {"model_type": "llama", "hidden_size": K, "intermediate_size": N, "num_attention_heads": 2, "vocab_size": 64}
SMALL |= {"num_hidden_layers": 12}
EXPERTS = SMALL | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 192, "num_key_value_heads": 2}

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
INT8, FLOAT8 = ({"type": kind, "num_bits": 8, "strategy": "channel"} for kind in ("int", "float"))


def compressed(*groups, **settings):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups)), **settings}


def kind_of(problem):
    if problem.b_format:
        return f"{problem.b_format}/{problem.group_size}" + f" sorted {problem.act_order_k}" * bool(problem.act_order_k)
    return f"{problem.b_dtype or problem.dtype} by {problem.scaling}" if problem.scaling else None


def quantised(source, fields=None, **scope):
    """For each layer that has quantised kernels, their kinds."""
    found = {}
    for request in requests_from(source, fields or {}, **scope):
        for name in request.name.split("; ") if kind_of(request.problem) else ():
            found.setdefault(name.split(" (")[0], set()).add(kind_of(request.problem))
    return found


def with_scheme(scheme, model=SMALL):
    return model | {"quantization_config": scheme}


@pytest.mark.parametrize(
    ("scheme", "kinds"),
    [
        (AWQ, {"int4/64"}),
        (GPTQ | {"bits": 8, "group_size": -1, "desc_act": True}, {"int8/-1"}),
        (GPTQ | {"desc_act": True}, {f"int4/32 sorted {K}"}),
        (GPTQ | {"desc_act": True, "static_groups": True}, {"int4/32"}),
        (compressed({"weights": INT8, "input_activations": INT8}), {"int8 by row"}),
        (compressed({"weights": INT8, "input_activations": INT8 | {"symmetric": False}}), {"int8/-1"}),
        (compressed({"weights": FLOAT8}), {"e4m3/-1"}),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, {"e4m3 by row"}),
        ({"quant_algo": "FP8", "config_groups": {}}, {"e4m3 by row", "e4m3 by tensor"}),
        (MODELOPT, {"nvfp4/16"}),
    ],
)
def test_a_scheme_gives_its_kernels_to_the_projections_alone(scheme, kinds):
    layers = quantised(with_scheme(scheme))
    assert layers["gate_up_proj"] == kinds
    assert "lm_head" not in layers


def test_an_int8_layer_gives_its_result_in_the_models_dtype():
    config = with_scheme(compressed({"weights": INT8, "input_activations": INT8}))
    for fields, expected in (({}, ("int8", "int8")), ({"quantize_a": True}, ("bf16", "int8"))):
        traits = [each.problem.traits for each in requests_from(config, fields) if each.problem.scaling]
        assert {(each.dtype, each.b_dtype, each.out_dtype) for each in traits} == {(*expected, "bf16")}


@pytest.mark.parametrize("name", [*WHOLE, "gptq quantize_config.json", "awq quant_config.json"])
def test_the_format_is_the_one_that_from_checkpoint_gives(name):
    case = CASES[name]()
    (read,) = read_layers(case.tensors, case.config)
    problems = [each.problem for each in requests_from(with_scheme(case.config, EXPERTS), {})]
    warmed = {(each.b_format, each.group_size) for each in problems if each.b_format}
    assert warmed == {(read.format, read.group_size)} or (name, warmed) == ("fp8 block", set())


@pytest.mark.parametrize(
    "config",
    [
        SMALL | {"compression_config": AWQ},
        {"model_type": "llava", "text_config": with_scheme(AWQ)},
        {"model_type": "llava", "text_config": SMALL, "quantization_config": AWQ},
    ],
)
def test_the_scheme_is_found_wherever_the_config_has_it(config):
    assert quantised(config)["down_proj"] == {"int4/64"}


@pytest.mark.parametrize(
    ("file", "settings", "kind"),
    [
        ("hf_quant_config.json", MODELOPT, "nvfp4/16"),
        ("quantize_config.json", {"bits": 8, "group_size": 32}, "int8/32"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True}, "int4/64"),
    ],
)
def test_the_quantisers_file_is_read_beside_a_config_that_has_no_scheme(tmp_path, file, settings, kind):
    (tmp_path / file).write_text(json.dumps(settings, indent=2), encoding="utf-8-sig", newline="\r\n")
    for name in ("config.json", "another model.json"):
        (tmp_path / name).write_text(json.dumps(SMALL))
    (tmp_path / "list.toml").write_text('[[model]]\nconfig = "."\nname = ""')
    for source in ("", "config.json", "list.toml"):
        assert quantised(tmp_path / source)["down_proj"] == {kind}
    assert quantised(tmp_path / "another model.json") == {}
    (tmp_path / "config.json").write_text(json.dumps(with_scheme(GPTQ)))
    assert quantised(tmp_path)["down_proj"] == {"int4/32"}


@pytest.mark.parametrize(("text", "reason"), [("{", "not valid JSON"), ("[]", "must be a JSON object"), ("", "empty")])
def test_a_broken_file_beside_the_config_is_named(tmp_path, text, reason):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    (tmp_path / "hf_quant_config.json").write_text(text)
    with pytest.raises(jitgemm.Error, match=f"hf_quant_config.json beside it: it .*{reason}"):
        requests_from(tmp_path, {})


@pytest.mark.parametrize(
    ("entry", "matched", "unmatched"),
    [
        ("model.layers.1", "model.layers.1.mlp.up_proj", "model.layers.11.mlp.up_proj"),
        ("mlp.gate", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj"),
        ("model.layers.*.self_attn", "model.layers.7.self_attn.o_proj", "model.layers.7.mlp.up_proj"),
        ("model.layers.3.mlp*", "model.layers.3.mlp.up_proj", "model.layers.31.mlp.up_proj"),
        (".*mlp.gate", "model.layers.3.mlp.gate", "model.layers.3.mlp.gate_proj"),
        ("re:.*[qk]_proj$", "model.layers.3.self_attn.k_proj", "model.layers.3.self_attn.o_proj"),
        ("self_attn.qkv_proj", "model.layers.3.self_attn.k_proj", "model.layers.3.self_attn.o_proj"),
        ("language_model.model.layers.2", "model.language_model.layers.2.mlp.up_proj", "model.visual.layers.2.fc1"),
        ("block_sparse_moe.experts.0.w1", "model.mlp.experts.0.gate_proj", "model.mlp.experts.0.down_proj"),
        ("re:.*block_sparse_moe", "model.layers.3.mlp.experts.0.up_proj", "model.layers.3.self_attn.o_proj"),
    ],
)
def test_an_entry_names_whole_modules(entry, matched, unmatched):
    assert [path in Names("ignore", [entry]) for path in (matched, unmatched)] == [True, False]


def test_a_layer_is_left_out_only_if_every_one_of_its_kind_is_ignored():
    some = [f"model.layers.{number}.mlp.down_proj" for number in range(11)]
    assert "down_proj" in quantised(with_scheme(AWQ | {"modules_to_not_convert": some}))
    layers = quantised(with_scheme(AWQ | {"modules_to_not_convert": [*some, "model.layers.11.mlp", "self_attn"]}))
    assert set(layers) == {"gate_up_proj", "gate_proj, up_proj"}


FOUR_BITS = {"weights": {"num_bits": 4, "group_size": 32}, "targets": ["re:.*mlp"]}
MIXED = {"model.layers.0.mlp.down_proj": {"quant_algo": "NVFP4"}, "lm_head": {"quant_algo": "FP8_PB_WO"}}


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (
            compressed({"weights": INT8, "targets": ["Linear"]}, FOUR_BITS),
            {"o_proj": {"int8/-1"}, "down_proj": {"int4/32"}, "lm_head": None},
        ),
        (
            GPTQ | {"lm_head": True, "dynamic": {"-:.*o_proj": {}, r"+:.*\.3\..*down": {"bits": 8}}},
            {"o_proj": None, "down_proj": {"int4/32", "int8/32"}, "lm_head": {"int4/32"}},
        ),
        (
            GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]]},
            {"o_proj": None, "down_proj": {"int4/32"}, "lm_head": None},
        ),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
            {"o_proj": None, "down_proj": {"nvfp4/16"}, "lm_head": {"e4m3 by block"}},
        ),
    ],
)
def test_each_layer_has_its_own_scheme(scheme, expected):
    layers = quantised(with_scheme(scheme, SMALL | {"num_attention_heads": 4, "head_dim": 32}))
    assert {name: layers.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("config", "attention"),
    [
        (with_scheme({"quant_method": "mxfp4"}, EXPERTS), None),
        (with_scheme({"quant_method": "fp8", "weight_block_size": [128, 128]}, EXPERTS | {"expert_dtype": "fp4"}), 1),
    ],
)
def test_mxfp4_is_for_the_experts_alone(config, attention):
    layers = quantised(config)
    assert layers["moe"] == layers["experts.down_proj"] == {"mxfp4/32"}
    assert layers.get("qkv_proj") == (attention and {"e4m3 by block"})


def test_experts_are_padded_to_blocks_only_where_the_server_quantises_them():
    def layers(config, **fields):
        return [each.problem for each in requests_from(config, fields) if each.problem.top_k]

    config, blocks = EXPERTS | {"hidden_size": 320}, {"b_dtype": "e4m3", "scaling": "block"}
    assert Problem.moe(1, 384, 256, 8, 8, **blocks) in layers(config, dtype="e4m3", scaling="block")
    assert {each.k for each in layers(config, dtype="e4m3", scaling="row")} == {320}
    stored = with_scheme({"quant_method": "fp8", "weight_block_size": [128, 128]}, config)
    assert layers(stored, dtype="e4m3") == [Problem.moe(1, 320, 192, 8, 8, **blocks)]


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        (with_scheme(GPTQ | {"bits": 3}), "", "bits=3"),
        (with_scheme(GPTQ | {"group_size": 8}), "", "groups of 8"),
        (with_scheme({"quant_method": "awq"}), "", "quantization_config has no bits"),
        (with_scheme(GPTQ | {"group_size": "128"}), "", "group_size must be an integer"),
        (with_scheme(AWQ | {"version": "gemv"}), "", "version='gemv'"),
        (with_scheme({"quant_method": "bitsandbytes"}), "", "by bitsandbytes"),
        (with_scheme({"load_in_4bit": True}), "", "by an unnamed method"),
        (with_scheme({"quant_algo": "W4A8_AWQ"}), "", "'w4a8_awq'"),
        (with_scheme(compressed({"weights": INT8}, sparsity_config={"format": "sparse-24-bitmask"})), "", "sparse"),
        (with_scheme(GPTQ | {"desc_act": True}), "--tp 2", "g_idx"),
        (with_scheme(GPTQ | {"desc_act": True}, EXPERTS), "", "experts cannot have act-order"),
        (with_scheme(AWQ) | {"dtype": "float32"}, "", "not fp32"),
    ],
)
def test_a_scheme_that_is_not_covered_fails_the_check(cache_dir, tmp_path, caplog, monkeypatch, config, flags, reason):
    monkeypatch.setattr("jitgemm.cli.warm.builds_to_warm", lambda *_: {})  # so that nothing else is missing
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = ["warm", "--target", "h100", "--model", tmp_path, *flags.split()]
    assert reason in report(*command, "--check", status=1)["uncovered"][0]
    assert reason in caplog.text
    assert main(list(map(str, command))) == 0
    assert report(*command, "--check", "--b-format", "int4", "--dtype", "bf16")["uncovered"] == []


def test_a_packed_model_fails_the_check_until_its_own_kernels_are_warm(fake_compiler, tmp_path):
    command = ["warm", "--target", "h100", "--model", tmp_path, "--max-tokens", 1, "--sm-count", 132]
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    report(*command)
    (tmp_path / "config.json").write_text(json.dumps(with_scheme(AWQ)))
    assert report(*command, "--check", status=1)["missing"]
    report(*command)
    assert not report(*command, "--check")["missing"]


def test_a_gpu_that_only_unpacks_still_gets_the_packed_layers(cache_dir):
    requests = requests_from(with_scheme(AWQ) | {"dtype": "float16"}, {})
    assert list(servable(requests, CARDS["t4"])) == requests


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ("awq", "quantization_config must be a dict"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "no regular expression"),
        (AWQ | {"modules_to_not_convert": [1]}, "modules_to_not_convert must be a list of modules' names"),
    ],
)
def test_a_scheme_that_makes_no_sense_is_refused(scheme, message):
    with pytest.raises(jitgemm.Error, match=message):
        requests_from(with_scheme(scheme), {})

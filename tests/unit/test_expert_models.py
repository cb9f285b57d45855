"""Warming the FP8 and mixture-of-experts calls of a model."""

import itertools
import json
import re

import pytest

import jitgemm
from jitgemm.cli import main
from tests.deep_gemm_calls import SERVED, K, N
from tests.unit.commands import listed
from tests.unit.models import LLAMA, MODELS

DEEPSEEK = MODELS["deepseek-v3"]["config"]
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FLOAT8 = {"type": "float", "num_bits": 8}
ONE_CONFIG = "--tile 64x128x128 --cluster 1x1 --split-k 1 --no-swap-ab --max-tokens 1"  # so that planning is quick


def compressed(**weights):
    group = {"weights": FLOAT8 | weights, "input_activations": FLOAT8}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.fixture
def calls(cache_dir, tmp_path):
    """The flags of a model's calls, under the name of each layer."""

    def read(model, *flags):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path
        found = {}
        for names, call in listed(model, *flags, *ONE_CONFIG.split()):
            for layer in re.findall(r"[\w.]*(?:_proj|router|lm_head)", names):
                found.setdefault(layer, []).append(dict(itertools.pairwise(call.split())))
        return found

    return read


def kinds(calls):
    return {(call.get("--dtype", "bf16"), call.get("--scaling"), call.get("--grouping")) for call in calls}


@pytest.mark.parametrize(
    ("scheme", "scalings"),
    [
        (BLOCKS, ["block"]),
        ({"quant_method": "fp8"}, ["tensor", "row"]),
        ({"quant_method": "fbgemm_fp8"}, ["row"]),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, ["tensor", "row"]),
        (compressed(strategy="channel"), ["row"]),
        (compressed(strategy="block", block_structure=[128, 128]), ["block"]),
        (compressed(type="int"), []),
        (BLOCKS | {"weight_block_size": [1, 32]}, []),
    ],
)
def test_the_scheme_says_which_scales_are_warmed_beside_the_plain_layers(calls, scheme, scalings):
    layers = calls(LLAMA | {"quantization_config": scheme})
    assert kinds(layers["down_proj"]) == {("bf16", None, None), *(("e4m3", scaling, None) for scaling in scalings)}
    assert kinds(layers["lm_head"]) == {("bf16", None, None)}
    assert any("--b-format" in call for call in layers["down_proj"]) == (not scalings)


def test_an_fp8_dtype_narrows_to_fp8_the_layers_that_can_be(calls):
    layers = calls("deepseek-v3", "--dtype", "e4m3")
    assert kinds(layers["experts.down_proj"]) == {("e4m3", "block", g) for g in (None, "offsets", "counts", "indices")}
    assert kinds(layers["router"]) == kinds(layers["eh_proj"]) == {("bf16", None, None)}
    assert kinds(calls(LLAMA, "--dtype", "e5m2", "--scaling", "row")["down_proj"]) == {("e5m2", "row", None)}


@pytest.mark.parametrize(
    ("tp", "ep", "groups", "k"), [(8, 1, 256, 256), (8, 8, 32, 2048), (8, 4, 64, 1024), (1, 144, 2, 2048)]
)
def test_ep_shares_the_experts_out_and_what_is_left_of_tp_cuts_them(calls, tp, ep, groups, k):
    grouped = [call for call in calls(DEEPSEEK, "--tp", tp, "--ep", ep)["experts.down_proj"] if "--grouping" in call]
    assert {(call["--batch"], call["--shape"]) for call in grouped} == {(str(groups), f"1x7168x{k}")}


@pytest.mark.parametrize(
    "flags", ["llama-3-8b --ep 2", "mixtral-8x7b --ep 16", "deepseek-v3 --tp 8 --ep 3", "deepseek-v3 --ep 0"]
)
def test_an_ep_that_cannot_apply_is_refused(flags, capsys):
    assert main(["warm", "--target", "h100", "--manifest", *flags.split()]) == 2
    assert "ep " in capsys.readouterr().err


def small(**fields):
    sizes = {"hidden_size": K, "intermediate_size": N, "num_attention_heads": 4, "num_key_value_heads": 4}
    return {"model_type": "mixtral", "num_local_experts": 4, "vocab_size": 128, **sizes, **fields}


def test_a_warmed_model_serves_deep_gemms_calls_at_every_expected_m(host_tensors):
    from jitgemm.integrations import deep_gemm

    # Its gate and up projections together have the N and K of the calls.
    jitgemm.warm(small(intermediate_size=N // 2, quantization_config=BLOCKS), dtype="e4m3")
    jitgemm.freeze()
    for name, call in SERVED.items():
        for options in [{"expected_m": m} for m in (1, 9, 70, 256, 9999)] if "masked" in name else [{}]:
            assert "fp8" not in name or host_tensors.equal(*call(deep_gemm, "cpu", **options))


def test_a_gpu_with_no_fp8_gets_the_rest_unless_fp8_was_asked_for(fake_compiler, tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(small(quantization_config=BLOCKS)))
    command = ["warm", "--target", "a100", "--model", str(path), "--dry-run"]
    assert main(command) == 0
    assert "e4m3" not in capsys.readouterr().out
    assert main([*command, "--dtype", "e4m3"]) == 2

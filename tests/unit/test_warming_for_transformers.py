"""A model that was warmed from its config alone is converted and runs, with compiling forbidden."""

import json

import pytest

import jitgemm
from jitgemm.cli import main
from tests.conftest import forget
from tests.families import FAMILIES, config_of, forward, model_of
from tests.unit.commands import report

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from jitgemm.integrations.torch import convert, coverage  # noqa: E402

FEW = {"max_tokens": 16, "sm_count": 64}  # so that there is little to compile


def check_frozen(model, folder, *flags, **settings):
    warmed = report("warm", "--model", folder, "--for", "transformers", "--max-tokens", 16, "--sm-count", 64, *flags)
    forget()
    jitgemm.freeze()
    assert coverage(convert(model, **FEW, **settings)).share > 0.9
    with torch.no_grad():
        assert forward(model).isfinite().all()
    assert jitgemm.stats().disk_hits == warmed["kernels"]


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_needs_the_warmed_kernels_and_no_others(cache_dir, device, tmp_path, name):
    check_frozen(model_of(config := config_of(name)).to(device), saved(tmp_path, config))


@pytest.mark.parametrize(("name", "format"), [("Gemma2ForCausalLM", "lossless"), ("Qwen3MoeForCausalLM", "int4")])
def test_b_format_stands_for_pack(cache_dir, device, tmp_path, name, format):
    model = model_of(config := config_of(name)).to(device)
    check_frozen(model, saved(tmp_path, config), "--b-format", format, pack=format)


def test_layers_that_loading_keeps_in_fp32(cache_dir, device, tmp_path):
    (model := model_of(config_of("T5ForConditionalGeneration"))).save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype=torch.float16).to(device)
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    check_frozen(model, tmp_path, "--dtype", "fp16")


def test_an_fp8_checkpoint(cache_dir, device, tmp_path):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    config = config_of("Qwen3MoeForCausalLM", moe_intermediate_size=128, head_dim=64)
    scheme = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", "model.layers.0.self_attn"])
    model = model_of(config)
    torch.set_default_dtype(torch.bfloat16)
    try:
        replace_with_fp8_linear(model, scheme.modules_to_not_convert, scheme, pre_quantized=True)
    finally:
        torch.set_default_dtype(torch.float32)
    made = {
        name: torch.full(each.shape, 1 / 8).to(each.dtype) for name, each in model.state_dict().items() if each.is_meta
    }
    model.load_state_dict(made, strict=False, assign=True)
    check_frozen(model.to(device), saved(tmp_path, config | {"quantization_config": scheme.to_dict()}))


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8"])
def test_a_compressed_tensors_checkpoint(cache_dir, device, tmp_path, scheme):
    from tests.unit.test_torch_quantised import compressed_model

    model = compressed_model(device, tmp_path, scheme)
    model.lm_head.weight.data = model.lm_head.weight.data.clone()  # as aligned as on a GPU, and not as in the file
    check_frozen(model, tmp_path)


def test_a_scheme_that_convert_does_not_take_is_a_gap(cache_dir, tmp_path):
    saved(tmp_path, config_of("LlamaForCausalLM") | {"quantization_config": {"quant_algo": "NVFP4"}})
    found = report("warm", "--target", "h100", "--model", tmp_path, "--for", "transformers", "--dry-run")
    assert "convert does not take" in found["uncovered"][0]
    assert [row["name"] for row in found["problems"]] == ["lm_head"]


@pytest.mark.parametrize("flags", ["--tp 2", "--dtype e4m3", "--activation relu", "--group-size 32", "--lora"])
def test_a_flag_that_cannot_apply_is_refused(cache_dir, tmp_path, flags):
    folder = str(saved(tmp_path, config_of("LlamaForCausalLM")))
    assert main(["warm", "--target", "h100", "--model", folder, "--for", "transformers", *flags.split()]) == 2

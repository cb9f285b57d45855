"""vLLM's whole engine with the plugin, on a GPU: compiled, in graphs, and against transformers in fp32.

To test real weights too, name two bf16 checkpoints of one architecture in JITGEMM_TEST_MODELS, with a colon between.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.servers import tiny_models
from tests.servers.tiny_models import DENSE, HIDDEN, SHARED, SPARSE, WIDTH
from tools.measure_serving import OFFLINE

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), pytest.mark.timeout(600)]

DEEP = {"num_hidden_layers": 2}
PLUGIN = {"JITGEMM_PLUGIN": "1"}
LOSSLESS = PLUGIN | {"JITGEMM_PLUGIN_PACK": "lossless"}


def serve(tmp_path, scenario, first, second, *environments):
    """The stages of each environment's engine, which all run side by side."""
    common = os.environ | OFFLINE | {"VLLM_CACHE_ROOT": str(tmp_path / "compiled")}
    common |= {} if importlib.util.find_spec("flashinfer") else {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    runs = []
    for place, environment in enumerate(environments):
        result = tmp_path / f"{place}.pt"
        command = [sys.executable, "-m", "tests.servers.vllm_engine", result, scenario, first, second]
        with result.with_suffix(".log").open("w") as log:
            runs.append((result, subprocess.Popen(command, env=common | environment, stdout=log, stderr=log)))
    for (result, process), environment in zip(runs, environments, strict=True):
        status, log = process.wait(), result.with_suffix(".log").read_text()
        assert status == 0, log[-6000:]
        assert ("jitgemm in vLLM" in log) == ("JITGEMM_PLUGIN" in environment)
    return [torch.load(result) for result, _ in runs]


def reference(folder, exact=None):
    """`exact` stands for the folder's own weights."""
    from transformers import AutoModelForCausalLM

    if exact:
        config = json.loads((folder / "config.json").read_text())
        (folder := folder / "exact").mkdir()
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))
        save_file(exact, folder / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def error(stage, model):
    """The median over the tokens, since a router's near tie can fall either way."""
    found = []
    for tokens, rows in stage:
        exact = model(torch.tensor([tokens[:-1]])).logits[0, -len(rows) :].log_softmax(-1)
        found += (rows - exact).square().mean(-1).sqrt().tolist()
    return torch.tensor(found).median().item()


def assert_as_close(stock, others, references):
    for name, stage in stock.items():
        model = references["second" in name]
        errors = [error(stage, model), *(error(each[name], model) for each in others)]
        print(f"{name}: {errors}")
        assert errors[0] < 0.3
        assert max(errors[1:]) < 1.25 * errors[0]


@pytest.mark.parametrize(
    ("scheme", "config"), [("bf16", DENSE), ("bf16", SPARSE), ("awq", DENSE)], ids=["dense", "experts", "awq"]
)
def test_logits_are_as_close_as_stocks_through_reloads_and_sleep(tmp_path, scheme, config):
    folders = [tmp_path / "first", tmp_path / "second"]
    exact = [tiny_models.write(folder, scheme, config | DEEP, seed) for seed, folder in enumerate(folders)]
    stock, *others = serve(tmp_path, "reload", *folders, {}, PLUGIN, *[LOSSLESS] * (scheme == "bf16"))
    assert_as_close(stock, others, list(map(reference, folders, exact)))


@pytest.mark.skipif("JITGEMM_TEST_MODELS" not in os.environ, reason="needs two checkpoints")
def test_real_weights(tmp_path):
    folders = os.environ["JITGEMM_TEST_MODELS"].split(":")
    stock, *others = serve(tmp_path, "reload", *folders, {}, PLUGIN, LOSSLESS)
    assert_as_close(stock, others, list(map(reference, folders)))


def test_fp8_in_a_spawned_worker(tmp_path):
    exact = tiny_models.write(folder := tmp_path / "model", "fp8-row", DENSE | DEEP)
    spawned = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    stock, *others = serve(tmp_path, "plain", folder, folder, {}, PLUGIN | spawned)
    assert_as_close(stock, others, [reference(folder, exact)])


def test_shared_experts_on_a_second_stream(tmp_path):
    tiny_models.write(folder := tmp_path / "model", config=SHARED | DEEP)
    (stages,) = serve(tmp_path, "plain", folder, folder, PLUGIN)
    assert error(stages["first"], reference(folder)) < 0.03


def test_lora_over_packed_weights(tmp_path):
    exact = tiny_models.write(folder := tmp_path / "model", config=DENSE | DEEP)
    (adapter := tmp_path / "adapter").mkdir()
    name, generator = "model.layers.0.mlp.up_proj", torch.Generator().manual_seed(0)
    a, b = (0.1 * torch.randn(shape, generator=generator).bfloat16() for shape in ((8, HIDDEN), (WIDTH, 8)))
    factors = {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["up_proj"]}))
    (stages,) = serve(tmp_path, "lora", folder, adapter, LOSSLESS)
    assert error(stages["first"], reference(folder)) < 0.03
    exact[f"{name}.weight"] += b.float() @ a.float()
    assert error(stages["second"], reference(folder, exact)) < 0.03 < error(stages["second"], reference(folder))


def test_speculative_decoding(tmp_path):
    tiny_models.write(folder := tmp_path / "model", config=DENSE | DEEP)
    (stages,) = serve(tmp_path, "speculative", folder, folder, LOSSLESS)
    assert error(stages["first"], reference(folder)) < 0.03


def test_deterministic_mode_gives_a_prompt_the_same_bits_in_any_batch(tmp_path):
    tiny_models.write(folder := tmp_path / "model", config=SPARSE | DEEP)
    (stages,) = serve(tmp_path, "plain", folder, folder, PLUGIN | {"VLLM_BATCH_INVARIANT": "1"})
    assert torch.equal(stages["first"][0][1], stages["alone"][0][1])
    assert error(stages["first"], reference(folder)) < 0.03

"""`warm --for vllm` compiles what the plugin preloads in the real vLLM, and no more."""

import json

import pytest

import jitgemm
from tests.conftest import forget
from tests.servers import tiny_models
from tests.servers.checks import outcomes
from tests.servers.test_vllm import cuda, driver, fake_compiler, gpu  # noqa: F401
from tests.servers.tiny_models import DENSE, SPARSE
from tests.servers.vllm_models import load

PACKED = {"JITGEMM_PLUGIN_PACK": "lossless"}


@pytest.mark.parametrize(
    ("scheme", "config", "variables"),
    [
        ("bf16", DENSE, {}),
        ("bf16", SPARSE, PACKED),
        ("awq", DENSE | {"tie_word_embeddings": True}, PACKED),
        ("gptq", DENSE, {}),
        ("w4a16", SPARSE, {}),
        ("fp8-tensor", DENSE, {}),
        ("fp8-block", SPARSE, {}),
        ("modelopt-nvfp4", SPARSE, {}),
    ],
)
@pytest.mark.parametrize("tp", [1, 2])
def test_a_warmed_server_starts_frozen(cache_dir, tmp_path, monkeypatch, scheme, config, variables, tp):
    for name, value in (variables | {"JITGEMM_CUDA": "13"}).items():  # as the fake compiler is
        monkeypatch.setenv(name, value)
    tiny_models.write(folder := tmp_path / "model", scheme, config)
    warmed = jitgemm.warm(folder, for_="vllm", tp=tp)
    forget()
    jitgemm.freeze()
    load(folder, tp=tp, rank=tp - 1)
    assert jitgemm.stats().disk_hits == warmed.kernels


def test_a_projection_that_vllm_may_give_another_class_is_warmed_plain_too(cache_dir, tmp_path, monkeypatch):
    for name, value in (PACKED | {"JITGEMM_CUDA": "13"}).items():
        monkeypatch.setenv(name, value)
    config = DENSE | {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "intermediate_size": 768}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pad_token_id": 0}))
    jitgemm.warm(tmp_path, for_="vllm")
    forget()
    jitgemm.freeze()
    assert outcomes(load(tmp_path, load_format="dummy"))["gate_up_proj"][0] == "taken"

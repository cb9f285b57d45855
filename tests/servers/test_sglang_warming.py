"""`warm --for sglang` compiles what the plugin preloads in the real SGLang."""

import pytest

import jitgemm
from tests.conftest import forget
from tests.servers import fake_sglang, tiny_models
from tests.servers.test_sglang import QWEN, cuda, driver, fake_compiler, gpu  # noqa: F401
from tests.servers.tiny_models import DENSE, SPARSE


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

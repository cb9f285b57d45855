"""The examples that embed jitgemm in torch. Each checks its own results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jitgemm.gpu import driver

pytestmark = pytest.mark.lengthy


def run(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, "-m", *arguments], cwd=root, env=environment, text=True)


def test_a_llama_decodes_from_a_frozen_cache():
    pytest.importorskip("transformers")
    target = f"--target={driver.device(0).target}"
    assert "and compiled 0" in run("examples.llama_decode", "--small", "--batch", "2", "--steps", "8", target)


def test_ranks_share_a_cold_cache():
    launcher = ("torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    assert "kernels in the cache" in run(*launcher, "--local-addr=127.0.0.1", "-m", "examples.torchrun_ranks")


def test_whole_models_are_timed():
    pytest.importorskip("transformers")
    assert len(json.loads(run("examples.model_speed", "--small"))["results"]) == 8

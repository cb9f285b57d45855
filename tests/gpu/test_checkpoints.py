"""Checkpoints' layers, packed and read back. The unit tests hold the expected values to the formats' own libraries."""

import numpy as np
import pytest

import jitgemm
from tests.checkpoints import CASES, gpt_oss, scattered, to_torch

# One for each format, and those whose rows or columns move. Each needs a GEMM kernel of its own.
MULTIPLIED = ["awq", "gptq K shard, act-order", "gptq 8 bits", "fp8 fused", "compressed mxfp4", "modelopt fused"]
BYTES_AND_WORDS = ["gptq act-order", "gpt-oss", "modelopt"]


def packed_from(case):
    packed = jitgemm.PackedWeight.from_checkpoint(case.tensors, case.config)
    assert (packed.format, packed.shape) == (case.format, case.expected.shape)
    assert bool(packed.act_order_k) == case.has_act_order
    return packed


def on_gpu(case):
    return case.converted(lambda array: to_torch(array).cuda())


@pytest.mark.parametrize("name", CASES)
def test_unpack(name):
    case = CASES[name]()
    case.check(packed_from(on_gpu(case)).unpack().cpu().numpy())


@pytest.mark.parametrize("name", MULTIPLIED)
def test_linear_of_the_identity(torch, name):
    case = CASES[name]()
    identity = torch.eye(case.expected.shape[1], dtype=torch.bfloat16, device="cuda")
    result = jitgemm.linear(identity, packed := packed_from(on_gpu(case)))
    case.check(packed.unpack().cpu().numpy())
    assert torch.equal(result.T, packed.unpack().bfloat16())


@pytest.mark.parametrize("name", BYTES_AND_WORDS)
def test_tensors_on_the_cpu(name):
    case = CASES[name]()
    case.check(packed_from(case.converted(scattered)).unpack())
    case.check(packed_from(case.converted(to_torch)).unpack().cpu().numpy())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_strided_fp4_in_torchs_own_dtypes(torch, device):
    def strided(array, dtype):
        return torch.from_numpy(array.repeat(2, -1)).to(device)[..., ::2].view(dtype)

    case = gpt_oss("")
    blocks, scales = case.tensors["blocks"], case.tensors["scales"]
    case = case.given(blocks=strided(blocks, torch.float4_e2m1fn_x2), scales=strided(scales, torch.float8_e8m0fnu))
    case.check(packed_from(case).unpack().cpu().numpy())


@pytest.mark.parametrize("name", ["gptq act-order", "gpt-oss"])
def test_cupy(name):
    cupy, case = pytest.importorskip("cupy"), CASES[name]()
    case.check(packed_from(case.converted(lambda array: cupy.asarray(array.T.copy()).T)).unpack().get())


@pytest.mark.parametrize("name", BYTES_AND_WORDS)
def test_jax(monkeypatch, name):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, case = pytest.importorskip("jax"), CASES[name]()
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    case.check(np.asarray(packed_from(case.converted(jax.device_put)).unpack()))

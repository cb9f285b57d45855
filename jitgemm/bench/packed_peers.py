"""The peers of packed weights: cuBLAS on the plain weight, vLLM's Marlin and Machete, and Humming."""

import functools
import importlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from jitgemm.bench.peers import BLAS_BACKENDS, blas_backend
from jitgemm.bench.quantised import Codes, words_of
from jitgemm.errors import UnsupportedError

Way = Callable[[Any, Any, Any], Any]  # takes x, `out` and a copy of the weight, and writes `out` or returns its result

_MACHETE_COLUMNS = 128
_HUMMING_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # as vLLM asks for


class Contender(NamedTuple):
    """One library's form of one weight."""

    values: Any  # [N, K]: what it stands for
    nbytes: int
    copy: Callable[[], Any]  # makes another, in memory of its own
    ways: Callable[[int], list[Way]]  # for an M, which it may compile for. The fastest counts


def cublas(weight: Any) -> Contender:
    def multiply(backend: str, x: Any, out: Any, copy: Any) -> None:
        with blas_backend(backend):
            torch.mm(x, copy.T, out=out)

    ways: list[Way] = [functools.partial(multiply, backend) for backend in BLAS_BACKENDS]
    return Contender(weight, weight.nbytes, weight.clone, lambda m: ways)


def marlin_tensors(codes: Codes) -> dict[str, Any]:
    (ops, _), (n, k) = _vllm(), codes.values.shape
    tensors = {"b_q_weight": ops.gptq_marlin_repack(codes.words.T.contiguous(), codes.words.new_empty(0), k, n, 4)}
    # Each thread's columns of a run of 64 lie together, in the order in which it decodes them.
    scales = _transposed_runs(codes.scales.T, 8, 8)
    if codes.format != "int4":
        return tensors | {"b_scales": _transposed_runs(scales, 2, 2).view(torch.float8_e8m0fnu)}
    return tensors | {
        "b_scales": scales,
        "b_zeros": words_of(_transposed_runs(_transposed_runs(codes.zeros.T, 8, 8), 4, 2)),
    }


def marlin(codes: Codes, sms: int) -> Contender:
    """As vLLM calls it by default, with partial sums in fp32 and no atomics."""
    (ops, types), (n, k), tensors = _vllm(), codes.values.shape, marlin_tensors(codes)
    fixed = dict.fromkeys(("b_bias", "a_scales", "global_scale", "g_idx", "perm")) | {
        "workspace": codes.words.new_zeros(sms)
    }
    fixed |= {"b_q_type": types.uint4} if codes.format == "int4" else {"b_q_type": types.float4_e2m1f, "b_zeros": None}

    def multiply(x: Any, out: Any, copy: dict[str, Any]) -> Any:
        return ops.marlin_gemm(x, out, **copy, **fixed, size_m=len(x), size_n=n, size_k=k, use_fp32_reduce=True)

    return _holding(codes, tensors, lambda m: [multiply])


def machete(codes: Codes, sms: int) -> Contender:
    (ops, types), scales = _vllm(), codes.scales.T.contiguous()
    if codes.format != "int4":
        raise UnsupportedError(f"it has no {codes.format}")
    if len(codes.values) % _MACHETE_COLUMNS:
        raise UnsupportedError(f"it needs an N that is a multiple of {_MACHETE_COLUMNS}")
    tensors = {
        "b_q": ops.machete_prepack_B(codes.words.T, scales.dtype, types.uint4, scales.dtype),
        "b_group_scales": scales,
        "b_group_zeros": (-scales * codes.zeros.T).contiguous(),  # which it adds after scaling
    }
    fixed = {"b_type": types.uint4, "b_group_size": codes.group_size}
    return _holding(codes, tensors, lambda m: [lambda x, out, copy: ops.machete_mm(x, **copy, **fixed)])


def humming(codes: Codes, sms: int) -> Contender:
    """With programmatic dependent launch off and on."""
    layers, forward, tune, kernels = (
        importlib.import_module(f"humming.{name}") for name in ("layer", "forward", "tune", "kernel.humming")
    )
    scheme: dict[str, Any] = {"quant_method": "mxfp4"}
    given = {"weight": codes.words.view(torch.uint8), "weight_scale": codes.scales}
    if codes.format == "int4":
        scheme = {"dtype": "uint4", "group_size": codes.group_size, "has_zero_point": True}
        given |= {"weight": codes.words, "zero_point": words_of(codes.zeros.T).T}
    with codes.words.device:
        layer = layers.HummingLayer(*codes.values.shape, scheme, torch_dtype=codes.values.dtype, **_HUMMING_PADDING)
    layer.load_from_tensors(given)
    layer.transform()
    config, tensors = layer.humming_config, dict(layer.state_dict())
    locks = tensors.pop("locks")

    def way(m: int, pdl: bool) -> Way:
        # The argument `use_pdl` does not reach the GEMM, whose own switch is in its tuning.
        tuning = json.dumps(tune.get_heuristics_config(config, shape_m=m) | {"use_pdl": pdl})
        kernels.HummingKernel.prepare_kernels(config.to_str(), None, tuning)
        fixed = {"locks": locks, "tuning_config": tuning}
        return lambda x, out, copy: forward.humming_forward(config, x, outputs=out, **copy, **fixed)

    return _holding(codes, tensors, lambda m: [way(m, False), way(m, True)])


QUANTISED_PEERS = {"Marlin": marlin, "Machete": machete, "Humming": humming}


def _holding(codes: Codes, tensors: dict[str, Any], ways: Callable[[int], list[Way]]) -> Contender:
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    return Contender(codes.values, nbytes, lambda: {name: tensor.clone() for name, tensor in tensors.items()}, ways)


def _transposed_runs(matrix: Any, rows: int, columns: int) -> Any:
    """Reads each run of `rows * columns` elements of a row as a small matrix, and transposes that."""
    return matrix.unflatten(1, (-1, rows, columns)).mT.flatten(1).contiguous()


def _vllm() -> tuple[Any, Any]:
    """Its kernels and their types. Its helpers for Marlin would import the whole server."""
    return importlib.import_module("vllm._custom_ops"), importlib.import_module("vllm.scalar_type").scalar_types

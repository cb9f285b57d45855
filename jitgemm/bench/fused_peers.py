"""The unfused ways to do what a fused call does: a GEMM, with one kernel of Inductor's before or after it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from jitgemm import process
from jitgemm.bench.peers import BLAS_BACKENDS, Call, Tensors, blas_backend
from jitgemm.bench.suites import Case
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import GEMM
from jitgemm.dispatch.quantizing import Recipe, quantized
from jitgemm.spec.formats import SCALE_BLOCK
from jitgemm.spec.operands import SLOTS
from jitgemm.spec.quantising import LARGEST_CODES, RESULT_CODES

_TOP = LARGEST_CODES[RESULT_CODES]


def _gated(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda y: function(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]


def _clamped_swiglu(y: Any) -> Any:
    gate, up = y[:, ::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


IN_TORCH: dict[str, Callable[..., Any]] = {
    "SwiGLU": _gated(functional.silu),
    "GeGLU": _gated(functional.gelu),
    "soft-cap": lambda y: 30 * torch.tanh(y / 30),
    "clamped SwiGLU": _clamped_swiglu,
    "gain and residual": lambda y, gain, residual: gain * y + residual,
}


def _quantize(x: Any, scaling: str) -> tuple[Any, Any]:
    parts = x.float().reshape(
        {"tensor": (1, 1, -1), "row": (len(x), 1, -1), "block": (len(x), -1, SCALE_BLOCK)}[scaling]
    )
    scales = parts.abs().amax(-1, keepdim=True).clamp(min=1e-10) / _TOP
    return (parts / scales).clamp(-_TOP, _TOP).to(torch.float8_e4m3fn).view(x.shape), scales[..., 0].T.contiguous().T


@process.once
def _compiled(function: Callable[..., Any]) -> Any:
    torch._dynamo.config.cache_size_limit = 64  # or later shapes would silently run eagerly
    return torch.compile(function, dynamic=False, fullgraph=True)


def inductors_quantize(x: Any, scaling: str) -> tuple[Any, Any]:
    """Block scales are column-major, which suits every GEMM."""
    return _compiled(_quantize)(x, scaling)  # type: ignore[no-any-return]


def arrays_in(x: Tensors) -> list[Any]:
    return [array for slot in SLOTS if (array := getattr(x, slot)) is not None]


def unfused_peers(case: Case) -> dict[str, list[Call]]:
    if case.quantize_a:
        return {
            "Inductor + jitgemm": [_quantised_first],
            "Inductor + cuBLAS": [functools.partial(_quantised_first, is_ours=False)],
        }
    if case.quantize_out:
        return {"jitgemm + Inductor": [lambda x: inductors_quantize(_scaled(x, activation=case.activation), "block")]}
    ways: list[Call] = [functools.partial(_with_epilogue, IN_TORCH[case.name], each) for each in BLAS_BACKENDS]
    return {"cuBLAS + Inductor": ways}


def plain_call(case: Case, first: Tensors) -> Call:
    """jitgemm's GEMM with none of the fused work."""
    if case.quantize_a:
        a, scales = quantized(first.a, Recipe("block"))
        scale_a = scales.T.contiguous().T
        return lambda x: _scaled(x._replace(a=a, scale_a=scale_a), x.out)
    out = first.a.new_empty(case.m, case.n // (1 + case.quantize_out), dtype=torch.bfloat16)
    if case.quantize_out:
        return lambda x: _scaled(x, out, activation=case.activation)
    return lambda x: execute(GEMM, x.a, x.b, out, {})


def _scaled(x: Tensors, out: Any = None, **more: Any) -> Any:
    return execute(GEMM, x.a, x.b, out, {"scale_a": x.scale_a, "scale_b": x.scale_b, "scaling": "block", **more})


def _quantised_first(x: Tensors, is_ours: bool = True) -> Any:
    a, scale_a = inductors_quantize(x.a, "block")
    if is_ours:
        return _scaled(x._replace(a=a, scale_a=scale_a), x.out)
    return torch._scaled_mm(a, x.b, scale_a, x.scale_b, out_dtype=x.out.dtype, out=x.out)


def _with_epilogue(function: Callable[..., Any], backend: str, x: Tensors) -> Any:
    with blas_backend(backend):
        sums = torch.mm(x.a, x.b)
    return _compiled(function)(sums, *arrays_in(x))

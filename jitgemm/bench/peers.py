"""Other libraries' calls. Each takes a case's operands as torch tensors, and writes `out` or returns its result."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jitgemm import process
from jitgemm.bench import programs
from jitgemm.bench.suites import Case
from jitgemm.spec.operands import Operands
from jitgemm.spec.problem import Problem

Tensors = Operands[Any]
Call = Callable[[Tensors], Any]

BLAS_BACKENDS = ("cublas", "cublaslt")

_PACKAGES = ("deep_gemm", "vllm", "humming")  # where one of these lacks another package, the error names that
_BLOCK_SCALED_ROWS = 4  # cuBLAS takes only multiples of this


def peers_of(case: Case, problem: Problem, first: Tensors) -> dict[str, list[Call]]:
    """Each peer's ways to do the work, of which the fastest counts."""
    if case.convolution:
        return {"cuDNN": [functools.partial(_cudnn, case.convolution.steps, problem.traits.tf32)]}
    if case.scaling == "block":
        deep_gemm: dict[str, list[Call]] = {"DeepGEMM": [functools.partial(_deep_gemm, case)]}
        return deep_gemm if case.grouping else deep_gemm | {"cuBLAS": [_on_padded_rows(_scaled_mm, first)]}
    if case.scaling:
        return {"torch._scaled_mm": [_scaled_mm]}
    if case.grouping:
        return {"torch._grouped_mm": [lambda x: torch._grouped_mm(x.a, x.b, x.groups)]}
    if problem.dtype == "int8":  # which has only the one back end
        return {"cuBLAS": [lambda x: torch._int_mm(x.a, x.b, out=x.out)]}
    sums = first.out.new_empty(problem.m, problem.n) if problem.gated else None
    ways = [(backend, 0) for backend in BLAS_BACKENDS] + [("cublaslt", case.held_sms)] * bool(case.held_sms)
    return {"cuBLAS": [functools.partial(_cublas, *way, problem, sums) for way in ways]}


def why_missing(refusal: Exception) -> str:
    """Each library has errors of its own, and some assert."""
    if isinstance(refusal, ModuleNotFoundError) and str(refusal.name).partition(".")[0] in _PACKAGES:
        return "not installed"
    return (str(refusal).strip() or type(refusal).__name__).splitlines()[0][:200]


@contextlib.contextmanager
def blas_backend(backend: str) -> Iterator[None]:
    previous = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library(backend)
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(previous)


def _cublas(backend: str, held_sms: int, problem: Problem, sums: Any, x: Tensors) -> None:
    """`sums` is for a gated activation, which a second kernel applies."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.allow_tf32 = matmul.allow_tf32, problem.tf32
    if held_sms:
        torch._C._set_sm_carveout_experimental(held_sms)
    try:
        with blas_backend(backend):
            torch.mm(x.a, x.b, out=x.out if sums is None else sums)
    finally:
        matmul.allow_tf32 = previous
        if held_sms:
            torch._C._set_sm_carveout_experimental(None)
    if sums is not None:
        programs.activate(str(problem.activation), sums, x.out)


def _cudnn(steps: dict[str, Any], tf32: bool, x: Tensors) -> Any:
    """In benchmark mode, on channels_last tensors."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32):
        return torch.conv2d(x.a.permute(0, 3, 1, 2), x.b.permute(0, 3, 1, 2), **steps).permute(0, 2, 3, 1)


def _scaled_mm(x: Tensors) -> Any:
    return torch._scaled_mm(x.a, x.b, x.scale_a, x.scale_b, out_dtype=x.out.dtype, out=x.out)


def _on_padded_rows(call: Call, first: Tensors) -> Call:
    """The padding is done once, and is not timed."""
    m, scale_a = len(first.a), first.scale_a
    if not m % _BLOCK_SCALED_ROWS:
        return call
    assert scale_a is not None
    rows = torch.arange(m + -m % _BLOCK_SCALED_ROWS) % m
    a = first.a.view(torch.uint8)[rows].view(first.a.dtype)  # torch cannot index FP8 everywhere
    padded = {"a": a, "out": first.out[rows], "scale_a": scale_a[rows].T.contiguous().T}
    return lambda x: call(x._replace(**padded))[:m]


def _deep_gemm(case: Case, x: Tensors) -> None:
    assert x.scale_b is not None
    module, matrices = _deep_gemm_module(), ((x.a, x.scale_a), (x.b.mT, x.scale_b.mT), x.out)
    if case.grouping is None:
        module.fp8_gemm_nt(*matrices, compiled_dims="nk")
    elif case.grouping == "counts":
        module.m_grouped_fp8_fp4_gemm_nt_masked(*matrices, x.groups, case.m)
    else:
        sums = {"use_psum_layout": True, "expected_m_for_psum_layout": case.m} if case.grouping == "offsets" else {}
        module.m_grouped_fp8_gemm_nt_contiguous(*matrices, x.groups, **sums)


@process.once
def _deep_gemm_module() -> Any:
    module = importlib.import_module("deep_gemm")
    # Servers turn this on. SGLang's wheel has the switch only in its extension.
    if set_pdl := getattr(module, "set_pdl", None) or getattr(module._C, "set_pdl", None):
        set_pdl(True)
    return module

"""The operators `jitgemm::linear` and `jitgemm::gemm`. They choose their kernel as they run, so M stays symbolic."""

from typing import Any

import torch
from torch import Tensor

import jitgemm

# Far cheaper per call than `custom_op`. The registrations last as long as this object.
library = torch.library.Library("jitgemm", "FRAGMENT")

_OPTIONS = (
    "str? activation, ScalarType? out_dtype, SymInt? sm_count, bool constant_b, bool batch_invariant, str dynamic"
)


def run_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: Any,
    sm_count: int | None,
    constant_b: bool,
    batch_invariant: bool,
    dynamic: str,
) -> Tensor:
    return jitgemm.linear(
        x,
        weight,
        bias,
        activation=activation,
        out_dtype=out_dtype,
        tf32=takes_tf32(x.dtype),
        sm_count=sm_count,
        constant_b=constant_b,
        batch_invariant=batch_invariant,
        dynamic=dynamic,
    )


def run_gemm(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, alpha: float, beta: float, *options: Any
) -> Tensor:
    names = ("activation", "out_dtype", "sm_count", "constant_b", "batch_invariant", "dynamic")
    tf32 = takes_tf32(a.dtype)
    return jitgemm.gemm(a, b, c, bias=bias, alpha=alpha, beta=beta, tf32=tf32, **dict(zip(names, options, strict=True)))


def takes_tf32(dtype: Any) -> bool:
    if dtype is not torch.float32:
        return False
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, reading the older switch raises once the newer one has been set.
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    torch._check(x.dim() > 0 and weight.dim() == 2, lambda: "x must be [..., K] and weight [N, K]")
    return _fake_result(x, weight.mT, x.shape[:-1], *options)


def _fake_gemm(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, alpha: float, beta: float, *options: Any
) -> Tensor:
    torch._check({a.dim(), b.dim()} <= {2, 3}, lambda: "a and b must each be a matrix or a batch of matrices")
    return _fake_result(a, b, (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2]), *options)


def _fake_result(a: Tensor, b: Tensor, leading: Any, activation: str | None, out_dtype: Any, *_: Any) -> Tensor:
    k, n = b.shape[-2:]
    torch._check(a.shape[-1] == k, lambda: f"the first operand has K = {a.shape[-1]} but the second has K = {k}")
    dtype = out_dtype or (torch.int32 if a.dtype is torch.int8 else a.dtype)
    return a.new_empty((*leading, n // 2 if activation == "swiglu" else n), dtype=dtype)


def _define(name: str, operands: str, run: Any, fake: Any) -> Any:
    library.define(f"{name}({operands}, {_OPTIONS}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
    library.impl(name, run, "CompositeExplicitAutograd")  # every device, so that a CPU tensor gets jitgemm's own error
    torch.library.register_fake(f"jitgemm::{name}", fake, lib=library)
    return getattr(torch.ops.jitgemm, name).default


linear = _define("linear", "Tensor x, Tensor weight, Tensor? bias", run_linear, _fake_linear)
gemm = _define("gemm", "Tensor a, Tensor b, Tensor? bias, Tensor? c, float alpha, float beta", run_gemm, _fake_gemm)

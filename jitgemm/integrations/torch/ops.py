"""The operators, such as `jitgemm::linear`. They choose their kernel as they run, so M stays symbolic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import jitgemm

# Far cheaper per call than `custom_op`. The registrations last as long as this object.
library = torch.library.Library("jitgemm", "FRAGMENT")

_OPTIONS = (
    "str? activation, ScalarType? out_dtype, SymInt? sm_count, bool constant_b, bool batch_invariant, str dynamic"
)
_GEMM = "Tensor a, Tensor b, Tensor? bias, Tensor? c, float alpha, float beta"
_SCALES = "Tensor? scale_a, Tensor? scale_b, str? scaling, bool fast_accumulation"
_SCALED_LINEAR = f"Tensor x, Tensor weight, Tensor? bias, {_SCALES}"
_SCALED_GEMM = f"Tensor a, Tensor b, Tensor? bias, Tensor? c, {_SCALES}, float alpha, float beta"
_GROUPED_GEMM = (
    f"Tensor a, Tensor b, Tensor? bias, Tensor? offsets, Tensor? counts, {_SCALES}, str axis, SymInt? expected_m"
)

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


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


def _runner(function: str, operands: str) -> Callable[..., Tensor]:
    """Passes an operator's arguments on under the names that its schema gives them."""
    names = [argument.split()[-1] for argument in f"{operands}, {_OPTIONS}".split(",")][2:]

    def run(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        return getattr(jitgemm, function)(a, b, tf32=takes_tf32(a.dtype), **dict(zip(names, rest, strict=True)))

    return run


run_gemm = _runner("gemm", _GEMM)
run_scaled_linear = _runner("linear", _SCALED_LINEAR)
run_scaled_gemm = _runner("gemm", _SCALED_GEMM)
run_grouped_gemm = _runner("grouped_gemm", _GROUPED_GEMM)


def takes_tf32(dtype: Any) -> bool:
    if dtype is not torch.float32:
        return False
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, reading the older switch raises once the newer one has been set.
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def _fake_linear(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    torch._check(x.dim() > 0 and weight.dim() == 2, lambda: "x must be [..., K] and weight [N, K]")
    return _fake_result(x, weight.mT, x.shape[:-1], rest)


def _fake_gemm(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    torch._check({a.dim(), b.dim()} <= {2, 3}, lambda: "a and b must each be a matrix or a batch of matrices")
    return _fake_result(a, b, (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2]), rest)


def _fake_grouped_gemm(a: Tensor, b: Tensor, bias: Any, offsets: Any, counts: Any, *rest: Any) -> Tensor:
    along_k = rest[_SCALES.count(",") + 1] == "k"
    torch._check((offsets is None) != (counts is None), lambda: "pass either offsets or counts, and not both")
    torch._check(not along_k or counts is None, lambda: "axis='k' takes offsets, and not counts")
    ranks = (2 if counts is None else 3, 2 if along_k else 3)
    torch._check((a.dim(), b.dim()) == ranks, lambda: f"a must have {ranks[0]} dimensions here, and b {ranks[1]}")
    return _fake_result(a, b, (offsets.shape[0], a.shape[0]) if along_k else a.shape[:-1], rest)


def _fake_result(a: Tensor, b: Tensor, leading: Any, rest: tuple[Any, ...]) -> Tensor:
    activation, out_dtype, *_ = rest[-_OPTIONS.count(",") - 1 :]
    k, n = b.shape[-2:]
    torch._check(a.shape[-1] == k, lambda: f"the first operand has K = {a.shape[-1]} but the second has K = {k}")
    dtype = out_dtype or (torch.int32 if a.dtype is torch.int8 else torch.bfloat16 if a.dtype in FP8 else a.dtype)
    return a.new_empty((*leading, n // 2 if activation == "swiglu" else n), dtype=dtype)


def define(name: str, operands: str, run: Any, fake: Any) -> Any:
    library.define(f"{name}({operands}, {_OPTIONS}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
    library.impl(name, run, "CompositeExplicitAutograd")  # every device, so that a CPU tensor gets jitgemm's own error
    torch.library.register_fake(f"jitgemm::{name}", fake, lib=library)
    return getattr(torch.ops.jitgemm, name).default


linear = define("linear", "Tensor x, Tensor weight, Tensor? bias", run_linear, _fake_linear)
gemm = define("gemm", _GEMM, run_gemm, _fake_gemm)
scaled_linear = define("scaled_linear", _SCALED_LINEAR, run_scaled_linear, _fake_linear)
scaled_gemm = define("scaled_gemm", _SCALED_GEMM, run_scaled_gemm, _fake_gemm)
grouped_gemm = define("grouped_gemm", _GROUPED_GEMM, run_grouped_gemm, _fake_grouped_gemm)

"""The GEMM operators. Their backward passes are made of the operators, and so compile and differentiate too."""

import math
from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.errors import UnsupportedError
from jitgemm.integrations.torch.activations import Backward
from jitgemm.integrations.torch.operator import Operator
from jitgemm.spec.epilogues import is_gated
from jitgemm.spec.formats import DTYPES, FORMATS, FP8
from jitgemm.spec.quantising import RESULT_CODES, scales_shape
from jitgemm.spec.rows import ROW_LAYOUTS

FP8_DTYPES = tuple(getattr(torch, DTYPES[name].long_name) for name in FP8)

_DEFAULT_RESULTS = {
    getattr(torch, DTYPES[name].long_name): getattr(torch, DTYPES[format.results[0]].long_name)
    for name, format in FORMATS.items()
}

# The gradient of a is M x K summed over N, and that of b is K x N summed over M: a dynamic M becomes a dynamic K.
_FOR_A, _FOR_B, _FOR_B_TRANSPOSED = (str.maketrans("mnk", letters) for letters in ("mkn", "knm", "kmn"))

_ALIGNED_ROWS = 8

# From 2.9 on, reading that switch raises once the newer one has been set. Comparing versions costs two launches' time.
_HAS_ONLY_OLDER_SWITCH = torch.__version__ < "2.9"


def takes_tf32(dtype: Any, convolves: bool = False) -> bool:
    if dtype is not torch.float32:
        return False
    older = torch.backends.cudnn if convolves else torch.backends.cuda.matmul
    if _HAS_ONLY_OLDER_SWITCH:
        return bool(older.allow_tf32)
    return bool((older.conv if convolves else older).fp32_precision == "tf32")


def _with_tf32(function: str) -> Any:
    return lambda a, b, **keywords: getattr(jitgemm, function)(a, b, tf32=takes_tf32(a.dtype), **keywords)


def fake_result(
    a: Tensor, leading: Any, n: int, activation: str | None, out_dtype: Any, quantize_out: bool = False, **_: Any
) -> Any:
    shape = (*leading, n // 2 if is_gated(activation) else n)
    if quantize_out:
        return fake_quantised(a, shape, "block", getattr(torch, DTYPES[RESULT_CODES].long_name), False)
    return a.new_empty(shape, dtype=out_dtype or _DEFAULT_RESULTS.get(a.dtype, a.dtype))


def fake_quantised(like: Tensor, shape: Any, scaling: str, dtype: torch.dtype, weight: bool) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape, dtype=dtype), like.new_empty(scales_shape(shape, scaling, weight), dtype=torch.float32)


def _fake_product(a: Tensor, b: Tensor, leading: Any, keywords: dict[str, Any]) -> Tensor:
    k, n = b.shape[-2:]
    torch._check(a.shape[-1] == k, lambda: f"the first operand has K = {a.shape[-1]} but the second has K = {k}")
    return fake_result(a, leading, n, **keywords)


def fake_linear(x: Tensor, weight: Tensor, **keywords: Any) -> Tensor:
    torch._check(x.dim() > 0 and weight.dim() == 2, lambda: "x must be [..., K] and weight [N, K]")
    return _fake_product(x, weight.mT, x.shape[:-1], keywords)


def fake_gemm(a: Tensor, b: Tensor, **keywords: Any) -> Tensor:
    torch._check(a.dim() > 0 and b.dim() > 0, lambda: "a and b must each have a dimension")
    leading = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1])
    if b.dim() > 1:
        return _fake_product(a, b, leading, keywords)
    column = _fake_product(a, b[:, None], leading, keywords)
    return column.new_empty(leading)


def fake_grouped_gemm(a: Tensor, b: Tensor, offsets: Any, counts: Any, axis: str, **keywords: Any) -> Tensor:
    torch._check((offsets is None) != (counts is None), lambda: "pass either offsets or counts, and not both")
    torch._check(axis != "k" or counts is None, lambda: "axis='k' takes offsets, and not counts")
    rows = ROW_LAYOUTS["k" if axis == "k" else "offsets" if counts is None else "counts"]
    ranks = (len(rows.a), len(rows.b))
    torch._check((a.dim(), b.dim()) == ranks, lambda: f"a must have {ranks[0]} dimensions here, and b {ranks[1]}")
    return _fake_product(a, b, (offsets.shape[0], a.shape[0]) if axis == "k" else a.shape[:-1], keywords)


def linear_backward(call: Backward, grad: Tensor) -> dict[str, Tensor]:
    grads = _dense_gradients(call, _as_rows(grad), call.saved["a"], call.saved["b"].mT)
    return grads | ({"b": grads["b"].mT} if "b" in grads else {}) | _term_gradients(call, grad, grad)


def gemm_backward(call: Backward, grad: Tensor) -> dict[str, Tensor]:
    a, b, of_matrices = call.saved["a"], call.saved["b"], grad
    if b.dim() == 1:
        b, of_matrices = b[:, None], grad[..., None]
    terms = _term_gradients(call, grad, of_matrices)
    if a.dim() == 1:
        a, of_matrices = a[None], of_matrices.unsqueeze(-2)
    grads = _dense_gradients(call, of_matrices, a, b)
    return {name: each.reshape(call.shapes[name]) for name, each in grads.items()} | terms


def _dense_gradients(call: Backward, grad: Tensor, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    narrow, grads = grad.to(a.dtype), {}
    factor = {} if call.options["alpha"] is None else {"alpha": call.options["alpha"]}
    if "a" in call.needs:
        of_a = _for_a(gemm, call, narrow, b, **factor)
        grads["a"] = of_a.view(a.shape) if grad.dim() == 2 else of_a.sum_to_size(a.shape)
    if "b" in call.needs:  # where a batch shares b, stacking it into the rows lets the GEMM do the sum
        stacked = (_as_rows(narrow), _as_rows(a)) if b.dim() == 2 else (narrow, a)
        grads["b"] = _for_b(gemm, call, *stacked, b, **factor).sum_to_size(b.shape)
    return grads


def _term_gradients(call: Backward, grad: Tensor, with_columns: Tensor) -> dict[str, Tensor]:
    """`with_columns` is `grad` with N as its last axis, which a product with a vector lacks."""
    grads = {}
    if "bias" in call.needs:
        grads["bias"] = _as_rows(with_columns).sum(0)
    if "c" in call.needs:
        of_c, beta = grad.sum_to_size(call.shapes["c"]), call.options["beta"]
        grads["c"] = of_c if beta is None else beta * of_c
    return grads


def grouped_backward(call: Backward, grad: Tensor) -> dict[str, Tensor]:
    a, b, offsets, options = call.saved["a"], call.saved["b"], call.saved.get("offsets"), call.options
    if offsets is None or options["axis"] != "m" or "scale_b" in call.shapes or a.itemsize == 1:
        raise UnsupportedError("grouped_gemm has a backward pass only by offsets along M, with no FP8 and no scales")
    grad, along_k, grads = grad.to(a.dtype), {"offsets": offsets, "axis": "k"}, {}
    if "a" in call.needs:
        grads["a"] = _for_a(grouped_gemm, call, grad, b, offsets=offsets, expected_m=options["expected_m"])
    if "b" in call.needs:
        grads["b"] = _for_b(grouped_gemm, call, grad, a, b, **along_k)
    if "bias" in call.needs:
        ones, dtype = grad.new_ones(grad.shape[0], _ALIGNED_ROWS).mT, torch.promote_types(a.dtype, torch.float32)
        by_group = grouped_gemm(ones, grad, out_dtype=dtype, sm_count=options["sm_count"], dynamic="k", **along_k)[:, 0]
        grads["bias"] = by_group if len(call.shapes["bias"]) == 2 else by_group.sum(0)
    return grads


def _for_a(multiply: Operator, call: Backward, grad: Tensor, b: Tensor, **keywords: Any) -> Tensor:
    # The caller's constant_b was about the forward pass, so it is not passed on.
    keywords |= {name: call.options[name] for name in ("sm_count", "batch_invariant")}
    return multiply(grad, b.mT, dynamic=call.options["dynamic"].translate(_FOR_A), **keywords)


def _for_b(multiply: Operator, call: Backward, grad: Tensor, a: Tensor, b: Tensor, **keywords: Any) -> Tensor:
    """Laid out as `b` is, which spares autograd a copy."""
    dynamic, keywords["sm_count"] = call.options["dynamic"], call.options["sm_count"]
    if b.stride(-2) == 1:
        return multiply(grad.mT, a, dynamic=dynamic.translate(_FOR_B_TRANSPOSED), **keywords).mT
    return multiply(a.mT, grad, dynamic=dynamic.translate(_FOR_B), **keywords)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


SCALES = ("scale_a", "scale_b", "scaling", "fast_accumulation", "quantize_a")
_SCALED = " ".join(SCALES)

_TERMS = "bias c alpha beta"
_GROUPS = "bias offsets counts axis expected_m"

linear = Operator("linear", f"x weight {_TERMS}", _with_tf32("linear"), fake_linear, linear_backward)
gemm = Operator("gemm", f"a b {_TERMS}", _with_tf32("gemm"), fake_gemm, gemm_backward)
scaled_linear = Operator("scaled_linear", f"x weight {_TERMS} {_SCALED}", _with_tf32("linear"), fake_linear, None)
scaled_gemm = Operator("scaled_gemm", f"a b {_TERMS} {_SCALED}", _with_tf32("gemm"), fake_gemm, None)
grouped_gemm = Operator(
    "grouped_gemm", f"a b {_GROUPS} {_SCALED}", _with_tf32("grouped_gemm"), fake_grouped_gemm, grouped_backward
)

# For quantize_out, since the number of an operator's results is fixed.
QUANTISING = {
    function: Operator(
        f"quantizing_{function}",
        f"{arguments} {_SCALED} quantize_out",
        _with_tf32(function),
        fake,
        None,
        returns="(Tensor, Tensor)",
    )
    for function, arguments, fake in (
        ("linear", f"x weight {_TERMS}", fake_linear),
        ("gemm", f"a b {_TERMS}", fake_gemm),
        ("grouped_gemm", f"a b {_GROUPS}", fake_grouped_gemm),
    )
}

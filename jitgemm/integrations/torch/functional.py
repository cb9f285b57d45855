"""`linear`, `gemm` and `grouped_gemm`, as torch's own functions behave."""

from typing import Any

import torch
from torch import Tensor

from jitgemm.errors import ArgumentTypeError
from jitgemm.integrations.torch import operators, packed
from jitgemm.integrations.torch.operator import Operator
from jitgemm.integrations.torch.operators import FP8_DTYPES, SCALES
from jitgemm.spec.packing import Packed


def linear(x: Tensor, weight: Tensor | Packed, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`jitgemm.linear`, with a backward pass, autocast, torch's tf32 switch and support for `torch.compile`."""
    if isinstance(weight, Packed):
        return _with_packed(packed.linear, x, weight, {"bias": bias, **options})
    operator = operators.scaled_linear if _is_scaled(x, options) else operators.linear
    return with_autocast(operator, x, weight, {"bias": bias, **options})


def gemm(a: Tensor, b: Tensor | Packed, c: Tensor | None = None, **options: Any) -> Tensor:
    """`jitgemm.gemm`, with all that `linear` adds."""
    if isinstance(b, Packed):
        return _with_packed(packed.gemm, a, b, {"c": c, **options})
    return with_autocast(operators.scaled_gemm if _is_scaled(a, options) else operators.gemm, a, b, {"c": c, **options})


def grouped_gemm(a: Tensor, b: Tensor | Packed, *, dynamic: str | None = None, **options: Any) -> Tensor:
    """`jitgemm.grouped_gemm`, with all that `linear` adds. Only unscaled `offsets` along M have a backward pass."""
    options["dynamic"] = options.get("axis", "m") if dynamic is None else dynamic
    if isinstance(b, Packed):
        return _with_packed(packed.grouped_gemm, a, b, options)
    return with_autocast(operators.grouped_gemm, a, b, options)


def _with_packed(operator: Operator, a: Tensor, weight: Packed, options: dict[str, Any]) -> Tensor:
    if _is_scaled(a, options):
        raise ArgumentTypeError("a PackedWeight holds its own scales, and takes bf16 or fp16 activations with none")
    storage, fields = packed.taken_apart(weight)
    return with_autocast(operator, a, storage, options | fields)


def with_autocast(operator: Operator, a: Tensor, b: Tensor, options: dict[str, Any]) -> Tensor:
    if torch.is_autocast_enabled("cuda"):
        if autocast_dtype(b.dtype) != b.dtype:  # a cast is queued work that writes the weight
            options["constant_b"] = False
        a, b = _cast(a), _cast(b)
        for name in ("bias", "c"):
            if options.get(name) is not None:
                options[name] = _cast(options[name])
    return operator(a, b, **options)


def autocast_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a GPU tensor of this dtype is multiplied in, here and now."""
    is_cast = (
        torch.is_autocast_enabled("cuda") and dtype.is_floating_point and dtype not in (torch.float64, *FP8_DTYPES)
    )
    return torch.get_autocast_dtype("cuda") if is_cast else dtype


def _cast(tensor: Tensor) -> Tensor:
    return tensor if autocast_dtype(tensor.dtype) == tensor.dtype else tensor.to(autocast_dtype(tensor.dtype))


def _is_scaled(a: Tensor, options: dict[str, Any]) -> bool:
    """If not, it takes the keywords about scales out of `options`."""
    # By identity, since torch.fx cannot branch on a proxy's `==`.
    if a.dtype is FP8_DTYPES[0] or a.dtype is FP8_DTYPES[1] or options.get("scale_a") is not None:
        return True
    if options.get("scale_b") is not None or options.get("scaling") is not None:
        return True
    for name in SCALES:
        options.pop(name, None)
    return False

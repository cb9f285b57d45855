"""`linear`, `gemm` and `grouped_gemm`, as torch's own functions behave."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitgemm.errors import ArgumentTypeError
from jitgemm.integrations.torch import eager, operators, packed
from jitgemm.integrations.torch.operator import is_watched
from jitgemm.integrations.torch.operators import FP8_DTYPES, SCALES
from jitgemm.spec.packing import Packed


def linear(x: Tensor, weight: Tensor | Packed, bias: Tensor | None = None, **options: Any) -> Any:
    """`jitgemm.linear`, with a backward pass, autocast, torch's tf32 switch and support for `torch.compile`."""
    if not is_watched() and eager.takes(x, weight, bias, options):
        if torch.is_autocast_enabled("cuda"):
            return _with_casts(x, weight, bias, options)
        return eager.linear(x, weight, bias, options)
    return _call("linear", x, weight, {"bias": bias, **options})


def gemm(a: Tensor, b: Tensor | Packed, c: Tensor | None = None, **options: Any) -> Any:
    """`jitgemm.gemm`, with all that `linear` adds."""
    return _call("gemm", a, b, {"c": c, **options})


def grouped_gemm(a: Tensor, b: Tensor | Packed, *, dynamic: str | None = None, **options: Any) -> Any:
    """`jitgemm.grouped_gemm`, with all that `linear` adds. Only unscaled `offsets` along M have a backward pass."""
    options["dynamic"] = options.get("axis", "m") if dynamic is None else dynamic
    return _call("grouped_gemm", a, b, options)


_PLAIN = {"linear": operators.linear, "gemm": operators.gemm, "grouped_gemm": operators.grouped_gemm}
_SCALED = {**_PLAIN, "linear": operators.scaled_linear, "gemm": operators.scaled_gemm}
_PACKED = {"linear": packed.linear, "gemm": packed.gemm, "grouped_gemm": packed.grouped_gemm}


def _call(function: str, a: Tensor, b: Tensor | Packed, options: dict[str, Any]) -> Any:
    is_scaled, quantizes = _is_scaled(a, options), options.pop("quantize_out", False)
    if quantizes:
        options["quantize_out"] = quantizes
    if not isinstance(b, Packed):
        return with_autocast(
            (operators.QUANTISING if quantizes else _SCALED if is_scaled else _PLAIN)[function], a, b, options
        )
    if is_scaled:
        raise ArgumentTypeError("a PackedWeight holds its own scales, and takes bf16 or fp16 activations with none")
    storage, fields = packed.taken_apart(b)
    return with_autocast((packed.QUANTISING if quantizes else _PACKED)[function], a, storage, options | fields)


def _with_casts(x: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
    def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        return eager.linear(x, weight, bias, options)

    return with_autocast(multiply, x, weight, {"bias": bias, **options})


def with_autocast(operator: Callable[..., Tensor], a: Tensor, b: Tensor, options: dict[str, Any]) -> Tensor:
    if torch.is_autocast_enabled("cuda"):
        if autocast_dtype(b.dtype) != b.dtype:  # a cast is queued work that writes the weight
            options["constant_b"] = False
        a, b = autocast(a), autocast(b)
        for name in ("bias", "c"):
            if options.get(name) is not None:
                options[name] = autocast(options[name])
    return operator(a, b, **options)


def autocast_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a GPU tensor of this dtype is multiplied in, here and now."""
    is_cast = (
        torch.is_autocast_enabled("cuda") and dtype.is_floating_point and dtype not in (torch.float64, *FP8_DTYPES)
    )
    return torch.get_autocast_dtype("cuda") if is_cast else dtype


def autocast(tensor: Tensor) -> Tensor:
    return tensor if autocast_dtype(tensor.dtype) == tensor.dtype else tensor.to(autocast_dtype(tensor.dtype))


def _is_scaled(a: Tensor, options: dict[str, Any]) -> bool:
    """If not, it takes the keywords about scales out of `options`."""
    # By identity, since torch.fx cannot branch on a proxy's `==`.
    if a.dtype is FP8_DTYPES[0] or a.dtype is FP8_DTYPES[1] or options.get("scale_a") is not None:
        return True
    if options.get("scale_b") is not None or options.get("scaling") is not None or options.get("quantize_a"):
        return True
    for name in SCALES:
        options.pop(name, None)
    return False

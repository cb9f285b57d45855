"""The residual norm, as a provider of vLLM's own operator. So vLLM's passes that fuse it with a collective go first."""

import functools

import torch
from torch import Tensor
from vllm.ir.ops import fused_add_rms_norm

_PROVIDER = "jitgemm"
_taken: set[tuple[int, torch.dtype]] = set()  # the widths and dtypes whose kernels are loaded


def route(weight: Tensor) -> None:
    """For every norm that has such a weight."""
    _register()
    _taken.add((len(weight), weight.dtype))
    if _PROVIDER not in (others := fused_add_rms_norm.get_priority()):
        fused_add_rms_norm.set_default([_PROVIDER, *(others or ["native"])])


@functools.cache
def _register() -> None:
    fused_add_rms_norm.register_impl(_PROVIDER, supports_args=_supports)(_add_and_norm)


def _supports(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if weight is None or variance_size is not None or weight.dim() != 1 or not x.is_cuda:
        return False
    is_alike = x.dtype == x_residual.dtype == weight.dtype and x.shape == x_residual.shape
    return bool(is_alike and x.shape[-1] == len(weight) and (len(weight), weight.dtype) in _taken)


def _add_and_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return torch.ops.jitgemm.served_norm.default(x, x_residual, weight, epsilon)  # type: ignore[no-any-return]

"""DeepGEMM's quantising helpers, each as one launch."""

from typing import Any

from torch import Tensor

from jitgemm.dispatch.quantizing import Recipe, quantized
from jitgemm.errors import ArgumentError
from jitgemm.integrations.deep_gemm import settings
from jitgemm.integrations.deep_gemm.uncovered import not_covered
from jitgemm.spec import checks
from jitgemm.spec.formats import SCALE_BLOCK

__all__ = ["per_block_cast_to_fp8", "per_token_cast_to_fp8"]


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = SCALE_BLOCK, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """e4m3 values, and a scale for each 1 x 128 block."""
    if use_packed_ue8m0:
        raise not_covered("packed UE8M0 scales", "use_packed_ue8m0 is set")
    return _cast(x, use_ue8m0, gran_k, weight=False)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = SCALE_BLOCK) -> tuple[Tensor, Tensor]:
    """e4m3 values, and a scale for each 128 x 128 block."""
    return _cast(x, use_ue8m0, gran_k, weight=True)


def _cast(x: Tensor, use_ue8m0: Any, gran_k: int, weight: bool) -> tuple[Tensor, Tensor]:
    if gran_k != SCALE_BLOCK:
        raise not_covered("blocks other than 1 x 128 and 128 x 128", f"gran_k is {gran_k}")
    if x.dim() != 2:
        raise ArgumentError(f"x must be a matrix, but has shape {list(x.shape)}")
    sm_count = settings.chosen().options.get("sm_count")
    return quantized(x.detach(), Recipe("block", "e4m3", weight, checks.flag("use_ue8m0", use_ue8m0), True, sm_count))

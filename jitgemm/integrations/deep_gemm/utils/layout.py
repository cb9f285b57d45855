"""The alignment of groups, and the layouts of scales. jitgemm's kernels read scales through any strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitgemm.errors import ArgumentError
from jitgemm.integrations.deep_gemm import settings
from jitgemm.integrations.deep_gemm.uncovered import not_covered
from jitgemm.spec import checks
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import SCALE_BLOCK
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.rows import ROW_LAYOUTS

__all__ = [
    "align",
    "ceil_div",
    "get_col_major_tma_aligned_tensor",
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]


def align(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Each group of a contiguous layout begins at a multiple of this many rows."""
    allowed = ROW_LAYOUTS["indices"].alignments
    settings.chosen().alignment = checks.integer("the alignment", new_value, allowed[0], allowed[-1])


def get_mk_alignment_for_contiguous_layout() -> int:
    return settings.chosen().alignment


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """DeepGEMM's answer on Hopper, whatever is expected."""
    return settings.DEFAULT_ALIGNMENT


def get_tma_aligned_size(mn: int, element_size: int) -> int:
    return align(mn, FULL_ALIGNMENT // checks.integer("element_size", element_size, 1, FULL_ALIGNMENT))


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """`sf` with column-major matrices whose columns begin 16 bytes apart. It is copied only if it is not so already."""
    _check_scales(sf)
    *groups, rows, blocks = sf.shape
    pitch = get_tma_aligned_size(rows, sf.itemsize)
    strides = (*[blocks * pitch] * len(groups), 1, pitch)
    return sf if sf.stride() == strides else sf.new_empty_strided(sf.shape, strides).copy_(sf)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Any = None,
) -> Tensor:
    """Checks the shape. Scales by row become column-major, and those of 128 x 128 blocks are returned as they are."""
    _check_scales(sf)
    if len(recipe) == 3 and is_sfa is None:
        raise ArgumentError("a recipe of three sizes needs is_sfa, to say which operand the scales belong to")
    block = (recipe[0 if is_sfa else 1], recipe[2]) if len(recipe) == 3 else tuple(recipe)
    if block not in ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)):
        raise not_covered("blocks other than 1 x 128 and 128 x 128", f"the recipe is {recipe}")
    shape = [*([] if num_groups is None else [num_groups]), ceil_div(mn, block[0]), ceil_div(k, SCALE_BLOCK)]
    if list(sf.shape) != shape:
        raise ArgumentError(f"sf must have shape {shape} for these sizes and this recipe, not {list(sf.shape)}")
    return get_mn_major_tma_aligned_tensor(sf) if block[0] == 1 else sf


def _check_scales(sf: Tensor) -> None:
    if sf.dtype is not torch.float32:
        raise not_covered("scales other than fp32, such as packed UE8M0", f"sf is {sf.dtype}")
    if sf.dim() not in (2, 3):
        raise ArgumentError(f"sf must be a matrix, or one for each group, but has shape {list(sf.shape)}")


get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_col_major_tma_aligned_tensor = get_mn_major_tma_aligned_tensor

"""DeepGEMM's GEMMs. Each writes `d`, on torch's current stream. FP8 operands are (values, scales)."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import GEMM, GROUPED, LINEAR, Form
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.integrations.deep_gemm import settings
from jitgemm.integrations.deep_gemm.uncovered import not_covered
from jitgemm.spec.formats import SCALE_BLOCK

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "bf16_m_grouped_gemm_nt_masked",
    "fp8_fp4_gemm_nt",
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]

Scaled = Sequence[Tensor]
Recipe = Sequence[int] | None

_RECIPES = ((1, SCALE_BLOCK, SCALE_BLOCK), (1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK))
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def fp8_gemm_nt(
    a: Scaled,
    b: Scaled,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """d = a @ b.T + c, for `a` of [M, K] and `b` of [N, K]."""
    x, scale_a, weight, scale_b = _unpaired(a, b, recipe, recipe_a, recipe_b)
    _run(LINEAR, compiled_dims, x, weight, d, c=c, scale_a=scale_a, scale_b=scale_b, scaling="block")


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """d = a @ b.T + c."""
    _run(LINEAR, compiled_dims, a, b, d, c=c)


def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """d = a @ b + c."""
    _run(GEMM, compiled_dims, a, b, d, c=c)


def bf16_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    """d = a.T @ b + c."""
    _run(GEMM, compiled_dims, a.mT, b, d, c=c)


def bf16_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "mn") -> None:
    """d = a.T @ b.T + c."""
    _run(LINEAR, compiled_dims, a.mT, b, d, c=c)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Scaled,
    b: Scaled,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """`a` is [M, K] and `b` [G, N, K]. The layout is each row's group, or with `use_psum_layout` each group's end."""
    x, scale_a, weight, scale_b = _unpaired(a, b, recipe, recipe_a, recipe_b)
    groups = _one_of(grouped_layout, m_indices)
    layout = _contiguous(x, weight, use_psum_layout, expected_m_for_psum_layout)
    scales = {"scale_a": scale_a, "scale_b": scale_b.mT, "scaling": "block"}
    _run(GROUPED, compiled_dims, x, weight.mT, d, groups=groups, **scales, **layout)


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    layout = _contiguous(a, b, use_psum_layout, expected_m_for_psum_layout)
    _run(GROUPED, compiled_dims, a, b.mT, d, groups=_one_of(grouped_layout, m_indices), **layout)


def m_grouped_bf16_gemm_nn_contiguous(a: Tensor, b: Tensor, *arguments: Any, **options: Any) -> None:
    """As the nt call, for `b` of [G, K, N]."""
    m_grouped_bf16_gemm_nt_contiguous(a, b.mT, *arguments, **options)


def m_grouped_fp8_gemm_nt_masked(
    a: Scaled,
    b: Scaled,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    enable_overlap: bool = False,
    max_block_n: int | None = None,  # it sizes the signals, and means nothing without them
    signal: Tensor | None = None,
) -> None:
    """`a` is [G, M, K] and `b` [G, N, K]. Only the first `masked_m[g]` rows of each group are written."""
    if enable_overlap or signal is not None:
        raise not_covered("overlap signals", "enable_overlap or signal was passed")
    x, scale_a, weight, scale_b = _unpaired(a, b, recipe, recipe_a, recipe_b)
    scales = {"scale_a": scale_a, "scale_b": scale_b.mT, "scaling": "block"}
    _run(GROUPED, compiled_dims, x, weight.mT, d, groups=masked_m, grouping="counts", expected_m=expected_m, **scales)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    _run(GROUPED, compiled_dims, a, b.mT, d, groups=masked_m, grouping="counts", expected_m=expected_m)


def _run(form: Form, compiled_dims: str, a: Tensor, b: Tensor, d: Tensor, **options: Any) -> None:
    if d is None:  # the result would be allocated, and lost
        raise ArgumentTypeError("d must be the tensor to write the result to, not None")
    options.update(settings.chosen().options, dynamic=_dynamic(compiled_dims))
    if torch.is_grad_enabled():  # DeepGEMM's calls take parameters, and autograd never sees them
        with torch.set_grad_enabled(False):
            execute(form, a, b, d, options)
    else:
        execute(form, a, b, d, options)


@functools.lru_cache(maxsize=16)
def _dynamic(compiled_dims: str) -> str:
    if not isinstance(compiled_dims, str) or not set(compiled_dims) <= set("mnk"):
        raise ArgumentError(f"compiled_dims must name dimensions to compile in, such as 'nk', not {compiled_dims!r}")
    return "".join(letter for letter in "mnk" if letter not in compiled_dims)


def _unpaired(a: Scaled, b: Scaled, *recipes: Recipe) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not (isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)) and len(a) == len(b) == 2):
        raise ArgumentTypeError("a and b must each be a pair of FP8 values and their fp32 scales")
    (x, scale_a), (weight, scale_b) = a, b
    try:
        if x.dtype not in _FP8 or weight.dtype not in _FP8:
            raise not_covered("FP4, or other values than FP8, in this call", f"a is {x.dtype} and b {weight.dtype}")
        if scale_a.dtype is not torch.float32 or scale_b.dtype is not torch.float32:
            raise not_covered("packed UE8M0 scales", f"they must be fp32, not {scale_a.dtype} and {scale_b.dtype}")
    except AttributeError:
        raise ArgumentTypeError("the values and scales in a and b must be torch tensors") from None
    if recipes != (None, None, None):
        for given, covered in zip(recipes, _RECIPES, strict=True):
            if given is not None and tuple(given) != covered:
                raise not_covered("scales other than 1 x 128 by 128 x 128", f"a recipe is {given}")
    return x, scale_a, weight, scale_b


def _one_of(grouped_layout: Tensor | None, m_indices: Tensor | None) -> Tensor | None:
    if (grouped_layout is None) == (m_indices is None):
        raise ArgumentTypeError("pass grouped_layout, or the same under its older name m_indices, and not both")
    return m_indices if grouped_layout is None else grouped_layout


def _contiguous(a: Tensor, b: Tensor, by_prefix_sums: bool, expected_m: int | None) -> dict[str, Any]:
    if not by_prefix_sums:  # whole blocks are multiplied, padding and all
        expected_m = max(settings.chosen().alignment, a.shape[0] // max(1, b.shape[0]))
    grouping = "offsets" if by_prefix_sums else "indices"
    return {"grouping": grouping, "alignment": settings.chosen().alignment, "expected_m": expected_m}


fp8_fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked

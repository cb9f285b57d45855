"""`torch.nn.MultiheadAttention`, which multiplies by its weights without calling a linear layer."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitgemm.integrations.torch.converting.change import (
    Adapter,
    Change,
    Context,
    Left,
    check_untouched,
    checked_weight,
    stock_class,
)
from jitgemm.integrations.torch.converting.dense import check_fast, problem_of
from jitgemm.integrations.torch.layer import are_dense, project
from jitgemm.integrations.torch.served import Served, small_input


class Attention(Served, Adapter):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:
        masks = attn_mask, key_padding_mask
        is_slower = self._trains_faster_in_torch(query)
        if is_slower or not self._takes(query, key, value, *masks) or (is_causal and attn_mask is None):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        q, k, v = (
            each.unflatten(2, (self.num_heads, -1)).permute((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))
            for each in self._projected(query, key, value)
        )
        is_causal = is_causal and key_padding_mask is None and not need_weights  # the hint stands for the mask
        bias, dropout = None if is_causal else _bias(q, *masks), self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = q * math.sqrt(1 / self.head_dim) @ k.mT
            weights = functional.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
            heads, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            heads = functional.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal)
        merged = heads.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)).flatten(2)
        return project(merged, self.out_proj.weight, self.out_proj.bias, self._options()), weights

    def _takes(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, padding: Tensor | None) -> bool:
        """torch's own forward has the rest, and the errors for shapes that do not fit."""
        if isinstance(query, torch.fx.Proxy) or not (query.is_cuda and are_dense(query, key, value, mask, padding)):
            return False
        if not query.dim() == key.dim() == value.dim() == 3 or key.shape[:2] != value.shape[:2]:
            return False
        order = 1 if self.batch_first else -1
        (batch, targets), (keys_batch, sources) = tuple(query.shape[:2])[::order], tuple(key.shape[:2])[::order]
        if any(
            each is not None and each.dtype is not torch.bool and not each.is_floating_point()
            for each in (mask, padding)
        ):
            return False
        fits = mask is None or mask.shape in ((targets, sources), (batch * self.num_heads, targets, sources))
        return bool(fits and batch == keys_batch and (padding is None or padding.shape == (batch, sources)))

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Inputs that are one tensor share a GEMM."""
        counts = [1, 1, 1] if key is not value or self.in_proj_weight is None else [3] if query is key else [1, 2]
        parts = zip((query, key, value), counts, _projections(self, counts), strict=False)
        return [each for x, count, terms in parts for each in project(x, *terms, self._options()).chunk(count, -1)]


def _projections(module: Any, counts: list[int]) -> list[tuple[Tensor, Tensor | None]]:
    def split(whole: Tensor) -> Any:
        return whole.split([count * module.embed_dim for count in counts]) if len(counts) > 1 else [whole]

    weight, bias = module.in_proj_weight, module.in_proj_bias
    weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight) if weight is None else split(weight)
    return list(zip(weights, [None] * len(counts) if bias is None else split(bias), strict=True))


def _bias(q: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor | None:
    """What the masks add to the scores, which are [batch, heads, targets, sources]."""
    terms = [] if mask is None else [mask.unflatten(0, q.shape[:2]) if mask.dim() == 3 else mask]
    terms += [] if padding is None else [padding[:, None, None]]
    terms = [
        torch.zeros_like(each, dtype=q.dtype).masked_fill(each, -math.inf)
        if each.dtype is torch.bool
        else each.to(q.dtype)
        for each in terms
    ]
    return sum(terms[1:], terms[0]) if terms else None


def change_of(module: Any, context: Context) -> Change | None:
    if not isinstance(module, torch.nn.MultiheadAttention):
        return None
    if stock_class(module).forward is not torch.nn.MultiheadAttention.forward:
        raise Left(f"it is a {type(module).__name__}, which may compute something else")
    check_untouched(module)
    if module.bias_k is not None or module.add_zero_attn:
        raise Left("it adds a key and a value of its own")
    is_stacked = module.in_proj_weight is not None
    for name in ["in_proj_weight"] if is_stacked else [f"{each}_proj_weight" for each in "qkv"]:
        check_fast(checked_weight(module, name), context)
    terms = [(checked_weight(module.out_proj, "weight"), module.out_proj.bias)]
    terms += [
        each for counts in ([[3], [1, 2]] if is_stacked else [[1, 1, 1]]) for each in _projections(module, counts)
    ]
    problems = [problem_of(*each, None) for each in terms]
    return Change(module, Attention, problems, terms[0][0], {"_small_input": small_input(module.embed_dim)})

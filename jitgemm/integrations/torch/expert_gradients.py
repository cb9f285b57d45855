"""An expert layer's backward pass, as grouped GEMMs over the sorted routes. Nothing is read on the host."""

from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch.activations import Backward
from jitgemm.integrations.torch.operator import DOWN_PACKING_FIELDS, PACKING_FIELDS, no_backward
from jitgemm.integrations.torch.operators import grouped_backward, grouped_gemm
from jitgemm.integrations.torch.packed import unpack

_OF_FIRST_GEMM = {"a": "a", "b": "b", "bias": "gate_up_bias"}
_OF_SECOND_GEMM = {"b": "down", "bias": "down_bias"}


class _Routes:
    """Sorted by expert, a row each. The absent ones come last, and are masked by selection, as 0 * NaN is NaN."""

    def __init__(self, ids: Tensor, expert_map: Tensor | None, experts: int) -> None:
        self._shape, ids = ids.shape, ids.flatten().long()
        if expert_map is not None:
            nearest = ids.clamp(0, expert_map.shape[0] - 1)
            ids = expert_map[nearest].long().where(nearest == ids, -1)
        ids, self._order = ids.where((ids >= 0) & (ids < experts), experts).int().sort(stable=True)
        self._experts, self._is_present = ids.clamp(max=experts - 1), ids[:, None] < experts
        each = torch.arange(experts, dtype=ids.dtype, device=ids.device)
        self.offsets = torch.searchsorted(ids, each, right=True, out_int32=True)
        places = torch.arange(ids.shape[0], device=ids.device)
        self._places = torch.zeros_like(places).scatter(0, self._order, places)

    def masked(self, rows: Tensor) -> Tensor:
        return rows.where(self._is_present, 0)

    def of_tokens(self, rows: Tensor) -> Tensor:
        return self.masked(rows[self._order // self._shape[1]]).contiguous()

    def of_choices(self, values: Tensor) -> Tensor:
        return self.masked(values.flatten()[self._order, None])

    def of_experts(self, bias: Tensor) -> Tensor:
        return bias[self._experts] if bias.dim() == 2 else bias

    def unsorted(self, rows: Tensor) -> Tensor:
        """[T, top_k, ...], by a gather, since adding each row to its token would take atomics."""
        return rows[self._places.view(self._shape)]


def layer_backward(call: Backward, grad: Tensor) -> dict[str, Tensor]:
    """`a` is x, and `b` is gate_up."""
    saved, needs, is_packed = call.saved, call.needs, "b_format" in call.options
    if not is_packed and saved["b"].itemsize == 1:
        no_backward()
    grads = {"addend": grad} if "addend" in needs else {}
    if needs <= {"addend"}:
        return grads

    x, wide = saved["a"], torch.promote_types(grad.dtype, torch.float32)
    experts = (call.options["b_shape"] if is_packed else saved["b"].shape)[0]
    routes = _Routes(saved["expert_ids"], saved.get("expert_map"), experts)
    # The number of routes stays an argument, whatever the forward pass compiled in.
    options = call.options | {"axis": "m", "dynamic": "m" + call.options["dynamic"].replace("m", "")}
    call = call._replace(saved=saved | {"offsets": routes.offsets}, options=options)
    weights, weighs_input = routes.of_choices(saved["expert_weights"]).to(wide), options["weighted_input"]
    rows, of_outputs = routes.of_tokens(x), routes.of_tokens(grad)

    # Before the router's weight, so that this also gives that weight's gradient, with no need for the outputs.
    of_hidden = _product(call, of_outputs, _plain(call, "down", DOWN_PACKING_FIELDS, grad), wide)
    gate_up = _plain(call, "b", PACKING_FIELDS, of_hidden)
    products = _product(call, rows, gate_up.mT, wide)
    sums = products * weights if weighs_input else products
    call = call._replace(sums=sums + routes.of_experts(saved["gate_up_bias"]) if "gate_up_bias" in saved else sums)
    hidden = routes.masked(call.activated()).to(x.dtype).contiguous()
    of_sums, of_operands = call.through_activation(of_hidden if weighs_input else of_hidden * weights, -1)
    of_sums = routes.masked(of_sums)

    if "expert_weights" in needs:
        of_weights = (of_sums * products if weighs_input else of_hidden * hidden).sum(1, keepdim=True)
        if "down_bias" in saved and not weighs_input:
            of_weights = of_weights + (of_outputs.to(wide) * routes.of_experts(saved["down_bias"])).sum(1, keepdim=True)
        grads["expert_weights"] = routes.unsorted(routes.masked(of_weights)[:, 0]).to(saved["expert_weights"].dtype)
    if needs & {"down", "down_bias"}:
        of_outputs = of_outputs if weighs_input else of_outputs * weights
        down = x.new_empty(0, 0) if is_packed else saved["down"]  # only a weight's own gradient reads it
        grads |= _gemm_gradients(call, _OF_SECOND_GEMM, hidden, down, of_outputs)
    if weighs_input:  # the bias is added after the router's weight
        grads |= _gemm_gradients(call, {"bias": "gate_up_bias"}, rows, gate_up, of_sums)
        grads |= _gemm_gradients(call, {"a": "a", "b": "b"}, rows, gate_up, of_sums * weights)
    else:
        grads |= _gemm_gradients(call, _OF_FIRST_GEMM, rows, gate_up, of_sums)
    if "a" in grads:
        grads["a"] = routes.unsorted(grads["a"]).sum(1)
    return grads | of_operands


def _plain(call: Backward, name: str, fields: dict[str, str], after: Tensor) -> Any:
    if "b_format" not in call.options:
        return call.saved[name]
    values = [call.options[each] for each in ("sm_count", *fields)]
    return unpack(after, call.saved[name], call.saved["a"].dtype, *values)


def _product(call: Backward, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    keywords = {name: call.options[name] for name in ("sm_count", "batch_invariant", "dynamic", "expected_m")}
    return grouped_gemm(a, b, offsets=call.saved["offsets"], out_dtype=dtype, **keywords)


def _gemm_gradients(
    call: Backward, names: dict[str, str], a: Tensor, weight: Tensor, grad: Tensor
) -> dict[str, Tensor]:
    """`names` has the layer's name for each of the GEMM's inputs whose gradient may be wanted."""
    if not (needs := {own for own, name in names.items() if name in call.needs}):
        return {}
    shapes = {own: call.shapes[names[own]] for own in needs}
    saved = {"a": a, "b": weight.mT, "offsets": call.saved["offsets"]}
    grads = grouped_backward(Backward(grouped_gemm, saved, shapes, call.options, needs), grad)
    return {names[own]: each.mT if own == "b" else each for own, each in grads.items()}

"""`moe`, and the operators `jitgemm::moe` and `jitgemm::packed_moe` behind it."""

from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.dispatch.expert_arrays import OPTIONAL
from jitgemm.errors import ArgumentTypeError
from jitgemm.integrations.torch.activations import Backward
from jitgemm.integrations.torch.expert_gradients import layer_backward
from jitgemm.integrations.torch.functional import autocast
from jitgemm.integrations.torch.operator import COMMON, DOWN_PACKING_FIELDS, PACKING_FIELDS, Operator
from jitgemm.integrations.torch.packed import Reassembled, taken_apart
from jitgemm.spec.packing import Packed


def moe(
    x: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Any = "swiglu",
    expert_map: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    addend: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`jitgemm.moe`, with a backward pass, autocast and support for `torch.compile`."""
    operator = _plain
    if isinstance(gate_up, Packed) and isinstance(down, Packed):
        (gate_up, fields), (down, down_fields) = taken_apart(gate_up), taken_apart(down, DOWN_PACKING_FIELDS)
        operator, options = _packed, options | fields | down_fields
    elif isinstance(gate_up, Packed) or isinstance(down, Packed):
        raise ArgumentTypeError("only one of gate_up and down is a PackedWeight; pack both in the same way")
    terms = {"down": down, "gate_up_bias": gate_up_bias, "down_bias": down_bias, "addend": addend}
    if torch.is_autocast_enabled("cuda"):
        x, gate_up = autocast(x), autocast(gate_up)
        terms = {name: autocast(each) for name, each in terms.items() if each is not None}
    if options.get("dynamic") is None:
        options["dynamic"] = "m"
    routes = {"expert_ids": expert_ids, "expert_weights": expert_weights, "expert_map": expert_map}
    scales = {"gate_up_scale": gate_up_scale, "down_scale": down_scale}
    return operator(x, gate_up, activation=activation, **terms, **routes, **scales, **options)


class _LayerOperator(Operator):
    """Its activation lies between two GEMMs, so `backward` is given the gradient of the result itself."""

    _common = tuple(name for name in COMMON if name not in ("out_dtype", "constant_b"))

    def _to_save(self, tensors: dict[str, Tensor], activation: str | None, output: Tensor) -> dict[str, Tensor]:
        return {name: each for name, each in tensors.items() if name != "addend"}

    def _through_activation(self, call: Backward, grad: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return grad, {}


def _run(x: Tensor, gate_up: Any, activation: str | None = None, **keywords: Any) -> Any:
    """An operator leaves out the arguments that are None, which for the activation is not `moe`'s default."""
    return jitgemm.moe(x, gate_up, activation=activation, **keywords)


def _run_packed(x: Tensor, storage: Tensor, down: Tensor, **keywords: Any) -> Any:
    gate_up, packed_down = Reassembled(storage, keywords), Reassembled(down, keywords, DOWN_PACKING_FIELDS)
    return _run(x, gate_up, down=packed_down, **keywords)


def _fake(x: Tensor, gate_up: Tensor, expert_ids: Tensor, expert_weights: Tensor, **_: Any) -> Tensor:
    torch._check(x.dim() == 2, lambda: "x must be [T, H]")
    for routes in (expert_ids, expert_weights):
        torch._check(routes.dim() == 2, lambda: "expert_ids and expert_weights must both be [T, top_k]")
        torch._check(routes.shape[0] == x.shape[0], lambda: "expert_ids and expert_weights need a row for each token")
    return x.new_empty(x.shape)


_ARGUMENTS = (
    f"x gate_up down expert_ids expert_weights {' '.join(OPTIONAL)} scaling fast_accumulation weighted_input expected_m"
)

_plain = _LayerOperator("moe", _ARGUMENTS, _run, _fake, layer_backward)
_packed = _LayerOperator(
    "packed_moe", " ".join((_ARGUMENTS, *PACKING_FIELDS, *DOWN_PACKING_FIELDS)), _run_packed, _fake, layer_backward
)

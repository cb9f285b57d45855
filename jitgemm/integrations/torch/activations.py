"""What a backward pass knows of its call, and the gradients of the activation's inputs."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitgemm.spec.epilogues import EPILOGUES, Epilogue, epilogue_of
from jitgemm.spec.expression import gradients, values_of
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import SLOTS
from jitgemm.spec.quantising import LARGEST_CODES

_aten = torch.ops.aten

# An activation needs no entry here. These are one kernel in torch, where the expression would take a dozen.
_SILU, _GELU = (_aten.silu, _aten.silu_backward), (_aten.gelu, _aten.gelu_backward)
_GELU_TANH = tuple(functools.partial(function, approximate="tanh") for function in _GELU)
FUSED: dict[str, Any] = {"silu": _SILU, "swiglu": _SILU, "gelu": _GELU, "geglu": _GELU}
FUSED |= {"gelu_tanh": _GELU_TANH, "geglu_tanh": _GELU_TANH}

# The arguments that an operator with operands has beside the plain one's.
OF_OPERANDS = (*SLOTS, "numbers", "operand_names")


def operands_in(keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes `OF_OPERANDS` out of an operator's keywords, and returns the operands by name. The tensors come first."""
    tensors = [each for each in (keywords.pop(slot, None) for slot in SLOTS) if each is not None]
    names = keywords.pop("operand_names", "").split()
    return dict(zip(names, (*tensors, *keywords.pop("numbers", ())), strict=True))


class Backward(NamedTuple):
    operator: Callable[..., Tensor]  # the plain one
    saved: dict[str, Tensor]
    shapes: dict[str, Any]  # of every tensor that the call had
    options: dict[str, Any]
    needs: set[str]
    sums: Tensor | None = None  # in at least fp32, if they have been recomputed already

    def activated(self) -> Tensor:
        """The forward pass's result, unrounded, where the columns are the last axis."""
        activation, sums = self.options["activation"], self._sums(None)
        if activation in FUSED:
            gate, *up = sums.chunk(1 + EPILOGUES[activation].gated, -1)
            result: Tensor = FUSED[activation][0](gate)
            return result * up[0] if up else result
        if not activation:
            return sums
        epilogue = epilogue_of(activation)
        inputs = self._inputs(epilogue, sums, sums.dim() - 1)
        result = values_of(epilogue.expression, _functions(sums), inputs)[-1]
        return result.expand_as(inputs[epilogue.sums[0]])

    def through_activation(self, grad: Tensor, axis: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The gradient of the sum, and those of the operands. `axis` is that of the columns, which are left packed."""
        activation = self.options["activation"]
        of_operands: dict[str, Tensor] = {}
        if activation and "out" not in self.saved and not grad.dim():  # of two vectors
            sums = self._sums(torch.promote_types(grad.dtype, torch.float32))
            grad, of_operands = self._replace(sums=sums[None]).through_activation(grad[None], axis)
            return grad[0], of_operands
        if "out" in self.saved:
            grad = _aten.threshold_backward(grad, self.saved["out"], 0)
        elif activation in FUSED and not torch.is_grad_enabled():  # torch's own for silu has no derivative
            forward, backward = FUSED[activation]
            gate, *up = self._sums(None).chunk(1 + EPILOGUES[activation].gated, axis)
            grad = torch.cat([backward(grad * up[0], gate), grad * forward(gate)], axis) if up else backward(grad, gate)
        elif activation:
            grad, of_operands = self._by_the_chain_rule(epilogue_of(activation), grad, axis)
        return grad.movedim(axis, -1).contiguous().movedim(-1, axis), of_operands

    def _sums(self, dtype: torch.dtype | None) -> Tensor:
        """The fused kernel never stored them."""
        if self.sums is not None:
            return self.sums
        keywords = {name: each for name, each in (self.saved | self.options).items() if name not in OF_OPERANDS}
        changes = {"activation": None, "constant_b": False, "out_dtype": dtype or keywords["out_dtype"]}
        return self.operator(**{name: each for name, each in (keywords | changes).items() if each is not None})

    def _by_the_chain_rule(self, epilogue: Epilogue, grad: Tensor, axis: int) -> tuple[Tensor, dict[str, Tensor]]:
        """On unrounded sums, so that each element takes the branches that it took in the forward pass."""
        sums = self._sums(dtype := torch.promote_types(grad.dtype, torch.float32))
        xp, axis, offsets = _functions(sums), axis % sums.dim(), self.saved.get("offsets")
        inputs, pair_axis = self._inputs(epilogue, sums, axis), axis + (epilogue.form == "interleaved")
        slots = dict(zip(self.options.get("operand_names", "").split(), SLOTS, strict=False))
        wanted = [name for name, slot in slots.items() if slot in self.needs]
        grads = gradients(epilogue.expression, xp, inputs, grad.to(dtype), (*epilogue.sums, *wanted))
        parts = [grads[name] if name in grads else torch.zeros_like(inputs[name]) for name in epilogue.sums]
        of_sums = torch.stack(parts, pair_axis).reshape(sums.shape).to(grad.dtype)
        return of_sums, {slots[x]: _summed(grads[x], self.saved[slots[x]], offsets) for x in wanted if x in grads}

    def _inputs(self, epilogue: Epilogue, sums: Tensor, axis: int) -> dict[str, Tensor]:
        count, is_interleaved = len(epilogue.sums), epilogue.form == "interleaved"
        width, offsets = sums.shape[axis] // count, self.saved.get("offsets")
        pairs = sums.unflatten(axis, (width, count) if is_interleaved else (count, width))
        inputs = dict(zip(epilogue.sums, pairs.unbind(axis + is_interleaved), strict=True))
        for name, value in (epilogue.defaults | operands_in(self.saved | self.options)).items():
            if isinstance(value, Tensor):
                inputs[name] = _by_rows(value.to(sums.dtype), offsets, sums.shape[0])
            else:
                inputs[name] = _functions(sums).constant(value)
        return inputs


def _functions(like: Tensor) -> SimpleNamespace:
    def round_to(x: Tensor, dtype: str) -> Tensor:
        exact = x.detach().clamp(-LARGEST_CODES[dtype], LARGEST_CODES[dtype]) if dtype == "e4m3" else x.detach()
        rounded = exact.to(getattr(torch, DTYPES[dtype].long_name)).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded  # a second derivative sees a slope of 1 too

    names = ("where", "minimum", "maximum", "sign", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid")
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in names},
        round_to=round_to,
        number=lambda condition: condition.to(like.dtype),
        constant=lambda value: like.new_full((), value, dtype=torch.float64).to(like.dtype),
    )


def _groups_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """A row that no group owns gets the number of groups."""
    return torch.searchsorted(
        offsets.contiguous(), torch.arange(rows, dtype=offsets.dtype, device=offsets.device), right=True
    )


def _by_rows(operand: Tensor, offsets: Tensor | None, rows: int) -> Tensor:
    """One that has a vector for each group is spread over the groups' rows."""
    if offsets is None or operand.dim() < 3:
        return operand
    return operand[_groups_of_rows(offsets, rows).clamp(max=len(operand) - 1), 0]


def _summed(grad: Tensor, operand: Tensor, offsets: Tensor | None) -> Tensor:
    """Over the results that shared each of the operand's elements."""
    if offsets is not None:
        groups = _groups_of_rows(offsets, grad.shape[0])
        grad = grad.where(groups[:, None] < len(offsets), 0)
        if operand.dim() == 3:
            grad = _sums_by_group(grad, groups, len(offsets) + 1)[:-1, None]
    return grad.sum_to_size(operand.shape).to(operand.dtype)


def _add_by_group(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    """index_add would sum by atomics, in no fixed order. So would index_put, if Inductor could see it."""
    return rows.new_zeros(count, rows.shape[1]).index_put((groups,), rows, accumulate=True)


_sums_by_group = torch.library.custom_op("jitgemm::sums_by_group", _add_by_group, mutates_args=())
_sums_by_group.register_fake(lambda rows, groups, count: rows.new_empty(count, rows.shape[1]))
_sums_by_group.register_autograd(
    lambda ctx, grad: (grad[ctx.saved_tensors[0]], None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)

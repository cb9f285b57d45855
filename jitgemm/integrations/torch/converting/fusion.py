"""Modules whose projections share an input, and run as one GEMM: Q, K and V, or gate and up with their activation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch import eager
from jitgemm.integrations.torch.converting.assumptions import Assumed, assumed_of, is_fixed, still_holds
from jitgemm.integrations.torch.converting.change import Adapter, Change, Context, is_overlaid, stock_class
from jitgemm.integrations.torch.converting.source import shared_projections
from jitgemm.integrations.torch.converting.stacking import has_hooks, owns_its_memory, stack, stack_of
from jitgemm.integrations.torch.converting.symbols import Pair, Symbol, activation_of
from jitgemm.integrations.torch.functional import autocast_dtype
from jitgemm.integrations.torch.layer import Linear, is_usual, scope
from jitgemm.integrations.torch.operator import is_watched, may_be_recomputed
from jitgemm.integrations.torch.stand_in import StandIn
from jitgemm.spec.traits import GATE_RUN


class Fused(Adapter):
    """The module's own forward runs whenever one GEMM would differ from it, or a compiler or tracer is watching."""

    _fused: tuple[str, ...]  # the layers' names

    def _layers(self) -> list[Any]:
        return [self._modules.get(name) for name in self._fused]

    def _settle(self) -> None:
        if len(self._fused) > 1:
            stack(self._layers())

    def _unfuse(self) -> None:
        if is_overlaid(self):
            self._fused = ()
            return
        for name in (*Fused.__annotations__, *Gated.__annotations__):
            self.__dict__.pop(name, None)
        self.__class__ = stock_class(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._settle()
        return self


class Projections(Fused):
    """The first layer to be called computes all their results, and the others pick theirs up."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if is_watched() or may_be_recomputed() or not self._fused:
            return super().forward(*arguments, **keywords)
        outer, scope.fused = scope.fused, _Pending(self._layers())
        try:
            return super().forward(*arguments, **keywords)
        finally:
            scope.fused = outer


class _Pending:
    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._input: Tensor | None = None
        self._version: int | None = None
        self._results: dict[Any, Tensor] = {}

    def result_of(self, layer: Any, x: Tensor) -> Tensor | None:
        if layer is self._layers[0] and is_usual(x) and (found := stack_of(self._layers)):
            weight, bias, options, weights, biases = found
            if not eager.needs_grad(x, *weights, *biases):
                product = eager.linear(x, weight, bias, options)
            elif all(each._trains_faster_in_torch(x) for each in self._layers):
                product = torch.nn.functional.linear(x, torch.cat(weights), torch.cat(biases) if biases else None)
            elif type(weight) is Tensor:
                product = eager.stacked_linear(x, weight, bias, options, [*weights, *biases], len(weights))
            else:
                return None
            # The parts do not overlap, so each may be changed in place as if it had its own memory.
            parts = product.unsafe_split_with_sizes([each.shape[0] for each in weights], -1)
            self._input, self._version = x, _version_of(x)
            self._results = dict(zip(self._layers, parts, strict=True))
        # The source shows no write between the calls, but a hook may make one.
        result = self._results.pop(layer, None) if x is self._input and _version_of(x) == self._version else None
        if not self._results:
            self._input = None
        return result


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class Gated(Fused):
    """Not for training, where the backward pass needs the sums that the epilogue never stores."""

    _activation: str
    _last: str  # the layer that takes the activation's result
    _assumed: Assumed

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        x: Any = arguments[0] if len(arguments) == 1 and not keywords else None
        is_inference = type(x) is Tensor and not (torch.is_grad_enabled() and x.requires_grad)
        if is_inference and not is_watched() and is_usual(x) and (hidden := self._activated(x)) is not None:
            return self._modules[self._last](hidden)
        return super().forward(*arguments, **keywords)

    def _activated(self, x: Tensor) -> Tensor | None:
        if not (self._fused and still_holds(self, self._assumed)):
            return None
        found = stack_of(self._layers())
        if not found or eager.needs_grad(*found.weights, *found.biases):
            return None
        return eager.linear(x, found.weight, found.bias, {"activation": self._activation, **found.options})


def change_of(module: Any, changes: Mapping[Any, Change], context: Context) -> Change | None:
    """`changes` has those of the module's layers."""
    layers = {name: changes[each] for name, each in module._modules.items() if each in changes}
    layers = {name: each for name, each in layers.items() if each.adapter is Linear}
    if len(layers) < 2 or is_overlaid(module) or (isinstance(module, Adapter) and not isinstance(module, Fused)):
        return None
    attributes = _gated(module, set(layers))
    if not attributes:
        norms = frozenset(name for name, each in module._modules.items() if _is_norm(each))
        attributes = {"_fused": shared_projections(stock_class(module).forward, frozenset(layers), norms)}
    members, activation = [layers[name] for name in attributes["_fused"]], attributes.get("_activation")
    if not members or not _stackable(members, context):
        return None
    problems = [each.problems[0] for each in members]
    n = sum(each.n for each in problems)
    # Any other width would need slower kernels, or leave the slices misaligned.
    if any(each.n % GATE_RUN for each in problems):
        return None
    if activation and (n % (2 * GATE_RUN) or problems[0].n != problems[-1].n):
        return None
    problem = replace(problems[0], n=n, activation=activation)
    return Change(module, Gated if activation else Projections, [problem], members[0].like, attributes)


def _is_norm(module: Any) -> bool:
    return type(module) is torch.nn.Identity or type(module).__name__.endswith(("RMSNorm", "LayerNorm"))


def _stackable(members: Sequence[Change], context: Context) -> bool:
    problems = [each.problems[0] for each in members]
    if len({replace(each, n=0) for each in problems}) > 1 or problems[0].activation or problems[0].layout_b != "col":
        return False
    if len({each.module for each in members}) < len(members) or len({each.like.device for each in members}) > 1:
        return False
    tensors = [each for member in members for each in member.module.parameters()]
    if any(autocast_dtype(each.dtype) != each.dtype for each in tensors):
        return False
    return len(members) == 1 or (
        all(id(each) not in context.tied and (type(each) is StandIn or owns_its_memory(each)) for each in tensors)
        and all(each.packing is None or each.packing.stacks for each in problems)
    )


def _gated(module: Any, layers: set[str]) -> dict[str, Any] | None:
    """Runs the forward on symbols. It must be `last(activation(projections of x))`, and nothing else."""
    forward = stock_class(module).forward
    if not is_fixed(forward, module):
        return None
    skipped = {name: each for name, each in module._modules.items() if name in forward.__code__.co_names}
    skipped = {name: each for name, each in skipped.items() if name not in layers}
    # An activation from elsewhere might keep state.
    homes = ("torch.nn.modules.activation", "transformers.activations")
    if any(type(each).__module__ not in homes or has_hooks(each) for each in skipped.values()):
        return None
    for count in (2, 1):
        called: list[str] = []

        def run(gate: Symbol, up: Symbol, count: int = count, called: list[str] = called) -> Any:
            x, result, hidden = object(), object(), []
            sums: list[Any] = [gate, up] if count == 2 else [Pair(gate, up, False)]

            def call(name: str, argument: Any) -> Any:
                called.append(name)
                if argument is x:
                    return sums.pop(0)
                hidden.append(argument)
                return result

            probe = object.__new__(stock_class(module))
            vars(probe).update(skipped, **{name: lambda argument, name=name: call(name, argument) for name in layers})
            return hidden[0] if forward(probe, x) is result and len(hidden) == 1 and not sums else None

        if (activation := activation_of(run, "gated")) and len(set(called)) == len(called) == count + 1:
            assumed = assumed_of(module, skipped)
            return {"_fused": tuple(called[:-1]), "_last": called[-1], "_activation": activation, "_assumed": assumed}
    return None

"""What stands in for a server's own kernels, in each layer that is taken."""

import contextlib
import json
from typing import Any, NoReturn

import torch
from torch import Tensor

from jitgemm.errors import UnsupportedError
from jitgemm.integrations.serving import operators
from jitgemm.integrations.serving.weights import Coded, Form, InPlace
from jitgemm.integrations.torch.experts import moe
from jitgemm.packing.weight import PackedWeight, pack
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem


class Weight:
    """One weight of a layer. If it has a `format`, the packed copy takes the place of the server's tensors."""

    def __init__(self, form: Form, format: str | None) -> None:
        self.form, self._format = form, format
        self.packed: PackedWeight | None = None
        held = list(form.names.values()) if isinstance(form, Coded) else [form.name]
        self.replaced = held if format else []

    def load(self, layer: Any) -> None:
        """Whenever the server has written new values. The packed copy keeps its address, which graphs hold."""
        if not self._format or not getattr(layer, self.replaced[0]).numel():
            return
        if self.packed is None:
            layer.register_state_dict_pre_hook(_refuse_saving)
        if isinstance(self.form, Coded):
            self.packed = PackedWeight.from_parts(self.form.parts(layer), self.packed)
        elif self.packed is None:
            self.packed = pack(self.form.tensors(layer)[0], self._format)
        else:
            self.packed.update(self.form.tensors(layer)[0])
        for name in self.replaced:  # so that whatever still reads one fails, and never sees other values
            tensor = getattr(layer, name)
            tensor.data = tensor.data.new_empty(0)
        # Or the next packed weight would take part of this block, and the KV cache could not have the rest.
        torch.cuda.empty_cache()

    def operands(self, layer: Any) -> tuple[Any, Tensor | None]:
        """The weight and its scales."""
        if self.packed is not None:
            return self.packed, None
        assert isinstance(self.form, InPlace)
        return self.form.tensors(layer)

    def memory(self, layer: Any) -> Tensor:
        return self.operands(layer)[0] if self.packed is None else self.packed.storage


def _refuse_saving(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "jitgemm's plugin has packed this model's weights, in a layout that is never stored; unset JITGEMM_PLUGIN to "
        "save the model"
    )


class Linear:
    def __init__(self, form: Form, problem: Problem, options: Options) -> None:
        self.weight = Weight(form, problem.b_format)
        self.weights = [self.weight]
        self._options = options
        self.call_as(problem)

    def call_as(self, problem: Problem) -> None:
        self.problem, self._columns = problem, problem.n >> problem.gated
        keywords: dict[str, Any] = {"activation": problem.activation, "scaling": problem.scaling, "in_step": True}
        keywords |= {"quantize_a": problem.quantize_a, "batch_invariant": self._options.batch_invariant}
        packing = problem.b_format and (
            problem.b_format,
            problem.group_size,
            (problem.n, problem.k),
            problem.act_order_k,
        )
        self._call = json.dumps([packing, {name: value for name, value in keywords.items() if value}])

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        scale = self.weight.operands(layer)[1]
        run = torch.ops.jitgemm.served_linear.default if torch.compiler.is_compiling() else operators.linear
        return run(x, self.weight.memory(layer), scale, bias, self._columns, self._call)


class Experts:
    """`operands` are the numbers that the activation takes."""

    def __init__(self, forms: list[Form], problem: Problem, options: Options, operands: dict[str, float]) -> None:
        self.weights, self.problem = [Weight(form, problem.b_format) for form in forms], problem
        keywords: dict[str, Any] = {"operands": operands, "scaling": problem.scaling, "in_step": True}
        keywords |= {"weighted_input": problem.weighted_input, "batch_invariant": options.batch_invariant}
        self._keywords = {"activation": problem.activation} | {name: each for name, each in keywords.items() if each}

    def __call__(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor, **terms: Tensor | None) -> Tensor:
        """`terms` are the other arrays of `moe`, such as `expert_map`."""
        (gate_up, gate_up_scale), (down, down_scale) = (weight.operands(layer) for weight in self.weights)
        keywords: dict[str, Any] = {"gate_up_scale": gate_up_scale, "down_scale": down_scale, **terms}
        keywords["sm_count"] = operators.cap.sm_count
        x = x.contiguous()
        with contextlib.nullcontext() if torch.compiler.is_compiling() else operators.seen_by_graph(x):
            return moe(x, gate_up, down, ids, weights, **keywords, **self._keywords)

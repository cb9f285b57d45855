"""Decides on each of a model's layers, preloads the kernels of those that are taken, and reports on all."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch

from jitgemm.arrays.library import library_of
from jitgemm.arrays.torch import Torch
from jitgemm.gpu import driver
from jitgemm.integrations.serving.fusion import sole_consumer
from jitgemm.integrations.serving.layers import Experts, Linear
from jitgemm.integrations.serving.weights import Form
from jitgemm.jit.program import Program
from jitgemm.spec.epilogues import EPILOGUES, is_gated
from jitgemm.spec.formats import DTYPES, dtype_name
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.text import counted, printable, times
from jitgemm.workloads.served import Left, ServedLayer, served_norm, served_problem, served_request
from jitgemm.workloads.warming import load_all

_DTYPE_NAMES = {getattr(torch, dtype.long_name): name for name, dtype in DTYPES.items()}


class _Outcome(NamedTuple):
    is_taken: bool
    detail: str


class Takeover:
    """A layer that is taken gets the attribute `jitgemm`. The server's plugin then routes the layer's calls to it."""

    def __init__(self, model: Any, batch_invariant: bool) -> None:
        self._model, self._options = model, Options(batch_invariant=batch_invariant)
        self._device = torch.cuda.current_device()
        self._target = driver.device(self._device).target
        self._names = {module: name for name, module in model.named_modules()}
        self._served: dict[Any, ServedLayer] = {}
        self._outcomes: dict[Any, _Outcome] = {}
        self._programs: dict[Program, None] = {}
        self.count_holders()
        cast(Torch, library_of(torch.empty(0))).assume_own_captures()

    def count_holders(self) -> None:
        """Of each weight's memory, since a shared one must stay. Call it again once the server may have tied some."""
        self._holders = Counter(address for module in self._names for address in _matrices_of(module))

    @contextlib.contextmanager
    def deciding(self, layer: Any) -> Iterator[None]:
        """Inside, `Left` leaves the layer to the server."""
        try:
            yield
        except Left as reason:
            self._outcomes[layer] = _Outcome(False, str(reason))

    def take_linear(
        self, layer: Any, form: Form, shape: tuple[int, int], dtype: torch.dtype, bias: Any, may_pack: bool
    ) -> Linear:
        """`shape` is this rank's [N, K], and `bias` the one that the server will pass."""
        held, fields = form.described(layer, dtype)
        if held != shape:
            raise Left(f"the server holds its weight of {list(shape)} as {list(held)}")
        fields |= {} if bias is None else {"bias_dtype": dtype_name("the bias", bias.dtype)}
        problem = self._settled(layer, ServedLayer(*shape, _DTYPE_NAMES[dtype], fields, may_pack))
        layer.jitgemm = taken = Linear(form, problem, self._options)
        return taken

    def take_experts(
        self, layer: Any, forms: list[Form], dtype: torch.dtype, may_pack: bool, operands: dict[str, float], **more: Any
    ) -> Experts:
        """`forms` are those of gate_up and down. `more` are a `Problem`'s fields, such as `top_k` and `activation`."""
        (shape, fields), (down_shape, down_fields) = (form.described(layer, dtype) for form in forms)
        count, n, k = shape
        if down_shape != (count, k, n >> is_gated(more["activation"])) or fields != down_fields:
            raise Left(f"its two weights do not match: {list(shape)} and {list(down_shape)}")
        served = ServedLayer(n, k, _DTYPE_NAMES[dtype], {**fields, **more, "batch": count}, may_pack)
        layer.jitgemm = taken = Experts(forms, self._settled(layer, served), self._options, operands)
        return taken

    def take_norm(self, layer: Any) -> None:
        """An RMSNorm, whose calls with a residual the plugin then routes to `jitgemm::served_norm`."""
        width, dtype = len(layer.weight), _DTYPE_NAMES[layer.weight.dtype]
        self._programs[served_norm(width, dtype, self._target)] = None
        self._outcomes[layer] = _Outcome(True, f"{width} {dtype}")

    def fuse_activations(self, activation_of: Callable[[Any], str | None]) -> None:
        """`activation_of` names what a module computes. Each that moves into its GEMM leaves an identity behind."""
        for mlp in self._names:
            layer = getattr(mlp, "gate_up_proj", None)
            if not isinstance(layer, torch.nn.Module) or layer not in self._served:
                continue
            consumer = sole_consumer(mlp, "gate_up_proj")
            if consumer and (activation := activation_of(mlp.get_submodule(consumer))):
                layer.jitgemm.call_as(self._settled(layer, self._served[layer]._replace(followed_by=activation)))
                if layer.jitgemm.problem.activation:
                    mlp.set_submodule(consumer, torch.nn.Identity())

    def finish(self, server: str) -> str:
        """Preloads every kernel, and returns the table for the server's log."""
        names = {layer.jitgemm.problem: self._names[layer] for layer in self._served}
        requests = [served_request(problem, self._options, name) for problem, name in names.items()]
        states = Counter(load_all(requests, self._device, None))
        for program in self._programs:
            program.function_on(self._device, 1)
        kernels = f"{counted(states.total(), 'kernel')} preloaded, {states['compiled']:,} of them compiled"
        return "\n".join((f"jitgemm in {server}'s {type(self._model).__name__}: {kernels}", *self._table()))

    def _settled(self, layer: Any, served: ServedLayer) -> Problem:
        if layer not in self._served and any(self._holders[address] > 1 for address in _matrices_of(layer)):
            if "b_format" in served.fields:
                raise Left("another layer shares its quantised weight")
            served = served._replace(may_pack=False)
        problem = served_problem(served, self._target, self._options)
        self._served[layer], self._outcomes[layer] = served, _Outcome(True, _described(problem))
        return problem

    def _table(self) -> list[str]:
        outcomes = ((name, self._outcomes[layer]) for layer, name in self._names.items() if layer in self._outcomes)
        counts = Counter((re.sub(r"\b\d+\b", "*", name), outcome) for name, outcome in outcomes)
        width = max((len(name) for name, _ in counts), default=0)
        return [
            printable(f"  {name:{width}} {count:4}  {'taken' if is_taken else 'left '}  {detail}")
            for (name, (is_taken, detail)), count in counts.items()
        ]


def _matrices_of(module: Any) -> list[int]:
    """Where their memory begins. Some models keep a view of a weight as a plain attribute."""
    held = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
    matrices = (each for each in held if isinstance(each, torch.Tensor) and each.dim() > 1 and each.numel())
    return list({each.untyped_storage().data_ptr(): None for each in matrices})


def _described(problem: Problem) -> str:
    shape = (*[problem.batch] * bool(problem.top_k), problem.n, problem.k)
    format = problem.b_format or (f"FP8 by {problem.scaling}" if problem.scaling else problem.dtype)
    activation = problem.activation and (problem.activation if problem.activation in EPILOGUES else "its activation")
    return f"{times(shape)} {format}" + f", with {activation}" * bool(activation)

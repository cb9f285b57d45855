"""A torch operator whose schema, routing and autograd plumbing follow from the names of its arguments."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from jitgemm.dispatch.expert_arrays import OPTIONAL
from jitgemm.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from jitgemm.integrations.torch.activations import OF_OPERANDS, Backward, operands_in
from jitgemm.integrations.torch.flops import flops
from jitgemm.spec import checks
from jitgemm.spec.epilogues import Epilogue, epilogue_of
from jitgemm.spec.operands import NAMED_EXTRAS, SLOTS
from jitgemm.spec.options import CALL_FIELDS, OPTIONS
from jitgemm.spec.window import STEPS

# Far cheaper per call than `custom_op`. The registrations last as long as this object.
library = torch.library.Library("jitgemm", "FRAGMENT")

_SCHEMA_TYPES: dict[Any, str] = {bool: "bool", str: "str", str | None: "str?", int | None: "SymInt?"}

# A `Packing`, in the order of its fields.
PACKING_FIELDS = {"b_format": "str", "group_size": "int?", "b_shape": "int[]", "act_order_k": "int?"}
DOWN_PACKING_FIELDS = {f"down_{name.removeprefix('b_')}": kind for name, kind in PACKING_FIELDS.items()}

# Each argument that an operator may have, with its type and its default.
_ARGUMENTS: dict[str, tuple[str | None, Any]] = {
    **dict.fromkeys((*NAMED_EXTRAS, *SLOTS, "offsets", "counts", *OPTIONAL), ("Tensor?", None)),
    **dict.fromkeys(("down", "expert_ids", "expert_weights"), ("Tensor", None)),
    **{name: (_SCHEMA_TYPES.get(field.type), field.default) for name, field in (CALL_FIELDS | OPTIONS).items()},
    **dict.fromkeys(("alpha", "beta"), ("float?", None)),  # with a default of 1.0, Dynamo would trace twice
    **dict.fromkeys(STEPS, ("int[2]", None)),
    **{name: (schema_type, None) for name, schema_type in (PACKING_FIELDS | DOWN_PACKING_FIELDS).items()},
    "out_dtype": ("ScalarType?", None),
    "axis": ("str", "m"),
    "weighted_input": ("bool", False),
    "numbers": ("float[]", ()),
    "operand_names": ("str", ""),
}

# Every operator ends with these. A config has no place in a schema.
COMMON = ("activation", "out_dtype", *(name for name in OPTIONS if name not in ("config", "expected_m")))

PLAIN = frozenset({Tensor, torch.nn.Parameter})

# A gradient under `is_grads_batched` has the type of a plain tensor, and no memory.
is_batched = torch._C._functorch.is_legacy_batchedtensor

_HIDES_HOOKS = torch.__version__ < "2.9"  # those for saved tensors


def is_watched() -> bool:
    """Whether a compiler, a tracer, a mode or a transform needs to see each call."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def may_be_recomputed() -> bool:
    """Checkpointing runs a forward pass twice, each with the hooks and modes of its time, and both must save alike."""
    return bool(torch.is_grad_enabled() and (_HIDES_HOOKS or torch._C._autograd._top_saved_tensors_default_hooks(True)))


class Operator:
    """`run` and `fake` take the two operands and then keywords. `backward` takes the gradient of the sum, before the
    activation, and returns the others by name. The kernel is chosen as the operator runs, so M stays symbolic.

    An epilogue's operands go to a second operator, so that calls without any do not pay for their arguments.
    """

    _common = COMMON

    def __init__(
        self,
        name: str,
        arguments: str,
        run: Callable[..., Tensor],
        fake: Callable[..., Tensor],
        backward: Callable[..., Any] | None,
        *,
        axis: int = -1,
        returns: str = "Tensor",
        plain: "Operator | None" = None,
    ) -> None:
        """`axis` is that of the result's columns."""
        first, second, *rest = *arguments.split(), *self._common, *OF_OPERANDS * bool(plain)
        self._name, self._run, self._backward, self._axis, self._plain = name, run, backward, axis, plain or self
        self._defaults = {each: _ARGUMENTS[each][1] for each in rest}
        self._tensors = [each for each in rest if _ARGUMENTS[each][0] in ("Tensor", "Tensor?")]

        def positional_fake(a: Tensor, b: Tensor, *values: Any) -> Tensor:
            return fake(a, b, **dict(zip(rest, values, strict=True)))

        def positional(a: Tensor, b: Tensor, *values: Any) -> Tensor:
            return run(a, b, **{name: value for name, value in zip(rest, values, strict=True) if value is not None})

        def forward(ctx: Any, *inputs: Any) -> Tensor:
            self._save(ctx, inputs, output := positional(*inputs))
            return output

        schema = ", ".join(f"{_ARGUMENTS[each][0]} {each}" for each in rest)
        library.define(
            f"{name}(Tensor {first}, Tensor {second}, {schema}) -> {returns}", tags=torch.Tag.pt2_compliant_tag
        )
        library.impl(name, positional, "CompositeExplicitAutograd")  # so that a CPU tensor gets jitgemm's own error
        self._overload = getattr(torch.ops.jitgemm, name).default
        torch.library.register_fake(self._overload, positional_fake, lib=library)
        torch.library.register_autograd(self._overload, self._gradients, setup_context=self._save, lib=library)
        register_flop_formula(self._overload.overloadpacket)(self._flops)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._gradients)}
        self._function: Any = type(f"Jitgemm{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
        if not plain:

            def with_operands(a: Tensor, b: Tensor, **keywords: Any) -> Any:
                operands = operands_in(keywords)
                return run(a, b, operands=operands, **keywords)

            details: dict[str, Any] = {"axis": axis, "returns": returns, "plain": self}
            self._with_operands = type(self)(
                f"{name}_with_operands", arguments, with_operands, fake, backward, **details
            )

    def __call__(self, a: Tensor, b: Tensor, **keywords: Any) -> Tensor:
        """Takes the cheapest way that torch could not tell from the dispatcher's, which costs more than a launch."""
        if (activation := keywords.get("activation")) is not None and type(activation) is not str:
            keywords["activation"] = (
                activation.text if isinstance(activation, Epilogue) else epilogue_of(activation).text
            )
        if "operands" in keywords and (operands := keywords.pop("operands")) is not None:
            return self._with_operands(a, b, **keywords, **_flattened(operands))
        for name in keywords:
            if name not in self._defaults:
                checks.keywords(self._plain._name, [name], [*self._plain._defaults, "operands"])
        way = (
            self._overload
            if torch.compiler.is_compiling()
            else self._eager_way(a, b, *map(keywords.get, self._tensors))
        )
        if way is None:
            return self._run(a, b, **keywords)
        return way(a, b, *[keywords.get(name, default) for name, default in self._defaults.items()])

    def _eager_way(self, *tensors: Tensor | None) -> Any:
        """The dispatcher if anything is watching, else autograd alone if it needs the call, else None."""
        if forward_ad._current_level >= 0:  # the operator would drop the tangents without a word
            raise UnsupportedError("jitgemm has no forward-mode derivative; use reverse mode, or torch's own layers")
        if is_watched():
            return self._overload
        way, records = None, torch.is_grad_enabled()
        for each in tensors:
            if each is not None:
                if type(each) not in PLAIN or each.is_meta or is_batched(each):
                    return self._overload
                if records and each.requires_grad:
                    way = self._function.apply
        return way

    def _flops(self, a: Any, b: Any, *values: Any, out_shape: Any) -> Any:
        """Takes shapes in place of tensors."""
        named = dict(zip(self._defaults, values, strict=True))
        return flops(a, b, named, out_shape if isinstance(out_shape, torch.Size) else out_shape[0])

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options = dict(zip(("a", "b", *self._defaults), inputs, strict=True))
        tensors = {name: each for name in ("a", "b", *self._tensors) if (each := ctx.options.pop(name)) is not None}
        ctx.shapes = {name: each.shape for name, each in tensors.items()}
        tensors = self._to_save(tensors, ctx.options["activation"], output)
        ctx.saved_names = list(tensors)
        ctx.save_for_backward(*tensors.values())

    def _to_save(self, tensors: dict[str, Tensor], activation: str | None, output: Tensor) -> dict[str, Tensor]:
        """A term is saved only if it will be read, so that the caller may otherwise change it in place."""
        if activation in (None, "relu"):
            tensors = {name: each for name, each in tensors.items() if name not in ("c", "bias")}
        if activation == "relu":  # whose slope can be read from its result
            tensors["out"] = output
        return tensors

    def _gradients(self, ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if not self._backward:
            no_backward()
        names = ("a", "b", *self._defaults)
        needs = {name for name, is_needed in zip(names, ctx.needs_input_grad, strict=False) if is_needed}
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        call = Backward(self._plain, saved, ctx.shapes, ctx.options, needs)
        grad, of_operands = self._through_activation(call, grad)
        return tuple(map((self._backward(call, grad) | of_operands).get, names))

    def _through_activation(self, call: Backward, grad: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return call.through_activation(grad, self._axis)


def no_backward(*_: Any) -> NoReturn:
    raise UnsupportedError("a call with FP8 or scales has no backward pass; make it under torch.no_grad(), or detach")


def _flattened(operands: Any) -> dict[str, Any]:
    if not isinstance(operands, Mapping):
        raise ArgumentTypeError(f"operands must map names to numbers and tensors, not a {type(operands).__name__}")
    if len(operands) > len(SLOTS):
        raise ArgumentError(f"an epilogue may have {len(SLOTS)} operands, and there are {len(operands)}")
    tensors = [name for name, value in operands.items() if isinstance(value, (Tensor, torch.fx.Proxy))]
    numbers = [name for name in operands if name not in tensors]
    for name, value in operands.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ArgumentError(f"each of operands is named as its parameter is, unlike {name!r}")
        if name in numbers and not isinstance(value, (int, float, Real, torch.SymInt, torch.SymFloat)):
            raise ArgumentTypeError(f"the operand {name} must be a number or a tensor, not a {type(value).__name__}")
    flat: dict[str, Any] = {SLOTS[place]: operands[name] for place, name in enumerate(tensors)}
    return {
        **flat,
        "numbers": [float(operands[name]) for name in numbers],
        "operand_names": " ".join(tensors + numbers),
    }

"""What must hold for a module's own code to be skipped: as it is converted, and then at each call."""

import dis
import inspect
from collections.abc import Collection, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from jitgemm.integrations.torch.converting.change import is_intercepted

# By a member's name: its value, and if that is a module, its settings.
Assumed = dict[str, tuple[Any, dict[str, Any] | None]]

_SETTINGS = (int, float, str, type(None))


def is_fixed(forward: Any, module: Any) -> bool:
    """Whether it has no branch, and reads nothing but its input, submodules and torch. Then one run shows them all."""
    return is_straight(forward) and reads_only(forward, module, module._modules)


def is_straight(method: Any) -> bool:
    """Whether it takes one input, has no branch or handler, and stores only to its own variables."""
    if not inspect.isfunction(method) or method.__closure__ or method.__code__.co_argcount != 2:
        return False
    for step in dis.get_instructions(method):
        if "JUMP" in step.opname or step.opname in ("FOR_ITER", "STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"):
            return False
    return not method.__code__.co_exceptiontable


def reads_only(forward: Any, module: Any, members: Collection[str]) -> bool:
    """Whether it names no global but torch's modules and `super`, and none of the module's other attributes."""
    for step in dis.get_instructions(forward):
        is_global = step.opname == "LOAD_GLOBAL" and step.argval != "super"
        found = forward.__globals__.get(step.argval) if is_global else torch
        if not isinstance(found, ModuleType) or found.__name__.partition(".")[0] != "torch":
            return False
    return all(name in members or not hasattr(module, name) for name in {*forward.__code__.co_names} - {"to", "float"})


def assumed_of(module: Any, names: Iterable[str]) -> Assumed:
    """Of the members that went into an epilogue: activations and numbers."""
    assumed: Assumed = {}
    for name in names:
        if (each := module._modules.get(name)) is not None:
            own = {key: value for key, value in vars(each).items() if not key.startswith("_") and key != "training"}
            assumed[name] = each, {key: value for key, value in own.items() if isinstance(value, _SETTINGS)}
        elif isinstance(each := vars(module).get(name, module), (*_SETTINGS, FunctionType, BuiltinFunctionType)):
            assumed[name] = each, None
    return assumed


def still_holds(module: Any, assumed: Assumed) -> bool:
    for name, (value, settings) in assumed.items():
        if settings is None:
            holds = getattr(module, name) == value
        else:
            holds = module._modules.get(name) is value and not is_intercepted(value)
            for key, each in settings.items():
                holds = holds and getattr(value, key) == each
        if not holds:
            return False
    return True

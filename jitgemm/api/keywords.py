"""Spells out a function's `**options` for `help` and `inspect`, from the tables."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jitgemm.spec.operands import NAMED_EXTRAS
from jitgemm.spec.options import OPTIONS
from jitgemm.spec.request import PROBLEM_FIELDS

Function = TypeVar("Function", bound=Callable[..., Any])

_DEFAULTS = {"alpha": 1.0, "beta": 1.0}


def takes(*known: Iterable[str]) -> Callable[[Function], Function]:
    """The function itself is not wrapped, so its calls cost no more."""
    fields, names = OPTIONS | PROBLEM_FIELDS, {name for each in known for name in each}

    def describe(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        added = [
            name for name in (*NAMED_EXTRAS, *_DEFAULTS, "stream", *fields) if name in names - set(signature.parameters)
        ]
        defaults = {name: fields[name].default if name in fields else _DEFAULTS.get(name) for name in added}
        more = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name]) for name in added]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *more])
        lines = [
            f"    {name}: {fields[name].metadata['help']}" for name in added if name in fields and name != "operands"
        ]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
        return function

    return describe

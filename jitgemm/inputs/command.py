"""Writes a request as the flags of a command."""

import shlex
from typing import Any

from jitgemm.inputs.request import Request, fields_of


def flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def flags_of(request: Request) -> str:
    """Quoted for a shell."""
    words = (word for name, value in fields_of(request).items() for word in _words(name, value))
    return shlex.join(["--shape", str(request.shape), *words])


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag_of(name if value else f"no_{name}")]
    return [flag_of(name), "x".join(map(str, value)) if isinstance(value, tuple) else str(value)]

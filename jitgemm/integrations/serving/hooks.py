"""Wraps a server's functions, once all of them are known to be there."""

import functools
import hashlib
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jitgemm
from jitgemm import settings
from jitgemm.errors import UnsupportedError
from jitgemm.text import shown

Release = TypeVar("Release")

# Takes the server's function, and then its arguments.
Wrapper = Callable[..., Any]


class Server:
    """`supported` are the beginnings of versions, such as "0.26"."""

    def __init__(self, name: str, version: str, supported: Mapping[str, Any]) -> None:
        self._name, self._version, self._supported = name, version, list(supported)
        series = [each for each in supported if f"{version.partition('+')[0]}.".startswith(f"{each}.")]
        if not series:  # where the hooks are the same, what they are given may not be
            raise self._refusal("")
        self.release = supported[series[0]]

    def find(self, path: str) -> Any:
        """`path` is like "package.module:Class.method"."""
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise self._refusal(f", which lacks {path} ({error})") from error

    def wrap(self, wrappers: Mapping[str, Wrapper]) -> None:
        """All of them, or none."""
        originals = {path: self.find(path) for path in wrappers}
        for path, original in originals.items():
            _replace(path, original, _around(original, wrappers[path]))

    def _refusal(self, detail: str) -> UnsupportedError:
        return UnsupportedError(
            f"JITGEMM_PLUGIN supports {self._name} {' and '.join(self._supported)}, but this is "
            f"{shown(self._version)}{detail}; install one of those, or unset the variable"
        )


def _around(original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return wrapped


def _replace(path: str, original: Any, new: Any) -> None:
    module, _, qualified = path.partition(":")
    owner, _, name = qualified.rpartition(".")
    if owner:
        setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, new)
        return
    package = module.partition(".")[0]
    for each_name, each in list(sys.modules.items()):  # some have imported it by name
        if each_name.partition(".")[0] == package and getattr(each, "__dict__", {}).get(name) is original:
            setattr(each, name, new)


@functools.cache
def _source_digest() -> str:
    root = Path(jitgemm.__file__).parent
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(root.rglob("*.py")))).hexdigest()[:16]


def compile_key() -> str:
    """Changes with whatever can change the graph that a server compiles."""
    return f"{_source_digest()}-{settings.plugin_pack() or 'plain'}"

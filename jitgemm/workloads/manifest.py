"""Manifests: lists of problems and models in TOML. docs/warming.md gives the format."""

import os
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks
from jitgemm.spec.documents import MAX_DEPTH, check_version, parsed, read_text, within
from jitgemm.spec.notation import is_notation
from jitgemm.spec.request import FIELDS, Request
from jitgemm.spec.shapes import parse_shape
from jitgemm.spec.traits import MAX_EXTENT
from jitgemm.text import clipped, shown
from jitgemm.workloads import models
from jitgemm.workloads.models.files import config_file, config_in
from jitgemm.workloads.scope import Scope, parallel_sizes

FORMAT_VERSION = 1

# The parser takes hundreds of bytes for each key or value, and for a dotted key the square of its length.
_MAX_ITEMS = 400_000
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")

_PACKAGE = Path(__file__).parent.parent

# A wheel holds the manifests inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "manifests" if (_PACKAGE / "manifests").is_dir() else _PACKAGE.parent / "cache" / "manifests"


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def requests_in(text: str, path: Path, scope: Scope) -> Iterator[Request]:
    _check_size(text)
    document = parsed(text, "TOML", tomllib.loads)
    check_version(document.get("version", FORMAT_VERSION), FORMAT_VERSION)  # first: a newer one may have new fields
    top, defaults = _split(document, ("version", "problem", "model", "tp", "ep", "max_tokens"))
    scope = _inner(scope, top, defaults)
    if not top.get("problem") and not top.get("model"):
        raise ArgumentError('it names nothing; add a [[problem]] with a shape, such as shape = "allx4096x4096"')
    for kind, read in (("problem", _problem), ("model", _model)):
        tables = top.get(kind, [])
        for number, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
            with within(f"[[{kind}]] {number}"):
                if not isinstance(table, dict):
                    raise ArgumentTypeError(f"it must be a table under a [[{kind}]] line, not {shown(table)}")
                yield from read(table, path, f"{path.name} {kind} {number}", scope)


def _check_size(text: str) -> None:
    if sum(map(text.count, ".,=[{")) > _MAX_ITEMS:
        raise ArgumentError(f"it has over {_MAX_ITEMS:,} keys and values, the limit for a manifest")
    if found := _LONG_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ArgumentError(f"line {line} has a dotted key of more than {MAX_DEPTH} parts")


def _problem(table: dict[str, Any], path: Path, place: str, scope: Scope) -> Iterator[Request]:
    own, fields = _split(table, ("shape", "name"))
    shapes = own.get("shape")
    if not shapes:
        raise ArgumentError('shape is missing; add one such as shape = "1-16384x4096x4096"')
    for shape in shapes if isinstance(shapes, list) else [shapes]:
        yield scope.request(parse_shape(shape, "shape"), fields, clipped(str(own.get("name", place))))


def _model(table: dict[str, Any], path: Path, place: str, scope: Scope) -> Iterator[Request]:
    own, fields = _split(table, ("config", "name", "tp", "ep", "max_tokens"))
    scope = _inner(scope, own, fields)
    config, name = own.get("config"), clipped(str(own.get("name", place)))
    if isinstance(config, dict):
        yield from models.requests_for(config, name, scope)
    elif isinstance(config, str):
        file = config_file(path.parent / os.path.expanduser(config))
        with within(file if os.path.exists(file) else clipped(config)):
            yield from models.requests_for(config_in(read_text(file), file), name, scope)
    else:
        raise ArgumentError(f"config must be the path of a config.json, or a table of its fields, not {shown(config)}")


def _inner(scope: Scope, own: dict[str, Any], fields: dict[str, Any]) -> Scope:
    """What a table says wins over what lies around it."""
    if "tp" in own:
        scope = scope._replace(tp=parallel_sizes("tp", own["tp"]))
    if "ep" in own:
        scope = scope._replace(ep=parallel_sizes("ep", own["ep"]))
    if "max_tokens" in own:
        scope = scope._replace(max_tokens=checks.integer("max_tokens", own["max_tokens"], 1, MAX_EXTENT))
    return scope._replace(fields={**scope.fields, **fields})


def _split(table: dict[str, Any], own_names: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The table's own keys, and its fields. A key may be spelled as its flag is."""
    tidy = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(tidy) < len(table):
        raise ArgumentError(f"two of {clipped(', '.join(table))} spell the same field; keep one")
    checks.names(tidy, [*own_names, *FIELDS])
    checks.integer("batch", tidy.get("batch", 1), 1)  # a Problem may be empty, but here that would hide a mistake
    own = {name: tidy.pop(name) for name in own_names if name in tidy}
    return own, {name: _tidy(name, value) for name, value in tidy.items()}


def _tidy(name: str, value: Any) -> Any:
    """The names of an epilogue's parameters keep their case."""
    is_word = isinstance(value, str) and name != "operands" and not is_notation(value)
    return value.strip().lower() if is_word else value

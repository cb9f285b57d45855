"""Turns any mix of inputs into requests."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.process import warn_once
from jitgemm.spec import checks, recording
from jitgemm.spec.documents import read_text, within
from jitgemm.spec.experts import LAYER_FIELDS
from jitgemm.spec.problem import Problem
from jitgemm.spec.request import PROBLEM_FIELDS, Fields, Request
from jitgemm.spec.shapes import Shape, is_shape, parse_shape, range_of_m
from jitgemm.spec.target import Target
from jitgemm.spec.traits import MAX_EXTENT
from jitgemm.workloads import manifest, models
from jitgemm.workloads.convolutions import Flattened
from jitgemm.workloads.models.files import config_file, config_in
from jitgemm.workloads.scope import ENGINES, SERVERS, Scope, parallel_sizes

MAX_REQUESTS = 20_000
_MAX_NAMED = 5 * MAX_REQUESTS  # counting repeats, so that an endless iterable is refused too
_MAX_NAMES = 4


def requests_from(
    sources: Any,
    fields: Fields,
    *,
    m: Any = None,
    tp: Any = None,
    ep: Any = None,
    max_tokens: Any = None,
    for_: Any = None,
    lora: Any = False,
    target: Callable[[], Target] = driver.current_target,
    survey: Callable[..., Any] | None = None,
    on_uncovered: Callable[[str], None] = warn_once,
) -> list[Request]:
    """The distinct requests in one source or several. `fields` fill in what a source leaves unsaid."""
    scope = Scope(
        fields,
        None if m is None else range_of_m(m),
        None if max_tokens is None else checks.integer("max_tokens", max_tokens, 1, MAX_EXTENT),
        parallel_sizes("tp", 1 if tp is None else tp),
        parallel_sizes("ep", 1 if ep is None else ep),
        None if for_ is None else checks.choice("for_", for_, ENGINES),
        checks.flag("lora", lora),
        target,
        survey,
        on_uncovered=on_uncovered,
    )
    if scope.lora and scope.engine not in SERVERS:
        raise ArgumentError(f"lora is a server's setting, so it applies only to warming for {' or '.join(SERVERS)}")
    is_many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes | Mapping)
    sources = list(islice(sources if is_many else [sources], _MAX_NAMED + 1))
    named: dict[tuple[Any, ...], dict[str, Request]] = {}
    for count, request in enumerate((request for source in sources for request in _requests(source, scope)), 1):
        key = (request.problem, request.ms, request.options, request.recording, request.companions)
        named.setdefault(key, {}).setdefault(request.name, request)
        if len(named) > MAX_REQUESTS or count > _MAX_NAMED:
            raise ArgumentError(
                f"the inputs name over {MAX_REQUESTS} problems, the limit for one run; give M as a range"
            )
    if named:
        _check_scope_applies(scope, sources, [request for alike in named.values() for request in alike.values()])
    return [_merged(alike) for alike in named.values()]


def _merged(alike: dict[str, Request]) -> Request:
    """Equal requests, by name, as one that has their names. It is optional only if they all are."""
    names, optional = [name for name in alike if name], all(request.optional for request in alike.values())
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return next(iter(alike.values()))._replace(name="; ".join(names[:_MAX_NAMES]) + more, optional=optional)


def _check_scope_applies(scope: Scope, sources: list[Any], requests: list[Request]) -> None:
    """A setting that changed nothing would leave a cache that looks warm and is not."""
    if scope.engine and not any(request.layer for request in requests):
        raise ArgumentError(f"warming for {scope.engine} narrows a model's calls, but no input is a model")
    if scope.tp != (1,) and not any(request.layer for request in requests):
        raise ArgumentError("tp shards a model's layers, but no input is a model; give shapes as one rank sees them")
    has_experts = any(request.layer and request.layer.kind in ("expert", "moe", "router") for request in requests)
    if scope.ep != (1,) and not has_experts:
        raise ArgumentError("ep shares out a model's experts, but no input is a model that has any; leave it out")
    if scope.fields.get("quantize_out") and not any(each.problem.quantize_out or each.recording for each in requests):
        raise ArgumentError("in a model, quantize_out applies to the layers that fuse an activation; name that too")
    if scope.fields and all(request.recording for request in requests):
        raise ArgumentError(f"a recording says how each call was made, so {', '.join(scope.fields)} cannot apply to it")
    of_layers = [name for name in LAYER_FIELDS if scope.fields.get(name)]
    if of_layers and all(request.layer and not request.problem.top_k for request in requests):
        raise ArgumentError(
            f"no model here has an expert layer, so {', '.join(of_layers)} cannot apply; leave that out"
        )
    unused = [name for name in scope.fields if name in PROBLEM_FIELDS]
    if unused and all(isinstance(source, Problem) for source in sources):
        raise ArgumentError(f"a Problem has its own {', '.join(unused)}; set it there")


def _requests(source: Any, scope: Scope) -> Iterator[Request]:
    if isinstance(source, Problem):
        shape = Shape(range(source.m, source.m + 1), source.n, source.k)
        yield scope.request(shape, {name: getattr(source, name) for name in PROBLEM_FIELDS})
    elif isinstance(source, Flattened):
        yield scope.request(*source)
    elif isinstance(source, Shape):
        yield scope.request(source, {})
    elif isinstance(source, str) and is_shape(source):
        yield scope.request(parse_shape(source, "the shape"), {})
    elif isinstance(source, Mapping):
        yield from models.requests_for(source, "", scope)
    elif isinstance(source, str | os.PathLike):
        path = _locate(os.fsdecode(source))
        with within(path):
            yield from _requests_in(path, scope._replace(origin=str(path.absolute())))
    else:
        raise ArgumentTypeError(
            "problems must be jitgemm.Problems, shapes such as '1-16384x4096x4096', paths, names of shipped manifests "
            f"or a config.json's contents, not a {type(source).__name__}"
        )


def _locate(text: str) -> Path:
    if os.path.exists(path := os.path.expanduser(text)):
        return config_file(Path(path))
    shipped = manifest.shipped()
    if (name := text.strip().lower().removesuffix(".toml")) in shipped:
        return shipped[name]
    raise ArgumentError(
        f"{text!r} is not a file or folder, a shape such as 1-16384x4096x4096, or a shipped manifest "
        f"({', '.join(shipped)}). Nothing is downloaded: for another model, give the path of its config.json"
    )


def _requests_in(path: Path, scope: Scope) -> Iterator[Request]:
    """Told apart by content where the name does not say, since a recording may have any name."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix != ".toml" and recording.is_recording(text):
        return recording.requests_in(text, path)
    if suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{")):
        return models.requests_for(config_in(text, path), "", scope)
    return manifest.requests_in(text, path, scope)

"""Turns any mix of inputs into requests."""

from collections.abc import Iterable
from typing import Any

from jitgemm.inputs.request import Fields, Request, problem_fields, request_of
from jitgemm.inputs.shapes import Shape, parse_shape, range_of_m
from jitgemm.spec.problem import Problem


def requests_from(
    sources: Any, fields: Fields, *, m: Any = None, tp: Any = None, max_tokens: Any = None
) -> list[Request]:
    ms = None if m is None else range_of_m(m)
    requests = []
    for source in sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]:
        if isinstance(source, Problem):
            shape, own = Shape(range(source.m, source.m + 1), source.n, source.k), problem_fields(source)
        elif isinstance(source, Shape):
            shape, own = source, {}
        else:
            shape, own = parse_shape(source, "a shape"), {}
        requests.append(request_of(shape._replace(ms=ms or shape.ms), {**own, **fields}))
    return requests

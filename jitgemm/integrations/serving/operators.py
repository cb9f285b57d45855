"""The plugins' torch operators. A server compiles each once for every M, so all choices are made as they run."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.arrays.library import library_of
from jitgemm.gpu import streams
from jitgemm.gpu.edges import Edges
from jitgemm.integrations.serving.norm import launch_norm
from jitgemm.integrations.torch.operator import library
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.packing import Packed, Packing


class _Cap:
    sm_count: int | None = None  # set while the server leaves SMs to communication


cap, _edges = _Cap(), Edges()


@functools.cache
def _parsed(call: str) -> tuple[Packing | None, dict[str, Any]]:
    packing, keywords = json.loads(call)
    return packing and Packing(*packing)._replace(shape=tuple(packing[2])), keywords


def _as_rows(x: Tensor, may_skip: bool) -> Tensor:
    """A matrix in the layout whose kernels were preloaded. `may_skip` allows a gap between its rows."""
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    pitch, step = rows.stride()
    has_rows = step == 1 and (pitch == rows.shape[1] or (may_skip and pitch > rows.shape[1]))
    if has_rows and not (rows.data_ptr() | pitch * rows.itemsize) % FULL_ALIGNMENT:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def seen_by_graph(x: Tensor) -> Iterator[bool]:
    """Round each call. Tells whether a graph is capturing it."""
    stream = library_of(x).current_stream(device := x.get_device())
    if not streams.is_capturing(device, stream):
        yield False
    else:
        with _edges.call(stream):
            yield True


def linear(x: Tensor, memory: Tensor, scale: Tensor | None, bias: Tensor | None, columns: int, call: str) -> Tensor:
    """`call` is JSON: the fields of the weight's `Packing`, if it has one, and the keywords of `jitgemm.linear`."""
    (packing, keywords), rows = _parsed(call), _as_rows(x, True)
    weight: Any = memory
    if packing:
        weight = Packed()
        weight.storage, weight.packing = memory, packing
    # A graph starts once all earlier work has ended, and the servers' graphs write no weights. Elsewhere anyone may.
    with seen_by_graph(x) as is_captured:
        result = jitgemm.linear(
            rows, weight, bias, scale_b=scale, constant_b=is_captured, sm_count=cap.sm_count, **keywords
        )
    return result if x.dim() == 2 else result.view(*x.shape[:-1], columns)


def norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    inputs = _as_rows(x, False), _as_rows(residual, False), _as_rows(weight, False)
    results = x.new_empty(x.shape), x.new_empty(x.shape)
    if x.numel():
        with seen_by_graph(x):
            launch_norm(*inputs, *results, epsilon, cap.sm_count)
    return results


def _fake_linear(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], arguments[-2]))


def _fake_norm(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


for _schema, _run, _fake in (
    (
        "served_linear(Tensor x, Tensor memory, Tensor? scale, Tensor? bias, int columns, str call) -> Tensor",
        linear,
        _fake_linear,
    ),
    ("served_norm(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)", norm, _fake_norm),
):
    _name = library.define(_schema, tags=torch.Tag.pt2_compliant_tag)
    library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jitgemm::{_name}", _fake, lib=library)

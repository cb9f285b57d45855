"""The plugins' torch operators. A server compiles each once for every M, so all choices are made as they run."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.arrays.library import library_of
from jitgemm.gpu import streams
from jitgemm.integrations.serving import gaps
from jitgemm.integrations.torch.operator import library
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.packing import Packed, Packing


class _Cap:
    sm_count: int | None = None  # set while the server leaves SMs to communication


cap = _Cap()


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


def linear(
    x: Tensor,
    memory: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    upcoming: Tensor | None,
    columns: int,
    call: str,
) -> Tensor:
    """`call` is JSON: the fields of the weight's `Packing`, if it has one, and the keywords of `jitgemm.linear`."""
    (packing, keywords), rows, arrays = _parsed(call), _as_rows(x, True), library_of(x)
    weight: Any = memory
    if packing:
        weight = Packed()
        weight.storage, weight.packing = memory, packing
    stream = arrays.current_stream(device := x.get_device())
    # A graph starts once all earlier work has ended, and the servers' graphs write no weights. Elsewhere anyone may.
    is_captured = streams.is_capturing(device, stream)
    result = jitgemm.linear(
        rows, weight, bias, scale_b=scale, constant_b=is_captured, sm_count=cap.sm_count, **keywords
    )
    if is_captured and upcoming is not None and cap.sm_count is None:
        gaps.prefetch(upcoming, len(rows), device, stream)
    return result if x.dim() == 2 else result.view(*x.shape[:-1], columns)


def norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    inputs = _as_rows(x, False), _as_rows(residual, False), _as_rows(weight, False)
    results = x.new_empty(x.shape), x.new_empty(x.shape)
    if x.numel():
        gaps.norm(*inputs, *results, epsilon, cap.sm_count)
    return results


def _fake_linear(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], arguments[-2]))


def _fake_norm(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


for _schema, _run, _fake in (
    (
        "served_linear(Tensor x, Tensor memory, Tensor? scale, Tensor? bias, Tensor? upcoming, int columns, str call) "
        "-> Tensor",
        linear,
        _fake_linear,
    ),
    ("served_norm(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)", norm, _fake_norm),
):
    _name = library.define(_schema, tags=torch.Tag.pt2_compliant_tag)
    library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jitgemm::{_name}", _fake, lib=library)

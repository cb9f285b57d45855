"""Runs one of the self-test's expert layers on the GPU, and compares it with the host's result."""

import contextlib
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from jitgemm.arrays.array import Array
from jitgemm.arrays.host import download
from jitgemm.arrays.library import LIBRARIES, Library
from jitgemm.dispatch.experts import layer_result
from jitgemm.gpu import driver
from jitgemm.gpu.streams import LEGACY_STREAM
from jitgemm.selftest.buffer import UNWRITTEN, VECTOR, Buffer
from jitgemm.selftest.cases import Placement
from jitgemm.selftest.layer_cases import LayerCase
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import SCALE_BLOCK, Shape
from jitgemm.spec.problem import Problem
from jitgemm.testing.experts import layer_reference
from jitgemm.testing.packed import packed_for
from jitgemm.testing.values import NAN, Values

# As a share of a token's largest result. Rounding stays well within it, and one wrong route goes far beyond it.
_TOLERANCES = {"fp16": 2**-8, "bf16": 2**-5, "e4m3": 2**-4}

_CODES_DEVIATION = 64


class _Tokens(Array):
    """An `x` whose library is `_Guarding`. That is how a call's workspace gets guard bands."""


class _Guarding(Library):
    workspace: Buffer  # the latest call's

    @contextlib.contextmanager
    def scratch(self, size: int, device: int, stream: int | None) -> Iterator[int]:
        self.workspace = Buffer((size,), "int8", VECTOR, NAN, device)
        yield self.workspace.upload().pointer


class _Inputs:
    """A call's arrays by their names in `moe`, both on the GPU and as the values that the reference takes."""

    def __init__(self, layer: Problem, generator: np.random.Generator, device: int) -> None:
        self._layer, self._generator, self._device = layer, generator, device
        self._buffers: list[Buffer] = []  # which own the memory
        self.arrays: dict[str, Any] = {}
        self.values: dict[str, Values] = {}
        self._add("x", generator.normal(size=(layer.m, layer.k)), layer.dtype)
        self._add_weight("gate_up", (layer.batch, layer.n, layer.k), layer.bias_dtype)
        self._add_weight("down", (layer.batch, layer.k, layer.out_columns), layer.down_bias_dtype)
        self._add_routes()
        if layer.bias_dtype:
            self._add("addend", generator.normal(size=(layer.m, layer.k)), layer.dtype)

    def _add(self, name: str, values: Values, dtype: str) -> None:
        self._buffers.append(buffer := _contiguous(values.shape, dtype, NAN, self._device))
        buffer.fill(values)
        self.arrays[name], self.values[name] = buffer.upload(), buffer.values

    def _add_weight(self, name: str, shape: tuple[int, int, int], bias_dtype: str | None) -> None:
        layer, values, (experts, n, k) = self._layer, self._generator.normal(size=shape), shape
        if layer.b_dtype:
            side = SCALE_BLOCK if layer.scaling == "block" else 1
            counts = (experts, ceil_div(n, side), ceil_div(k, side) if side > 1 else 1)
            self._add(name, values.clip(-6, 6) * _CODES_DEVIATION, layer.b_dtype)
            self._add(f"{name}_scale", self._generator.uniform(0.5, 1.5, counts) / _CODES_DEVIATION / k**0.5, "fp32")
            scales = self.values[f"{name}_scale"].repeat(side, 1).repeat(side, 2)[:, :n, :k]
            self.values[name] = self.values[name] * scales
        else:
            self._add(name, values / k**0.5, "bf16" if layer.b_format else layer.dtype)
        if layer.b_format:
            self.arrays[name] = packed_for(
                Problem(1, n, k, b_format=layer.b_format, group_size=layer.group_size), self.arrays[name]
            )
            self.values[name] = download(self.arrays[name].unpack())
        if bias_dtype:
            self._add(f"{name}_bias", self._generator.normal(size=(experts, n)), bias_dtype)

    def _add_routes(self) -> None:
        """A token may choose an expert twice. Some ids are out of range, and some experts are on other GPUs."""
        layer, generator = self._layer, self._generator
        everywhere, shape = layer.global_experts or layer.batch, (layer.m, layer.top_k or 1)
        ids = generator.integers(0, everywhere, shape)
        ids[::3, 1], ids[1::5, 0], ids[2::7] = -1, everywhere, 2**31 - 1
        self._add("expert_ids", ids, "int64" if layer.global_experts else "int32")
        self._add("expert_weights", generator.uniform(0.5, 1, shape), "fp32")
        if layer.global_experts:
            self._add("expert_map", (generator.permutation(everywhere) - (everywhere - layer.batch)).clip(-1), "int32")


def _contiguous(shape: Shape, dtype: str, poison: int, device: int) -> Buffer:
    strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Buffer(shape, dtype, Placement(0, strides), poison, device)


def fault_in_layer(case: LayerCase, device: int) -> str | None:
    """What is wrong with this case's result, or None. The device's context must be current."""
    layer, library = case.problem, _Guarding()
    inputs = _Inputs(layer, np.random.default_rng(case.seed), device)
    out, keywords = _contiguous((layer.m, layer.k), layer.dtype, UNWRITTEN, device), dict(inputs.arrays)
    given = {name: keywords.pop(name) for name in ("x", "gate_up", "down", "expert_ids", "expert_weights")}
    given |= {"x": _Tokens(given["x"].pointer, (layer.m, layer.k), layer.dtype, device=device), "out": out.upload()}
    keywords |= {"activation": layer.activation, "scaling": layer.scaling, "stream": 0}
    keywords |= {"config": case.config, "sm_count": case.sm_count, "dynamic": case.dynamic}
    LIBRARIES[_Tokens] = library
    try:
        layer_result(given, keywords)
    finally:
        del LIBRARIES[_Tokens]
    quantises = (str(layer.scaling), layer.b_dtype) if layer.b_dtype else None
    expected = layer_reference(inputs.values, layer.activation, rounds_to=layer.dtype, quantises=quantises)
    driver.call("cuStreamSynchronize", LEGACY_STREAM)

    strays = (out.download("out"), library.workspace.download("workspace"))
    mismatch = _mismatch(out.values, expected, _TOLERANCES[layer.b_dtype or layer.dtype])
    return "; ".join(filter(None, (mismatch, *strays))) or None


def _mismatch(found: Values, expected: Values, tolerance: float) -> str | None:
    is_right = np.abs(found - expected) <= tolerance * np.abs(expected).max(1, keepdims=True)
    if is_right.all():
        return None
    token, column = np.argwhere(~is_right)[0]
    return (
        f"the results of {(~is_right.all(1)).sum():,} of {len(found):,} tokens are wrong: "
        f"out[{token}, {column}] is {found[token, column]:g}, and should be {expected[token, column]:g}"
    )

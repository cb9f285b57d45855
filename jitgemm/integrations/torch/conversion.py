"""Converts a model's linear layers in place, and gets their kernels ready."""

import fnmatch
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

import jitgemm
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.integrations.torch.functional import autocast_dtype
from jitgemm.integrations.torch.layer import ATTRIBUTES, Linear, layer_options
from jitgemm.integrations.torch.operators import takes_tf32
from jitgemm.process import log
from jitgemm.spec import checks
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.problem import Problem

Model = TypeVar("Model")

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def convert(
    model: Model, *, max_tokens: int | None = None, skip: str | Iterable[str] = (), warm: bool = True, **options: Any
) -> Model:
    """Makes each `torch.nn.Linear` in `model` a `Linear`, warms and preloads its kernels, and returns `model`.

    The layers stay the same objects, so hooks, tied weights and optimizers are undisturbed. On an error none changes.

    Args:
        constant_b: Promises that no queued work will write a weight while the model runs.
        sm_count: The most SMs that a layer may use. Without it, the kernels for every cap are made ready.
        batch_invariant: Makes a row's bits independent of the other rows.
        max_tokens: The most rows that any layer will see. Without it, the kernels for every M are made ready.
        skip: Names of layers to leave alone, with shell wildcards.
        warm: False leaves each kernel to its first call, and lets the model be anywhere, such as on the meta device.
    """
    options = layer_options("convert", options)
    if max_tokens is not None:
        max_tokens = checks.integer("max_tokens", max_tokens, 1)
    layers = _convertible(model, [skip] if isinstance(skip, str) else list(skip))
    if checks.flag("warm", warm):
        for device, problems in _problems_by_device(layers).items():
            jitgemm.preload(problems, device=device, m="all", max_tokens=max_tokens, **options)
    if options["constant_b"]:  # loading the weights is queued work too
        for device in {layer.weight.device for layer in layers.values() if layer.weight.is_cuda}:
            torch.cuda.synchronize(device)
    for layer in layers.values():
        layer.__class__ = Linear
        vars(layer).update(options)
    log.info("converted %d linear layers", len(layers))
    return model


def _convertible(model: Any, skip: list[str]) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    # A layer that is used in several places has several names, and any of them may be skipped.
    named = {
        name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, torch.nn.Linear)
    }
    skipped = set()
    for pattern in skip:
        if not (matches := fnmatch.filter(named, pattern)):
            raise ArgumentError(f"skip has {pattern!r}, which names no linear layer; the first are {list(named)[:3]}")
        skipped |= {named[name] for name in matches}
    layers = {}
    for name, layer in model.named_modules():
        if name in named and layer not in skipped:
            if reason := _obstacle(layer):
                log.info("left %s as it is: %s", name, reason)
            else:
                layers[name] = layer
    if not layers:
        log.warning("this %s has no linear layer that jitgemm can convert", type(model).__name__)
    return layers


def _obstacle(layer: Any) -> str | None:
    if type(layer) not in (torch.nn.Linear, Linear):
        return f"it is a {type(layer).__name__}, which may compute something else"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if type(layer.weight) is not torch.nn.Parameter or layer.weight.layout is not torch.strided:
        return "its weight is computed, sharded, sparse or quantised"
    if layer.weight.dtype not in _DTYPES:
        return f"its weight is {layer.weight.dtype}"
    if taken := [name for name in ATTRIBUTES if hasattr(layer, name)]:
        return None if type(layer) is Linear else f"it already has an attribute {taken[0]}"
    return None


def _problems_by_device(layers: dict[str, Any]) -> dict[int, list[Problem]]:
    problems: dict[int, dict[Problem, None]] = defaultdict(dict)
    for name, layer in layers.items():
        if not layer.weight.is_cuda:
            raise ArgumentError(
                f"{name or 'the layer'} is on {layer.weight.device}, where its kernels cannot be loaded; move the "
                "model to the GPU first, skip the layer, or pass warm=False"
            )
        problems[layer.weight.get_device()][_problem_of(layer)] = None
    return {device: list(found) for device, found in problems.items()}


def _problem_of(layer: Any) -> Problem:
    """What the layer would ask for, given one packed row and the autocast and tf32 settings now in force."""
    weight, dtype = layer.weight, autocast_dtype(layer.weight.dtype)
    n, k = weight.shape
    transposed = k > 1 and weight.stride(1) != 1
    # A weight may be a view into a larger buffer. Autocast's copy of it is packed.
    pitch = weight.stride(1 if transposed else 0) * dtype.itemsize
    return Problem(
        1,
        n,
        k,
        dtype,
        layout_b="row" if transposed else "col",
        align_b=math.gcd(FULL_ALIGNMENT, weight.data_ptr(), pitch) if dtype == weight.dtype else None,
        bias_dtype=None if layer.bias is None else autocast_dtype(layer.bias.dtype),
        activation=getattr(layer, "activation", None),
        tf32=takes_tf32(dtype),
    )

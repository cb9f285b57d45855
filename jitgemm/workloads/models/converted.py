"""The calls that `convert` makes on a model that transformers has loaded. Its own survey of the model finds them."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jitgemm.errors import ArgumentError
from jitgemm.spec import checks
from jitgemm.spec.formats import FP8
from jitgemm.spec.packing import PACKED_FORMATS, group_size_for
from jitgemm.spec.problem import Problem
from jitgemm.spec.request import Request, options_of
from jitgemm.spec.shapes import EVERY_M
from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.models.model import Model
from jitgemm.workloads.models.schemes import Scheme
from jitgemm.workloads.models.storage import Storage
from jitgemm.workloads.models.weights import Weight
from jitgemm.workloads.scope import Scope

_OPTIONS = ("sm_count", "constant_b", "batch_invariant")

_AS_QUANTISED: dict[str, Any] = {"layout_b": "col", "align_b": None}


def converted_requests(config: Any, name: str, scope: Scope) -> Iterator[Request]:
    scope.allow_only(("dtype", "b_format", "group_size", "max_tokens", *_OPTIONS))
    if (scope.tp, scope.ep) != ((1,), (1,)):
        raise ArgumentError("convert's calls are known for a whole model alone; leave tp and ep out, or record a run")
    if not scope.survey:
        raise ArgumentError(
            "warming for transformers is a command: jitgemm warm --for transformers. In Python, convert(model) warms "
            "the same kernels"
        )
    model, options = Model(config), options_of(scope.fields)
    storage = Storage(model, scope._replace(fields={"dtype": scope.fields["dtype"]} if "dtype" in scope.fields else {}))
    if storage.asked in FP8:
        raise ArgumentError("with transformers, dtype is that of the activations; the config says which layers are FP8")
    built = model.built(storage.dtype)
    weights = {weight.path: weight for weight in reversed(model.weights_in(built))}  # of experts, their first
    names = {module: path for path, module in built.named_modules()}
    settings = {"format": _format(scope), "options": {each: getattr(options, each) for each in _OPTIONS}}

    def request(problem: Problem, path: str) -> Request:
        layer = weights[path].layer if path in weights else Layer(path, problem.n, problem.k)
        label = " ".join(filter(None, (name, path.rpartition(".")[2])))
        return Request(problem, EVERY_M[: scope.max_tokens], options, label, layer)

    # The model is built unquantised. A quantised layer has the same shape, and is neither fused nor packed again.
    apart = scope.survey(built, fuse=False, **settings | {"format": None}) if model.quantisation.rules else None
    never_plain: list[str] = []
    for module, change in apart.changes.items() if apart else ():
        if weight := weights.get(path := names[module]):
            forms = [each for problem in change.problems for each in _as_loaded(problem, weight, model, storage)]
            yield from (request(each, path) for each in forms if each)
            never_plain += [] if None in forms else [glob.escape(path)]
    found = scope.survey(built, skip=never_plain, **settings)
    for module, change in found.changes.items():
        yield from (request(problem, names[module]) for problem in change.problems)


def _format(scope: Scope) -> tuple[str, int | None] | None:
    format, group_size = scope.fields.get("b_format"), scope.fields.get("group_size")
    if not format and group_size is not None:
        raise ArgumentError("group_size describes a packed weight; name its b_format too")
    if not format:
        return None
    return (format, group_size_for(checks.choice("b_format", format, PACKED_FORMATS), group_size, 0))


def _as_loaded(plain: Problem, weight: Weight, model: Model, storage: Storage) -> Iterator[Problem | None]:
    """Each form in which transformers may load the layer, where None stands for unquantised."""
    method, layer = model.quantisation.method, weight.layer
    if weight.is_in_tower:  # which most quantisers pass over without saying so
        yield None
    if layer.kind == "head" and method == "compressed-tensors":  # to which it is a Linear like any other
        layer = layer._replace(kind="dense")
    for _, way in storage.ways(layer):
        if way is None or (plain.top_k and method == "compressed-tensors"):  # whose experts are decompressed
            yield None
        elif isinstance(way, Scheme):
            forms = list((_experts if plain.top_k else _linear)(plain, way, model))
            if obstacle := storage.obstacle(layer, way):
                storage.report(obstacle)
            elif not forms:
                storage.report(f"convert does not take such {'experts' if plain.top_k else 'linear layers'}")
            else:
                yield from (None if each is None else replace(plain, **_AS_QUANTISED | each) for each in forms)


def _linear(plain: Problem, way: Scheme, model: Model) -> Iterator[dict[str, Any]]:
    method, is_blocked = model.quantisation.method, "block" in way.scalings
    scaled = {"b_dtype": "e4m3", "scaling": "block" if is_blocked else "row", "quantize_a": True}
    if method in ("gptq", "awq"):  # GPTQModel's layers keep their bias in fp16
        biases = dict.fromkeys((plain.bias_dtype, plain.bias_dtype and "fp16"))
        yield from (way.packed(plain.k) | {"bias_dtype": each} for each in biases)
    elif method == "compressed-tensors":
        yield way.packed(plain.k)
        if way.codes == "e4m3" and way.scalings and not is_blocked:  # under use_optimized_inference
            yield scaled
    elif method == "fp8" and way.codes == "e4m3":
        if way.scalings:
            yield scaled
        if not way.scalings or model.quantisation.has_e8m0_scales:  # which only the packed kernels read
            yield way.packed(plain.k)


def _experts(plain: Problem, way: Scheme, model: Model) -> Iterator[dict[str, Any] | None]:
    layouts = {"layout_down": None, "align_down": None}
    if model.quantisation.method == "mxfp4":
        yield layouts | way.packed(plain.k) | {"bias_dtype": "fp32", "down_bias_dtype": "fp32"}
        yield None  # without its Triton kernels, transformers dequantises them
    elif model.quantisation.method == "fp8" and "block" in way.scalings:
        yield layouts | {"b_dtype": "e4m3", "scaling": "block"}

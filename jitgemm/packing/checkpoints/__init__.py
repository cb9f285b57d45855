"""Reads quantised checkpoints' layers, as docs/checkpoints.md lists them. Nothing here copies a tensor to the GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.packing.checkpoints import compressed_tensors, floats, integers
from jitgemm.packing.checkpoints.config import Config
from jitgemm.packing.checkpoints.layer import Layer
from jitgemm.packing.fields import Quantised

_READERS = {
    "gptq": integers.read_gptq,
    "awq": integers.read_awq,
    "compressed-tensors": compressed_tensors.read,
    "fp8": floats.read_fp8,
    "mxfp4": floats.read_gpt_oss,
    "modelopt": floats.read_modelopt,
    "modelopt_fp4": floats.read_modelopt,
}

# The quantisers' own files name no method, so the first of these keys tells it.
_METHOD_WITH_KEY = {
    "quantization": "modelopt",
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "zero_point": "awq",
    "w_bit": "awq",
    "bits": "gptq",
}


def implied_method(config: Config) -> str | None:
    return next((method for key, method in _METHOD_WITH_KEY.items() if config.get(key) is not None), None)


def read_layers(tensors: Mapping[str, Any] | Sequence[Mapping[str, Any]], quantization_config: Any) -> list[Quantised]:
    """Every field's tensor has been checked to cover the whole layer, so the kernel stays inside it."""
    config = Config("quantization_config", quantization_config)
    read = _READERS[config.choice(("quant_method", "method"), _READERS, implied_method(config))]
    if isinstance(tensors, Mapping):
        return [read(Layer(tensors), config)]
    if not isinstance(tensors, Sequence) or not tensors or not all(isinstance(each, Mapping) for each in tensors):
        raise ArgumentTypeError("tensors must map a layer's own names to its arrays, or be a list of such layers")
    layers = []
    for index, each in enumerate(tensors):
        try:
            layers.append(read(Layer(each), config))
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"in layer {index}, {error}") from None
    return layers

"""What a Hugging Face config.json says: the model's layers, its dtype, and how each layer is stored."""

import importlib.util
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from jitgemm import forks
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.process import warn_once
from jitgemm.spec import checks
from jitgemm.spec.formats import dtype_name
from jitgemm.text import clipped, shown
from jitgemm.workloads.models import sharding
from jitgemm.workloads.models.architectures import ARCHITECTURES, known_by_hand
from jitgemm.workloads.models.layers import Layer, ModelConfig, absorbed, head
from jitgemm.workloads.models.quantisation import Quantisation, Stored, quantisation_of
from jitgemm.workloads.models.weights import Weight

_EXTRA = "the [models] extra (pip install 'jitgemm[models]')"
_OTHER_WAYS = "list the shapes in a manifest, or record a run with JITGEMM_RECORD"

_MAX_DEPTH = 1024
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers", "decoder_layers")
_ANY_DEPTH = 128  # for a config that does not say, so that no ignore list seems to name every layer

_TOWERS = ("vision_config", "audio_config")


class Model:
    def __init__(self, fields: Any, by_class: bool = False) -> None:
        if not isinstance(fields, Mapping):
            raise ArgumentTypeError(f"a model's config must be a JSON object, not a {type(fields).__name__}")
        nested = fields.get("text_config")
        if not isinstance(nested, Mapping | None):
            raise ArgumentTypeError(f"text_config must be a JSON object, not {shown(nested)}")
        self.fields, self.levels = fields, (fields,) if nested is None else (fields, nested)
        is_named = nested and (nested.get("model_type") or nested.get("architectures"))
        self.architecture, unknown = known_by_hand(self.levels[-1] if is_named else fields, by_class)
        self._unknown = f"text_config.{unknown}" if is_named else unknown
        defaults = {}
        if self.architecture:
            defaults = {**({} if nested is None else self.architecture.nested_defaults), **self.architecture.defaults}
        self.config = ModelConfig(self.levels[-1], defaults, "" if nested is None else "text_config.")

    def layers(self, tp: int, ep: int = 1, with_towers: bool = True) -> list[Layer]:
        if not self.architecture:
            layers = sharding.layers_of([each for each in self._weights if with_towers or not each.is_in_tower], tp, ep)
            is_latent = any(layer.name == "kv_b_proj" for layer in layers) and self.config.get("kv_lora_rank")
            return [*layers, *(absorbed(self.config, tp) if is_latent else ())]
        layers = list(self.architecture.layers(self.config, tp, ep))
        sizes = map(self.config.size, ("vocab_size", "hidden_size"))
        layers += head(Layer("lm_head", next(sizes), next(sizes), "head", modules=("lm_head",)), tp)
        return layers + sharding.layers_of(self._towers if with_towers else [], tp, ep)

    def ties_head(self) -> tuple[bool, ...]:
        """Whether the LM head is the embeddings. Both, if the config leaves it open."""
        stated = [level.get("tie_word_embeddings") for level in self.levels]
        if self.architecture:
            stated.append(self.config.flag("tie_word_embeddings"))
        return tuple(dict.fromkeys(bool(each) for each in stated if each is not None)) or (True, False)

    def dtype(self, otherwise: str = "bf16") -> str:
        stated = ((name, level.get(name)) for level in self.levels for name in ("dtype", "torch_dtype"))
        name, value = next(((name, value) for name, value in stated if value is not None), ("dtype", otherwise))
        try:
            return dtype_name(name, value)
        except ArgumentTypeError:
            raise ArgumentTypeError(
                f"{name} is {shown(value)}, which jitgemm does not multiply; name the dtype that the model is served "
                "in, as in --dtype bf16"
            ) from None

    @cached_property
    def quantisation(self) -> Quantisation:
        return quantisation_of(self.levels)

    def stored(self, layer: Layer) -> list[Stored]:
        """Each way in which the checkpoint holds such a layer."""
        if layer.kind not in ("dense", "expert", "moe", "head"):
            return [None]
        return self.quantisation.of(self._paths(layer), layer.kind == "head")

    def built(self, dtype: str = "bf16") -> Any:
        """As transformers makes it, unquantised and on the meta device."""
        if not _has_extra():
            raise ArgumentError(f"building a model needs {_EXTRA}")
        _check_depths(self.fields)
        with forks.postponed():
            from jitgemm.workloads.models.building import build

        return build(self.fields, dtype)

    def _paths(self, layer: Layer) -> Iterator[str]:
        for module in layer.modules:
            depth = min(self.config.size("num_hidden_layers", _ANY_DEPTH), _MAX_DEPTH) if "*" in module else 1
            yield from (module.replace("*", str(number)) for number in range(depth))

    @cached_property
    def _weights(self) -> list[Weight]:
        if not _has_extra():
            raise ArgumentError(
                f"{clipped(self._unknown)} needs {_EXTRA}, which reads any model that transformers knows. Without it, "
                f"jitgemm knows only {', '.join(ARCHITECTURES)}. You can also {_OTHER_WAYS}"
            )
        try:
            weights = self.weights_in(self.built())
        except ArgumentError as error:
            raise ArgumentError(f"{error}; {_OTHER_WAYS}") from error.__cause__
        if not weights:
            raise ArgumentError(f"this model has no linear layer; {_OTHER_WAYS}")
        return weights

    @cached_property
    def _towers(self) -> list[Weight]:
        """The rest of a model whose language model is known by hand."""
        if not any(name in self.fields for name in _TOWERS):
            return []
        try:
            return [weight for weight in self.weights_in(self.built()) if weight.is_in_tower]
        except ArgumentError as error:
            warn_once(f"leaving out all but the language model: {error}")
            return []

    @staticmethod
    def weights_in(model: Any) -> list[Weight]:
        with forks.postponed():
            from jitgemm.workloads.models.survey import weights_in

        return list(weights_in(model))


def _has_extra() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def _check_depths(fields: Mapping[str, Any]) -> None:
    """Even on the meta device, each layer takes time and memory."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            _check_depths(value)
        elif name in _DEPTHS and type(value) is int:
            checks.integer(name, value, -1, _MAX_DEPTH)

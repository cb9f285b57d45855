"""Builds a model in transformers, on the meta device. Importing this module imports torch."""

import contextlib
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers

from jitgemm.errors import ArgumentError
from jitgemm.spec.formats import DTYPES
from jitgemm.text import clipped, shown

# What jitgemm reads for itself, and what could name code to load.
_LEFT_OUT = {"quantization_config", "compression_config", "dtype", "torch_dtype", "auto_map"}
_LEFT_OUT_ENDINGS = ("attn_implementation", "experts_implementation", "implementation_internal")

# For a config with no `architectures`. The first that has a class for it is taken.
_TASKS = ("_FOR_IMAGE_TEXT_TO_TEXT", "_FOR_SEQ_TO_SEQ_CAUSAL_LM", "_FOR_SPEECH_SEQ_2_SEQ", "_FOR_CAUSAL_LM", "")


def build(fields: Mapping[str, Any], dtype: str) -> Any:
    """The unquantised model."""
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise _unknown(f"model_type {shown(model_type)}", fields)
    with _offline_and_quiet():
        with _explaining("import this model"):
            named = _class_named(fields)
        with _explaining("read this config"), tempfile.TemporaryDirectory() as folder:
            # In a folder of its own, there is none of the checkpoint's code to find.
            Path(folder, "config.json").write_text(json.dumps(_without_settings(fields), default=str))
            # A server may have registered a config class of its own for the model_type.
            config = named.config_class.from_pretrained(folder) if named else _any_config(folder)
        with _explaining("build this model"), torch.device("meta"):
            settings = {"dtype": getattr(torch, DTYPES[dtype].long_name), "attn_implementation": "eager"}
            model = (named or _usual_class(config))._from_config(config, **settings).eval()
    # As from_pretrained does.
    kept_in_fp32 = [each.replace("*", ".*") for each in model._get_dtype_plan(settings["dtype"])]
    for name, parameter in model.named_parameters():
        if any(re.search(pattern, name) for pattern in kept_in_fp32):
            parameter.data = parameter.data.float()
    return model


def _any_config(folder: str) -> Any:
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_settings(value) if isinstance(value, Mapping) else value
        for name, value in fields.items()
        if name not in _LEFT_OUT and not str(name).endswith(_LEFT_OUT_ENDINGS)
    }


def _usual_class(config: Any) -> Any:
    mappings = (getattr(transformers, f"MODEL{task}_MAPPING") for task in _TASKS)
    if (usual := next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)) is None:
        raise ArgumentError(f"architectures is missing, and {config.model_type} has no usual class; name one there")
    return usual[0] if isinstance(usual, tuple) else usual


def _class_named(fields: Mapping[str, Any]) -> Any:
    if not (listed := fields.get("architectures")):
        return None

    def plain(name: object) -> str:  # checkpoints differ from transformers in case and underscores
        return str(name).strip().lower().replace("_", "")

    wanted = listed[0] if isinstance(listed, list) else listed
    for name in sorted(dir(transformers), key=lambda name: name != wanted):
        found = getattr(transformers, name) if plain(name) == plain(wanted) else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    raise _unknown(f"architectures {shown(wanted)}", fields)


def _unknown(name: str, fields: Mapping[str, Any]) -> ArgumentError:
    own_code = ", and jitgemm never runs a checkpoint's own code" * ("auto_map" in fields)
    return ArgumentError(f"transformers {transformers.__version__} does not know {name}{own_code}")


@contextlib.contextmanager
def _explaining(task: str) -> Iterator[None]:
    """A wrong field can fail anywhere in a model's code, with any exception."""
    try:
        yield
    except ArgumentError:
        raise
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split())
        raise ArgumentError(
            f"transformers {transformers.__version__} cannot {task}: {type(error).__name__}: {clipped(reason)}"
        ) from error


@contextlib.contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Some configs fetch a backbone's config from the Hub, and some models their kernels."""
    was_offline, verbosity = huggingface_hub.constants.HF_HUB_OFFLINE, transformers.logging.get_verbosity()
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = was_offline
        transformers.logging.set_verbosity(verbosity)

"""Reads a checkpoint's config.json, and the quantiser's file beside it."""

import os
from pathlib import Path
from typing import Any

from jitgemm.errors import ArgumentTypeError
from jitgemm.spec.documents import parsed, read_text, within
from jitgemm.workloads.models.quantisation import FIELDS

_CONFIG = "config.json"

# Those of ModelOpt, GPTQ and AWQ.
_QUANTISERS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def config_file(path: Path) -> Path:
    return path / _CONFIG if os.path.isdir(path) else path


def config_in(text: str, path: Path) -> Any:
    """A file of another name is not in its checkpoint's folder, so its neighbours may belong to other models."""
    config = parsed(text)
    if path.name != _CONFIG or not isinstance(config, dict):
        return config
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    beside = next((file for name in _QUANTISERS_FILES if os.path.lexists(file := path.with_name(name))), None)
    if not beside or any(level.get(field) for level in levels for field in FIELDS):
        return config
    with within(f"{beside.name} beside it"):
        if not isinstance(settings := parsed(read_text(beside)), dict):
            raise ArgumentTypeError(f"it must be a JSON object, not a {type(settings).__name__}")
    return config | {FIELDS[0]: settings}

"""Every environment variable that jitgemm heeds. No other module reads the environment."""

import os
from collections.abc import Collection
from pathlib import Path

from jitgemm import process
from jitgemm.errors import ArgumentError
from jitgemm.text import parse_size, shown

MISS_POLICIES = ("compile", "warn", "error")
CUDA_MAJORS = ("12", "13")
DEFAULT_CACHE_LIMIT = 2 * 10**9

_SWITCH = dict.fromkeys(("1", "on", "true", "yes"), True) | dict.fromkeys(("0", "off", "false", "no"), False)


def cache_root() -> Path | None:
    """The writable cache folder. None if no variable names one and the user has no home."""
    if chosen := _read("JITGEMM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = _read("XDG_CACHE_HOME")
    if not os.path.isabs(base):  # the XDG specification says to ignore a relative one
        base = os.path.expanduser("~/.cache")
    return Path(base, "jitgemm") if os.path.isabs(base) else None


def read_only_roots() -> list[Path]:
    """An empty item names nothing, so `$JITGEMM_READ_ONLY_CACHES:/more` does not bring in the working directory."""
    items = (item.strip() for item in _read("JITGEMM_READ_ONLY_CACHES").split(os.pathsep))
    named = dict.fromkeys(Path(os.path.expanduser(item)) for item in items if item)
    return [root for root in named if root != cache_root()]


def cache_limit() -> int | None:
    text = _read("JITGEMM_CACHE_LIMIT")
    return parse_limit("JITGEMM_CACHE_LIMIT", text) if text.strip() else DEFAULT_CACHE_LIMIT


def parse_limit(source: str, text: str) -> int | None:
    """In bytes. None stands for no limit."""
    size = 0 if text.strip().lower() in ("none", "off", "unlimited") else parse_size(text)
    if size is None:
        raise ArgumentError(f"{source} must be a size such as 2GB or 500MiB, or none, not {text!r}")
    return size or None


def on_miss() -> str:
    return _choice("JITGEMM_ON_MISS", MISS_POLICIES, f"one of {', '.join(map(repr, MISS_POLICIES))}") or "compile"


def cuda_major() -> int | None:
    return int(_choice("JITGEMM_CUDA", CUDA_MAJORS, " or ".join(CUDA_MAJORS)) or 0) or None


def recording_path() -> str:
    return _read("JITGEMM_RECORD")


def plugin() -> bool:
    return _SWITCH.get(_choice("JITGEMM_PLUGIN", _SWITCH, "0 or 1"), False)


def plugin_pack() -> str | None:
    return _choice("JITGEMM_PLUGIN_PACK", ["lossless"], "'lossless', or unset") or None


def pdl() -> bool:
    return _SWITCH.get(_choice("JITGEMM_PDL", _SWITCH, "0 or 1"), True)


@process.once  # so that a process plans alike from start to end
def tcgen05() -> bool | None:
    return _SWITCH.get(_choice("JITGEMM_TCGEN05", _SWITCH, "0 or 1"))


def has_per_thread_stream(library: str) -> bool:
    """Whether stream 0 means the thread's own to "CUPY_CUDA" or to "CUDA_PYTHON_CUDA"."""
    return bool(int(_read(f"{library}_PER_THREAD_DEFAULT_STREAM") or 0))


def for_child(**variables: str) -> dict[str, str]:
    """The environment of a child process that is to behave as this one does."""
    return {**os.environ, **process.current.overrides, **variables}


def _read(variable: str) -> str:
    return process.current.overrides.get(variable) or os.environ.get(variable, "")


def _choice(variable: str, allowed: Collection[str], wording: str) -> str:
    value = _read(variable).strip().lower()
    if value and value not in allowed:
        raise ArgumentError(f"{variable} must be {wording}, not {shown(value)}")
    return value

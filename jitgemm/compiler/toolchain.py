"""Chooses an NVRTC and loads it.

The bindings would take whichever they find first, whatever the driver can run, so the choice is made here.
"""

import ctypes
import functools
import glob
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.compiler import forks
from jitgemm.spec.errors import ArgumentError, CompileError

MAJORS = (12, 13)
_OLDEST = (12, 8)
_WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
_WHEEL_FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}
_FIRST_CUDA_13_DRIVER = 580
_DRIVER_VERSION_FILE = Path("/sys/module/nvidia/version")


class Nvrtc(NamedTuple):
    api: Any
    major: int
    minor: int

    @property
    def version(self) -> str:
        return f"{self.major}.{self.minor}"


def chosen_major() -> int:
    """The user's choice; else 12 if the driver needs it or the `[cu12]` extra is installed; else 13."""
    if choice := os.environ.get("JITGEMM_CUDA", "").strip():
        if choice not in map(str, MAJORS):
            raise ArgumentError(f"JITGEMM_CUDA must be 12 or 13, not {choice!r}")
        return int(choice)
    return 12 if _wheel_library(12) or _driver_predates_cuda_13() else 13


def installed_version() -> str | None:
    """The major.minor of the NVRTC wheel that a compile would use, found without loading it."""
    library = _wheel_library(chosen_major())
    builtins = library and _builtins_beside(library)
    return builtins.name.partition(".so.")[2] if builtins else None


@functools.cache
@forks.postponed()
def load() -> Nvrtc:
    major = chosen_major()
    _preload(major)
    from cuda.bindings import nvrtc

    try:
        _, *version = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise CompileError(f"NVRTC {major} could not be loaded ({error}); {_install_hint(major)}") from error
    found = Nvrtc(nvrtc, *version)
    # A library that something else has loaded wins. That does no harm unless the user or the driver needs another.
    insisted = bool(os.environ.get("JITGEMM_CUDA", "").strip()) or _driver_predates_cuda_13()
    if found.major != major and insisted:
        raise CompileError(
            f"NVRTC {major} is needed, but this process had already loaded NVRTC {found.version}; compile in "
            f"another process with `jitgemm warm --cuda {major}`"
        )
    if (found.major, found.minor) < _OLDEST:
        raise CompileError(f"NVRTC {found.version} is too old; {_install_hint(major)}")
    return found


def _preload(major: int) -> None:
    library = _wheel_library(major)
    try:
        # NVRTC opens its builtins by name alone, which finds a wheel's only if they are loaded already.
        if library and (builtins := _builtins_beside(library)):
            ctypes.CDLL(str(builtins))
        ctypes.CDLL(str(library or f"libnvrtc.so.{major}"))
    except OSError as error:
        raise CompileError(f"NVRTC {major} could not be loaded ({error}); {_install_hint(major)}") from error


def _install_hint(major: int) -> str:
    return f"install jitgemm{' with its [cu12] extra' if major == 12 else ''}, which brings {_WHEELS[major]}"


def _wheel_library(major: int) -> Path | None:
    paths = (Path(folder, _WHEEL_FOLDERS[major], f"libnvrtc.so.{major}") for folder in sys.path)
    return next((path for path in paths if os.path.isfile(path)), None)


def _builtins_beside(library: Path) -> Path | None:
    # Not Path.glob, which lets some errors of a network file system through.
    return max(
        (library.parent / name for name in glob.glob("libnvrtc-builtins.so.*", root_dir=library.parent)), default=None
    )


def _driver_predates_cuda_13() -> bool:
    # Read from the kernel module, since asking libcuda would load it.
    try:
        return int(_DRIVER_VERSION_FILE.read_text().partition(".")[0]) < _FIRST_CUDA_13_DRIVER
    except (OSError, ValueError):
        return False

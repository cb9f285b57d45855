"""Chooses an NVRTC and loads it.

The bindings would take whichever some other library had loaded, however old, so the chosen one is called directly.
"""

import ctypes
import glob
import os
import sys
from pathlib import Path
from typing import NamedTuple

from jitgemm import forks, process, settings
from jitgemm.errors import CompileError

_OLDEST = (12, 8)
_OLDEST_BY_ARCH = {"sm_103": (12, 9), "sm_121": (12, 9), "sm_110": (13, 0)}
_WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
_WHEEL_FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}


class Nvrtc(NamedTuple):
    api: ctypes.CDLL
    major: int
    minor: int

    @property
    def version(self) -> str:
        return f"{self.major}.{self.minor}"


def chosen_major(arch: str = "") -> int:
    """The user's choice; else 12 if the driver needs it, or if `[cu12]` is installed and can build `arch`; else 13."""
    if choice := settings.cuda_major():
        return choice
    if 0 < _driver_version() < 13000:
        return 12
    usable = (_wheel_version(12) or (0, 0)) >= _oldest_for(arch)
    return 12 if usable and (_has_cu12_extra() or not _wheel_library(13)) else 13


def installed_version(arch: str = "") -> str | None:
    """The major.minor of the NVRTC wheel that a compile would use, found without loading it."""
    version = _wheel_version(chosen_major(arch))
    return version and "{}.{}".format(*version)


def version_for(arch: str) -> str:
    return installed_version(arch) or load(arch).version


def load(arch: str = "") -> Nvrtc:
    found, oldest = _load(major := chosen_major(arch)), _oldest_for(arch)
    if (found.major, found.minor) < oldest:
        advice = _install_hint(major) if oldest[0] <= major else "use NVRTC 13, which needs driver 580"
        raise CompileError(
            f"NVRTC {found.version} is too old, since {arch or 'jitgemm'} needs {oldest[0]}.{oldest[1]}; {advice}"
        )
    return found


@process.once
@forks.postponed()
def _load(major: int) -> Nvrtc:
    library = _wheel_library(major)
    try:
        # NVRTC opens its builtins by name alone, which finds a wheel's only if they are loaded already.
        if library and (builtins := _builtins_beside(library)):
            ctypes.CDLL(str(builtins))
        api = ctypes.CDLL(str(library or f"libnvrtc.so.{major}"))
    except OSError as error:
        raise CompileError(f"NVRTC {major} could not be loaded ({error}); {_install_hint(major)}") from error
    api.nvrtcGetErrorString.restype = ctypes.c_char_p
    version = ctypes.c_int(), ctypes.c_int()
    api.nvrtcVersion(*map(ctypes.byref, version))
    return Nvrtc(api, version[0].value, version[1].value)


def _oldest_for(arch: str) -> tuple[int, int]:
    return _OLDEST_BY_ARCH.get(arch.removesuffix("a"), _OLDEST)


def _install_hint(major: int) -> str:
    return f"install jitgemm{' with its [cu12] extra' if major == 12 else ''}, and the latest {_WHEELS[major]}"


def _has_cu12_extra() -> bool:
    """Every CUDA 12 torch brings the extra's NVRTC too, but none brings its other package."""
    return any(glob.glob("cuda_python-12.*.dist-info", root_dir=folder or ".") for folder in sys.path)


def _wheel_library(major: int) -> Path | None:
    paths = (Path(folder, _WHEEL_FOLDERS[major], f"libnvrtc.so.{major}") for folder in sys.path)
    return next((path for path in paths if os.path.isfile(path)), None)


def _wheel_version(major: int) -> tuple[int, int] | None:
    builtins = (library := _wheel_library(major)) and _builtins_beside(library)
    return (major, int(builtins.name.partition(".so.")[2].split(".")[1])) if builtins else None


def _builtins_beside(library: Path) -> Path | None:
    # Not Path.glob, which lets some errors of a network file system through.
    return max(
        (library.parent / name for name in glob.glob("libnvrtc-builtins.so.*.*", root_dir=library.parent)), default=None
    )


@process.once
def _driver_version() -> int:
    """The newest CUDA that the driver runs, as in 13000, or 0 if there is none. This does not initialise CUDA.

    The kernel module's version would not do, since a forward-compatibility package is newer than that.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return 0 if failed else version.value

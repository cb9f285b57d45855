"""Check the compiler, the driver, the GPUs and the cache, and say how to fix what is wrong."""

import argparse
import contextlib
import platform
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jitgemm
from jitgemm import settings
from jitgemm.cli import output
from jitgemm.gpu import driver
from jitgemm.jit import toolchain
from jitgemm.jit.cache import pruning
from jitgemm.jit.cache.folder import ENTRIES, Folder
from jitgemm.planning.resolve import resolve
from jitgemm.settings import cache_root
from jitgemm.spec.options import Options
from jitgemm.spec.target import CARDS
from jitgemm.text import counted, format_size

_PROBLEM = jitgemm.Problem(8, 64, 64, "fp16")
_ON_MISS = {
    "compile": "a call that lacks its kernel compiles it",
    "warn": "a call that lacks its kernel logs a warning, and compiles it",
    "error": "a call that lacks its kernel raises MissError",
}


class Finding(NamedTuple):
    check: str
    status: str  # "ok", "warning" or "failed"
    detail: str


def run(arguments: argparse.Namespace) -> int:
    findings = [
        Finding("jitgemm", "ok", f"{jitgemm.__version__} on Python {platform.python_version()}"),
        _attempt("compiler", _compile),
        _attempt("misses", lambda: f"{_ON_MISS[settings.on_miss()]}; JITGEMM_ON_MISS sets it"),
        *_gpus(),
        _cache(),
        *(_read_only_cache(number, root) for number, root in enumerate(settings.read_only_roots(), 1)),
        _attempt("cache limit", _limit),
        _attempt("overlap", lambda: f"programmatic dependent launch is {'on' if settings.pdl() else 'off'}"),
    ]
    if arguments.json:
        output.print_json([finding._asdict() for finding in findings])
    else:
        output.print_table(("Check", "Status", "Detail"), findings)
    return int(any(finding.status == "failed" for finding in findings))


def _attempt(check: str, action: Callable[[], str]) -> Finding:
    try:
        return Finding(check, "ok", action())
    except jitgemm.Error as error:
        return Finding(check, "failed", str(error))


def _compile() -> str:
    from importlib.metadata import version

    (launch,) = resolve(_PROBLEM, CARDS["h100"], Options())
    launch.kernel.build.compile()
    return f"NVRTC {toolchain.load().version} compiles a kernel, through cuda-bindings {version('cuda-bindings')}"


def _gpus() -> Iterator[Finding]:
    try:
        count = driver.call("cuDeviceGetCount")
    except jitgemm.DriverError as error:
        yield Finding("driver", "warning", str(error))  # a build machine needs none
        return
    yield Finding("driver", "ok", "runs CUDA up to {}.{}".format(*driver.cuda_version()))
    for ordinal in range(count):
        yield _attempt(f"GPU {ordinal}", lambda ordinal=ordinal: _launch(ordinal))  # type: ignore[misc]


def _launch(ordinal: int) -> str:
    device = driver.device(ordinal)
    a = (np.arange(_PROBLEM.m * _PROBLEM.k).reshape(_PROBLEM.m, _PROBLEM.k) % 251).astype(np.float16)
    jitgemm.freeze("compile")  # a server's environment may forbid it, and its cache will not hold this kernel
    with driver.on_device(ordinal):
        result = jitgemm.linear(a, np.eye(_PROBLEM.n, dtype=np.float16)[::-1])
    if not np.array_equal(result, a[:, ::-1]):
        raise jitgemm.Error(f"{device.name} gave a wrong result; please report this")
    return f"{device.name} ({device.target}) runs a kernel correctly"


def _cache() -> Finding:
    root = cache_root()
    if root is None:
        return Finding("cache", "warning", "there is no home folder, so nothing is kept; set JITGEMM_CACHE_DIR")
    try:
        contents = _contents(root)
    except OSError as error:
        return Finding("cache", "warning", f"{root} cannot be read ({error.strerror})")
    try:
        nearest = next(folder for folder in (root / ENTRIES, root, *root.absolute().parents) if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        detail = f"{contents}, but cannot be written ({error.strerror}), so new kernels are not kept"
        return Finding("cache", "warning", detail)
    return Finding("cache", "ok", contents)


def _read_only_cache(number: int, root: Path) -> Finding:
    check = f"read-only cache {number}"
    try:
        if not root.is_dir():
            return Finding(check, "warning", f"{root} is not a folder; correct JITGEMM_READ_ONLY_CACHES")
        return Finding(check, "ok" if Folder(root).names() else "warning", _contents(root))
    except OSError as error:
        return Finding(check, "warning", f"{root} cannot be read ({error.strerror})")


def _contents(root: Path) -> str:
    return f"{root} holds {counted(len(Folder(root).names()), 'kernel')}"


def _limit() -> str:
    most, root = settings.cache_limit(), cache_root()
    if most is None:
        return "none, so no kernel is ever pruned"
    used = ""
    with contextlib.suppress(OSError):  # the cache's own finding says why
        if root:
            used = f", of which {format_size(pruning.total_size(pruning.own_files(root)[0]))} is used"
    return f"{format_size(most)}{used}; JITGEMM_CACHE_LIMIT sets it"

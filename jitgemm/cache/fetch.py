"""Gets a kernel's cubin: look, lock, look again, compile, publish."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jitgemm.cache import counters, layers
from jitgemm.cache.entry import Entry
from jitgemm.cache.folder import Folder, cache_root, warn_once
from jitgemm.cache.key import key_of
from jitgemm.cache.lock import held_if_possible
from jitgemm.compiler.nvrtc import compile_source
from jitgemm.compiler.render import render
from jitgemm.kernels.family import Kernel
from jitgemm.spec.config import chosen_fields

_log = logging.getLogger("jitgemm")


class Fetched(NamedTuple):
    entry: Entry
    compiled: bool
    unsaved: str | None = None  # why the entry is not on disk


def find(kernel: Kernel, newest_major: int) -> Entry | None:
    """A verified entry from any layer. Never compiles, locks or writes."""
    return _look_up(key_of(kernel), newest_major, set())


def fetch(kernel: Kernel, newest_major: int, before_compile: Callable[[], None] | None = None) -> Fetched:
    """`newest_major` is the newest NVRTC whose cubins will do.

    `before_compile` is called once on a miss, before anything is locked or written, and may raise to forbid compiling.
    """
    root, key = cache_root(), key_of(kernel)
    damaged: set[Path] = set()
    entry = _look_up(key, newest_major, damaged)
    if entry is None:
        if before_compile:
            before_compile()
        if root is None:
            return rebuild(kernel)
        with held_if_possible(Folder(root).lock_path(key)):
            entry = _look_up(key, newest_major, damaged)
            if entry is None:
                return rebuild(kernel)
    counters.disk_hits.append(key)
    _log.debug("read %s from the cache", kernel.name)
    return Fetched(entry, compiled=False)


def rebuild(kernel: Kernel, before_compile: Callable[[], None] | None = None) -> Fetched:
    """Compiles whatever the cache holds, and saves the result if it can."""
    if before_compile:
        before_compile()
    entry = _compile(kernel)
    unsaved = _save(entry)
    if unsaved:
        warn_once(f"{unsaved}, so the next process will compile again; set JITGEMM_CACHE_DIR to a writable folder")
    return Fetched(entry, compiled=True, unsaved=unsaved)


def _look_up(key: str, newest_major: int, damaged: set[Path]) -> Entry | None:
    return next(filter(None, (Folder(root).find(key, newest_major, damaged) for root in layers.roots())), None)


def _compile(kernel: Kernel) -> Entry:
    start = time.perf_counter()
    cubin, nvrtc_version, report = compile_source(render(kernel), kernel.name, kernel.arch)
    seconds = time.perf_counter() - start
    counters.compile_times.append(seconds)
    _log.info("compiled %s with NVRTC %s in %.2f s", kernel.name, nvrtc_version, seconds)
    for flaw in report.flaws:
        _log.warning("%s is correct but may be slow: %s", kernel.name, flaw)
    about = {
        "name": kernel.name,
        "arch": kernel.arch,
        "problem": kernel.traits._asdict() | kernel.sizes._asdict(),
        "config": chosen_fields(kernel.config),
        "registers": report.registers,
        "smem_bytes": kernel.smem_bytes,
    }
    return Entry(key_of(kernel), nvrtc_version, about, cubin)


def _save(entry: Entry) -> str | None:
    root = cache_root()
    if root is None:
        return "there is no home folder for the kernel cache"
    try:
        Folder(root).publish(entry)
    except OSError as error:
        return f"cannot write to the kernel cache {root}: {error.strerror}"
    return None

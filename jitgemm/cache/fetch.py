"""Gets a kernel's cubin: look, lock, look again, compile, publish."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from jitgemm.cache import counters, layers, limit
from jitgemm.cache.entry import Entry
from jitgemm.cache.folder import Damage, Folder, cache_root, name_of, warn_once
from jitgemm.cache.key import key_of
from jitgemm.cache.lock import held_if_possible
from jitgemm.compiler import forks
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
    """A verified entry from any layer. Never compiles, locks or writes, and counts as neither a hit nor a repair."""
    found = layers.look_up(key_of(kernel), newest_major, {})
    return found[1] if found else None


def fetch(kernel: Kernel, newest_major: int, before_compile: Callable[[], None] | None = None) -> Fetched:
    """`newest_major` is the newest NVRTC whose cubins will do.

    `before_compile` is called once on a miss, before anything is locked or written, and may raise to forbid compiling.
    """
    root, key = cache_root(), key_of(kernel)
    damage: Damage = {}
    if hit := _read(kernel, newest_major, damage):
        return hit
    layers.warn_of_missing()
    if before_compile:
        before_compile()
    if root is None:
        return rebuild(kernel)
    with held_if_possible(Folder(root).lock_path, f"kernel {key}"):
        return _read(kernel, newest_major, damage) or rebuild(kernel)


def rebuild(kernel: Kernel, before_compile: Callable[[], None] | None = None) -> Fetched:
    """Compiles whatever the cache holds, and saves the result if it can."""
    if before_compile:
        before_compile()
    entry = _compile(kernel)
    unsaved = _save(entry)
    if unsaved:
        warn_once(f"{unsaved}, so the next process will compile again; set JITGEMM_CACHE_DIR to a writable folder")
    return Fetched(entry, compiled=True, unsaved=unsaved)


def _read(kernel: Kernel, newest_major: int, damage: Damage) -> Fetched | None:
    """What is in `damage` already is not reported again."""
    reported, start = len(damage), time.perf_counter()
    found = layers.look_up(key_of(kernel), newest_major, damage)
    seconds = time.perf_counter() - start
    counters.add(read_seconds=seconds, disk_hits=int(found is not None), repairs=len(damage) - reported)
    for path, reason in list(damage.items())[reported:]:
        _log.warning("ignoring the cache entry %s: %s", path, reason)
    if found is None:
        return None
    folder, entry = found
    if folder.root == cache_root():
        folder.mark_used(name_of(entry.key, entry.nvrtc))
    _log.debug("read %s from %s in %.1f ms", kernel.name, folder.root, seconds * 1e3)
    return Fetched(entry, compiled=False)


@forks.postponed()
def _compile(kernel: Kernel) -> Entry:
    start = time.perf_counter()
    cubin, nvrtc_version, report = compile_source(render(kernel), kernel.name, kernel.arch)
    seconds = time.perf_counter() - start
    counters.add(compiles=1, compile_seconds=seconds)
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
    folder = Folder(root)
    try:
        size = folder.publish(entry)
    except OSError as error:
        return f"cannot write to the kernel cache {root}: {error.strerror}"
    limit.account_for(folder, size, spared={name_of(entry.key, entry.nvrtc)})
    return None

"""Gets a kernel's cubin: look, lock, look again, compile, publish."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from jitgemm import forks, process, settings
from jitgemm.errors import MissError
from jitgemm.jit import toolchain
from jitgemm.jit.build import Build
from jitgemm.jit.cache import counters, limit
from jitgemm.jit.cache.entry import Entry
from jitgemm.jit.cache.folder import Damage, Folder, look_up, name_of, warn_of_missing
from jitgemm.jit.cache.lock import held_if_possible
from jitgemm.process import log, warn_once
from jitgemm.settings import cache_root

# Deleting a lock file is never safe, so keys share a fixed set of them, by their first digits.
_LOCK_DIGITS = 3


class Fetched(NamedTuple):
    entry: Entry
    compiled: bool
    unsaved: str | None = None  # why the entry is not on disk


def find(build: Build, newest_major: int | None = None) -> Entry | None:
    """A verified entry from any layer. Never compiles, locks or writes, and counts as neither a hit nor a repair."""
    found = look_up(build.key, newest_major or toolchain.chosen_major(build.arch), {})
    return found[1] if found else None


def fetch(build: Build, newest_major: int | None = None, before_compile: Callable[[], None] | None = None) -> Fetched:
    """`newest_major` is the newest NVRTC whose cubins will do, and by default the one that would compile.

    `before_compile` is called once on a miss, before anything is locked or written, and may raise to forbid compiling.
    """
    root, key, newest_major = cache_root(), build.key, newest_major or toolchain.chosen_major(build.arch)
    damage: Damage = {}
    if hit := _read(build, newest_major, damage):
        return hit
    warn_of_missing()
    if before_compile:
        before_compile()
    if root is None:
        return rebuild(build)
    with held_if_possible(Folder(root).lock_path(key[:_LOCK_DIGITS]), f"kernel {key}"):
        return _read(build, newest_major, damage) or rebuild(build)


def rebuild(build: Build, before_compile: Callable[[], None] | None = None) -> Fetched:
    """Compiles whatever the cache holds, and saves the result if it can."""
    if before_compile:
        before_compile()
    entry = _compile(build)
    unsaved = _save(entry)
    if unsaved:
        warn_once(f"{unsaved}, so the next process will compile again; set JITGEMM_CACHE_DIR to a writable folder")
    return Fetched(entry, compiled=True, unsaved=unsaved)


def _read(build: Build, newest_major: int, damage: Damage) -> Fetched | None:
    """What is in `damage` already is not reported again."""
    reported, start = len(damage), time.perf_counter()
    found = look_up(build.key, newest_major, damage)
    seconds = time.perf_counter() - start
    counters.add(read_seconds=seconds, disk_hits=int(found is not None), repairs=len(damage) - reported)
    for path, reason in list(damage.items())[reported:]:
        log.warning("ignoring the cache entry %s: %s", path, reason)
    if found is None:
        return None
    folder, entry = found
    if folder.root == cache_root():
        folder.mark_used(name_of(entry.key, entry.nvrtc))
    log.debug("read %s from %s in %.1f ms", build.entry, folder.root, seconds * 1e3)
    return Fetched(entry, compiled=False)


@forks.postponed()
def _compile(build: Build) -> Entry:
    start = time.perf_counter()
    compiled = build.compile()
    seconds = time.perf_counter() - start
    counters.add(compiles=1, compile_seconds=seconds)
    log.info("compiled %s with NVRTC %s in %.2f s", build.entry, compiled.nvrtc_version, seconds)
    for flaw in compiled.flaws:
        log.warning("%s may be slow: %s", build.entry, flaw)
    about = {"name": build.entry, "arch": build.arch, "registers": compiled.registers, **build.about}
    symbols = {"symbols": compiled.symbols} if compiled.symbols else {}
    return Entry(build.key, compiled.nvrtc_version, about | symbols, compiled.code)


def _save(entry: Entry) -> str | None:
    if (root := cache_root()) is None:
        return "there is no home folder for the kernel cache"
    folder = Folder(root)
    try:
        size = folder.publish(entry)
    except OSError as error:
        return f"cannot write to the kernel cache {root}: {error.strerror}"
    limit.account_for(folder, size, spared={name_of(entry.key, entry.nvrtc)})
    return None


def missed(what: str, command: str = "") -> None:
    """Returns if `what` may be compiled. `command` is the one that would have warmed it."""
    advice = f"run:\n  {command}" if command else "call its compile()"
    if (policy := settings.on_miss()) == "error":
        cause = "jitgemm.freeze()" if "JITGEMM_ON_MISS" in process.current.overrides else "JITGEMM_ON_MISS=error"
        raise MissError(f"the cache lacks {what}, and {cause} forbids compiling. To warm it, {advice}", command)
    level = logging.WARNING if policy == "warn" else logging.INFO
    log.log(level, "compiling %s, which the cache lacks. To warm it, %s", what, advice, extra={"command": command})

"""Keeps the writable folder within its size limit, without measuring it at each publish.

Measuring leaves an allowance in the folder: the bytes that may be added before the limit is reached. Every process that
publishes takes from it, and the one that finds too little measures again.
"""

import json
import time
from collections.abc import Collection
from typing import NamedTuple

from jitgemm import settings
from jitgemm.errors import ArgumentError
from jitgemm.jit.cache import pruning
from jitgemm.jit.cache.entry import DamagedEntry
from jitgemm.jit.cache.folder import Folder
from jitgemm.jit.cache.lock import held_if_possible
from jitgemm.process import log, warn_once
from jitgemm.text import format_size

_LOCK_TIMEOUT_SECONDS = 2.0
_ALLOWANCE_SECONDS = 24 * 3600  # then it is measured anyway, since people also copy entries in
_IN_USE_SECONDS = 3600


class _Allowance(NamedTuple):
    limit: int
    measured_at: int
    bytes_left: int


def account_for(folder: Folder, size: int, spared: Collection[str]) -> None:
    """Makes room, if need be, for `size` bytes that were just published as the entries `spared`. Never raises."""
    try:
        limit = settings.cache_limit()
        if limit is not None:
            with held_if_possible(folder.lock_path("size"), "the size of the cache", _LOCK_TIMEOUT_SECONDS):
                allowance = _spend(folder, limit, size) or _measure(folder, limit, spared)
                folder.write(pruning.ALLOWANCE_NAME, json.dumps(allowance._asdict()).encode())
    except ArgumentError as error:
        warn_once(f"{error}; nothing will be pruned")  # the default might delete what a larger limit was meant to keep
    except OSError as error:
        warn_once(f"cannot keep the kernel cache {folder.root} within its limit: {error.strerror}")


def _spend(folder: Folder, limit: int, size: int) -> _Allowance | None:
    """What remains of the allowance, or None if it does not cover `size` or cannot be relied on."""
    try:
        allowance = _Allowance(**json.loads(folder.read(pruning.ALLOWANCE_NAME)))
        fresh = abs(time.time() - allowance.measured_at) < _ALLOWANCE_SECONDS
        if fresh and allowance.limit == limit and size <= allowance.bytes_left <= limit:
            return allowance._replace(bytes_left=allowance.bytes_left - size)
    except (OSError, DamagedEntry, ValueError, TypeError, OverflowError, RecursionError):
        pass
    return None


def _measure(folder: Folder, limit: int, spared: Collection[str]) -> _Allowance:
    slack = limit // 10  # so that a full cache is not measured again at the next publish
    pruned = pruning.prune(folder.root, limit, down_to=limit - slack, spared=spared)
    if pruned.removed:
        freed = format_size(pruning.total_size(pruned.removed))
        log.info("pruned %s of least recently used kernels from %s", freed, folder.root)
    if any(entry.last_used > time.time() - _IN_USE_SECONDS for entry in pruned.removed):
        warn_once(
            f"kernels in use were pruned to keep {folder.root} within {format_size(limit)}; raise JITGEMM_CACHE_LIMIT"
        )
    left = limit - pruning.total_size(pruned.kept)
    if left < 0 and pruned.failures:
        warn_once(f"the kernel cache {folder.root} is over its limit, with entries that this user cannot remove")
    return _Allowance(limit, int(time.time()), left if left >= 0 else slack)

"""How many compiles this process has room for. A container sees the host's CPUs and memory, but may not use them."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MAX_DEFAULT_JOBS = 16

# What the process holds with NVRTC loaded, and what each compile in flight adds, both rounded well up.
_BASE_BYTES = 256 << 20
_JOB_BYTES = 64 << 20

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def default_jobs() -> int:
    by_memory = ((limit - _BASE_BYTES) // _JOB_BYTES for limit in _memory_limits())
    return max(1, min(MAX_DEFAULT_JOBS, len(os.sched_getaffinity(0)), *_cpu_limits(), *by_memory))


def _cpu_limits() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        match _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0 and period > 0:
                yield math.ceil(quota / period)


def _memory_limits() -> Iterator[int]:
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            yield from _numbers(folder / name)


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's control group and all above it, in either version. In a container, only the top may exist."""
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, inside = _CGROUPS / (controller if controllers else ""), PurePosixPath(group.lstrip("/"))
                yield from (mount / part for part in (inside, *inside.parents))


def _numbers(*paths: Path) -> list[int]:
    """Empty if a file is absent or says "max"."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []

"""What the tests of the cache share."""

import json
import os
from dataclasses import replace

from jitgemm import Problem
from jitgemm.cli import main
from jitgemm.jit.cache.entry import Entry, encode
from jitgemm.jit.cache.fetch import fetch
from jitgemm.jit.cache.folder import name_of
from tests.unit.test_planning import kernel_for

PROBLEM = Problem(16, 512, 512)
KERNEL, OTHER = kernel_for(PROBLEM).build, kernel_for(replace(PROBLEM, k=1024)).build

ENTRY_BYTES = 1000


def kernels(count):
    """Each has a key of its own, and an entry of the same size."""
    return [replace(KERNEL, constants={**KERNEL.constants, "serial": serial}) for serial in range(count)]


def stored(folder, kernel=KERNEL):
    fetch(kernel, 13)
    return folder.path_of(kernel.key, "13.0")


def old_entry(serial):
    """The name and content of an entry whose kernel no longer exists."""
    entry = Entry(f"{serial:032x}", "13.0", {}, b"")
    return name_of(entry.key, entry.nvrtc), encode(entry._replace(cubin=bytes(ENTRY_BYTES - len(encode(entry)))))


def fill(folder, count):
    """Paths of old entries, from the least recently used on."""
    paths = []
    for serial in range(count):
        name, data = old_entry(serial)
        folder.write(name, data)
        paths.append(folder.root / name)
        os.utime(paths[-1], (1000 + serial, 1000))
    return paths


def snapshot(root):
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


def cache_command(capsys, *arguments, status=0):
    assert main(["cache", *map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)

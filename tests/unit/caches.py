"""Cache folders as docs/cache.md describes them, and programs to fill them with."""

import hashlib
import json
import os
import struct
import types
from pathlib import Path

import jitgemm
from tests.unit.commands import report

RELEASED = Path(__file__).parent / "released"
ENTRY_BYTES = 1000


class Cache:
    def __init__(self, root):
        self.root = root

    def paths(self):
        return sorted(self.root.glob("v1/nvrtc-*/*.kernel"))

    def lock_path(self, key):
        return self.root / "v1" / "locks" / key[:3]

    def write(self, name, data):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def put(self, key, cubin, nvrtc="13.0", about=None):
        return self.write(name_of(key, nvrtc), entry(key, cubin, nvrtc, about))


def name_of(key, nvrtc="13.0"):
    return f"v1/nvrtc-{nvrtc}/{key}.kernel"


def entry(key, cubin, nvrtc="13.0", about=None):
    header = json.dumps({"key": key, "nvrtc": nvrtc, "about": {"registers": 1} if about is None else about}).encode()
    return struct.pack("<8sII", b"JITGEMM\0", 1, len(header)) + hashlib.sha256(header + cubin).digest() + header + cubin


def program(serial):
    return jitgemm.Program("__global__ void idle() { {{ serial }}; }", "idle", constants={"serial": serial})


KERNEL, OTHER = program(-1), program(-2)


def kernels(count):
    """Each has a key of its own, and an entry of the same size."""
    return [program(serial) for serial in range(count)]


def fetch(kernel=KERNEL):
    return kernel.compile("h100")


def key_of(kernel=KERNEL):
    """Without the compile that the public way takes."""
    return kernel.build_for("sm_90a").key


def stored(folder, kernel=KERNEL):
    return folder.root / name_of(fetch(kernel).key)


def old_entry(serial):
    """The name and content of an entry whose kernel no longer exists."""
    key = f"{serial:032x}"
    return name_of(key), entry(key, bytes(ENTRY_BYTES - len(entry(key, b""))))


def fill(folder, count):
    """Paths of old entries, from the least recently used on."""
    paths = [folder.write(*old_entry(serial)) for serial in range(count)]
    for serial, path in enumerate(paths):
        os.utime(path, (1000 + serial, 1000))
    return paths


def snapshot(root):
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


def cache_command(*arguments, status=0):
    return report("cache", *arguments, status=status)


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def store_result(problem, config, us, **options):
    """What the tuner does with a winner on an H100, without the race."""
    from jitgemm.spec.options import Options
    from jitgemm.spec.request import request_for_call
    from jitgemm.spec.target import CARDS
    from jitgemm.tuning.storing import store

    winner = types.SimpleNamespace(config=config, us=us, untuned_us=10.0)
    store(request_for_call(problem, Options(**options)), winner, CARDS["h100"])

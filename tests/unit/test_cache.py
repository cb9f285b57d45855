"""Whatever happens to the cache costs a compile at most."""

import fcntl
import os
import shutil
import stat
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import jitgemm
from jitgemm import Config
from jitgemm.jit import nvrtc, toolchain
from jitgemm.jit.cache import counters, entry
from jitgemm.jit.cache.fetch import fetch, find, rebuild
from jitgemm.jit.cache.folder import Folder
from jitgemm.jit.template import Template
from jitgemm.kernels.family import TEMPLATES
from jitgemm.settings import cache_root
from tests.conftest import forget
from tests.unit.arrays import integers, product
from tests.unit.caches import KERNEL, OTHER, PROBLEM, kernels, snapshot, stored
from tests.unit.test_planning import kernel_for


def test_a_hit_takes_no_lock_and_writes_nothing(folder, monkeypatch):
    first = fetch(KERNEL, 13)
    before = snapshot(folder.root)
    monkeypatch.setattr(fcntl, "fcntl", None)
    second = fetch(KERNEL, 13)
    assert (first.compiled, second.compiled, second.entry.cubin) == (True, False, first.entry.cubin)
    assert snapshot(folder.root) == before


def test_an_entry_of_format_1_opens():
    folder = Folder(Path(__file__).parent / "released" / "cache")
    found = folder.find("0123456789abcdef0123456789abcdef", 13, {})
    assert (found.nvrtc, found.about["config"]["tile"], found.cubin) == ("13.0", [8, 64, 64], b"\x7fELF")


DAMAGE = {
    "empty": lambda data, other: b"",
    "halved": lambda data, other: data[: len(data) // 2],
    "flipped": lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
    "header length": lambda data, other: data[:12] + bytes([data[12] ^ 1]) + data[13:],
    "version": lambda data, other: data[:8] + b"\2" + data[9:],
    "swapped": lambda data, other: other,
    "zeroed by a power cut": lambda data, other: bytes(len(data)),
    "another compiler's": lambda data, other: entry.encode(entry.decode(data)._replace(nvrtc="12.8")),
    "header of another shape": lambda data, other: entry.encode(entry.decode(data)._replace(about=[])),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_counted_and_rebuilt(folder, damage):
    path = stored(folder)
    whole = path.read_bytes()
    path.write_bytes(damage(whole, stored(folder, OTHER).read_bytes()))
    repairs = jitgemm.stats().repairs
    assert fetch(KERNEL, 13).compiled
    assert (jitgemm.stats().repairs, path.read_bytes()) == (repairs + 1, whole)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_no_file_under_an_entrys_name_does_not_stop_a_call(folder, make):
    path = stored(folder)
    path.unlink()
    make(path)
    assert fetch(KERNEL, 13).compiled


def test_an_entry_that_the_driver_refuses_is_rebuilt(gpu, cache_dir):
    a, b = integers(4, 8), integers(8, 8)
    jitgemm.gemm(a, b)
    (path,) = Folder(cache_dir).paths()
    whole = path.read_bytes()
    path.write_bytes(entry.encode(entry.decode(whole)._replace(cubin=b"for another driver")))
    forget()
    repairs = jitgemm.stats().repairs
    assert (jitgemm.gemm(a, b) == product(a, b)).all()
    assert (jitgemm.stats().repairs, path.read_bytes()) == (repairs + 1, whole)


@pytest.mark.parametrize(
    ("umask", "file_mode", "lock_mode", "folder_mode"),
    [
        (0o022, 0o644, 0o644, 0o755),
        (0o002, 0o664, 0o664, 0o775),
        (0o077, 0o600, 0o600, 0o700),
        (0, 0o664, 0o666, 0o777),
    ],
)
def test_modes_follow_the_umask_and_an_existing_folder_keeps_its_own(folder, umask, file_mode, lock_mode, folder_mode):
    folder.root.mkdir()
    folder.root.chmod(0o750)
    previous = os.umask(umask)
    try:
        path = stored(folder)
    finally:
        os.umask(previous)
    modes = [
        stat.S_IMODE(each.stat().st_mode) for each in (path, folder.lock_path(KERNEL.key[:3]), path.parent, folder.root)
    ]
    assert modes == [file_mode, lock_mode, folder_mode, 0o750]


def test_a_kernel_costs_one_inode_and_shares_a_fixed_set_of_locks(folder):
    for kernel in kernels(20):
        fetch(kernel, 13)
    locks = {path.name for path in folder.lock_path("any").parent.iterdir()}
    assert locks == {"size", *(kernel.key[:3] for kernel in kernels(20))}
    assert len(snapshot(folder.root)) - len(locks) == 4 + 20


def test_a_strangers_entry_is_trusted_only_in_a_folder_that_not_everyone_can_write(folder, monkeypatch):
    path = stored(folder)
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert not fetch(KERNEL, 13).compiled
    folder.root.chmod(0o777)
    assert fetch(KERNEL, 13).compiled


def test_the_installed_compilers_entry_is_preferred_and_any_loadable_one_will_do(folder, monkeypatch):
    for version in ("12.8", "12.10", "13.2"):
        folder.publish(entry.Entry(KERNEL.key, version, {}, b"cubin"))

    def found(installed, newest_major):
        monkeypatch.setattr(toolchain, "installed_version", lambda: installed)
        return fetch(KERNEL, newest_major).entry.nvrtc

    assert [found("12.8", 13), found("13.0", 13), found("13.2", 12)] == ["12.8", "13.2", "12.10"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"JITGEMM_CACHE_DIR": "~/k", "XDG_CACHE_HOME": "/x"}, "/h/k"),
        ({"JITGEMM_CACHE_DIR": "", "XDG_CACHE_HOME": "/x"}, "/x/jitgemm"),
        ({"JITGEMM_CACHE_DIR": "", "XDG_CACHE_HOME": "relative"}, "/h/.cache/jitgemm"),
    ],
)
def test_where_the_cache_lives(monkeypatch, variables, expected):
    for name, value in (variables | {"HOME": "/h"}).items():
        monkeypatch.setenv(name, value)
    assert cache_root() == Path(expected)


def test_with_no_home_kernels_are_compiled_in_memory(fake_compiler, monkeypatch):
    monkeypatch.delenv("JITGEMM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert "no home folder" in fetch(KERNEL, 13).unsaved


def test_whatever_is_compiled_in_changes_the_key(monkeypatch):
    config = Config(tile=(128, 128, 64), warp_tile=(64, 128, 64), stages=3, cluster=(1, 1), split_k=1, swap_ab=False)
    problems = [{}, {"n": 1024}, {"k": 1024}, {"dtype": "fp16"}, {"out_dtype": "fp16"}, {"align_out": 2}]
    problems += [{"layout_a": "col"}, {"layout_b": "row"}, {"layout_out": "col"}, {"c_dtype": "bf16"}]
    problems += [{"bias_dtype": "bf16"}, {"bias_dtype": "fp32"}, {"activation": "gelu"}, {"activation": "gelu_tanh"}]
    configs = [{"tile": (64, 128, 64)}, {"warp_tile": (128, 64, 64)}, {"stages": 4}, {"cluster": (2, 1)}]
    configs += [{"cluster": (1, 2)}, {"split_k": 2}, {"swap_ab": True}]
    kernels = [kernel_for(replace(PROBLEM, **change), config=config) for change in problems]
    kernels += [kernel_for(PROBLEM, config=replace(config, **change)) for change in configs]
    kernels += [kernel_for(PROBLEM, config=config, dynamic=""), replace(kernels[0], arch="sm_100a")]
    keys = [kernel.build.key for kernel in kernels]
    assert kernel_for(replace(PROBLEM, m=999, batch=4), config=config, sm_count=3).build.key == keys[0]
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "-lineinfo"))
    assert len({*keys, replace(kernels[0]).build.key}) == len(kernels) + 1


def test_the_key_follows_every_templates_text_and_not_its_place(tmp_path):
    def digest(root):
        return Template(root / "wgmma" / "kernel.cu.j2").digest

    digests, moved = [digest(TEMPLATES)], shutil.copytree(TEMPLATES, tmp_path / "moved")
    assert digest(moved) == digests[0]
    for path in (*(moved / "wgmma").iterdir(), moved / "common" / "arithmetic.cuh"):
        path.write_text(path.read_text() + "\n")
        digests.append(digest(moved))
    assert len(set(digests)) == len(digests) > 10


def test_a_forbidden_compile_touches_nothing_and_a_hit_does_not_ask(folder):
    def forbid():
        raise jitgemm.Error("forbidden")

    for attempt in (lambda: fetch(KERNEL, 13, forbid), lambda: rebuild(KERNEL, forbid)):
        with pytest.raises(jitgemm.Error, match="forbidden"):
            attempt()
    assert (find(KERNEL, 13), folder.root.exists()) == (None, False)
    asked = []
    compiled = fetch(KERNEL, 13, lambda: asked.append(folder.root.exists()))
    assert asked == [False]
    assert fetch(KERNEL, 13, forbid).entry.cubin == compiled.entry.cubin


def test_finding_verifies_but_neither_counts_nor_marks_a_use(folder):
    path = stored(folder)
    os.utime(path, (1, 1))
    before = jitgemm.stats()
    assert find(KERNEL, 13).key == KERNEL.key
    assert path.stat().st_atime == 1
    path.write_bytes(path.read_bytes()[:-1])
    assert (find(KERNEL, 13), jitgemm.stats()) == (None, before)


def test_the_counters_and_the_log_show_compiles_hits_and_repairs(folder, caplog):
    caplog.set_level("DEBUG", "jitgemm")
    before = jitgemm.stats()
    stored(folder).write_bytes(b"")
    stored(folder)
    stored(folder)
    grown = {name: value - vars(before)[name] for name, value in vars(jitgemm.stats()).items()}
    assert [grown[name] for name in ("compiles", "disk_hits", "repairs", "lock_seconds")] == [2, 1, 1, 0]
    assert min(grown["compile_seconds"], grown["read_seconds"]) > 0
    said = [(record.levelname, record.message.split()[0]) for record in caplog.records]
    assert said == [("INFO", "compiled"), ("WARNING", "ignoring"), ("INFO", "compiled"), ("DEBUG", "read")]


def test_counting_from_many_threads_loses_nothing_and_keeps_nothing():
    def count(_):
        for _ in range(1000):
            counters.add(disk_hits=1)

    before, interval = jitgemm.stats().disk_hits, sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert jitgemm.stats().disk_hits == before + 4000
    tracemalloc.start()
    count(None)
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, counters.__file__)])
    tracemalloc.stop()
    assert sum(trace.size for trace in kept.traces) < 4000

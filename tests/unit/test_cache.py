"""Whatever happens to the cache costs a compile at most."""

import fcntl
import functools
import logging
import os
import shutil
import stat
from dataclasses import replace

import pytest

import jitgemm
from jitgemm import Config, Problem
from tests.configs import kernel_for
from tests.conftest import forget
from tests.processes import CHECKOUT
from tests.unit.arrays import integers, product
from tests.unit.caches import (
    OTHER,
    RELEASED,
    Cache,
    cache_command,
    entry,
    fetch,
    kernels,
    key_of,
    snapshot,
    stored,
)

PROBLEM = Problem(16, 512, 512)


def test_a_hit_takes_no_lock_and_writes_nothing(folder, monkeypatch):
    first = fetch()
    before = snapshot(folder.root)
    monkeypatch.setattr(fcntl, "flock", None)
    second = fetch()
    assert (first.cached, second.cached, second.cubin) == (False, True, first.cubin)
    assert snapshot(folder.root) == before


def test_an_entry_of_format_1_opens(folder):
    shutil.copytree(RELEASED / "cache", folder.root)
    (found,) = cache_command("ls")
    assert (found["status"], found["nvrtc"], found["about"]["config"]["tile"]) == ("ok", "13.0", [8, 64, 64])


def test_an_entry_that_is_written_as_the_manual_says_is_used(folder):
    folder.put(key_of(), b"\x7fELF", about={"registers": 7})
    found = fetch()
    assert (found.cached, found.cubin, found.registers) == (True, b"\x7fELF", 7)


DAMAGE = {
    "empty": lambda data, other: b"",
    "halved": lambda data, other: data[: len(data) // 2],
    "flipped": lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
    "header length": lambda data, other: data[:12] + bytes([data[12] ^ 1]) + data[13:],
    "version": lambda data, other: data[:8] + b"\2" + data[9:],
    "swapped": lambda data, other: other,
    "zeroed by a power cut": lambda data, other: bytes(len(data)),
    "another compiler's": lambda data, other: entry(key_of(), b"cubin", nvrtc="12.8"),
    "header of another shape": lambda data, other: entry(key_of(), b"cubin", about=[]),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_counted_and_rebuilt(folder, damage):
    path = stored(folder)
    whole = path.read_bytes()
    path.write_bytes(damage(whole, stored(folder, OTHER).read_bytes()))
    assert not fetch().cached
    assert (jitgemm.stats().repairs, path.read_bytes()) == (1, whole)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_no_file_under_an_entrys_name_does_not_stop_a_call(folder, make):
    path = stored(folder)
    path.unlink()
    make(path)
    assert not fetch().cached


def test_an_entry_that_the_driver_refuses_is_rebuilt(gpu, folder):
    a, b = integers(4, 8), integers(8, 8)
    jitgemm.gemm(a, b)
    (path,) = folder.paths()
    whole = path.read_bytes()
    folder.put(path.stem, b"for another driver")
    forget()
    assert (jitgemm.gemm(a, b) == product(a, b)).all()
    assert (jitgemm.stats().repairs, path.read_bytes()) == (1, whole)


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
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, folder.lock_path(key_of()), path.parent, folder.root)]
    assert modes == [file_mode, lock_mode, folder_mode, 0o750]


def test_a_kernel_costs_one_inode_and_shares_a_fixed_set_of_locks(folder):
    keys = [fetch(kernel).key for kernel in kernels(20)]
    locks = {path.name for path in folder.lock_path("any").parent.iterdir()}
    assert locks == {"size", *(key[:3] for key in keys)}
    assert len(snapshot(folder.root)) - len(locks) == 4 + 20


def test_a_strangers_entry_is_trusted_only_in_a_folder_that_not_everyone_can_write(folder, monkeypatch):
    path = stored(folder)
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert fetch().cached
    folder.root.chmod(0o777)
    assert not fetch().cached


@pytest.mark.parametrize(
    ("installed", "major", "used"), [("12.8", "13", b"12.8"), ("13.0", "13", b"13.2"), ("13.2", "12", b"12.10")]
)
def test_the_installed_compilers_entry_is_preferred_and_any_loadable_one_will_do(
    folder, monkeypatch, override, installed, major, used
):
    for version in ("12.8", "12.10", "13.2"):
        folder.put(key_of(), version.encode(), version)
    override("installed nvrtc", lambda *_: installed)
    monkeypatch.setenv("JITGEMM_CUDA", major)
    assert fetch().cubin == used


@pytest.mark.parametrize(
    ("chosen", "xdg", "expected"),
    [("~/k", "{}/x", "h/k"), ("", "{}/x", "x/jitgemm"), ("", "relative", "h/.cache/jitgemm")],
)
def test_where_the_cache_lives(folder, tmp_path, monkeypatch, chosen, xdg, expected):
    monkeypatch.chdir(tmp_path)
    for name, value in {"JITGEMM_CACHE_DIR": chosen, "XDG_CACHE_HOME": xdg, "HOME": "{}/h"}.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    assert stored(Cache(tmp_path / expected)).exists()


def test_with_no_home_kernels_are_compiled_in_memory(folder, monkeypatch, caplog):
    monkeypatch.delenv("JITGEMM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert fetch().cubin
    assert "no home folder" in caplog.text


def test_whatever_is_compiled_in_changes_the_key(override):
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
    override("nvrtc options", ("-lineinfo",))
    assert len({*keys, replace(kernels[0]).build.key}) == len(kernels) + 1


def test_the_key_follows_every_templates_text_and_not_its_place(folder, tmp_path):
    def key(root):
        return fetch(jitgemm.Program(root / "wgmma" / "kernel.cu.j2", "gemm")).key

    keys, moved = [key(CHECKOUT / "templates")], shutil.copytree(CHECKOUT / "templates", tmp_path / "moved")
    assert key(moved) == keys[0]
    for path in (*(moved / "wgmma").iterdir(), moved / "common" / "arithmetic.cuh"):
        path.write_text(path.read_text() + "\n")
        keys.append(key(moved))
    assert len(set(keys)) == len(keys) > 10


def test_a_miss_is_announced_once_before_anything_is_written_and_a_hit_is_no_miss(gpu, folder, monkeypatch):
    written, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: written.append(folder.root.exists())
    monkeypatch.setattr(logging.getLogger("jitgemm"), "handlers", [handler])
    for policy in ("warn", "error"):
        forget()
        jitgemm.freeze(policy)
        jitgemm.gemm(integers(4, 8), integers(8, 8))
    assert (written, len(gpu.launches)) == ([False], 2)


def test_a_dry_run_verifies_but_neither_counts_nor_marks_a_use(folder):
    warm = functools.partial(jitgemm.warm, PROBLEM, target="h100", sm_count=128)
    warm()
    (path,), before = folder.paths(), jitgemm.stats()
    os.utime(path, (1, 1))
    assert (warm(dry_run=True).cached, path.stat().st_atime) == (1, 1)
    path.write_bytes(path.read_bytes()[:-1])
    assert (warm(dry_run=True).missing, jitgemm.stats()) == (1, before)


def test_the_counters_and_the_log_show_compiles_hits_and_repairs(folder, caplog):
    caplog.set_level("DEBUG", "jitgemm")
    stored(folder).write_bytes(b"")
    stored(folder)
    stored(folder)
    counted = vars(jitgemm.stats())
    assert [counted[name] for name in ("compiles", "disk_hits", "repairs", "lock_seconds")] == [2, 1, 1, 0]
    assert min(counted["compile_seconds"], counted["read_seconds"]) > 0
    said = [(record.levelname, record.message.split()[0]) for record in caplog.records]
    assert said == [("INFO", "compiled"), ("WARNING", "ignoring"), ("INFO", "compiled"), ("DEBUG", "read")]

"""A failing file system costs a compile at most."""

import errno
import fcntl
import io
import os
import shutil

import pytest

from jitgemm.jit.cache import files, lock
from jitgemm.jit.cache.fetch import fetch, find
from tests.unit.caches import KERNEL, OTHER, fill, stored

FILE_CALLS = ("open", "listdir", "stat", "fstat", "mkdir", "fsync", "replace", "unlink", "utime")


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def leftovers(folder):
    return [path for path in folder.root.rglob("*") if path.suffix in (".tmp", ".kernel")]


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE, errno.EBUSY, errno.EACCES], ids=errno.errorcode.get)
@pytest.mark.parametrize("state", ["empty", "warm", "full"])
def test_any_one_file_call_may_fail(folder, monkeypatch, state, code):
    cubin = fetch(KERNEL, 13).entry.cubin
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "2500")

    def calls_made(victim):
        shutil.rmtree(folder.root, ignore_errors=True)
        if state == "warm":
            stored(folder)
        elif state == "full":
            fill(folder, 3)
        calls = []

        def counted(function):
            def call(*arguments, **options):
                calls.append(function)
                return (failing(code) if len(calls) == victim else function)(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for module, name in ((fcntl, "flock"), *((os, name) for name in FILE_CALLS)):
                patch.setattr(module, name, counted(getattr(module, name)))
            fetched = fetch(KERNEL, 13)
        assert fetched.entry.cubin == cubin
        assert fetched.unsaved or find(KERNEL, 13)
        assert not list(folder.root.rglob("*.tmp"))
        return len(calls)

    count = calls_made(victim=None)
    assert count >= 5
    for victim in range(1, count + 1):
        calls_made(victim)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ESTALE], ids=errno.errorcode.get)
@pytest.mark.parametrize("step", ["mkdir", "open", "write", "fsync", "close", "replace"])
def test_a_full_or_failing_disk_costs_one_warning_and_leaves_no_draft(folder, monkeypatch, caplog, step, code):
    class Failing(io.FileIO):
        def write(self, data):
            super().write(data[:10] if step == "write" else data)
            if step == "write":
                failing(code)()

        def close(self):
            closes_a_draft = not self.closed and self.writable()
            super().close()
            if step == "close" and closes_a_draft:
                failing(code)()

    def open_only_to_read(path, flags, *mode, real=os.open):
        return failing(code)() if flags & os.O_CREAT else real(path, flags, *mode)

    with monkeypatch.context() as patch:
        if step in ("write", "close"):
            patch.setattr(files, "open", Failing, raising=False)
        elif step == "open":
            patch.setattr(os, "open", open_only_to_read)
        else:
            patch.setattr(os, step, failing(code))
        results = [fetch(kernel, 13) for kernel in (KERNEL, OTHER)]
    assert all(result.entry.cubin and os.strerror(code) in result.unsaved for result in results)
    assert (len(caplog.records), leftovers(folder)) == (1, [])


def test_an_entry_is_on_the_disk_before_it_has_its_name(folder, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, folder.paths())))
    size = stored(folder).stat().st_size
    assert synced[0] == (size, [])


def test_a_file_system_without_fsync_still_keeps_entries(folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    assert stored(folder).exists()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ESTALE, errno.EINVAL, None])
def test_locks_may_fail_or_do_nothing(folder, monkeypatch, caplog, code):
    monkeypatch.setattr(fcntl, "flock", failing(code) if code else lambda *arguments: None)
    with lock.held_if_possible(folder.lock_path(KERNEL.key[:3]), f"kernel {KERNEL.key}"):
        first, second = fetch(KERNEL, 13), fetch(KERNEL, 13)
    assert (first.unsaved, second.compiled, second.entry.cubin) == (None, False, first.entry.cubin)
    assert not caplog.records


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("../../outside")])
def test_what_is_no_file_under_the_locks_name_does_not_stop_a_call(folder, make):
    folder.lock_path(KERNEL.key[:3]).parent.mkdir(parents=True)
    make(folder.lock_path(KERNEL.key[:3]))
    assert stored(folder).exists()
    assert os.listdir(folder.root.parent) == [folder.root.name]


def test_a_file_system_without_locks_neither_waits_nor_warns(folder, monkeypatch, caplog, recwarn):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    assert (fetch(KERNEL, 13).unsaved, fetch(KERNEL, 13).compiled, caplog.records) == (None, False, [])

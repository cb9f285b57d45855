"""A failing file system costs a compile at most."""

import builtins
import errno
import fcntl
import io
import os
import shutil

import pytest

from tests.conftest import forget
from tests.unit.caches import (
    KERNEL,
    OTHER,
    failing,
    fetch,
    fill,
    key_of,
    stored,
)

FILE_CALLS = ("open", "listdir", "stat", "fstat", "mkdir", "fsync", "replace", "unlink", "utime")


def leftovers(folder):
    return [path for path in folder.root.rglob("*") if path.suffix in (".tmp", ".kernel")]


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE, errno.EBUSY, errno.EACCES], ids=errno.errorcode.get)
@pytest.mark.parametrize("state", ["empty", "warm", "full"])
def test_any_one_file_call_may_fail(folder, monkeypatch, caplog, state, code):
    cubin = fetch().cubin
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "2500")

    def calls_made(victim):
        shutil.rmtree(folder.root, ignore_errors=True)
        if state == "warm":
            stored(folder)
        elif state == "full":
            fill(folder, 3)
        calls = []
        forget(), caplog.clear()

        def counted(function):
            def call(*arguments, **options):
                calls.append(function)
                return (failing(code) if len(calls) == victim else function)(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for module, name in ((fcntl, "flock"), *((os, name) for name in FILE_CALLS)):
                patch.setattr(module, name, counted(getattr(module, name)))
            fetched = fetch()
        assert fetched.cubin == cubin
        assert "cannot write" in caplog.text or fetch().cached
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

    def open_failing(path, mode="r", real=open, **options):
        return (Failing if str(path).endswith(".tmp") else real)(path, mode, **options)

    with monkeypatch.context() as patch:
        if step in ("write", "close"):
            patch.setattr(builtins, "open", open_failing)
        elif step == "open":
            patch.setattr(os, "open", open_only_to_read)
        else:
            patch.setattr(os, step, failing(code))
        results = [fetch(kernel) for kernel in (KERNEL, OTHER)]
    assert all(result.cubin for result in results)
    assert os.strerror(code) in caplog.text
    assert (len(caplog.records), leftovers(folder)) == (1, [])


def test_an_entry_is_on_the_disk_before_it_has_its_name(folder, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, folder.paths())))
    size = stored(folder).stat().st_size
    assert synced[0] == (size, [])


def test_a_file_system_without_fsync_still_keeps_entries(folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    assert stored(folder).exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ESTALE, errno.EINVAL, None])
def test_locks_may_fail_or_do_nothing_with_no_wait_or_warning(folder, monkeypatch, caplog, code):
    (path := folder.lock_path(key_of())).parent.mkdir(parents=True)
    with path.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        monkeypatch.setattr(fcntl, "flock", failing(code) if code else lambda *arguments: None)
        first, second = fetch(), fetch()
    assert (second.cached, second.cubin, caplog.records) == (True, first.cubin, [])


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("../../outside")])
def test_what_is_no_file_under_the_locks_name_does_not_stop_a_call(folder, make):
    folder.lock_path(key_of()).parent.mkdir(parents=True)
    make(folder.lock_path(key_of()))
    assert stored(folder).exists()
    assert os.listdir(folder.root.parent) == [folder.root.name]


def test_a_file_system_without_locks_neither_waits_nor_warns(folder, monkeypatch, caplog, recwarn):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    assert (fetch().cached, fetch().cached, caplog.records) == (False, True, [])

"""One cache under many threads, processes and users."""

import importlib
import logging.handlers
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jitgemm
from tests.unit.caches import (
    KERNEL,
    OTHER,
    cache_command,
    fetch,
    kernels,
    key_of,
    snapshot,
    stored,
)

FORK = multiprocessing.get_context("fork")
PATIENCE = 60

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")


class Child:
    """Runs a function in a forked process, which has the fake compiler too."""

    def __init__(self, function):
        self._results, sender = FORK.Pipe(duplex=False)
        self.process = FORK.Process(target=lambda: sender.send(function()))
        self.process.start()
        sender.close()

    def result(self):
        assert self._results.poll(PATIENCE), "the child hangs"
        return self._results.recv()

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def child():
    children = []

    def start(function):
        children.append(Child(function))
        return children[-1]

    yield start
    for each in children:
        each.kill()


def test_sixteen_racing_processes_compile_each_kernel_once(folder, while_compiling, child):
    rounds, barrier = kernels(20), FORK.Barrier(16)
    while_compiling(lambda: time.sleep(0.02))

    def race():
        results = []
        for kernel in rounds:
            barrier.wait(PATIENCE)
            fetched = fetch(kernel)
            results.append((not fetched.cached, fetched.cubin))
        return results

    racers = [child(race) for _ in range(16)]
    for results in zip(*(racer.result() for racer in racers), strict=True):
        compiled, cubins = zip(*results, strict=True)
        assert (sum(compiled), len(set(cubins))) == (1, 1)
    assert (len(folder.paths()), list(folder.root.rglob("*.tmp"))) == (20, [])


def test_racing_threads_compile_once_and_count_their_wait(folder, while_compiling, caplog):
    caplog.set_level("INFO", "jitgemm")
    while_compiling(lambda: time.sleep(0.3))
    with ThreadPoolExecutor(8) as pool:
        assert sum(not fetched.cached for fetched in pool.map(lambda _: fetch(), range(8))) == 1
    assert jitgemm.stats().lock_seconds > 0
    assert "while another process or thread held the lock" in caplog.text


def test_kernels_with_different_locks_never_wait_for_each_other(folder, while_compiling):
    wanted = {key_of(kernel)[:3]: kernel for kernel in kernels(200)}.values()
    assert len(wanted) > 180
    everyone = threading.Barrier(len(wanted))
    while_compiling(lambda: everyone.wait(18))  # less than a lock's timeout
    with ThreadPoolExecutor(200) as pool:
        assert not any(fetched.cached for fetched in pool.map(fetch, wanted))


@pytest.mark.parametrize(
    ("fate", "timeout"), [(signal.SIGKILL, PATIENCE), (signal.SIGSTOP, 0.2)], ids=["killed", "stopped"]
)
def test_a_lock_holder_that_never_finishes_only_delays_the_next(
    folder, while_compiling, child, override, caplog, fate, timeout
):
    def hold():
        while_compiling(lambda: os.kill(os.getpid(), fate))
        fetch()

    os.waitid(os.P_PID, child(hold).process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    override("lock timeout", timeout)
    assert stored(folder).exists()
    waited = jitgemm.stats().lock_seconds
    if fate == signal.SIGKILL:
        assert (waited, caplog.text) == (0, "")
    else:
        assert timeout <= waited < 10
        assert "has held the lock on kernel" in caplog.text


def test_a_killed_holders_child_does_not_keep_its_lock(folder, while_compiling, child, override, caplog):
    forked, finished = FORK.Event(), FORK.Event()

    def fork_and_die():
        if os.fork() == 0:
            forked.set()
            finished.wait(PATIENCE)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    def hold():
        while_compiling(fork_and_die)
        fetch()

    os.waitid(os.P_PID, child(hold).process.pid, os.WEXITED | os.WNOWAIT)
    assert forked.wait(PATIENCE)
    override("lock timeout", 0.2)
    fetch()
    finished.set()
    assert not caplog.records


def test_a_fork_waits_for_the_compiles_of_other_threads(folder, while_compiling, child):
    compilers_own_lock, started = threading.Lock(), threading.Event()

    def hold_it():
        with compilers_own_lock:
            started.set()
            time.sleep(0.1)

    while_compiling(hold_it)
    with ThreadPoolExecutor(2) as pool:
        compiles = pool.map(fetch, kernels(4))
        assert started.wait(PATIENCE)
        assert child(lambda: not fetch().cached).result()
        assert not any(fetched.cached for fetched in compiles)


def test_a_fork_does_not_wait_for_ever(folder, while_compiling, child, override, caplog):
    override("fork timeout", 0.05)
    started, forked = threading.Event(), threading.Event()
    while_compiling(lambda: (started.set(), forked.wait(PATIENCE)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fetch)
        assert started.wait(PATIENCE)
        assert child(lambda: True).result()
        forked.set()
    assert "another thread still compiles" in caplog.text


def test_compiling_makes_no_driver_call(gpu, monkeypatch):
    calls = []
    monkeypatch.setattr(gpu, "cuInit", lambda flags: calls.append(flags) or (0,))
    assert (fetch().cached, fetch().cached, calls) == (False, True, [])
    jitgemm.plan(jitgemm.Problem(8, 8, 8))
    assert calls == [0]


def test_pruning_does_not_disturb_readers(folder, child, caplog):
    wanted, stop = kernels(8), FORK.Event()

    def read():
        compiles = 0
        while compiles < 40:
            results = [fetch(kernel) for kernel in wanted]
            assert all(result.cubin for result in results)
            compiles += sum(not result.cached for result in results)
        return jitgemm.stats().repairs, caplog.messages

    def clear():
        failures = 0
        while not stop.wait(0.002):
            failures += cache_command("clear")["failed"]
        return failures

    readers, clearers = [child(read) for _ in range(2)], [child(clear) for _ in range(2)]
    assert [reader.result() for reader in readers] == [(0, [])] * 2
    stop.set()
    assert [clearer.result() for clearer in clearers] == [0, 0]


def fetch_as(user, root, wanted, umask=0o022):
    """In a child with no HOME: whether each kernel was compiled, whether all were saved, and the warnings."""
    importlib.import_module("filelock")  # which the other user may be unable to read
    os.chdir(root)  # the folders above are private
    os.environ["JITGEMM_CACHE_DIR"] = "."
    os.environ.pop("HOME", None)
    os.umask(umask)
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(4000)
        os.setuid(user)
    warnings = logging.handlers.BufferingHandler(100)
    logging.getLogger("jitgemm").addHandler(warnings)
    results = [fetch(kernel) for kernel in wanted]
    saved = not any("cannot write" in record.getMessage() for record in warnings.buffer)
    return [not result.cached for result in results], saved, len(warnings.buffer)


def test_a_read_only_cache_serves_hits_and_a_miss_warns_once(folder, child):
    stored(folder)
    for path in (folder.root, *folder.root.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = snapshot(folder.root)
    assert child(lambda: fetch_as(4001, folder.root, [KERNEL])).result() == ([False], True, 0)
    assert child(lambda: fetch_as(4001, folder.root, kernels(2))).result() == ([True, True], False, 1)
    assert snapshot(folder.root) == before


@needs_root
@pytest.mark.parametrize(
    ("umask", "second_user"),
    [(0o002, ([False, True], True, 0)), (0o022, ([False, True], False, 1)), (0o077, ([True, True], False, 2))],
    ids=["002", "022", "077"],
)
def test_the_umask_decides_what_a_second_user_can_do(folder, child, umask, second_user):
    folder.root.mkdir()
    shutil.chown(folder.root, group=4000)
    folder.root.chmod(0o775)
    assert child(lambda: fetch_as(4001, folder.root, [KERNEL], umask)).result() == ([True], True, 0)
    assert child(lambda: fetch_as(4002, folder.root, [KERNEL, OTHER], umask)).result() == second_user

"""The small parts that threads and forks rely on, which no call can stress enough."""

import json
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jitgemm
from jitgemm.jit.cache import counters, lock
from jitgemm.spec.basics import cached_property
from tests.processes import CHECKOUT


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


def test_a_child_does_not_release_its_parents_lock(tmp_path, caplog):
    with lock.held_if_possible(tmp_path / "lock", "a name"):
        pid = os.fork()
        if pid:
            os.waitpid(pid, 0)
            with lock.held_if_possible(tmp_path / "lock", "a name", timeout=0):
                pass
    if pid == 0:
        os._exit(0)
    assert "has held the lock on a name" in caplog.text


def test_a_cached_property_holds_no_lock_that_a_child_could_inherit():
    class Slow:
        def __init__(self, inner=None):
            self.inner = inner

        @cached_property
        def depth(self):
            return 1 + (pool.submit(getattr, self.inner, "depth").result(10) if self.inner else 0)

    outer = Slow(Slow())
    with ThreadPoolExecutor(1) as pool:
        assert (outer.depth, vars(outer)["depth"]) == (2, 2)


def test_forked_ranks_record_whole_lines_and_lose_none(tmp_path):
    path = tmp_path / "calls"
    code = """
import os, sys, threading
from jitgemm import Problem
from jitgemm.dispatch.recorder import Recorder
from jitgemm.spec.options import Options
recorder = Recorder(sys.argv[1])
recorder.record(Problem(1, 1, 1), Options())
def record(k):
    for n in range(1, 31):
        recorder.record(Problem(1, n, 1), Options())
        recorder.record(Problem(1, n, k), Options())
for rank in range(8):
    if os.fork() == 0:
        threads = [threading.Thread(target=record, args=(2 + 2 * rank + half,)) for half in (0, 1)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        os._exit(0)
[os.wait() for _ in range(8)]
"""
    subprocess.run([sys.executable, "-c", code, path], cwd=CHECKOUT, check=True, timeout=120)
    # A thread that sees another's line half written starts a new one, which leaves a blank that readers skip.
    written = {json.loads(line)["shape"] for line in path.read_text().splitlines() if line}
    assert written == {f"1x{n}x{k}" for n in range(1, 31) for k in range(1, 18)}

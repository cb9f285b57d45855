"""Keeps memory alive while a queued launch or a captured graph can still touch it.

An allocator orders the reuse of its memory only against the streams that it knows of. For any other stream, the
memory's owners are held here. A thread runs while anything is held, and drops them once the GPU is done with them.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from jitgemm.gpu import driver, streams

_QUEUE_POLL_SECONDS, _GRAPH_POLL_SECONDS = 0.01, 1.0

_SEMAPHORE_BYTES = 64  # at least a sem_t


class _Graph:
    """Tells when a graph is destroyed, with every executable graph made from it, and their launches are over.

    The driver then calls a function on a thread of its own, where Python must not run. So that function is sem_post.
    """

    def __init__(self, graph: Any) -> None:
        self.owners: list[Any] = []
        self.scratch: dict[int, tuple[int, int]] = {}  # (address, size) by stream, while no call is using it
        self._libc = libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES))  # a graph may outlive Python's own memory
        libc.sem_init(self._semaphore, 0, 0)
        cuda = driver.api()
        post = cuda.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
        unordered = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = driver.call("cuUserObjectCreate", self._semaphore.value, post, 1, unordered)
        driver.call("cuGraphRetainUserObject", graph, token, 1, cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)

    def has_ended(self) -> bool:
        """True only once."""
        if self._libc.sem_trywait(self._semaphore):
            return False
        self._libc.free(self._semaphore)
        return True


class Keeper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[tuple[int, int], deque[tuple[Any, Any]]] = {}  # (event, owners) by (device, stream)
        self._graphs: dict[tuple[int, int], _Graph] = {}  # by (device, capture)
        self._has_queues = threading.Event()
        self._has_thread = False

    def keep(self, owners: Any, device: int, stream: int) -> None:
        """Holds `owners` until what is now queued on `stream` is done, or the graph that it captures is destroyed."""
        with driver.on_device(device), self._lock:
            if streams.is_capturing(device, stream):
                self._graph_of(device, stream).owners.append(owners)
            else:
                self._queues.setdefault((device, stream), deque()).append((streams.record_event(stream), owners))
                self._has_queues.set()
            if not self._has_thread:
                threading.Thread(target=self._watch, name="jitgemm-lifetimes", daemon=True).start()
                self._has_thread = True

    @contextlib.contextmanager
    def graphs_scratch(
        self, size: int, device: int, stream: int, allocate: Callable[[], tuple[Any, int]]
    ) -> Iterator[int]:
        """Memory of the graph that `stream` captures. That stream's calls run in turn, so they share it."""
        with driver.on_device(device), self._lock:
            graph = self._graph_of(device, stream)
            address, room = graph.scratch.pop(stream, (0, 0))
        if room < size:
            with driver.on_device(device):  # so that a pool which has to grow does not spoil the capture
                (owner, address), room = allocate(), size
            self.keep(owner, device, stream)
        yield address
        graph.scratch[stream] = address, room

    def _graph_of(self, device: int, stream: int) -> _Graph:
        _, _, capture, graph, *_ = driver.api().cuStreamGetCaptureInfo(stream)
        if (key := (device, int(capture))) not in self._graphs:
            self._graphs[key] = _Graph(graph)
        return self._graphs[key]

    def release_finished(self) -> None:
        with self._lock:
            devices = {device for device, _ in (*self._queues, *self._graphs)}
        for device in devices:
            with driver.on_device(device):  # so that freeing spoils no other thread's capture
                with self._lock:
                    finished = list(self._take_finished(device))
                finished.clear()  # outside the lock, since this runs the owners' destructors

    def _take_finished(self, device: int) -> Iterator[Any]:
        cuda = driver.api()
        for key in [key for key in self._queues if key[0] == device]:
            queue = self._queues[key]
            while queue and cuda.cuEventQuery(queue[0][0])[0] != cuda.CUresult.CUDA_ERROR_NOT_READY:
                event, owners = queue.popleft()
                cuda.cuEventDestroy(event)
                yield owners
            if not queue:
                del self._queues[key]
        for key in [key for key, graph in self._graphs.items() if key[0] == device and graph.has_ended()]:
            yield self._graphs.pop(key)

    def _watch(self) -> None:
        while True:
            self._has_queues.wait(_GRAPH_POLL_SECONDS)
            time.sleep(_QUEUE_POLL_SECONDS)
            self.release_finished()
            with self._lock:
                if not self._queues:
                    self._has_queues.clear()
                    if not self._graphs:
                        self._has_thread = False
                        return


keeper = Keeper()


def _in_child() -> None:
    """A child has no thread, and cannot use CUDA, even to free what its parent held."""
    inherited = dict(vars(keeper))
    vars(keeper).update(vars(Keeper()), inherited=inherited)


os.register_at_fork(after_in_child=_in_child)

"""What torch and CuPy have in common: a current stream, and a pool that reuses memory in stream order."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from jitgemm.arrays.library import Library, Loan
from jitgemm.arrays.view import Signature, View
from jitgemm.gpu import streams
from jitgemm.gpu.lifetimes import keeper

# The nodes that allocate and free a graph's own memory keep a call from overlapping its neighbours, which costs about
# 2.5 us. So a graph holds on to a small workspace instead. Large ones would add up over a server's many graphs.
_MOST_KEPT_SCRATCH = 2 << 20


class PooledLibrary(Library, ABC):
    array_type: type

    @abstractmethod
    def memory_of(self, array: Any) -> Any:
        """The object that keeps the array's memory alive."""

    def pool_is_capturing(self) -> bool:
        """Whether the pool sets aside what it hands out now, for the graph that is being captured."""
        return False

    def lend(
        self, array: Any, name: str, borrower: Library, stream: int | None, loans: list[Loan]
    ) -> tuple[int, Signature]:
        if not isinstance(array, self.array_type):
            return super().lend(array, name, borrower, stream, loans)
        address, signature = self.describe(array, name, None, loans)
        device = signature[3]
        own, launching = self.current_stream(device), borrower.stream_for(device, stream)
        # A replay is ordered by whoever launches the graph.
        joins = streams.is_capturing(device, own) or not streams.is_capturing(device, launching)
        if joins:
            streams.order(device, own, launching)
        loans.append(Loan(self.memory_of(array), own if joins and stream is None else None))
        return address, signature

    def lend_to_stream(self, arrays: Sequence[Any], device: int, stream: int, loans: list[Loan]) -> None:
        """For this library's arrays, in a call of its own that names a stream."""
        if stream != self.current_stream(device):
            loans += [Loan(self.memory_of(array)) for array in arrays]

    def lend_result(self, result: Any, stream: int | None, loans: list[Loan]) -> None:
        if stream == streams.PER_THREAD_STREAM:  # a pool may take every thread's for one stream
            loans.append(Loan(self.memory_of(result)))

    @contextlib.contextmanager
    def scratch(self, size: int, device: int, stream: int | None) -> Iterator[int]:
        handle = self.stream_for(device, stream)
        is_unseen = handle and self._captures_unseen(device, handle)
        if stream == streams.PER_THREAD_STREAM or (is_unseen and size > _MOST_KEPT_SCRATCH):
            with super().scratch(size, device, stream) as address:
                yield address
        elif is_unseen:
            with keeper.graphs_scratch(
                size, device, handle, lambda: self._new_scratch(size, device, stream)
            ) as address:
                yield address
        else:
            array, address = self._new_scratch(size, device, stream)
            yield address
            del array

    def _new_scratch(self, size: int, device: int, stream: int | None) -> tuple[Any, int]:
        return self.empty(View("workspace", (size,), (1,), "int8", device), stream)

    def kept_for_graph(self, array: Any, device: int, stream: int) -> Any:
        """Returns a new array, which the pool will not get back while a graph that is now captured can write it."""
        if stream and self._captures_unseen(device, stream):
            keeper.keep(self.memory_of(array), device, stream)
        return array

    def _captures_unseen(self, device: int, stream: int) -> bool:
        return streams.is_capturing(device, stream) and not self.pool_is_capturing()

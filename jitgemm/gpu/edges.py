"""Lets a kernel start under a predecessor that is not jitgemm's, in a graph that is being captured.

Such a predecessor never hands over. So its edge is made to fire once all its CTAs have begun, and the kernel reads
weights until its own wait ends. jitgemm's kernels know better when to hand over, and keep their edges.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from jitgemm.gpu import driver

_PROGRAMMATIC, _LAUNCH_ORDER = 1, 2  # a kernel node's ports
_MOST_DEPENDENTS = 64
_FIRST_WITH_EDGE_DATA = 12030


class Edges:
    def __init__(self) -> None:
        self._own: tuple[int, list[int]] = (0, [])  # the capture and its last nodes, after the latest call

    @contextlib.contextmanager
    def call(self, stream: int) -> Iterator[None]:
        """Round each of jitgemm's calls on a stream that is capturing."""
        graph, tail = _tail_of(stream)
        earlier = {node: _overlapping(node) for node in tail[1] if tail != self._own and len(tail[1]) == 1}
        yield
        for node, others in earlier.items():
            for ours in _overlapping(node) - others:
                _fire_at_launch(graph, node, ours)
        self._own = _tail_of(stream)[1]


def _tail_of(stream: int) -> tuple[Any, tuple[int, list[int]]]:
    status, _, capture, graph, nodes, *_ = driver.api().cuStreamGetCaptureInfo(stream)
    if status:
        raise driver.failure("cuStreamGetCaptureInfo", status)
    return graph, (int(capture), list(map(int, nodes)))


def _with_edges(function: str) -> str:
    """Its name in these bindings. Those of CUDA 12 keep the plain one for a form that has no edge data."""
    return f"{function}_v2" if hasattr(driver.api(), f"{function}_v2") else function


def _overlapping(node: int) -> set[int]:
    """The kernels that may start before this one ends. Launches under a cap may not, and nor may any after a copy."""
    cuda = driver.api()
    if driver.call("cuGraphNodeGetType", node) != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return set()
    # The bindings free the edges' data before they return it. An edge's first byte is its port.
    nodes, edges = (ctypes.c_void_p * _MOST_DEPENDENTS)(), (ctypes.c_uint8 * 8 * _MOST_DEPENDENTS)()
    count = ctypes.c_size_t(_MOST_DEPENDENTS)
    pointers = ctypes.c_void_p(node), nodes, edges, ctypes.byref(count)
    driver.call_directly("cuGraphNodeGetDependentNodes", _FIRST_WITH_EDGE_DATA, *pointers)
    return {each or 0 for each, edge in zip(nodes[: count.value], edges, strict=False) if edge[0] == _PROGRAMMATIC}


def _fire_at_launch(graph: Any, first: int, then: int) -> None:
    cuda = driver.api()
    ends, edge = ([cuda.CUgraphNode(first)], [cuda.CUgraphNode(then)]), cuda.CUgraphEdgeData()
    edge.type, edge.from_port = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC), _PROGRAMMATIC
    (refused,) = getattr(cuda, _with_edges("cuGraphRemoveDependencies"))(graph, *ends, [edge], 1)
    if refused:  # as it is once a graph allocates or frees memory; the edge that stays is only slower
        return
    edge.from_port = _LAUNCH_ORDER
    driver.call(_with_edges("cuGraphAddDependencies"), graph, *ends, [edge], 1)

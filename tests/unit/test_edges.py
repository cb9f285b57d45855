"""Which edges of a graph being captured are made to fire early."""

import ctypes
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as real

from jitgemm.gpu.edges import Edges

OK, TYPES = real.CUresult.CUDA_SUCCESS, real.CUgraphNodeType
FULL, PROGRAMMATIC, AT_LAUNCH = range(3)


@pytest.fixture
def graph(gpu):
    """A chain of nodes. As the driver does, it removes an edge whatever port the caller names."""
    kinds, ports = {}, {}

    def append(kind=TYPES.CU_GRAPH_NODE_TYPE_KERNEL, port=FULL):
        kinds[node := len(kinds) + 1] = kind
        if node > 1:
            ports[node - 1, node] = port

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, *[ctypes.POINTER(ctypes.c_uint64)] * 3)
    def dependents(node, nodes, edges, count):
        found = [(then, port) for (first, then), port in ports.items() if first == node]
        for index, (then, port) in enumerate(found):
            nodes[index], edges[index] = then, port | bool(port) << 16
        count[0] = len(found)
        return 0

    def remove(_, first, then, edges, count):
        if TYPES.CU_GRAPH_NODE_TYPE_MEM_ALLOC in kinds.values():
            return (real.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
        del ports[int(first[0]), int(then[0])]
        return (OK,)

    def add(_, first, then, edges, count):
        ports[int(first[0]), int(then[0])] = edges[0].from_port
        return (OK,)

    addresses = {(b"cuGraphNodeGetDependentNodes", 12030): ctypes.cast(dependents, ctypes.c_void_p).value}
    gpu.cuGetProcAddress = lambda name, version, _: (OK, addresses[name, version], None)
    gpu.cuStreamGetCaptureInfo = lambda _: (OK, None, 1, "graph", list(kinds)[-1:])
    gpu.cuGraphNodeGetType = lambda node: (OK, kinds[node])
    gpu.cuGraphRemoveDependencies, gpu.cuGraphAddDependencies = remove, add
    return SimpleNamespace(append=append, ports=ports, entry=dependents)


@pytest.mark.parametrize(
    ("before", "port", "expected"),
    [
        (TYPES.CU_GRAPH_NODE_TYPE_KERNEL, PROGRAMMATIC, AT_LAUNCH),
        (TYPES.CU_GRAPH_NODE_TYPE_KERNEL, FULL, FULL),
        (TYPES.CU_GRAPH_NODE_TYPE_MEMCPY, FULL, FULL),
    ],
    ids=["after a kernel", "under a cap", "after a copy"],
)
def test_only_a_launch_that_overlaps_another_librarys_kernel_starts_early(graph, before, port, expected):
    edges = Edges()
    graph.append(before)
    for each in (port, PROGRAMMATIC):
        with edges.call(7):
            graph.append(port=each)
    assert graph.ports == {(1, 2): expected, (2, 3): PROGRAMMATIC}


def test_a_graph_that_allocates_keeps_its_edges(graph):
    graph.append(TYPES.CU_GRAPH_NODE_TYPE_MEM_ALLOC)
    graph.append()
    with Edges().call(7):
        graph.append(port=PROGRAMMATIC)
    assert graph.ports == {(1, 2): FULL, (2, 3): PROGRAMMATIC}

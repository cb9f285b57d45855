"""Memory stays alive while a queued launch or a graph can touch it, and no longer."""

import gc
import time
import weakref

import pytest
from cuda.bindings import driver as real
from numpy.testing import assert_array_equal

import jitgemm
from jitgemm import Config, Problem
from tests.unit.arrays import integers, product
from tests.unit.test_exchange import DLPackOnly, interface_only

SIDE = 12
IN_A_WORKSPACE = Config(kernel="mma", split_k=2)


def call(gpu, way, wrap):
    """Weak references to the memory of operands that the caller has dropped."""
    hosts = integers(8, 256).copy(), integers(256, 8).copy(), integers(8, 8).copy()
    a, b, out = (wrap(gpu.array(host)) for host in hosts)
    if way == "plan":
        jitgemm.plan(Problem(8, 8, 256, "fp16", layout_b="row"))(a, b, out, stream=SIDE)
    else:
        jitgemm.gemm(a, b, out=out, stream=SIDE)
    return [weakref.ref(each.array.owner if hasattr(each, "array") else each.owner) for each in (a, b, out)]


@pytest.fixture
def alive(release_finished):
    def check(references):
        release_finished()
        gc.collect()
        return [reference() is not None for reference in references]

    return check


@pytest.fixture
def unowned(gpu, monkeypatch):
    """The fake driver would otherwise hold all memory that it has heard of."""
    monkeypatch.setattr(gpu, "_memory", weakref.WeakValueDictionary())
    monkeypatch.setattr(
        gpu, "array", lambda host: jitgemm.Array(host.ctypes.data, host.shape, host.dtype, device=0, owner=host)
    )
    monkeypatch.setattr(gpu, "cuPointerGetAttribute", lambda *_: (real.CUresult.CUDA_SUCCESS, 0))
    return gpu


@pytest.mark.parametrize("wrap", [lambda array: array, DLPackOnly, interface_only], ids=["own", "dlpack", "interface"])
@pytest.mark.parametrize("way", ["gemm", "plan"])
def test_dropped_operands_live_until_the_launch_is_done(unowned, alive, way, wrap):
    unowned.busy.add(SIDE)
    references = call(unowned, way, wrap)
    assert alive(references) == [True] * 3
    unowned.busy.clear()
    assert alive(references) == [False] * 3


def test_they_are_released_with_no_further_call(unowned):
    references, deadline = call(unowned, "gemm", DLPackOnly), time.monotonic() + 10
    while any(reference() is not None for reference in references):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_what_a_capture_borrows_lives_as_long_as_the_graph(unowned, alive):
    unowned.capturing.add(SIDE)
    references = call(unowned, "gemm", DLPackOnly)
    unowned.capturing.clear()
    assert alive(references) == [True] * 3
    unowned.destroy_graphs()
    assert alive(references) == [False] * 3
    assert unowned.spoilt_by == []


def test_a_gpu_without_memory_pools_gets_a_workspace_that_outlives_the_launch(gpu, release_finished):
    gpu.has_memory_pools = False
    gpu.busy.add(SIDE)
    a, b = integers(8, 1024), integers(1024, 8)
    result = jitgemm.gemm(gpu.array(a), gpu.array(b), config=IN_A_WORKSPACE, stream=SIDE)
    assert_array_equal(gpu.read(result), product(a, b))
    workspace = gpu.launches[0].fields.workspace
    release_finished()
    assert workspace in gpu._memory
    gpu.busy.clear()
    release_finished()
    assert workspace not in gpu._memory


def test_the_bindings_never_get_stream_0_which_they_may_read_as_the_per_thread_stream(gpu):
    jitgemm.gemm(integers(8, 1024), integers(1024, 8), config=IN_A_WORKSPACE)
    assert set(gpu.streams_seen + gpu.synchronized) == {1}


@pytest.mark.parametrize(("value", "stream"), [("0", 0), ("1", 2)])
def test_the_bindings_own_null_stream_means_what_they_are_set_to(gpu, monkeypatch, value, stream):
    monkeypatch.setenv("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", value)
    jitgemm.gemm(gpu.array(integers(8, 8)), gpu.array(integers(8, 8)), stream=real.CUstream(0))
    assert gpu.launches[0].stream == stream


def test_the_grid_follows_the_context_of_each_launch(gpu):
    gpu.green_sms[SIDE] = 8
    a, b = gpu.array(integers(2048, 8)), gpu.array(integers(8, 2048))
    config = Config(kernel="wgmma", tile=(128, 128, 64), cluster=(2, 1))
    for context, stream in ((SIDE, None), (0, None), (0, SIDE), (0, 13), (SIDE, None)):
        gpu.contexts.append(context)
        jitgemm.gemm(a, b, config=config, stream=stream)
        gpu.contexts.pop()
    assert [launch.ctas for launch in gpu.launches] == [8, 132, 8, 132, 8]

"""No memory is reused while a queued launch or a graph can touch it, whichever library and stream it came through."""

import contextlib
import gc
import os
import subprocess
import sys
import time
import weakref
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgemm
from jitgemm import Config, Problem
from jitgemm.gpu import driver
from tests.gpu.neighbours import delay
from tests.unit import arrays
from tests.unit.test_exchange import DLPackOnly

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

M, N, K = 64, 256, 1024
IN_A_WORKSPACE = Config(kernel="mma", split_k=4)
X, WEIGHT = arrays.integers(M, K), arrays.integers(N, K)
EXPECTED = arrays.product(X, WEIGHT.T)
PLAN = {"problem": Problem(M, N, K, "fp16", out_dtype="fp32"), "config": IN_A_WORKSPACE}


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def makers(torch, cupy):
    """For each library, a function that copies a NumPy array to the GPU without waiting for other streams."""
    jax = pytest.importorskip("jax")

    def from_torch(host):
        return torch.from_numpy(host).cuda()

    def own(host):
        tensor = from_torch(host)
        return jitgemm.Array(tensor.data_ptr(), host.shape, host.dtype, owner=tensor)

    return {
        "torch": from_torch,
        "cupy": cupy.asarray,
        "jax": lambda host: jax.device_put(host).block_until_ready(),
        "own": own,
        "dlpack": lambda host: DLPackOnly(from_torch(host)),
        "torch over cupy": lambda host: torch.from_dlpack(cupy.asarray(host)),
    }


def scribble(makers):
    """Takes whatever the allocators have free of the operands' sizes, and fills it with NaN."""
    return [
        makers[library](np.full_like(like, np.nan))
        for library in ("torch", "cupy", "jax")
        for like in (X, WEIGHT, EXPECTED)
        for _ in range(2)
    ]


def on_host(torch, array):
    return torch.from_dlpack(array).cpu().numpy()


def test_seeded_calls_on_dropped_operands_behind_a_slow_kernel(torch, cupy, makers):
    random, plan = Random(0), jitgemm.plan(**PLAN)
    jitgemm.preload(PLAN["problem"], config=IN_A_WORKSPACE, sm_count=1000)
    scribble(makers)
    for case in range(150):
        first = random.choice(("torch", "torch", "cupy", "own", "dlpack"))
        of_weight, of_out = random.choice(list(makers)), random.choice((None, "torch", "cupy"))
        side = random.choice((torch.cuda.Stream, lambda: cupy.cuda.Stream(non_blocking=True)))()
        handle = getattr(side, "cuda_stream", None) or side.ptr
        # As in the library itself, its own arrays are the caller's to keep safe on the stream that it calls current.
        is_current = first in ("torch", "cupy") and random.random() < 0.4
        current = (
            torch.cuda.stream(torch.cuda.ExternalStream(handle))
            if first == "torch"
            else cupy.cuda.Stream.from_external(side)
        )
        captures = of_out and first in ("torch", "cupy") and random.random() < 0.3

        x, weight = makers[first](X), makers[of_weight](WEIGHT)
        out = of_out and makers[of_out](np.zeros_like(EXPECTED))
        kept = [x, weight] if captures else [x, weight if of_weight.startswith(first) else None] if is_current else []
        torch.cuda.synchronize()
        if captures:
            (graph_stream := cupy.cuda.Stream.from_external(side)).begin_capture()
        else:
            delay(handle, milliseconds=30)
        with current if is_current else contextlib.nullcontext():
            options = {} if is_current else {"stream": side}
            if of_out and of_weight in ("torch", "cupy") and random.random() < 0.5:
                result = plan(x, weight.T, out, **options)
            else:
                result = jitgemm.linear(x, weight, out=out, out_dtype="fp32", config=IN_A_WORKSPACE, **options)
        if of_weight == "jax" and not captures and random.random() < 0.5:
            weight.delete()
        del x, weight, out
        if captures:
            graph = graph_stream.end_capture()
        junk = scribble(makers)
        if captures:
            with current:  # the pools keep apart what each stream has freed
                size = plan.workspace_bytes // 2
                canary = (
                    torch.ones(size, dtype=torch.half, device="cuda") if first == "torch" else cupy.ones(size, "f2")
                )
            graph.launch(graph_stream)
        torch.cuda.synchronize()
        what = f"case {case}: {first} x, {of_weight} weight, {of_out} out, {is_current=}, {captures=}"
        assert_array_equal(on_host(torch, result), EXPECTED, what)
        assert not captures or (on_host(torch, canary) == 1).all(), what
        assert all(np.isnan(on_host(torch, each)).all() for each in junk), what
        del kept, junk


@pytest.mark.parametrize("way", ["torch stream", "handle"])
def test_a_dropped_out_is_not_handed_out_while_a_side_stream_will_write_it(torch, makers, way):
    x, weight = makers["torch"](X), makers["torch"](WEIGHT)
    side = torch.cuda.Stream() if way == "torch stream" else driver.call("cuStreamCreate", 1)
    for _ in range(3):  # the last two take the warm path
        out = torch.empty(M, N, device="cuda")
        torch.cuda.synchronize()
        delay(getattr(side, "cuda_stream", side), milliseconds=50)
        jitgemm.linear(x, weight, out=out, stream=side)
        del out
        later = [torch.full((M, N), 7.0, device="cuda") for _ in range(8)]
        torch.cuda.synchronize()
        assert (torch.stack(later) == 7).all()


def test_a_side_streams_result_is_not_reused_while_the_current_stream_will_read_it(torch, makers):
    side, x, weight = torch.cuda.Stream(), makers["torch"](X), makers["torch"](WEIGHT)
    zeros, copy = torch.zeros_like(x), torch.empty(M, N, device="cuda")
    for _ in range(2):
        result = jitgemm.linear(x, weight, out_dtype="fp32", stream=side)
        torch.cuda.synchronize()
        delay(0, milliseconds=50)
        copy.copy_(result)
        del result
        jitgemm.linear(zeros, weight, out_dtype="fp32", stream=side)
        assert_array_equal(copy.cpu(), EXPECTED)


def test_two_cupy_graphs_share_no_workspace_with_each_other_or_with_later_arrays(cupy):
    hosts = [arrays.integers(64, 1024, dtype="fp32", seed=seed) for seed in range(2)]
    b_host = arrays.integers(1024, 1024, dtype="fp32")
    b, stream, lanes = cupy.asarray(b_host), cupy.cuda.Stream(non_blocking=True), []
    assert jitgemm.plan(Problem(64, 1024, 1024, "fp32", layout_b="row")).workspace_bytes
    for host in hosts:
        a, out = cupy.asarray(host), cupy.empty((64, 1024), "f4")
        cupy.cuda.Device().synchronize()
        with stream:
            jitgemm.gemm(a, b, out=out)
            stream.begin_capture()
            jitgemm.gemm(a, b)  # whose result is dropped
            jitgemm.gemm(a, b, out=out)
            lanes.append((stream.end_capture(), cupy.cuda.Stream(non_blocking=True), a, out))
    with stream:
        later = [cupy.ones(1 << 16, "f4") for _ in range(128)]
    cupy.cuda.Device().synchronize()
    for _ in range(100):
        for graph, lane, _, _ in lanes:
            graph.launch(lane)
        cupy.cuda.Device().synchronize()
        for host, (*_, out) in zip(hosts, lanes, strict=True):
            assert_array_equal(out.get(), host @ b_host)
    assert all(bool((each == 1).all()) for each in later)


def test_what_was_held_is_released_with_no_further_call(torch, cupy, makers):
    def wait_until_freed(reference):
        deadline = time.monotonic() + 10
        while reference() is not None:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    x, out, side = makers["torch"](X), torch.empty(M, N, device="cuda"), cupy.cuda.Stream(non_blocking=True)
    for captures in (False, True):
        weight = makers["own"](WEIGHT)
        reference = weakref.ref(weight.owner)
        if captures:
            side.begin_capture()
        jitgemm.linear(x, weight, out=out, stream=side)
        del weight
        if captures:
            graph = side.end_capture()
            time.sleep(1.2)
            assert reference() is not None
            del graph
            gc.collect()
        wait_until_freed(reference)


def test_another_librarys_current_stream_is_ordered_on_both_sides(torch, cupy, makers):
    x, weight, out = makers["torch"](X), cupy.asarray(WEIGHT), cupy.zeros((M, N), "f4")
    jitgemm.linear(x, weight, out=out)
    out.fill(0), weight.fill(0), torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as other:
        fresh = cupy.asarray(WEIGHT)
        delay(other.ptr, milliseconds=20)
        weight[...] = fresh
        delay(side.cuda_stream, milliseconds=50)
        jitgemm.linear(x, weight, out=out)
        weight.fill(0)
        assert_array_equal(out.get(), EXPECTED)


@pytest.mark.parametrize("variable", ["CUDA_PYTHON_CUDA", "CUPY_CUDA"])
def test_a_per_thread_default_stream(cupy, variable):
    script = """
import cupy, numpy as np, torch, jitgemm
from jitgemm.gpu import driver
from tests.gpu.neighbours import delay
config = jitgemm.Config(kernel="mma", split_k=4)
ones = np.ones((64, 1024), "f2")
assert (jitgemm.linear(ones, ones, config=config) == 1024).all()

# A capture is spoilt by any work that strays to the legacy stream, and lacks the launch if that does.
x, out = cupy.asarray(ones), cupy.zeros((64, 64), "f2")
jitgemm.linear(x, x, config=config)
cupy.cuda.Device().synchronize()
own = driver.api().CUstream(0) if "CUDA_PYTHON" in %r else cupy.cuda.Stream.null
cupy.cuda.Stream.ptds.begin_capture()
jitgemm.linear(x, x, out=out, config=config, stream=own)
graph = cupy.cuda.Stream.ptds.end_capture()
assert not out.any()
graph.launch(cupy.cuda.Stream.ptds)
cupy.cuda.Device().synchronize()
assert (out == 1024).all()

# torch's default stream is the legacy one, whatever the others are set to.
tensor, side = torch.zeros(64, 1024, device="cuda", dtype=torch.half), torch.cuda.Stream()
array = jitgemm.Array(tensor.data_ptr(), tensor.shape, tensor.dtype, stream=0)
jitgemm.linear(array, array, stream=side)
delay(0, milliseconds=50)
tensor.fill_(1)
result = jitgemm.linear(array, array, stream=side)
torch.cuda.synchronize()
assert (torch.from_dlpack(result) == 1024).all()
"""
    settings = os.environ | {f"{variable}_PER_THREAD_DEFAULT_STREAM": "1"}
    subprocess.run([sys.executable, "-c", script % variable], env=settings, check=True)

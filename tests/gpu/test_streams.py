"""Order against other work: streams, graphs, threads and programmatic dependent launch."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

import jitgemm
from jitgemm import Config
from jitgemm.compiler.nvrtc import compile_source
from jitgemm.runtime import driver
from tests.conftest import forget
from tests.gpu.exact import integers

# Lets its successor start, waits 2 ms, and only then does its work.
SLOW_COPY = """
extern "C" __global__ void slow_copy(unsigned short* to, const unsigned short* from, long long count) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() - start < 4000000;) __nanosleep(1000);
  for (long long i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


@cache
def slow_copy_function():
    module = driver.call("cuModuleLoadData", compile_source(SLOW_COPY, "slow_copy", "sm_90a").cubin)
    return driver.call("cuModuleGetFunction", module, b"slow_copy")


def slow_copy(torch, to, source):
    values = (to.data_ptr(), source.data_ptr(), to.numel()), (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_longlong)
    stream = torch.cuda.current_stream().cuda_stream
    driver.call("cuLaunchKernel", slow_copy_function(), 1, 1, 1, 256, 1, 1, 0, stream, values, 0)


def result_after_a_slow_producer(torch, late, **options):
    """Whether the result is right when a kernel that triggers early is still to write the operand `late`."""
    arrays = {"x": integers(32, 256), "weight": integers(128, 256), "c": integers(32, 128), "bias": integers(128)}
    arrays["out"] = integers(32, 128)
    fresh = integers(*arrays[late].shape)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        jitgemm.linear(**arrays, **options)
        slow_copy(torch, arrays[late], fresh)
        jitgemm.linear(**arrays, **options)
        expected = arrays["x"].float() @ arrays["weight"].float().T + arrays["c"] + arrays["bias"]
        return torch.equal(arrays["out"], expected.bfloat16())


@pytest.mark.parametrize("config", [Config(split_k=1, cluster=(1, 1)), Config(split_k=2)], ids=["plain", "split"])
@pytest.mark.parametrize("late", ["x", "weight", "c", "bias", "out"])
def test_nothing_is_touched_before_the_previous_kernel_ends(torch, late, config):
    assert result_after_a_slow_producer(torch, late, config=config)
    if late != "weight":
        assert result_after_a_slow_producer(torch, late, config=config, constant_b=True)


def test_constant_b_really_reads_early_unless_overlap_is_off(torch, monkeypatch):
    # A broken promise shows, which proves that the test above can fail. Overlap is allowed, not guaranteed: on a GPU
    # that other processes share, the first kernel may end before the second is scheduled.
    assert not all(result_after_a_slow_producer(torch, "weight", constant_b=True) for _ in range(20))
    assert result_after_a_slow_producer(torch, "weight", constant_b=True, sm_count=100)
    monkeypatch.setenv("JITGEMM_PDL", "0")
    forget()
    assert result_after_a_slow_producer(torch, "weight", constant_b=True)
    forget()


def test_a_chain_of_layers_sees_each_result(torch):
    shuffle = torch.eye(1024, device="cuda", dtype=torch.bfloat16).roll(1, 0)
    start = integers(48, 1024)
    x, y = start.clone(), torch.empty_like(start)
    for _ in range(250):
        jitgemm.linear(x, shuffle, out=y, constant_b=True)
        jitgemm.linear(y, shuffle, out=x, constant_b=True)
    assert torch.equal(x, start.roll(500, 1))


@pytest.mark.parametrize("explicit", [False, True])
def test_the_launch_joins_the_callers_stream(torch, explicit):
    x, weight, fresh = integers(32, 256), integers(128, 256), integers(32, 256)
    jitgemm.linear(x, weight, out_dtype="fp32")
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        slow_copy(torch, x, fresh)
        if not explicit:
            result = jitgemm.linear(x, weight, out_dtype="fp32")
    if explicit:
        result = jitgemm.linear(x, weight, out_dtype="fp32", stream=side)
    side.synchronize()
    assert torch.equal(result, fresh.float() @ weight.float().T)


@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_replays_on_new_inputs(torch, cache_dir, warm):
    x, weight = integers(32, 256), integers(128, 256)
    if warm:
        jitgemm.linear(x, weight, out_dtype="fp32")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = jitgemm.linear(x, weight, out_dtype="fp32")
    jitgemm.linear(integers(32, 256), integers(128, 256), out_dtype="fp32")  # rewrites the launcher's parameters
    for _ in range(2):
        x.copy_(integers(32, 256))
        graph.replay()
        assert torch.equal(result, x.float() @ weight.float().T)


def test_threads_whose_first_cuda_call_this_is(torch):
    x, weight, out = integers(512, 32, 256), integers(128, 256), torch.empty(512, 32, 128, device="cuda")
    pairs = list(zip(x, out, strict=True))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda pair: jitgemm.linear(pair[0], weight, out=pair[1]), pairs))
    assert torch.equal(out, x.float() @ weight.float().T)

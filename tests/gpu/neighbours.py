"""Kernels that run before or beside a GEMM. Each ends by itself."""

import contextlib
import ctypes
import time
from functools import cache

from jitgemm.gpu import driver
from jitgemm.jit.nvrtc import compile_source

SOURCE = """
// Lets its successor start, waits 2 ms, and only then does its work.
extern "C" __global__ void slow_copy(unsigned short* to, const unsigned short* from, long long count) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() - start < 4000000;) __nanosleep(1000);
  for (long long i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

__device__ long long now() {
  long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

extern "C" __global__ void delay(long long nanoseconds) {
  for (const long long start = now(); now() - start < nanoseconds;) __nanosleep(20000);
}

// Until the host sets flags[0], or for 10 s. In pairs, since scattered SMs would leave no room for a cluster.
extern "C" __global__ void __cluster_dims__(2, 1, 1) hold(volatile long long* flags) {
  flags[1 + blockIdx.x] = 1;
  for (const long long start = now(); !flags[0] && now() - start < 10000000000;) __nanosleep(20000);
  flags[1 + blockIdx.x] = 2;
}
"""
WHOLE_SM = 227 * 1024  # of shared memory


@cache
def function(name):
    module = driver.call("cuModuleLoadData", compile_source(SOURCE, name, driver.device(0).target.arch).cubin)
    return driver.call("cuModuleGetFunction", module, name.encode())


def slow_copy(torch, to, source):
    values = (to.data_ptr(), source.data_ptr(), to.numel()), (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_longlong)
    stream = torch.cuda.current_stream().cuda_stream
    driver.call("cuLaunchKernel", function("slow_copy"), 1, 1, 1, 256, 1, 1, 0, stream, values, 0)


def delay(stream, milliseconds):
    values = (milliseconds * 10**6,), (ctypes.c_longlong,)
    driver.call("cuLaunchKernel", function("delay"), 1, 1, 1, 1, 1, 1, 0, stream or 1, values, 0)


@contextlib.contextmanager
def holding(torch, sms):
    """Keeps `sms` SMs busy throughout the block, and fails if the block waited for them."""
    hold, stream = function("hold"), torch.cuda.Stream(priority=-1)
    smem_limit = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.call("cuFuncSetAttribute", hold, smem_limit, WHOLE_SM)
    flags = torch.zeros(1 + sms, dtype=torch.int64).pin_memory()
    torch.cuda.synchronize()
    values = (flags.data_ptr(),), (ctypes.c_void_p,)
    driver.call("cuLaunchKernel", hold, sms, 1, 1, 1, 1, 1, WHOLE_SM, stream.cuda_stream, values, 0)
    try:
        while not flags[1:].all() and not stream.query():
            time.sleep(0.001)
        yield
        assert (flags[1:] == 1).all(), "the block waited for the kernel that held the SMs"
    finally:
        flags[0] = 1
        stream.synchronize()

"""Kernels that run before or beside a GEMM. Each ends by itself."""

import contextlib
import time

import jitgemm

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
extern "C" __global__ void hold(volatile long long* flags) {
  flags[1 + blockIdx.x] = 1;
  for (const long long start = now(); !flags[0] && now() - start < 10000000000;) __nanosleep(20000);
  flags[1 + blockIdx.x] = 2;
}
"""
WHOLE_SM = 227 * 1024  # of shared memory


SLOW_COPY, DELAY, HOLD = (jitgemm.Program(SOURCE, name) for name in ("slow_copy", "delay", "hold"))


def slow_copy(torch, to, source):
    SLOW_COPY.launch(to, source, to.numel(), grid=1, block=256)


def delay(stream, milliseconds):
    DELAY.launch(milliseconds * 10**6, grid=1, block=1, stream=stream)


@contextlib.contextmanager
def holding(torch, sms):
    """Keeps `sms` SMs busy throughout the block, and fails if the block waited for them."""
    stream = torch.cuda.Stream(priority=-1)
    flags = torch.zeros(1 + sms, dtype=torch.int64).pin_memory()
    torch.cuda.synchronize()
    HOLD.launch(flags.data_ptr(), grid=sms, block=1, cluster=2, shared_bytes=WHOLE_SM, stream=stream)
    try:
        while not flags[1:].all() and not stream.query():
            time.sleep(0.001)
        yield
        assert (flags[1:] == 1).all(), "the block waited for the kernel that held the SMs"
    finally:
        flags[0] = 1
        stream.synchronize()

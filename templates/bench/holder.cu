// Keeps SMs as a communication kernel does: each CTA asks for all of an SM's shared memory, and does next to nothing.
// It leaves when `flags[0]` is set, or sets `flags[1]` and leaves when its time is up.

__device__ long long now() {
  long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

#if __CUDA_ARCH__ >= 900
#define IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define IN_PAIRS
#endif

extern "C" __global__ void IN_PAIRS holder(volatile int* flags, long long nanoseconds) {
  if (threadIdx.x > 0) return;
  for (const long long start = now(); !flags[0]; __nanosleep(5000)) {
    if (now() - start > nanoseconds) {
      flags[1] = 1;
      return;
    }
  }
}

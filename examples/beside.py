"""A second kernel runs beside GEMMs that `sm_count` keeps off its SMs, as a communication kernel does in a server.

Both streams read the GPU's own clock, so the overlap is measured, not assumed. Needs CuPy. Run it as
`python examples/beside.py`.
"""

import statistics

import cupy
import numpy as np

import jitgemm

SIZE, CALLS, ROUNDS = 4096, 20, 5

SOURCE = r"""
__device__ long long now() {
  long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

extern "C" __global__ void stamp(long long* time) { *time = now(); }

// SMs are taken in pairs, since scattered ones would leave a GEMM's clusters without neighbours.
#if __CUDA_ARCH__ >= 900
#define IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define IN_PAIRS
#endif

extern "C" __global__ void IN_PAIRS neighbour(long long nanoseconds, long long* spans) {
  const long long start = now();
  while (now() - start < nanoseconds) __nanosleep(1000);
  if (threadIdx.x == 0) {
    spans[2 * blockIdx.x] = start;
    spans[2 * blockIdx.x + 1] = now();
  }
}
"""


def main():
    device = cupy.cuda.Device()
    sms, smem_bytes = (device.attributes[name] for name in ("MultiProcessorCount", "MaxSharedMemoryPerBlockOptin"))
    held = max(2, sms // 13 * 2)
    stamp, neighbour = (cupy.RawKernel(SOURCE, name) for name in ("stamp", "neighbour"))
    neighbour.max_dynamic_shared_size_bytes = smem_bytes  # all of it, so that each CTA has an SM to itself

    random = np.random.default_rng(0)
    host_x, host_weight = random.standard_normal((2, SIZE, SIZE), np.float32).astype(np.float16)
    expected = host_x[::256].astype(np.float32) @ host_weight.astype(np.float32).T
    x, weight, out = cupy.asarray(host_x), cupy.asarray(host_weight), cupy.empty((SIZE, SIZE), np.float16)
    began, ended, spans = (cupy.empty(shape, np.int64) for shape in (1, 1, (held, 2)))
    front, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)

    def once(sm_count, hold_ns):
        """The GEMMs' nanoseconds, and for how many of them every CTA of the neighbour was running."""
        out.fill(0)
        device.synchronize()
        if hold_ns:
            with side:
                neighbour((held,), (128,), (np.int64(hold_ns), spans), shared_mem=smem_bytes)
        with front:
            stamp((1,), (1,), (began,))
            for _ in range(CALLS):
                jitgemm.linear(x, weight, out=out, sm_count=sm_count)
            stamp((1,), (1,), (ended,))
        device.synchronize()
        if not np.allclose(out.get()[::256], expected, rtol=2e-3, atol=0.05):
            raise SystemExit("the result is wrong")
        start, end, (starts, ends) = began.item(), ended.item(), spans.get().T.tolist()
        return end - start, max(0, min(end, *ends) - max(start, *starts)) if hold_ns else 0

    def measure(label, sm_count, hold_ns):
        once(sm_count, hold_ns)  # compiles and loads, which would stall both streams
        runs = [once(sm_count, hold_ns) for _ in range(ROUNDS)]
        nanoseconds = statistics.median(total for total, _ in runs)
        overlap = statistics.median(shared / total for total, shared in runs)
        print(f"{label:<36}{nanoseconds / CALLS / 1000:>12.1f}{overlap:>10.0%}")
        return nanoseconds

    print(f"{SIZE}x{SIZE}x{SIZE} in fp16. The neighbour holds {held} of {sms} SMs. Overlap is the share of the GEMMs'")
    print(f"time during which all of it was running.\n\n{'':<36}{'us per GEMM':>12}{'Overlap':>10}")
    hold_ns = 4 * int(measure("Alone, every SM", None, 0))  # long enough to outlast even slowed GEMMs
    measure(f"Alone, sm_count={sms - held}", sms - held, 0)
    measure("Beside the neighbour, no cap", None, hold_ns)
    measure(f"Beside the neighbour, sm_count={sms - held}", sms - held, hold_ns)


if __name__ == "__main__":
    main()

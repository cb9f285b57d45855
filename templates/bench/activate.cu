// The activation that servers run after a gate and up projection, as one kernel, in bf16.
// Each thread takes 16 bytes of both. `vectors` counts those in a row of the result.

{% include "../common/basics.cuh" %}

using Value = float;
{% include "../common/arithmetic.cuh" %}

using Pairs = Vector<u32, 4>;

__device__ float gated(unsigned gate_bits, unsigned up_bits) {
  const float gate = __uint_as_float(gate_bits), up = __uint_as_float(up_bits);
  return {{ activation }};
}

extern "C" __global__ void activate(const Pairs* in, Pairs* out, long long vectors) {
  const long long row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= vectors) return;
  const Pairs gate = in[2 * row * vectors + column], up = in[(2 * row + 1) * vectors + column];
  Pairs result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result.at[i])
        : "f"(gated(gate.at[i] & 0xffff0000, up.at[i] & 0xffff0000)), "f"(gated(gate.at[i] << 16, up.at[i] << 16)));
  }
  out[row * vectors + column] = result;
}

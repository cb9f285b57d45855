// The activation that servers run after a gate and up projection, as one kernel, in bf16.
// Each thread takes 16 bytes of both. `vectors` counts those in a row of the result.

{% include "../common/basics.cuh" %}

using Value = float;
{% include "../common/activation.cuh.j2" %}

using Pairs = Vector<u32, 4>;

extern "C" __global__ void gate(const Pairs* in, Pairs* out, long long vectors) {
  const long long row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= vectors) return;
  const Pairs gate = in[2 * row * vectors + column], up = in[(2 * row + 1) * vectors + column];
  const auto gated = [&](int i) { return activate(widen_at<bf16>(gate.at, i), widen_at<bf16>(up.at, i)); };
  Pairs result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result.at[i])
        : "f"(gated(2 * i + 1)), "f"(gated(2 * i)));
  }
  out[row * vectors + column] = result;
}

// ---- Types and instructions that every kernel family uses. NVRTC has no headers, and none are needed.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__

struct bf16 { u16 bits; };
struct fp16 { u16 bits; };
using fp32 = float;

DEVICE float to_float(fp32 value) { return value; }
DEVICE float to_float(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float to_float(fp16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Rounds two values into one register, `first` at the lower address.
template <class T> DEVICE u32 pack(float first, float second);
template <> DEVICE u32 pack<bf16>(float first, float second) {
  u32 result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
  return result;
}
template <> DEVICE u32 pack<fp16>(float first, float second) {
  u32 result;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
  return result;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the result is uniform, which keeps what follows from it in uniform registers.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

DEVICE void prefetch_line(const void* pointer) { asm volatile("prefetch.global.L1 [%0];" :: "l"(pointer)); }

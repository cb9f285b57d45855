// ---- Types and instructions that every kernel family uses. NVRTC has no headers, and none are needed.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__

struct bf16 { u16 bits; };
struct fp16 { u16 bits; };
struct e4m3 { unsigned char bits; };
struct e5m2 { unsigned char bits; };
using fp32 = float;
using fp64 = double;
using int8 = signed char;
using int32 = int;

// COUNT neighbours, moved as widely as their size allows.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector { T at[COUNT]; };

// From a stored element to a number that arithmetic works on, and back.
template <class T> DEVICE T widen(T value) { return value; }
DEVICE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float widen(fp16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

template <class T> DEVICE void narrow(T& result, T value) { result = value; }
DEVICE void narrow(fp16& result, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value)); }
DEVICE void narrow(bf16& result, float value) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  const u32 bits = __float_as_uint(value);
  result.bits = value != value ? 0x7fff : bits + 0x7fff + (bits >> 16 & 1) >> 16;  // to nearest, ties to even
#endif
}

// The i-th element of type T among some words.
template <class T> DEVICE float widen_at(const u32* words, int i) {
  if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
  else return widen(T{u16(words[i / 2] >> i % 2 * 16)});
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the result is uniform, which keeps what follows from it in uniform registers.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

DEVICE void prefetch_line(const void* pointer) { asm volatile("prefetch.global.L1 [%0];" :: "l"(pointer)); }

// Programmatic dependent launch. Before Hopper, kernels do not overlap.
#if __CUDA_ARCH__ >= 900
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}
#endif

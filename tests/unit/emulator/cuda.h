// What NVRTC gives a kernel without headers.
#include <initializer_list>

#define __CUDA_ARCH__ 1000
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim, blockDim;
struct alignas(16) uint4 { unsigned x, y, z, w; };

struct Instruction;
const Instruction* look_up(const char* opcode);
void execute(const Instruction*, std::initializer_list<unsigned long long> operands);
unsigned long long special_register(const char* name);
void run_thread(const void* parameters);

template <class T> unsigned long long bits(T value) {
  unsigned long long result = 0;
  __builtin_memcpy(&result, &value, sizeof value);
  return result;
}

unsigned char* dynamic_shared_memory();
unsigned long __cvta_generic_to_shared(const void* pointer);
void* __cvta_shared_to_generic(unsigned address);

void __syncthreads();
inline bool __syncthreads_or(bool vote) {
  static bool by_cta[2];
  bool& any = by_cta[blockIdx.x % 2];
  any |= vote, __syncthreads();
  const bool result = any;
  __syncthreads(), any = false, __syncthreads();
  return result;
}
const unsigned* values_of_the_warp(unsigned mine);
inline void __syncwarp() { values_of_the_warp(0); }
template <class T> T __shfl_sync(unsigned, T value, int lane) { return values_of_the_warp(value)[lane & 31]; }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return values_of_the_warp(value)[lane < distance ? lane : lane - distance];
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* votes = values_of_the_warp(vote);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= votes[lane] << lane;
  return result;
}

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline float __uint_as_float(unsigned value) { return __builtin_bit_cast(float, value); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return __builtin_sqrtf(x); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
extern "C" {
float erff(float) noexcept, expf(float) noexcept, logf(float) noexcept, tanhf(float) noexcept;
float fabsf(float) noexcept, fminf(float, float) noexcept, fmaxf(float, float) noexcept, copysignf(float, float) noexcept;
}

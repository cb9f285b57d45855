// The primitives of spec/expression.py. The .rn forms are never fused, so a value's bits do not depend on its tile.
DEVICE float product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double product(double a, double b) { return __dmul_rn(a, b); }
DEVICE int product(int a, int b) { return u32(a) * b; }  // wraps
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }
DEVICE int multiply_add(int a, int b, int c) { return u32(a) * b + c; }
DEVICE Value rectify(Value x) { return x < 0 ? 0 : x; }  // unlike fmax, keeps NaN
DEVICE Value is_positive(Value x) { return x > 0; }
DEVICE float one_plus_erf(float x) { return 1.f + erff(x); }
DEVICE double one_plus_erf(double x) { return erfc(-x); }
DEVICE double logistic2(double x) { return 1 / (1 + exp2(x)); }
DEVICE float logistic2(float x) {  // tanh.approx would be one instruction, but is good to only 11 bits
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.f + power));
  return result;
}

// The .rn forms are never fused or split, so a value's bits do not depend on its tile.
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }
DEVICE int multiply_add(int a, int b, int c) { return u32(a) * b + c; }  // wraps

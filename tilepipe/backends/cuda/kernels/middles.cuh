// The mean of a median's two middles. CuPy's own arithmetic would flush denormals to zero.
#pragma once
#include "job.cuh"

__device__ inline double to_double(Key bits) {
  if (sizeof(Bits) == 8) return __longlong_as_double(bits);
  if (sizeof(Bits) == 4) return __uint_as_float(bits);
  double value;
  asm("cvt.f64.f16 %0, %1;" : "=d"(value) : "h"(u16(bits)));
  return value;
}

__device__ inline Key from_double(double value) {
  if (sizeof(Bits) == 8) return Key(__double_as_longlong(value));
  if (sizeof(Bits) == 4) return __float_as_uint(float(value));
  u16 bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

__device__ inline Key mean_of(Key lower, Key upper) {
  if (NEGATIVE_FLIP != 0) {
    const double a = to_double(lower), b = to_double(upper);
    return from_double(isinf(a + b) ? a / 2 + b / 2 : (a + b) / 2);
  }
  // The floor of the mean without overflow; then halves go to the even side.
  const Key a = key_of(lower), b = key_of(upper), floor = (a & b) + ((a ^ b) >> 1);
  return bits_of(floor + ((a ^ b) & floor & 1));
}

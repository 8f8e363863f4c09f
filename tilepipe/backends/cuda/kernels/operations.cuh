// The operations of operations.py that C++ lacks, or defines otherwise.
#pragma once

#include "edges.cuh"

// From the low bytes.
template <class T, class From>
__device__ inline T from_bits(From bits) {
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

// Integers wrap around, which C++ promises only for unsigned ones that are not promoted.
template <class T> struct Arithmetic { using Type = u32; };
template <> struct Arithmetic<i64> { using Type = u64; };
template <> struct Arithmetic<u64> { using Type = u64; };
template <> struct Arithmetic<float> { using Type = float; };
template <> struct Arithmetic<double> { using Type = double; };

template <class T>
__device__ inline auto wrapping(T value) { return typename Arithmetic<T>::Type(value); }

// Markstein's correction gives the rounded quotient in a fraction of a division's time. Zeros and infinities need none.
__device__ inline double over_count(double total, double count) {
  const double guess = total * (1 / count), rest = fma(-guess, count, total);
  return fabs(rest) > 0 ? fma(rest, 1 / count, guess) : guess;
}

// These pass NaN on.
template <class T> __device__ inline T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ inline T maximum(T a, T b) { return a > b || a != a ? a : b; }

#if __CUDA_ARCH__ >= 800
__device__ inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

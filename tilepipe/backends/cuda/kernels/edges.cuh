// What lies beyond the edge of an image: see edges.py.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum Mode { REFLECT, MIRROR, NEAREST, WRAP, CONSTANT, INTERIOR };

__device__ __noinline__ i64 index_beyond_edge(i64 position, i64 length, int mode) {
  if (mode >= CONSTANT) return -1;
  if (mode == NEAREST || length == 1) return position < 0 ? 0 : length - 1;
  const i64 period = mode == WRAP ? length : mode == REFLECT ? 2 * length : 2 * length - 2;
  position %= period;
  if (position < 0) position += period;
  return position < length ? position : period - position - (mode == REFLECT);
}

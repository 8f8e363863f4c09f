// Words whose bits stand for 32 pixels or 32 windows.
#pragma once
#include "job.cuh"

// `first` where `mask` is set and `second` elsewhere. From C++ the compiler makes three instructions of it.
__device__ inline u32 blend(u32 mask, u32 first, u32 second) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(first), "r"(second));
  return result;
}

// Bit j of lane i becomes bit i of lane j.
__device__ inline u32 transpose(u32 word) {
  const u32 lane = threadIdx.x % 32;
  word = __byte_perm(word, __shfl_xor_sync(ALL_LANES, word, 16), lane & 16 ? 0x3276 : 0x5410);
  word = __byte_perm(word, __shfl_xor_sync(ALL_LANES, word, 8), lane & 8 ? 0x3715 : 0x6240);
#pragma unroll
  for (int level = 2; level >= 0; --level) {
    const int distance = 1 << level;
    const u32 lower = distance == 4 ? 0x0f0f0f0f : distance == 2 ? 0x33333333 : 0x55555555;
    const u32 kept = lane & distance ? ~lower : lower;
    const u32 other = __shfl_xor_sync(ALL_LANES, word, distance);
    word = blend(kept, word, __funnelshift_l(other, other, lane & distance ? 32 - distance : distance));
  }
  return word;
}

// The place of the set bit that has `skip` others below it.
__device__ inline int find_bit(u32 word, int skip) {
  int place = 0;
#pragma unroll
  for (int level = 4; level >= 0; --level) {
    const int half = 1 << level, count = __popc(word & (1u << half) - 1);
    if (count <= skip) skip -= count, place += half, word >>= half;
  }
  return place;
}

// How the encoders split chunks into blocks, a team for each, and move their bytes.
#pragma once
#include "team.cuh"

namespace encode {

// Where a block lies among the chunks.
struct Place {
  i64 chunk;
  u32 start, size;

  DEVICE Place(i64 number, i64 chunk_bytes, i64 block_bytes) {
    const i64 blocks = (chunk_bytes + block_bytes - 1) / block_bytes;
    chunk = number / blocks;
    start = u32(number % blocks * block_bytes), size = u32(least(block_bytes, chunk_bytes - start));
  }
};

DEVICE void put_bytes(u8* target, u32 value, int count) {
  for (int at = 0; at < count; ++at) target[at] = u8(value >> 8 * at);
}

DEVICE void copy_bytes(u32 lane, const u8* source, u8* target, u32 size) {
  for (u32 first = lane; first < size; first += 8 * TEAM) {
    u8 bytes[8];  // all asked for before any is awaited
#pragma unroll
    for (u32 turn = 0; turn < 8; ++turn) bytes[turn] = source[least(first + turn * TEAM, size - 1)];
#pragma unroll
    for (u32 turn = 0; turn < 8; ++turn) {
      if (first + turn * TEAM < size) target[first + turn * TEAM] = bytes[turn];
    }
  }
}

}  // namespace encode

// Left to itself, the compiler takes so many registers that only half the teams fit that shared memory allows.
#ifdef __CUDACC_RTC__
#define KERNEL_FOR_FOUR_TEAMS extern "C" __global__ __launch_bounds__(TEAM, 4) void
#else
#define KERNEL_FOR_FOUR_TEAMS KERNEL
#endif

// Copies each chunk to a multiple of 32 bytes, with Blosc's shuffle into `planes`. Odd bytes at the end stay there.
KERNEL shuffle(const u8* chunks, i64 blocks, i64 chunk_bytes, i64 block_bytes, i64 planes, u8* shuffled, i64 stride) {
  const u32 size = u32(chunk_bytes), step = u32(planes), values = size / step, whole = values * step;
  EACH_TEAM(number, blocks) {
    const encode::Place place(number, chunk_bytes, block_bytes);
    const u8* source = chunks + place.chunk * chunk_bytes;
    EACH_LANE(lane) {
      for (u32 at = place.start + 4 * lane; at < place.start + place.size; at += 4 * TEAM) {
        u32 plane = at / greatest(values, 1u), value = at - plane * values, word = 0;
#pragma unroll
        for (u32 byte = 0; byte < 4; ++byte) {
          if (at + byte < size) word |= u32(source[at + byte < whole ? value * step + plane : at + byte]) << 8 * byte;
          if (++value == values) value = 0, ++plane;
        }
        *(u32*)(shuffled + place.chunk * stride + at) = word;
      }
    }
  }
}

// A part of a stream of bits, brought into shared memory by all lanes together.
#pragma once
#include "team.cuh"

// A decoder that counts bits in 32-bit integers declines anything longer.
constexpr u32 MOST_STREAM_BYTES = 1 << 28;

template <u32 WORDS, bool IS_BIG_ENDIAN>
struct StreamWindow {
  u32 words[WORDS];

  // Past the stream's end, the bits mean nothing.
  DEVICE void fill(const u8* source, u32 source_bytes, u32 first_word) {
    constexpr u32 EACH = (WORDS + TEAM - 1) / TEAM;
    EACH_LANE(lane) {
      u32 loaded[EACH];  // all first, to wait for memory only once
#pragma unroll
      for (u32 step = 0; step < EACH; ++step) {
        const u32 at = first_word + step * TEAM + lane;
        loaded[step] = 4 * at < source_bytes ? ((const u32*)source)[at] : 0;
      }
#pragma unroll
      for (u32 step = 0; step < EACH; ++step) {
        const u32 word = loaded[step], swapped = word << 24 | (word & 0xFF00) << 8 | (word >> 8 & 0xFF00) | word >> 24;
        if (step * TEAM + lane < WORDS) words[step * TEAM + lane] = IS_BIG_ENDIAN ? swapped : word;
      }
    }
  }

  // The 32 bits from `bit` on. It reads the word of that bit and the next.
  DEVICE u32 peek(u32 bit) const {
    const u64 one = words[bit / 32], next = words[bit / 32 + 1];
    return u32(IS_BIG_ENDIAN ? (one << 32 | next) << bit % 32 >> 32 : (next << 32 | one) >> bit % 32);
  }
};

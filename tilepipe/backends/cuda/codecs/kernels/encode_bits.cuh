// Arithmetic on bits, and what lets the lanes of a team write one stream of them together.
#pragma once
#include "team.cuh"

namespace encode {

struct alignas(16) Sixteen {
  u32 words[4];
};

DEVICE u32 highest_bit(u32 value) { return 31 - leading_zeros(value); }
DEVICE u32 low_bits(u32 value, u32 count) { return value & ((1u << count) - 1); }
DEVICE u32 funnel(u32 low, u32 high, u32 shift) { return u32((u64(high) << 32 | low) >> (shift & 31)); }

// Estimates count in parts of a bit, and in integers, so that every machine makes the same choices.
constexpr u32 BIT = 256;
DEVICE u32 logarithm(u32 value) {
  const u32 whole = highest_bit(value), part = value << (31 - whole) >> 23 & 255;
  return whole * BIT + part + (part * (256 - part) * 88 >> 16);
}
DEVICE u32 information(u32 count, u32 total) { return count ? count * (logarithm(total) - logarithm(count)) : 0; }

// As `exclusive_sum`, for a team of several warps. `sums` is shared, with a place for each warp.
DEVICE u32 team_sum(PerLane<u32>& values, u32* sums) {
  u32 total = 0;
#ifdef __CUDACC_RTC__
  const u32 warp = threadIdx.x / 32, place = threadIdx.x % 32;
  u32 sum = values.value;
  for (u32 step = 1; step < 32; step *= 2) {
    const u32 other = __shfl_up_sync(~0u, sum, step);
    sum += place >= step ? other : 0;
  }
  barrier();
  if (place == 31) sums[warp] = sum;
  barrier();
  for (u32 other = 0; other < TEAM / 32; ++other) {
    total += sums[other];
    sum += other < warp ? sums[other] : 0;
  }
  values.value = sum - values.value;
#else
  for (int lane = 0; lane < TEAM; ++lane) total += exchanged(&values[lane], total);
#endif
  return total;
}

// Writes from any bit onward into zeroed words. Other lanes may be writing into its first word and its last.
struct BitWriter {
  u32* word;
  u64 held = 0;
  u32 count;
  bool is_first = true;

  DEVICE BitWriter(u32* words, u32 bit) : word(words + bit / 32), count(bit % 32) {}

  DEVICE void put(u32 value, u32 bits) {
    held |= u64(value) << count;
    count += bits;
    if (count < 32) return;
    if (is_first) {
      atomic_or(word, u32(held));
    } else {
      *word = u32(held);
    }
    ++word, held >>= 32, count -= 32, is_first = false;
  }

  DEVICE void finish() {
    if (held) atomic_or(word, u32(held));
  }
};

DEVICE void put_at(u32* words, u32 bit, u32 value, u32 bits) {
  BitWriter writer(words, bit);
  writer.put(value, bits);
  writer.finish();
}

// A few bytes that one lane prepares, and the team later copies into place.
template <int ROOM>
struct Note {
  u32 size;
  u8 bytes[ROOM];

  DEVICE void copy(int lane, u32* words, u32 start) const {
    for (u32 at = lane; at < size; at += TEAM) put_at(words, 8 * (start + at), bytes[at], 8);
  }
};

struct NoteWriter {
  u8* bytes;
  u32 size = 0, held = 0, count = 0;

  DEVICE explicit NoteWriter(u8* bytes) : bytes(bytes) {}

  DEVICE void put(u32 value, u32 bits) {
    held |= value << count;
    for (count += bits; count >= 8; count -= 8, held >>= 8) bytes[size++] = u8(held);
  }

  // Fills the last byte up, and gives the size so far.
  DEVICE u32 finish() {
    put(0, -count & 7);
    return size;
  }
};

}  // namespace encode

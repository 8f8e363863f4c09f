// Zstandard's bit streams, which are read from their last bit to their first (RFC 8878, 4.1).
#pragma once
#include "byte_runs.cuh"

namespace zstd {

// The 32 bits from bit `shift` modulo 32.
DEVICE u32 funnel(u32 low, u32 high, u32 shift) {
#ifdef __CUDACC_RTC__
  return __funnelshift_r(low, high, shift);
#else
  return u32((u64(high) << 32 | low) >> (shift & 31));
#endif
}

DEVICE u32 low_bits(u32 value, u32 count) { return value & ~(~0u << count); }
DEVICE u32 highest_bit(u32 value) { return 31 - leading_zeros(value); }
DEVICE u32 bits_from(const u32* words, u32 bit) { return funnel(words[bit / 32], words[bit / 32 + 1], bit); }

// Bytes that are yet to be parsed.
struct Input {
  const u8* bytes;
  u32 size;

  // The caller has checked that there are so many.
  DEVICE Input take(u32 count) {
    bytes += count, size -= count;
    return {bytes - count, count};
  }
  // Up to 17 bits, with zeros beyond the end.
  DEVICE u32 bits(u32 first, u32 count) const {
    const u32 at = least(first / 8, size);
    return low_bits(byte_runs::little_endian(bytes + at, least(size - at, 3u)) >> first % 8, count);
  }
  // The bits below the mark that ends a stream, or -1 if it has none.
  DEVICE i32 marked_bits() const {
    return size && bytes[size - 1] ? i32(8 * size - 8 + highest_bit(bytes[size - 1])) : -1;
  }
};

// A stream is decoded from a window of its words in shared memory, which is so large that a whole batch needs no check
// of bounds. One that runs dry reads rubbish, and is refused after the batch.
struct BitStream {
  const u32* words;
  i32 first_bit, next_bit;  // those from the first up to the next are unread

  DEVICE static BitStream of(Input input) {
    const i32 skew = i32(u64(input.bytes) % 4);
    return {(const u32*)(input.bytes - skew), 8 * skew, 8 * skew + input.marked_bits()};
  }
  DEVICE bool is_overdrawn() const { return next_bit < first_bit; }
  DEVICE bool is_finished() const { return next_bit == first_bit; }

  // The bit at which a window of WORDS begins, if the next bit is in its last word but one.
  template <int WORDS>
  DEVICE i32 window_start() const {
    return (next_bit / 32 + 2 - WORDS) * 32;
  }
};

// A lane's share of those windows. No stream is overdrawn, so the next bit of each lies in one of its bytes.
template <int WORDS, int STREAMS, int ROOM>
DEVICE void stage(const BitStream (&streams)[STREAMS], u32 (&windows)[STREAMS][ROOM], int lane) {
  constexpr int SHARE = WORDS / TEAM;
  static_assert(WORDS % TEAM == 0 && WORDS <= ROOM, "lanes have equal shares");
  u32 words[STREAMS * SHARE];
  UNROLLED for (int step = 0; step < STREAMS * SHARE; ++step) {
    const BitStream& stream = streams[step / SHARE];
    const i32 at = stream.window_start<WORDS>() / 32 + step % SHARE * TEAM + lane;
    words[step] = stream.words[greatest(0, least(at, stream.next_bit / 32))];
  }
  UNROLLED for (int step = 0; step < STREAMS * SHARE; ++step) {
    windows[step / SHARE][step % SHARE * TEAM + lane] = words[step];
  }
}

}  // namespace zstd

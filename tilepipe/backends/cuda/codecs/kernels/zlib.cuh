// Deflate in zlib's wrapper (RFC 1950), without a preset dictionary.
#pragma once
#include "deflate.cuh"

namespace zlib {

using deflate::Shared;

// Its second sum counts each byte as often as there are bytes from it to the end, so the lanes need no order.
DEVICE u32 adler_32(const u8* data, u32 bytes) {
  constexpr u32 MODULUS = 65521;
  const u32 whole = bytes / 16;
  PerLane<u32> firsts, seconds;
  EACH_LANE(lane) {
    u64 first = 0, second = 0;
#pragma unroll 4
    for (u32 at = lane; at < whole; at += TEAM) {
      const deflate::Sixteen piece = ((const deflate::Sixteen*)data)[at];
      u32 sum = 0, sum_of_sums = 0;
#pragma unroll
      for (u32 byte = 0; byte < 16; ++byte) sum_of_sums += sum += piece.words[byte / 4] >> byte % 4 * 8 & 0xFF;
      first += sum, second += u64(sum) * (bytes - 16 * at - 16) + sum_of_sums;
    }
    if (const u32 at = 16 * whole + lane; at < bytes) first += data[at], second += data[at] * (bytes - at);
    firsts[lane] = first % MODULUS, seconds[lane] = second % MODULUS;
  }
  const u32 first = 1 + exclusive_sum(firsts), second = bytes + exclusive_sum(seconds);
  return second % MODULUS << 16 | first % MODULUS;
}

DEVICE u32 big_endian(const u8* at) { return u32(at[0]) << 24 | at[1] << 16 | at[2] << 8 | at[3]; }

DEVICE bool decode(const u8* source, u32 source_bytes, u8* target, u32 target_bytes, u8*, Shared& shared) {
  constexpr u32 HAS_DICTIONARY = 0x20;
  if (source_bytes < 2 + 4) return false;
  const u32 method = source[0] & 15, window = source[0] >> 4, flags = source[1], end = source_bytes - 4;
  if (method != 8 || window > 7 || (flags & HAS_DICTIONARY) || (source[0] << 8 | flags) % 31) return false;
  return deflate::inflate(source, 2, end, target, target_bytes, 256 << window, shared) &&
         adler_32(target, target_bytes) == big_endian(source + end);
}

}  // namespace zlib

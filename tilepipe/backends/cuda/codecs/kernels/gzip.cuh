// One member of gzip (RFC 1952). Its header may have a name, but no other optional field.
#pragma once
#include "deflate.cuh"

namespace gzip {

union Shared {
  deflate::Shared blocks;
  u32 remainders[256];
};

// Polynomials modulo that of CRC-32, with the constant term in the highest bit.
constexpr u32 ONE = 1u << 31;
DEVICE u32 times_x(u32 value) { return value >> 1 ^ (value & 1 ? 0xEDB88320 : 0); }

DEVICE u32 product(u32 one, u32 other) {
  u32 sum = 0;
  for (; one; one <<= 1, other = times_x(other)) sum ^= one & ONE ? other : 0;
  return sum;
}

DEVICE u32 after_zeros(u32 remainder, u32 bytes) {
  for (u32 power = ONE >> 8; bytes; bytes /= 2, power = product(power, power)) {
    if (bytes % 2) remainder = product(remainder, power);
  }
  return remainder;
}

// A CRC is linear: each lane takes that of one part with zeros for the rest, and they are added up.
DEVICE u32 crc_32(const u8* data, u32 bytes, u32* remainders) {
  EACH_LANE(lane) {
    for (u32 byte = lane; byte < 256; byte += TEAM) {
      u32 remainder = byte;
      for (u32 bit = 0; bit < 8; ++bit) remainder = times_x(remainder);
      remainders[byte] = remainder;
    }
  }
  const u32 each = (bytes + 16 * TEAM - 1) / (16 * TEAM) * 16;
  PerLane<u32> parts;
  EACH_LANE(lane) {
    u32 at = least(lane * each, bytes), remainder = lane ? 0 : ~0u;
    const u32 end = least(at + each, bytes);
    for (; at + 16 <= end; at += 16) {
      const deflate::Sixteen piece = *(const deflate::Sixteen*)(data + at);
#pragma unroll
      for (u32 byte = 0; byte < 16; ++byte) {
        if (byte % 4 == 0) remainder ^= piece.words[byte / 4];
        remainder = remainder >> 8 ^ remainders[remainder & 0xFF];
      }
    }
    for (; at < end; ++at) remainder = remainder >> 8 ^ remainders[(remainder ^ data[at]) & 0xFF];
    parts[lane] = after_zeros(remainder, bytes - end);
  }
  u32 sum = 0;
  for (int lane = 0; lane < TEAM; ++lane) sum ^= from_lane(parts, lane);
  return ~sum;
}

DEVICE u32 little_endian(const u8* at) { return at[0] | at[1] << 8 | at[2] << 16 | u32(at[3]) << 24; }

DEVICE bool decode(const u8* source, u32 source_bytes, u8* target, u32 target_bytes, u8*, Shared& shared) {
  constexpr u32 IS_TEXT = 1, HAS_NAME = 8, LONGEST_HEADER = 1024;
  if (source_bytes < 10 + 8 || source[0] != 0x1F || source[1] != 0x8B || source[2] != 8) return false;
  const u32 flags = source[3], end = source_bytes - 8;
  if ((flags & ~(IS_TEXT | HAS_NAME)) || little_endian(source + end + 4) != target_bytes) return false;
  u32 begin = 10;
  if (flags & HAS_NAME) {
    do {
      if (begin >= least(end, LONGEST_HEADER)) return false;
    } while (source[begin++]);
  }
  return deflate::inflate(source, begin, end, target, target_bytes, 1 << 15, shared.blocks) &&
         crc_32(target, target_bytes, shared.remainders) == little_endian(source + end);
}

}  // namespace gzip

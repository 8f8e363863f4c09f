// Collet's XXH64 with a seed of 0, from its specification.
#pragma once
#include "byte_runs.cuh"

namespace xxh64 {

constexpr u64 PRIME_1 = 0x9E3779B185EBCA87, PRIME_2 = 0xC2B2AE3D27D4EB4F, PRIME_3 = 0x165667B19E3779F9;
constexpr u64 PRIME_4 = 0x85EBCA77C2B2AE63, PRIME_5 = 0x27D4EB2F165667C5;
constexpr u32 STAGED_WORDS = 4 * TEAM;

struct Shared {
  u64 products[STAGED_WORDS], sums[4];
};

DEVICE u64 rotated(u64 value, int bits) { return value << bits | value >> (64 - bits); }
DEVICE u64 mixed(u64 sum) { return rotated(sum, 31) * PRIME_1; }

// All lanes load and multiply, and four keep the sums.
DEVICE u64 hash_of_stripes(const u8* bytes, u32 words, Shared& shared) {
  ONE_LANE shared.sums[0] = PRIME_1 + PRIME_2, shared.sums[1] = PRIME_2, shared.sums[2] = 0, shared.sums[3] = 0 - PRIME_1;
  for (u32 done = 0; done < words; done += STAGED_WORDS) {
    EACH_LANE(lane) {
      UNROLLED for (u32 step = 0; step < STAGED_WORDS; step += TEAM) {
        const u8* word = bytes + 8 * least(done + step + lane, words - 1);
        shared.products[step + lane] = byte_runs::little_endian<u64>(word) * PRIME_2;
      }
    }
    EACH_LANE(lane) {
      if (lane < 4) {
        u64 sum = shared.sums[lane];
        for (u32 at = lane; at < least(words - done, STAGED_WORDS); at += 4) sum = mixed(sum + shared.products[at]);
        shared.sums[lane] = sum;
      }
    }
  }
  const u64* sums = shared.sums;
  u64 hash = rotated(sums[0], 1) + rotated(sums[1], 7) + rotated(sums[2], 12) + rotated(sums[3], 18);
  for (int each = 0; each < 4; ++each) hash = (hash ^ mixed(sums[each] * PRIME_2)) * PRIME_1 + PRIME_4;
  return hash;
}

DEVICE u64 hash_of(const u8* bytes, u32 count, Shared& shared) {
  u32 at = count / 32 * 32;
  u64 hash = (at ? hash_of_stripes(bytes, at / 8, shared) : PRIME_5) + count;
  NOT_UNROLLED for (; at + 8 <= count; at += 8) {
    hash = rotated(hash ^ mixed(byte_runs::little_endian<u64>(bytes + at) * PRIME_2), 27) * PRIME_1 + PRIME_4;
  }
  if (at + 4 <= count) {
    hash = rotated(hash ^ byte_runs::little_endian(bytes + at) * PRIME_1, 23) * PRIME_2 + PRIME_3;
    at += 4;
  }
  NOT_UNROLLED for (; at < count; ++at) hash = rotated(hash ^ bytes[at] * PRIME_5, 11) * PRIME_1;
  hash = (hash ^ hash >> 33) * PRIME_2;
  hash = (hash ^ hash >> 29) * PRIME_3;
  return hash ^ hash >> 32;
}

}  // namespace xxh64

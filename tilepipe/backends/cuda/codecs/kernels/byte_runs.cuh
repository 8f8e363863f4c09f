// Reads and writes runs of bytes at any alignment.
#pragma once
#include "team.cuh"

#ifdef __CUDACC_RTC__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("unroll 1")
#else
#define UNROLLED
#define NOT_UNROLLED
#endif

namespace byte_runs {

// So that no position overflows, in bytes or with a step added.
constexpr u32 MOST_BYTES = 1u << 30;

template <class T = u32>
DEVICE T little_endian(const u8* source, u32 bytes = sizeof(T)) {
  T value = 0;
  UNROLLED for (u32 at = 0; at < sizeof(T); ++at) value |= at < bytes ? T(source[at]) << 8 * at : 0;
  return value;
}

// Sets each byte of `target` to `byte_at` its position, which must not read those bytes. A lane has DEPTH loads under
// way before its first store, since the wait for memory is most of the cost.
template <int DEPTH = 16, class ByteAt>
DEVICE void generate(u8* target, u32 count, ByteAt byte_at) {
  EACH_LANE(lane) {
    NOT_UNROLLED for (u32 first = lane; first < count; first += DEPTH * TEAM) {
      u32 bytes[DEPTH];
      UNROLLED for (int step = 0; step < DEPTH; ++step) bytes[step] = byte_at(least(first + step * TEAM, count - 1));
      UNROLLED for (int step = 0; step < DEPTH; ++step) {
        if (first + step * TEAM < count) (target + first)[step * TEAM] = u8(bytes[step]);
      }
    }
  }
}

DEVICE void copy(u8* target, const u8* source, u32 count) {
  generate(target, count, [=](u32 at) { return source[at]; });
}

DEVICE void fill(u8* target, u8 value, u32 count) {
  generate<4>(target, count, [=](u32) { return value; });
}

}  // namespace byte_runs

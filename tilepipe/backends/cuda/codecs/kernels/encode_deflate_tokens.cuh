// A deflate block's literals and matches as symbols (RFC 1951, 3.2.5).
#pragma once
#include "encode_matches.cuh"

namespace encode {

constexpr u32 SHORTEST_MATCH = 3, LONGEST_MATCH = 258, WINDOW = 32768;

struct Symbol {
  u32 number, extra, extra_bits;
};

DEVICE Symbol length_symbol(u32 length) {
  const u32 past = length - SHORTEST_MATCH, bits = highest_bit(past | 4) - 2;
  if (length == LONGEST_MATCH) return {285, 0, 0};
  return {257 + 4 * bits + (past >> bits), low_bits(past, bits), bits};
}

DEVICE Symbol distance_symbol(u32 distance) {
  const u32 past = distance - 1, bits = highest_bit(past | 2) - 1;
  return {2 * bits + (past >> bits), low_bits(past, bits), bits};
}

// Each lane has the stretch up to its handover. A match has its distance and its length in its first two bytes' cells.
struct Tokens {
  u32 handovers[TEAM];
  u32 match_starts[MOST_WORDS];  // a bit for each byte

  DEVICE u32 stretch_start(u32 lane) const { return lane ? handovers[lane - 1] : 0; }

  DEVICE void add_match(u16* cells, u32 start, u32 length, u32 distance) {
    cells[start] = u16(distance), cells[start + 1] = u16(length);
    atomic_or(&match_starts[start / 32], 1u << start % 32);
  }

  // A stretch has about a segment of literals at most, and a whole block makes no more of the longest matches.
  template <class Literal, class Copy>
  DEVICE void visit(u32 lane, const Block& block, const u16* cells, Literal literal, Copy copy) const {
    u32 loaded = ~0u, left = 0, distance = 0;
    u64 bytes = 0;
    for (u32 at = stretch_start(lane), limit = handovers[lane]; at < limit;) {
      if (!left && match_starts[at / 32] >> at % 32 & 1) distance = cells[at], left = cells[at + 1];
      if (left) {
        const u32 length = left <= LONGEST_MATCH ? left : least(left - SHORTEST_MATCH, LONGEST_MATCH);
        copy(length_symbol(length), distance_symbol(distance));
        at += length, left -= length;
      } else {
        if (at / 8 != loaded) bytes = ((const u64*)block.bytes)[loaded = at / 8];
        literal(u32(bytes >> at % 8 * 8) & 255);
        ++at;
      }
    }
  }
};

}  // namespace encode

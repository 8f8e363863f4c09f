// Chooses a deflate block's matches, among the matcher's and the recurrences, by the bits that they save.
#pragma once
#include "encode_deflate_recurrences.cuh"

namespace encode {

static_assert(!HASHING, "the matcher's own recurrences are too coarse");

struct Parser {
  // Of a match's two symbols without their extra bits, and of each further byte that waiting leaves as a literal.
  static constexpr u32 MATCH_COST = 7 * BIT, DELAY_COST = 3 * BIT, LONGEST_WAIT = 8;

  struct Choice {
    u32 start, end, distance;
    i32 gain;  // over literals; 0 if there is no match
  };

  const Block& block;
  const Matcher& matcher;
  const u32 *distances, *candidates;  // a bit for each byte at which a match may begin
  u16* cells;
  u32 literal_cost;

  DEVICE void consider(Choice& best, u32 start, u32 end, u32 distance) const {
    const u32 length = end - start, pieces = (length + LONGEST_MATCH - 1) / LONGEST_MATCH;
    const u32 cost = pieces * (MATCH_COST + BIT * distance_symbol(distance).extra_bits);
    const i32 gain = i32(length * literal_cost) - i32(cost);
    if (length >= SHORTEST_MATCH && gain > best.gain) best = {start, end, distance, gain};
  }

  // A recurrence may also grow back, as far as `taken`.
  DEVICE Choice best_at(u32 at, u32 taken, u32 limit) const {
    Choice best = {};
#pragma unroll
    for (u32 number = 0; number < DISTANCES; ++number) {
      consider(best, at, least(matcher.reach(number, at), limit), distances[number]);
    }
    const u32 distance = cells[at], farthest = least(limit, at + LONGEST_MATCH);
    if (!distance || best.end >= farthest) return best;
    const auto change_at = [&](const u8* own) { return four_bytes(own) ^ four_bytes(own - distance); };
    const u32 room = least(at - taken, block.before + at - distance);
    const u32 back = least<u32>(leading_zeros(change_at(block.bytes + at - 4)) / 8, room);
    u32 end = at;
    for (u32 change = 0; !change && end < farthest; end += trailing_zeros(change) / 8) {
      change = change_at(block.bytes + end);
    }
    if (end > at) consider(best, at - back, least(end, farthest), distance);
    return best;
  }

  // A match is held back, the longer the longer it is, in case one that begins just after it is better.
  DEVICE void parse(u32 lane, Tokens& tokens) const {
    const u32 limit = tokens.handovers[lane];
    Choice held = {};
    u32 deadline = 0;
    for (u32 at = tokens.stretch_start(lane), taken = at; at < limit;) {
      const u32 ahead = candidates[at / 32] >> at % 32;
      if (ahead & 1) {
        const Choice choice = best_at(at, taken, limit);
        const u32 delay = held.gain && choice.start > held.start ? choice.start - held.start - 1 : 0;
        if (choice.gain > held.gain + i32(delay * DELAY_COST)) {
          held = choice;
          deadline = least(at + least(greatest((held.end - at) / 4, 1u), +LONGEST_WAIT), held.end - 1);
        }
      }
      at = ahead >> 1 ? at + 1 + trailing_zeros(ahead >> 1) : (at | 31) + 1;
      if (held.gain && at > deadline) {
        tokens.add_match(cells, held.start, held.end - held.start, held.distance);
        at = taken = held.end, held = {};
      }
    }
  }
};

}  // namespace encode

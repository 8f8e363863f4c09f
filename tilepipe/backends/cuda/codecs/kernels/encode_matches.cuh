// Finds a block's matches, at a few given distances. A bit for each byte and distance says whether the two
// bytes are equal, so that a match is a run of ones, and each lane parses a segment of the block greedily.
//
// With HASHING, for wide values that are not shuffled, two of the distances give way to short matches from anywhere.
#pragma once
#include "encode_bits.cuh"

namespace encode {

constexpr u32 SEGMENT = 128, MOST_BYTES = SEGMENT * TEAM, MOST_WORDS = MOST_BYTES / 32;
constexpr u32 MOST_IN_SEGMENT = 22;  // matches: as many as shared memory holds
// The distances come in pairs, from the most useful to the least.
constexpr u32 DISTANCES = HASHING ? 4 : 6, HASHED = DISTANCES;  // the number of any other distance

// `bytes` is a multiple of 32 bytes into its frame. Up to 64 bytes before the frame and after it may be read.
struct Block {
  const u8* bytes;
  u32 size, before;

  DEVICE u32 words() const { return (size + 31) / 32; }
  DEVICE u32 segments() const { return (size + SEGMENT - 1) / SEGMENT; }
  // A bit for each of the 32 bytes that is within the block.
  DEVICE u32 within(u32 word) const { return size - 32 * word >= 32 ? ~0u : low_bits(~0u, size - 32 * word); }
};

// A match in 32 bits: its start and its end, or, if it is hashed, its start, its length and its distance in fours.
struct Span {
  static constexpr u32 SHORTEST_HASHED = 4, LONGEST_HASHED = 11, FARTHEST_FOURS = 8191;
  u32 bits;

  static DEVICE Span plain(u32 start, u32 end) { return {start | end << 16}; }
  static DEVICE Span hashed(u32 start, u32 length, u32 fours) {
    return {start | 0x8000 | (length - SHORTEST_HASHED) << 16 | fours << 19};
  }
  DEVICE bool is_hashed() const { return HASHING && bits & 0x8000; }
  DEVICE u32 start() const { return bits & 0x7FFF; }
  DEVICE u32 end() const { return is_hashed() ? start() + SHORTEST_HASHED + (bits >> 16 & 7) : bits >> 16; }
  DEVICE u32 distance() const { return 4 * (bits >> 19); }
};

struct Match {
  Span span;  // ends at 0 if there is none
  u32 number;
};

// What the lanes found, kept where the encoded block will be.
struct Found {
  Span* spans;
  u8* distances;  // each one's number
  u32 lanes;

  DEVICE Found(u32* room, u32 lanes)
      : spans((Span*)room), distances((u8*)(room + MOST_IN_SEGMENT * lanes)), lanes(lanes) {}
  DEVICE u32 place(u32 lane, u32 number) const { return number * lanes + lane; }
};
static_assert(5 * MOST_IN_SEGMENT <= SEGMENT, "what is found fits the block's room");

// About what a byte costs as a literal, which a sample's entropy tells. `counts` is shared, with a place for each lane.
DEVICE u32 literal_cost(const Block& block, u32* counts, u32* sums) {
  constexpr u32 SAMPLES = 8 * TEAM;
  EACH_LANE(value) counts[value] = 0;
  EACH_LANE(lane) {
    for (u32 sample = lane; sample < SAMPLES; sample += TEAM) {
      const u32 scattered = sample * 40503 & 0xFFFF;  // by the golden ratio, so as to fall in step with no row or value
      atomic_add(&counts[block.bytes[scattered * block.size >> 16]], 1);
    }
  }
  PerLane<u32> costs;
  EACH_LANE(value) costs[value] = information(counts[value], SAMPLES);
  return greatest(team_sum(costs, sums) / SAMPLES, BIT);
}

DEVICE u32 unequal_bytes(u32 one, u32 other) {
  const u32 change = one ^ other;
  return ((((change & 0x7F7F7F7F) + 0x7F7F7F7F) | change) & 0x80808080) * 0x00204081 >> 28;
}

struct Matcher {
  static constexpr u32 SLOTS = 4096, PARTS = 2;

  union {
    u32 equal[DISTANCES][MOST_WORDS + 1];  // a word of zeros ends each
    u32 seen[SLOTS];  // where a key came last: in fours, from 1 at the start of the history
  };
  u16 recurrences[HASHING ? MOST_BYTES / 4 : 1];  // for each four bytes, how many fours back they were, or 0
  u32 broken[DISTANCES][MOST_WORDS / 32 + 1];  // a bit for each word of `equal` that has a zero

  // A recurrence of eight bytes replaces one of four. Several sweeps stand in for a table that would not fit.
  DEVICE void find_recurrences(const Block& block) {
    EACH_LANE(lane) {
      for (u32 at = lane; at < MOST_BYTES / 4; at += TEAM) recurrences[at] = 0;
    }
#pragma unroll 1
    for (u32 turn = 0; turn < 2 * PARTS; ++turn) sweep(block, turn < PARTS ? 0 : ~0u, turn % PARTS);
  }

  // Over one part of the keys, which are a value and, under `next_mask`, the next. The lanes look a batch up and then
  // enter it, the latest winning, so their order does not matter.
  DEVICE void sweep(const Block& block, u32 next_mask, u32 part) {
    const u32 history = least(block.before, MOST_BYTES) / 4, count = history + block.size / 4;
    const u32* values = (const u32*)block.bytes - history;
    const auto slot_of = [&](u32 at) {  // beyond the table for the other parts
      const u32 hash = values[at] * 0x9E3779B1 + (values[at + 1] & next_mask) * 0x85EBCA6B;
      return ((hash >> 16) * PARTS * SLOTS >> 16) - part * SLOTS;
    };
    EACH_LANE(lane) {
      for (u32 slot = lane; slot < SLOTS; slot += TEAM) seen[slot] = 0;
    }
    EACH_LANE(lane) {
      for (u32 at = lane; at < history && at + 1 < count; at += TEAM) {
        if (slot_of(at) < SLOTS) atomic_max(&seen[slot_of(at)], at + 1);
      }
    }
    for (u32 first = history; first + 1 < count; first += TEAM) {
      PerLane<u32> slots;
      EACH_LANE(lane) {
        const u32 at = first + lane, slot = slots[lane] = at + 1 < count ? slot_of(at) : SLOTS;
        const u32 after = slot < SLOTS ? seen[slot] : 0, fours = at + 1 - after;
        if (after && fours <= Span::FARTHEST_FOURS && values[after - 1] == values[at] &&
            !((values[after] ^ values[at + 1]) & next_mask)) {
          recurrences[at - history] = u16(fours);
        }
      }
      EACH_LANE(lane) {
        if (slots[lane] < SLOTS) atomic_max(&seen[slots[lane]], first + lane + 1);
      }
    }
  }

  // The recurrence at `at`, grown both ways within `first` and `limit`, if there is one.
  DEVICE Span hashed_match(const Block& block, u32 at, u32 first, u32 limit) const {
    const u32 fours = at % 4 || at + 4 > limit ? 0 : recurrences[at / 4];
    if (!fours) return {};
    const u32 *own = (const u32*)(block.bytes + at), *other = own - fours;
    const u32 room = least(at - first, block.before + at - 4 * fours);
    const u32 back = least<u32>(leading_zeros((own[-1] ^ other[-1]) | 1) / 8, room);
    const u32 whole = own[1] == other[1] ? 2 : 1, ahead = 4 * whole + trailing_zeros(own[whole] ^ other[whole]) / 8;
    return Span::hashed(at - back, least(back + least(ahead, limit - at), +Span::LONGEST_HASHED), fours);
  }

  // Also tells each lane whether it saw a byte other than the block's first.
  DEVICE void compare(const Block& block, const u32* distances, PerLane<u32>& varies) {
    const u32 words = block.words(), first = block.bytes[0] * 0x01010101u;
    EACH_LANE(lane) {
      u32 others = 0;
      for (u32 word = lane; word < words; word += TEAM) {
        const Sixteen* own = (const Sixteen*)block.bytes + 2 * word;
        const Sixteen halves[2] = {own[0], own[1]};
        const u32 within = block.within(word), at = block.before + 32 * word;
        u32 unequal = 0;
#pragma unroll
        for (int part = 0; part < 8; ++part) {
          unequal |= unequal_bytes(halves[part / 4].words[part % 4], first) << 4 * part;
        }
        others |= unequal & within;
        for (u32 number = 0; number < DISTANCES; ++number) {
          const u32 distance = distances[number];
          unequal = ~0u;
          if (distance < at + 32) {
            const u32* earlier = (const u32*)own - (distance + 3) / 4;
            unequal = distance > at ? low_bits(~0u, distance - at) : 0;
#pragma unroll
            for (int part = 0; part < 8; ++part) {
              const u32 other = funnel(earlier[part], earlier[part + 1], 8 * -distance);
              unequal |= unequal_bytes(halves[part / 4].words[part % 4], other) << 4 * part;
            }
          }
          equal[number][word] = ~unequal & within;
        }
      }
      if (lane < DISTANCES) equal[lane][words] = 0;
      varies[lane] = others != 0;
    }
    EACH_LANE(lane) {
      const u32 number = lane % DISTANCES, group = lane / DISTANCES;
      if (32 * group <= words) {
        u32 bits = 0;
        for (u32 turn = 0; turn < 32; ++turn) {
          const u32 bit = (turn + lane) % 32, word = 32 * group + bit;  // each lane in another bank
          bits |= u32(word >= words || ~equal[number][word]) << bit;
        }
        broken[number][group] = bits;
      }
    }
  }

  DEVICE u32 window(u32 number, u32 at) const { return funnel(equal[number][at / 32], equal[number][at / 32 + 1], at); }

  // Where the match from `at` ends.
  DEVICE u32 reach(u32 number, u32 at) const {
    const u32 near = ~window(number, at);
    if (near) return at + trailing_zeros(near);
    u32 word = at / 32 + 1, far = broken[number][word / 32] >> word % 32;
    while (!far) word = (word | 31) + 1, far = broken[number][word / 32];
    word += trailing_zeros(far);
    return 32 * word + trailing_zeros(~equal[number][word]);
  }

  // A lane takes over where the last match that crosses into its segment ends, so no match is cut in two.
  DEVICE u32 handover(const Block& block, u32 segment) const {
    const u32 border = segment * SEGMENT;
    if (border == 0 || border >= block.size) return least(border, block.size);
    u32 end = border;
    for (u32 number = 0; number < DISTANCES; ++number) end = greatest(end, reach(number, border - 1));
    return end;
  }

  // A bit for each of 32 bytes at which a match of `shortest` (at most 32) bytes begins.
  DEVICE u32 starts(u32 word, u32 shortest) const {
    u32 any = 0;
    for (u32 number = 0; number < DISTANCES; ++number) {
      u64 runs = u64(equal[number][word + 1]) << 32 | equal[number][word];
      u32 length = 1;
      for (; 2 * length <= shortest; length *= 2) runs &= runs >> length;
      any |= u32(runs & runs >> (shortest - length));
    }
    for (u32 part = 0; HASHING && part < 8; ++part) any |= u32(recurrences[8 * word + part] != 0) << 4 * part;
    return any;
  }

  // Gives the number of matches from `at` to `limit`, and marks their bytes. Each plain one runs to its very end, so
  // one that follows at once has another distance.
  DEVICE u32 parse(const Block& block, u32 lane, u32 at, u32 limit, u32 shortest, const Found& found,
                   u32* matched) const {
    u32 count = 0, latest = DISTANCES, taken = at;
    while (at < limit) {
      const u32 word = at / 32;
      for (u32 candidates = starts(word, shortest); at / 32 == word && candidates >> at % 32;) {
        at += trailing_zeros(candidates >> at % 32);
        // The last place is kept for the match that leaves the segment, which may be very long.
        const bool is_full = count + 1 >= MOST_IN_SEGMENT;
        Match match = best_match(at, is_full ? limit : 0, limit, shortest, latest);
        if (HASHING && !is_full) {
          const Span span = hashed_match(block, at, taken, limit);
          const bool pays = span.end() - span.start() + 2 >= 2 * shortest;  // its offset costs about as much again
          if (pays && span.end() > match.span.end() + 2) match = {span, HASHED};
        }
        at = greatest(at + 1, match.span.end());
        if (!match.span.end()) continue;
        found.spans[found.place(lane, count)] = match.span;
        found.distances[found.place(lane, count++)] = u8(latest = match.number);
        mark(matched, match.span.start(), taken = at);
      }
      at = greatest(at, 32 * word + 32);
    }
    return count;
  }

  // Of those that end from `least_end` to `limit`, the one that gets farthest, with a slight lean toward those that are
  // cheap to code. The first pair of distances may start a little late, as they do after a speck or an edge.
  DEVICE Match best_match(u32 at, u32 least_end, u32 limit, u32 shortest, u32 latest) const {
    Match best = {};
    u32 best_score = 0;
#pragma unroll
    for (u32 number = 0; number < DISTANCES; ++number) {
      const u32 pair = number / 2;
      const u32 late = pair ? 0 : 32 - leading_zeros(low_bits(~window(number, at), shortest / 2));
      const u32 start = at + late, end = start < limit ? reach(number, start) : 0;
      const u32 score = 2 * end - 3 * late + 2 * (number == latest) + (pair == 0 ? 16 : pair == 1 ? 15 : 13);
      if (end >= greatest(start + shortest + (pair == 2), least_end) && end <= limit && score > best_score) {
        best = {Span::plain(start, end), number}, best_score = score;
      }
    }
    return best;
  }

  static DEVICE void mark(u32* matched, u32 start, u32 end) {
    const u32 first = start / 32, last = (end - 1) / 32, head = ~0u << start % 32, tail = ~0u >> (-end & 31);
    atomic_or(&matched[first], first == last ? head & tail : head);
    if (first == last) return;
    for (u32 word = first + 1; word < last; ++word) matched[word] = ~0u;
    atomic_or(&matched[last], tail);
  }
};

}  // namespace encode

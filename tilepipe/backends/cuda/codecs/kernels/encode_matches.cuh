// Finds a block's matches, at a few given distances only. A bit for each byte and distance says whether the two
// bytes are equal, so that a match is a run of ones, and each lane parses a segment of the block greedily.
#pragma once
#include "encode_bits.cuh"

namespace encode {

constexpr u32 SEGMENT = 128, MOST_BYTES = SEGMENT * TEAM, MOST_WORDS = MOST_BYTES / 32;
constexpr u32 MOST_IN_SEGMENT = 22;  // matches: as many as shared memory holds
// The distances come in pairs, from the most useful to the least.
constexpr u32 DISTANCES = 6;

// `bytes` is a multiple of 32 bytes into its frame. Up to 64 bytes before the frame and after it may be read.
struct Block {
  const u8* bytes;
  u32 size, before;

  DEVICE u32 words() const { return (size + 31) / 32; }
  DEVICE u32 segments() const { return (size + SEGMENT - 1) / SEGMENT; }
  // A bit for each of the 32 bytes that is within the block.
  DEVICE u32 within(u32 word) const { return size - 32 * word >= 32 ? ~0u : low_bits(~0u, size - 32 * word); }
};

struct Match {
  u32 start, end, number;
};

// What the lanes found, kept where the encoded block will be.
struct Found {
  u32* spans;  // a start, and above it an end
  u8* distances;  // each one's number
  u32 lanes;

  DEVICE Found(u32* room, u32 lanes) : spans(room), distances((u8*)(room + MOST_IN_SEGMENT * lanes)), lanes(lanes) {}
  DEVICE u32 place(u32 lane, u32 number) const { return number * lanes + lane; }
};
static_assert(5 * MOST_IN_SEGMENT <= SEGMENT, "what is found fits the block's room");

DEVICE u32 unequal_bytes(u32 one, u32 other) {
  const u32 change = one ^ other;
  return ((((change & 0x7F7F7F7F) + 0x7F7F7F7F) | change) & 0x80808080) * 0x00204081 >> 28;
}

struct Matcher {
  u32 equal[DISTANCES][MOST_WORDS + 1];  // a word of zeros ends each
  u32 broken[DISTANCES][MOST_WORDS / 32 + 1];  // a bit for each word of `equal` that has a zero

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
    return any;
  }

  // Gives the number of matches from `at` to `limit`, and marks their bytes. Each runs to its very end, so one that
  // follows at once has another distance.
  DEVICE u32 parse(u32 lane, u32 at, u32 limit, u32 shortest, const Found& found, u32* matched) const {
    u32 count = 0, latest = DISTANCES;
    while (at < limit) {
      const u32 word = at / 32;
      for (u32 candidates = starts(word, shortest); at / 32 == word && candidates >> at % 32;) {
        at += trailing_zeros(candidates >> at % 32);
        // The last place is kept for the match that leaves the segment, which may be very long.
        const Match match = best_match(at, count + 1 >= MOST_IN_SEGMENT ? limit : 0, limit, shortest, latest);
        at = greatest(at + 1, match.end);
        if (!match.end) continue;
        found.spans[found.place(lane, count)] = match.start | match.end << 16;
        found.distances[found.place(lane, count++)] = u8(latest = match.number);
        mark(matched, match.start, match.end);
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
        best = {start, end, number}, best_score = score;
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

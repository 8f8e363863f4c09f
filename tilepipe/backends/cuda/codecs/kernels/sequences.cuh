// Carries out a batch of LZ77 sequences, one to a lane: some literals, and then a match with earlier output.
// Matches are copied in rounds, each once those that it reads are done, as in Sitaridi and others' Gompresso (2016).
#pragma once
#include "byte_runs.cuh"

namespace sequences {

static_assert(TEAM == 32, "a batch is a warp");

// Lanes beyond the end of a batch have zeros. Neither length may sum to more than 2^30.
struct Sequence {
  u32 literal_start, literal_bytes, match_bytes, offset;
};

struct Output {
  u8* bytes;
  u32 written, limit, largest_offset;
};

struct Shared {
  u32 literal_ends[TEAM];  // among the batch's literals
  struct alignas(8) {
    u32 source, target;
  } literal_shifts[TEAM];  // from there
  u32 match_starts[TEAM], match_ends[TEAM];
};

// Longer matches are copied by the whole team.
constexpr u32 MOST_BYTES_FOR_A_LANE = 32;

// How many of the first 31 ascending `values` are at most `value`.
DEVICE u32 rank_of(u32 value, const u32* values) {
  u32 rank = 0;
  UNROLLED for (u32 step = TEAM / 2; step; step /= 2) rank += values[rank + step - 1] <= value ? step : 0;
  return rank;
}

// The lanes take bytes, not sequences, so that they have equal work and touch neighbouring addresses.
DEVICE void copy_literals(u8* target, const u8* literals, u32 count, const Shared& shared) {
  constexpr int DEPTH = 8;
  EACH_LANE(lane) {
    NOT_UNROLLED for (u32 first = lane; first < count; first += DEPTH * TEAM) {
      u32 bytes[DEPTH], places[DEPTH];
      UNROLLED for (int step = 0; step < DEPTH; ++step) {
        const u32 at = least(first + step * TEAM, count - 1);
        const auto shift = shared.literal_shifts[rank_of(at, shared.literal_ends)];
        bytes[step] = literals[at + shift.source];
        places[step] = at + shift.target;
      }
      UNROLLED for (int step = 0; step < DEPTH; ++step) {
        if (first + step * TEAM < count) target[places[step]] = u8(bytes[step]);
      }
    }
  }
}

// Every STRIDE-th byte from `first`. A match that overlaps itself repeats the `offset` bytes before it, and only
// those are read.
template <u32 STRIDE>
DEVICE void copy_match(u8* match, u32 count, u32 offset, u32 first) {
  constexpr int DEPTH = 8;
  const u8* source = match - offset;
  u32 phase = first, advance = STRIDE;
  if (STRIDE > 1 && offset <= STRIDE) phase %= offset, advance %= offset;
  NOT_UNROLLED for (; first < count; first += DEPTH * STRIDE) {
    u32 bytes[DEPTH];
    UNROLLED for (int step = 0; step < DEPTH; ++step) {
      bytes[step] = first + step * STRIDE < count ? source[phase] : 0;
      phase = least(phase + advance, phase + advance - offset);
    }
    UNROLLED for (int step = 0; step < DEPTH; ++step) {
      if (first + step * STRIDE < count) (match + first)[step * STRIDE] = u8(bytes[step]);
    }
  }
}

// The lanes before this one whose matches write what its match reads.
DEVICE u32 awaited_by(int lane, const Sequence& sequence, const Shared& shared) {
  const u32 first = shared.match_starts[lane] - sequence.offset;
  const u32 last = first + least(sequence.match_bytes, sequence.offset) - 1;
  if (!sequence.match_bytes || last < shared.match_starts[0]) return 0;
  return ~0u << rank_of(first, shared.match_ends) & ~(~0u << rank_of(last, shared.match_starts));
}

DEVICE void copy_matches(u8* target, const PerLane<Sequence>& batch, const Shared& shared) {
  PerLane<u32> awaited, offsets;
  PerLane<bool> flags;
  EACH_LANE(lane) {
    awaited[lane] = awaited_by(lane, batch[lane], shared);
    offsets[lane] = batch[lane].offset;
    flags[lane] = batch[lane].match_bytes > MOST_BYTES_FOR_A_LANE;
  }
  const u32 long_ones = ballot(flags);
  // The first that is pending awaits none of the others, so each round does at least one.
  for (u32 pending = ~0u; pending;) {
    EACH_LANE(lane) {
      flags[lane] = (pending >> lane & 1) && !(pending & awaited[lane]);
      if (flags[lane] && !(long_ones >> lane & 1)) {
        copy_match<1>(target + shared.match_starts[lane], batch[lane].match_bytes, offsets[lane], 0);
      }
    }
    const u32 ready = ballot(flags);
    for (u32 rest = ready & long_ones; rest; rest &= rest - 1) {
      const int owner = trailing_zeros(rest);
      const u32 start = shared.match_starts[owner], offset = from_lane(offsets, owner);
      EACH_LANE(lane) copy_match<TEAM>(target + start, shared.match_ends[owner] - start, offset, lane);
    }
    pending &= ~ready;
  }
}

// The caller has checked that the literals exist. False if the output has no room, or a match reaches too far back.
DEVICE bool execute(const PerLane<Sequence>& batch, const u8* literals, Output& output, Shared& shared) {
  PerLane<u32> literals_before, matches_before;
  EACH_LANE(lane) literals_before[lane] = batch[lane].literal_bytes, matches_before[lane] = batch[lane].match_bytes;
  const u32 literal_bytes = exclusive_sum(literals_before), match_bytes = exclusive_sum(matches_before);
  if (literal_bytes + match_bytes > output.limit - output.written) return false;

  PerLane<bool> is_unsound;
  EACH_LANE(lane) {
    const Sequence sequence = batch[lane];
    const u32 literal_end = literals_before[lane] + sequence.literal_bytes;
    const u32 shift = output.written + matches_before[lane];
    shared.literal_ends[lane] = literal_end;
    shared.literal_shifts[lane] = {sequence.literal_start - literals_before[lane], shift};
    shared.match_starts[lane] = literal_end + shift;
    shared.match_ends[lane] = literal_end + shift + sequence.match_bytes;
    is_unsound[lane] = sequence.match_bytes && sequence.offset - 1 >= least(literal_end + shift, output.largest_offset);
  }
  if (ballot(is_unsound)) return false;

  copy_literals(output.bytes, literals, literal_bytes, shared);
  copy_matches(output.bytes, batch, shared);
  output.written += literal_bytes + match_bytes;
  return true;
}

}  // namespace sequences

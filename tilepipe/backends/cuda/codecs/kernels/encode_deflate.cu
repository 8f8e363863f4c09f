// Encodes each chunk as one zlib stream (RFC 1950 and 1951). A team has one deflate block, whose matches may reach into
// earlier blocks. An empty stored block brings it to a whole byte, as in Mark Adler's pigz, to be joined.
#include "encode_blocks.cuh"
#include "encode_deflate_codes.cuh"
#include "encode_deflate_parser.cuh"

namespace encode {

constexpr u32 ADLER_MODULUS = 65521, STORED_HEADER = 5;

struct Shared {
  struct Later {
    union {
      Matcher matcher;
      DeflateCodes codes;
    };
    Tokens tokens;
    u32 candidates[MOST_WORDS];
  };
  union {
    u32 sampled[TEAM];
    Recurrences recurrences;
    Later later;
  };
  u32 distances[DISTANCES], sums[TEAM / 32];
};

struct Result {
  u32 size;  // 0 if the block is to be stored
  u32 adler;  // what it adds to the two sums
};

// The second sum counts each byte as often as there are bytes from it to the chunk's end, so the parts need no order.
DEVICE u32 adler_part(const Block& block, u32 chunk_bytes, u32* sums) {
  PerLane<u32> firsts, seconds;
  EACH_LANE(lane) {
    u32 first = 0;
    u64 second = 0;
    for (u32 at = 16 * lane; at < block.size; at += 16 * TEAM) {
      const Sixteen piece = *(const Sixteen*)(block.bytes + at);
      u32 sum = 0, too_many = 0;
#pragma unroll
      for (u32 byte = 0; byte < 16; ++byte) {
        const u32 value = at + byte < block.size ? piece.words[byte / 4] >> byte % 4 * 8 & 255 : 0;
        sum += value, too_many += byte * value;
      }
      first += sum, second += u64(sum) * (chunk_bytes - block.before - at) - too_many;
    }
    firsts[lane] = first, seconds[lane] = u32(second % ADLER_MODULUS);
  }
  const u32 first = team_sum(firsts, sums) % ADLER_MODULUS;
  return team_sum(seconds, sums) % ADLER_MODULUS << 16 | first;
}

DEVICE void find_tokens(const Block& block, u16* cells, Shared& shared) {
  const u32 each = literal_cost(block, shared.sampled, shared.sums);
  const u32 shortest = greatest(Parser::MATCH_COST / each + 1, +SHORTEST_MATCH);
  shared.recurrences.find(block, shared.distances[0], cells);
  Shared::Later& later = shared.later;
  PerLane<u32> varies;
  later.matcher.compare(block, shared.distances, varies);
  EACH_LANE(lane) {
    for (u32 word = lane; word < block.words(); word += TEAM) {
      later.candidates[word] = later.matcher.starts(word, shortest) | filled_cells(cells + 32 * word);
      later.tokens.match_starts[word] = 0;
    }
    later.tokens.handovers[lane] = later.matcher.handover(block, lane + 1);
  }
  const Parser parser{block, later.matcher, shared.distances, later.candidates, cells, each};
  EACH_LANE(lane) parser.parse(lane, later.tokens);
}

// The last lane also ends the block.
template <class Put>
DEVICE void put_tokens(u32 lane, const Block& block, const u16* cells, const Shared& shared, Put put) {
  const DeflateCodes& codes = shared.later.codes;
  const auto literal = [&](u32 value) { codes.lengths.put(value, 0, 0, put); };
  shared.later.tokens.visit(lane, block, cells, literal, [&](Symbol length, Symbol distance) {
    codes.lengths.put(length.number, length.extra, length.extra_bits, put);
    codes.distances.put(distance.number, distance.extra, distance.extra_bits, put);
  });
  if (lane == TEAM - 1) literal(END_OF_BLOCK);
}

// Gives the size of what it leaves in `out`, or 0 if that would be more than the block's own.
DEVICE u32 encode_block(const Block& block, bool is_last, u16* cells, u32* out, Shared& shared) {
  DeflateCodes& codes = shared.later.codes;
  find_tokens(block, cells, shared);
  EACH_LANE(lane) codes.clear(lane);
  EACH_LANE(lane) {
    const auto literal = [&](u32 value) { atomic_add(&codes.lengths.counts[value], 1); };
    shared.later.tokens.visit(lane, block, cells, literal, [&](Symbol length, Symbol distance) {
      atomic_add(&codes.lengths.counts[length.number], 1), atomic_add(&codes.distances.counts[distance.number], 1);
    });
    if (lane == 0) literal(END_OF_BLOCK);
  }
  codes.build();

  PerLane<u32> list_starts, token_starts;
  EACH_LANE(lane) {
    u32 list_bits = 0, token_bits = 0;
    codes.put_list(lane, [&](u32, u32 bits) { list_bits += bits; });
    put_tokens(lane, block, cells, shared, [&](u32, u32 bits) { token_bits += bits; });
    list_starts[lane] = list_bits, token_starts[lane] = token_bits;
  }
  const u32 header_bits = codes.preamble_bits() + team_sum(list_starts, shared.sums);
  const u32 all_bits = header_bits + team_sum(token_starts, shared.sums);
  const bool is_padded = !is_last && all_bits % 8;
  const u32 size = is_padded ? (all_bits + 3 + 7) / 8 + 4 : (all_bits + 7) / 8;
  if (size > block.size) return 0;

  EACH_LANE(lane) {
    for (u32 group = lane; 16 * group < size; group += TEAM) ((Sixteen*)out)[group] = {};
  }
  EACH_LANE(lane) {
    codes.write_preamble(lane, is_last, out);
    BitWriter writer(out, codes.preamble_bits() + list_starts[lane]);
    const auto put = [&](u32 value, u32 bits) { writer.put(value, bits); };
    codes.put_list(lane, put);
    writer.finish();
    writer = BitWriter(out, header_bits + token_starts[lane]);
    put_tokens(lane, block, cells, shared, put);
    writer.finish();
    if (lane == 0 && is_padded) put_at(out, 8 * (size - 2), 0xFFFF, 16);  // all else in the stored block is zeros
  }
  return size;
}

// Of a chunk, from its blocks' parts.
DEVICE u32 adler_32(const Result* results, u32 blocks, u32 chunk_bytes, u32* sums) {
  PerLane<u32> firsts, seconds;
  EACH_LANE(lane) {
    u32 first = 0, second = 0;
    for (u32 at = lane; at < blocks; at += TEAM) first += results[at].adler & 0xFFFF, second += results[at].adler >> 16;
    firsts[lane] = first % ADLER_MODULUS, seconds[lane] = second % ADLER_MODULUS;
  }
  const u32 first = (1 + team_sum(firsts, sums)) % ADLER_MODULUS;
  return (chunk_bytes + team_sum(seconds, sums)) % ADLER_MODULUS << 16 | first;
}

}  // namespace encode

using namespace encode;

// `aligned` is what `shuffle` makes of one plane. Each block has `room` bytes in `encoded`: a whole number of segments.
// Each of the `teams` has a cell for each byte of that room, rounded up to TEAM.
KERNEL_FOR_FOUR_TEAMS compress(const u8* aligned, i64 blocks, i64 chunk_bytes, i64 block_bytes, i64 stride,
                               Axes distances, u8* encoded, i64 room, Result* results, u16* cells, i64 teams) {
  SHARED Shared shared;
  ONE_LANE {
#pragma unroll
    for (u32 number = 0; number < DISTANCES; ++number) shared.distances[number] = u32(distances.at[number]);
  }
  EACH_TEAM(team, teams) {
    u16* own_cells = cells + team * ((room + TEAM - 1) / TEAM * TEAM);
    for (i64 number = team; number < blocks; number += teams) {
      const Place place(number, chunk_bytes, block_bytes);
      const Block block{aligned + place.chunk * stride + place.start, place.size, place.start};
      const u32 adler = adler_part(block, u32(chunk_bytes), shared.sums);
      const bool is_last = place.start + place.size == chunk_bytes;
      const u32 size = encode_block(block, is_last, own_cells, (u32*)(encoded + number * room), shared);
      ONE_LANE results[number] = {size, adler};
    }
  }
}

// `starts` has where each block begins in `packed`: a chunk's first with zlib's header, its last with the checksum.
KERNEL pack(const u8* chunks, i64 blocks, i64 chunk_bytes, i64 block_bytes, const u8* encoded, i64 room,
            const Result* results, const i64* starts, u8* packed) {
  SHARED u32 sums[TEAM / 32];
  const u32 in_chunk = u32((chunk_bytes + block_bytes - 1) / block_bytes);
  EACH_TEAM(number, blocks) {
    const Place place(number, chunk_bytes, block_bytes);
    const bool is_first = place.start == 0, is_last = place.start + place.size == chunk_bytes;
    const bool is_stored = !results[number].size;
    const u32 size = is_stored ? place.size : results[number].size;
    const u32 adler = is_last ? adler_32(results + place.chunk * in_chunk, in_chunk, u32(chunk_bytes), sums) : 0;
    const u8* source = is_stored ? chunks + place.chunk * chunk_bytes + place.start : encoded + number * room;
    u8 *header = packed + starts[number] + 2 * is_first, *target = header + STORED_HEADER * is_stored;
    EACH_LANE(lane) {
      if (lane == 0 && is_first) put_bytes(header - 2, 0x0178, 2);  // a window of 32 KB, and the fastest level
      if (lane == 0 && is_stored) header[0] = is_last, put_bytes(header + 1, size | ~size << 16, 4);
      if (lane < 4 && is_last) target[size + lane] = u8(adler >> (24 - 8 * lane));
      copy_bytes(lane, source, target, size);
    }
  }
}

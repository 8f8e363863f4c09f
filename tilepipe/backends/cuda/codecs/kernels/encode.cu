// Encodes each chunk as one zstd frame (RFC 8878), bare or within a Blosc 1 frame of one block. A team has one zstd
// block, whose matches may reach into earlier blocks, but which needs nothing of how those were encoded.
#include "encode_blocks.cuh"
#include "encode_literals.cuh"
#include "encode_sequences.cuh"

namespace encode {

struct Shared {
  union {
    Matcher matcher;
    Sequences::List list;
  };
  Literals::Shared literals;
  Sequences::Shared sequences;
  u32 distances[DISTANCES], sums[TEAM / 32];
};

// A match pays if its bytes would cost more as literals.
DEVICE u32 shortest_match(const Block& block, Shared& shared) {
  constexpr u32 SEQUENCE_COST = 11 * BIT;
  const u32 each = literal_cost(block, shared.literals.huffman.counts, shared.sums);
  return greatest<u32>((SEQUENCE_COST + each - 1) / each, 3);
}

// Leaves them in `shared.list`, in place of the matcher, and gives their number.
DEVICE u32 find_matches(const Block& block, u32* room, Shared& shared) {
  const u32 shortest = shortest_match(block, shared);
  const Found found(room, block.segments());
  u32* handovers = shared.sequences.passed;
  EACH_LANE(lane) {
    for (u32 word = lane; word < MOST_WORDS; word += TEAM) shared.literals.matched[word] = 0;
    handovers[lane] = shared.matcher.handover(block, lane + 1);
  }
  PerLane<u32> own, before;
  EACH_LANE(lane) {
    const u32 start = lane ? handovers[lane - 1] : 0;
    own[lane] = shared.matcher.parse(block, lane, start, handovers[lane], shortest, found, shared.literals.matched);
    before[lane] = own[lane];
  }
  const u32 count = team_sum(before, shared.sums);
  EACH_LANE(lane) {
    for (u32 number = 0; number < own[lane]; ++number) {
      shared.list.spans[before[lane] + number] = found.spans[found.place(lane, number)];
      shared.list.symbols[before[lane] + number] = found.distances[found.place(lane, number)];
    }
  }
  return count;
}

// Gives the size of what it leaves in `out`, above two bits of form.
DEVICE u32 encode_block(const Block& block, u32* out, Shared& shared) {
  PerLane<u32> varies;
  if (HASHING) shared.matcher.find_recurrences(block);
  shared.matcher.compare(block, shared.distances, varies);
  if (!team_sum(varies, shared.sums)) {
    ONE_LANE out[0] = block.bytes[0];
    return 1 << 2 | RLE;
  }
  Sequences sequences(shared.list, shared.sequences, find_matches(block, out, shared));
  sequences.plan(shared.distances, shared.sums);
  Literals literals(block, shared.literals);
  literals.plan(shared.sums);
  const u32 size = least(literals.size + sequences.size, block.size);
  EACH_LANE(lane) {
    for (u32 group = lane; 16 * group < size; group += TEAM) {
      Sixteen bytes = {};
      if (size == block.size) bytes = ((const Sixteen*)block.bytes)[group];
      ((Sixteen*)out)[group] = bytes;
    }
  }
  if (size == block.size) return size << 2 | RAW;
  literals.write(out);
  sequences.write(out, literals.size);
  return size << 2 | COMPRESSED;
}

}  // namespace encode

using namespace encode;

// Each block has `room` bytes in `encoded`: a whole number of segments.
KERNEL_FOR_FOUR_TEAMS compress(const u8* shuffled, i64 blocks, i64 chunk_bytes, i64 block_bytes, i64 stride,
                               Axes distances, u8* encoded, i64 room, u32* results) {
  SHARED Shared shared;
  ONE_LANE {
#pragma unroll
    for (u32 number = 0; number < DISTANCES; ++number) shared.distances[number] = u32(distances.at[number]);
  }
  EACH_TEAM(number, blocks) {
    const Place place(number, chunk_bytes, block_bytes);
    const Block block{shuffled + place.chunk * stride + place.start, place.size, place.start};
    const u32 result = encode_block(block, (u32*)(encoded + number * room), shared);
    ONE_LANE results[number] = result;
  }
}

// Puts the blocks behind their headers. `starts` has where each begins in `packed`, with all its headers, and the end.
// `blosc_itemsize` is 0 for bare zstd. A Blosc frame of the chunk's size and 16 holds the chunk as it is.
KERNEL pack(const u8* chunks, i64 blocks, i64 chunk_bytes, i64 block_bytes, const u8* encoded, i64 room,
            const u32* results, const i64* starts, i64 blosc_itemsize, i64 window_log, u8* packed) {
  const i64 in_chunk = (chunk_bytes + block_bytes - 1) / block_bytes;
  EACH_TEAM(number, blocks) {
    const Place place(number, chunk_bytes, block_bytes);
    const u32 length = u32(starts[(place.chunk + 1) * in_chunk] - starts[place.chunk * in_chunk]);
    const bool is_stored = blosc_itemsize && length == chunk_bytes + 16;
    const u32 form = results[number] & 3, size = is_stored ? place.size : results[number] >> 2;
    const u8* source = is_stored ? chunks + place.chunk * chunk_bytes + place.start : encoded + number * room;
    u8 *header = packed + starts[number], *target = packed + starts[number + 1] - size;
    EACH_LANE(lane) {
      if (lane == 0 && place.start == 0 && blosc_itemsize) {
        // The versions of the format and of zstd's use in it; then zstd, unsplit blocks and the shuffle as flags.
        put_bytes(header, 2 | 1 << 8 | (is_stored ? 0x93 : 0x91) << 16 | u32(blosc_itemsize) << 24, 4);
        put_bytes(header + 4, u32(chunk_bytes), 4), put_bytes(header + 8, u32(chunk_bytes), 4);
        put_bytes(header + 12, length, 4);
        if (!is_stored) put_bytes(header + 16, 20, 4), put_bytes(header + 20, length - 24, 4);
      }
      if (lane == 0 && !is_stored) {
        if (place.start == 0) {
          put_bytes(target - 13, 0xFD2FB528, 4);
          put_bytes(target - 9, 0x80 | u32(window_log - 10) << 11, 2);
          put_bytes(target - 7, u32(chunk_bytes), 4);
        }
        const bool is_last = place.start + place.size == chunk_bytes;
        put_bytes(target - 3, is_last | form << 1 | (form == RLE ? place.size : size) << 3, 3);
      }
      copy_bytes(lane, source, target, size);
    }
  }
}

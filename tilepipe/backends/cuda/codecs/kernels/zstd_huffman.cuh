// The Huffman code of Zstandard's literals (RFC 8878, 4.2).
#pragma once
#include "zstd_fse.cuh"

namespace zstd {

constexpr u32 LONGEST_CODE = 11;

// By a stream's next 11 bits. The lengths stand alone since only they lie on the path from one symbol to the next.
struct HuffmanTable {
  u8 lengths[1 << LONGEST_CODE], symbols[1 << LONGEST_CODE];
};

struct HuffmanWeights {
  u8 weights[256], ranks[256];  // among the symbols of the same weight
  u32 counts[LONGEST_CODE + 1], starts[LONGEST_CODE + 1];
  u32 symbols, log;  // no symbols if the description is unsound
  Distribution distribution;
  Cell cells[64];
};

// Gives how many there are, or 0.
DEVICE u32 read_compressed_weights(Input input, HuffmanWeights& code) {
  if (!read_distribution(input, 6, LONGEST_CODE + 1, code.distribution)) return 0;
  build_cells(code.distribution, code.cells, [](u32) { return 0u; });
  const u32 log = code.distribution.log;
  i32 bit = input.marked_bits() - i32(2 * log);
  if (bit < 0) return 0;
  // Two states take turns until one finds too few bits.
  u32 state = input.bits(bit + log, log), other = input.bits(bit, log);
  for (u32 count = 0; count < 254;) {
    const Cell cell = code.cells[state];
    code.weights[count++] = u8(cell.symbol());
    bit -= i32(cell.state_bits());
    if (bit < 0) {
      code.weights[count++] = u8(code.cells[other].symbol());
      return count;
    }
    state = other, other = cell.next_state(input.bits(bit, 6));
  }
  return 0;
}

// Adds the last weight, which is implied, and gives each weight its place in the table.
DEVICE bool complete_weights(u32 given, HuffmanWeights& code) {
  for (u32 weight = 0; weight <= LONGEST_CODE; ++weight) code.counts[weight] = 0;
  u32 total = 0;
  for (u32 symbol = 0; symbol < given; ++symbol) {
    const u32 weight = code.weights[symbol];
    if (weight > LONGEST_CODE) return false;
    code.ranks[symbol] = u8(code.counts[weight]++);
    total += 1u << weight >> 1;
  }
  if (!total || total >> LONGEST_CODE) return false;
  const u32 log = highest_bit(total) + 1, rest = (1u << log) - total, last = highest_bit(rest) + 1;
  if (rest & (rest - 1)) return false;
  code.weights[given] = u8(last), code.ranks[given] = u8(code.counts[last]++), code.log = log;
  for (u32 weight = 1, start = 0; weight <= log; ++weight) {
    code.starts[weight] = start;
    start += code.counts[weight] << (weight - 1 + LONGEST_CODE - log);
  }
  return code.counts[1] != 0;
}

DEVICE bool read_huffman_table(Input& input, HuffmanTable& table, HuffmanWeights& code) {
  if (!input.size) return false;
  const u32 header = *input.take(1).bytes, plain_weights = header < 128 ? 0 : header - 127;
  const u32 size = plain_weights ? (plain_weights + 1) / 2 : header;
  if (size > input.size) return false;
  const Input description = input.take(size);
  byte_runs::generate<1>(code.weights, plain_weights, [=](u32 at) { return description.bits(4 * (at ^ 1), 4); });
  ONE_LANE {
    const u32 given = plain_weights ? plain_weights : read_compressed_weights(description, code);
    code.symbols = complete_weights(given, code) ? given + 1 : 0;
  }
  if (!code.symbols) return false;
  EACH_LANE(lane) {
    for (u32 symbol = lane; symbol < code.symbols; symbol += TEAM) {
      const u32 weight = code.weights[symbol];
      if (!weight) continue;
      const u32 length = code.log + 1 - weight, span = 1u << (LONGEST_CODE - length);
      const u32 start = code.starts[weight] + code.ranks[symbol] * span;
      for (u32 at = start; at < start + span; ++at) table.lengths[at] = u8(length), table.symbols[at] = u8(symbol);
    }
  }
  return true;
}

constexpr u32 HUFFMAN_BATCH = 256, HUFFMAN_WINDOW = 96;
static_assert(HUFFMAN_BATCH * LONGEST_CODE <= 32 * (HUFFMAN_WINDOW - 4), "a batch stays within its window");

struct HuffmanStreams {
  BitStream streams[4];
  u32 windows[4][HUFFMAN_WINDOW + 8];  // apart by some banks
};

// Holds the next 64 bits. The low half is loaded while the high half is decoded, so no symbol waits for the window, and
// no branch parts the lanes.
struct HuffmanReader {
  const HuffmanTable& table;
  const u32* window;
  u32 bit, high = bits_from(window, bit - 32);

  // One symbol or two, the first in the low byte.
  template <int COUNT>
  DEVICE u32 read() {
    const u32 low = bits_from(window, bit - 64);
    u32 symbols = 0, used = 0;
    UNROLLED for (int each = 0; each < COUNT; ++each) {
      const u32 code = high << used >> (32 - LONGEST_CODE);
      symbols |= u32(table.symbols[code]) << 8 * each;
      used += table.lengths[code];
    }
    high = funnel(low, high, 32 - used), bit -= used;
    return symbols;
  }
};

// Gives the bit that it stops at.
DEVICE u32 read_symbols(HuffmanReader reader, u8* target, u32 count) {
  NOT_UNROLLED for (; count && u64(target) % 4; --count) *target++ = u8(reader.read<1>());
  for (u32 word = 0; word < count / 4; ++word) {
    const u32 first_two = reader.read<2>();
    ((u32*)target)[word] = first_two | reader.read<2>() << 16;
  }
  NOT_UNROLLED for (u32 at = count & ~3u; at < count; ++at) target[at] = u8(reader.read<1>());
  return reader.bit;
}

// One stream or four, each on a lane of its own.
DEVICE bool decode_huffman(Input input, u32 streams, u8* target, u32 count, const HuffmanTable& table,
                           HuffmanStreams& shared) {
  const u32 share = (count + streams - 1) / streams, jump_bytes = 2 * (streams - 1);
  if (count < (streams == 1 ? 1 : 6) || input.size < jump_bytes) return false;
  const Input jumps = input.take(jump_bytes);
  for (u32 stream = 0; stream < streams; ++stream) {
    const u32 size = stream + 1 < streams ? jumps.bits(16 * stream, 16) : input.size;
    if (size > input.size) return false;
    const BitStream bits = BitStream::of(input.take(size));
    if (bits.is_overdrawn()) return false;
    ONE_LANE shared.streams[stream] = bits;
  }

  PerLane<bool> is_unsound;
  for (u32 done = 0; done < share; done += HUFFMAN_BATCH) {
    EACH_LANE(lane) {
      BitStream each[4];
      UNROLLED for (u32 stream = 0; stream < 4; ++stream) each[stream] = shared.streams[least(stream, streams - 1)];
      stage<HUFFMAN_WINDOW>(each, shared.windows, lane);
    }
    EACH_LANE(lane) {
      is_unsound[lane] = false;
      if (u32(lane) < streams) {
        BitStream& bits = shared.streams[lane];
        const u32 end = least((lane + 1) * share, count), first = least(lane * share + done, end);
        const i32 start = bits.window_start<HUFFMAN_WINDOW>();
        const HuffmanReader reader{table, shared.windows[lane], u32(bits.next_bit - start)};
        bits.next_bit = start + i32(read_symbols(reader, target + first, least(end - first, HUFFMAN_BATCH)));
        is_unsound[lane] = done + HUFFMAN_BATCH < share ? bits.is_overdrawn() : !bits.is_finished();
      }
    }
    if (ballot(is_unsound)) return false;
  }
  return true;
}

}  // namespace zstd

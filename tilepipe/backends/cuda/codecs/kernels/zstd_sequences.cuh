// The sequences of a Zstandard block (RFC 8878, 3.1.1.3.2). One lane follows the states and the repeated offsets
// through a batch, and then each lane reads the lengths of one sequence.
#pragma once
#include "sequences.cuh"
#include "zstd_fse.cuh"

namespace zstd {

enum Field : u32 { LITERAL_LENGTH, OFFSET, MATCH_LENGTH, FIELDS };
enum TableMode : u32 { PREDEFINED, ONE_SYMBOL, DESCRIBED, REPEATED };

struct FieldFormat {
  u32 first_cell, most_log, most_symbols, predefined_log, predefined_symbols;
  i8 predefined_shares[MOST_FSE_SYMBOLS];
  u8 extra_bits[MOST_FSE_SYMBOLS];
};

constexpr u32 LITERAL_CELLS = 0, OFFSET_CELLS = 512, MATCH_CELLS = 768, CELLS = 1280;

TABLE FieldFormat FORMATS[FIELDS] = {
    {LITERAL_CELLS, 9, 36, 6, 36,
     {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1},
     {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,  0,  0,  0,  0,  1,  1,
      1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}},
    {OFFSET_CELLS, 8, 32, 5, 29,
     {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1},
     {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
      16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31}},
    {MATCH_CELLS, 9, 53, 6, 53,
     {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,  1,  1,  1,  1,  1,  1, 1,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1},
     {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,  0,  0,  0,  0,  0,  0, 0,
      0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}},
};
TABLE u32 LEAST_LITERAL_BYTES[36] = {0,  1,  2,   3,   4,   5,    6,    7,    8,    9,     10,    11,
                                     12, 13, 14,  15,  16,  18,   20,   22,   24,   28,    32,    40,
                                     48, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536};
TABLE u32 LEAST_MATCH_BYTES[53] = {3,  4,   5,   6,   7,    8,    9,    10,   11,    12,    13,   14, 15, 16,
                                   17, 18,  19,  20,  21,   22,   23,   24,   25,    26,    27,   28, 29, 30,
                                   31, 32,  33,  34,  35,   37,   39,   41,   43,    47,    51,   59, 67, 83,
                                   99, 131, 259, 515, 1027, 2051, 4099, 8195, 16387, 32771, 65539};

struct RecentOffsets {
  u32 first, second, third;

  // Gives 0, which no match may have, for one less than an offset of 1.
  DEVICE u32 resolve(u32 value, bool has_literals) {
    const u32 choice = value - has_literals;
    u32 offset = value > 3 ? value - 3 : first - 1;
    offset = choice == 2 ? third : offset;
    offset = choice == 1 ? second : offset;
    offset = choice == 0 ? first : offset;
    third = choice > 1 ? second : third, second = choice > 0 ? first : second;
    return first = offset;
  }
};

// What a block leaves to the next.
struct SequenceTables {
  Cell cells[CELLS];
  u32 logs[FIELDS];
  RecentOffsets recent;
};

struct TableDescriptions {
  Distribution distributions[FIELDS];
  u32 bytes_left;  // none if they are unsound
};

DEVICE u32 mode_of(u32 field, u32 modes) { return modes >> (6 - 2 * field) & 3; }

DEVICE bool read_description(Input& input, u32 mode, const FieldFormat& format, Distribution& distribution) {
  if (mode == DESCRIBED) return read_distribution(input, format.most_log, format.most_symbols, distribution);
  if (mode == PREDEFINED) {
    distribution.log = format.predefined_log, distribution.symbols = format.predefined_symbols;
    for (u32 at = 0; at < format.predefined_symbols; ++at) distribution.shares[at] = format.predefined_shares[at];
  } else if (mode == ONE_SYMBOL) {
    if (!input.size || *input.bytes >= format.most_symbols) return false;
    const u32 symbol = *input.take(1).bytes;
    distribution.log = 0, distribution.symbols = symbol + 1;
    for (u32 at = 0; at <= symbol; ++at) distribution.shares[at] = at == symbol;
  }
  return true;
}

DEVICE bool read_sequence_tables(Input& input, bool may_repeat, SequenceTables& tables, TableDescriptions& shared) {
  if (!input.size) return false;
  const u32 modes = *input.take(1).bytes;
  if (modes & 3 || (!may_repeat && modes & modes >> 1 & 0b01010100)) return false;
  ONE_LANE {
    Input rest = input;
    NOT_UNROLLED for (u32 field = 0; field < FIELDS; ++field) {
      if (!read_description(rest, mode_of(field, modes), FORMATS[field], shared.distributions[field])) rest.size = 0;
    }
    shared.bytes_left = rest.size;
  }
  if (!shared.bytes_left) return false;
  input.take(input.size - shared.bytes_left);
  EACH_LANE(field) {
    if (u32(field) < FIELDS && mode_of(field, modes) != REPEATED) {
      const FieldFormat* format = FORMATS + field;
      tables.logs[field] = shared.distributions[field].log;
      build_cells(shared.distributions[field], tables.cells + format->first_cell,
                  [=](u32 symbol) { return format->extra_bits[symbol]; });
    }
  }
  return true;
}

constexpr u32 SEQUENCE_WINDOW = 384;
constexpr u32 MOST_BATCH_BITS = TEAM * (31 + 16 + 16 + 9 + 8 + 9);

struct alignas(16) CodedSequence {
  Cell literal, match;
  u32 offset, lengths_bit;  // the lengths' extra bits end there
};

struct SequenceReader {
  u32 windows[1][SEQUENCE_WINDOW];
  u32 states[FIELDS], bit;
  CodedSequence batch[TEAM];
};

// One lane's work. Gives the bit that it stops at.
DEVICE u32 follow_states(u32 bit, u32 count, bool is_last, SequenceTables& tables, SequenceReader& reader) {
  const u32* window = reader.windows[0];
  u32 literal_state = reader.states[LITERAL_LENGTH], offset_state = reader.states[OFFSET];
  u32 match_state = reader.states[MATCH_LENGTH];
  RecentOffsets recent = tables.recent;
  Cell sum{};
  for (u32 at = 0; at < count; ++at) {
    const Cell literal = tables.cells[LITERAL_CELLS + literal_state];
    const Cell offset = tables.cells[OFFSET_CELLS + offset_state];
    const Cell match = tables.cells[MATCH_CELLS + match_state];
    const u32 offset_bits = offset.symbol(), lengths_bit = bit - offset_bits;
    sum = {literal.fields + offset.fields + match.fields};
    bit -= sum.all_bits();
    const u32 bits = bits_from(window, bit);
    offset_state = offset.next_state(bits);
    match_state = match.next_state(bits >> offset.state_bits());
    literal_state = literal.next_state(bits >> (offset.state_bits() + match.state_bits()));
    const u32 value = 1u << offset_bits | low_bits(bits_from(window, lengths_bit), offset_bits);
    reader.batch[at] = {literal, match, recent.resolve(value, literal.symbol() != 0), lengths_bit};
  }
  reader.states[LITERAL_LENGTH] = literal_state, reader.states[OFFSET] = offset_state;
  reader.states[MATCH_LENGTH] = match_state, tables.recent = recent;
  // No states follow the last sequence.
  return is_last ? bit + sum.state_bits() : bit;
}

DEVICE sequences::Sequence with_lengths(CodedSequence coded, const u32* window) {
  const u32 literal_bits = coded.literal.extra_bits(), match_bits = coded.match.extra_bits();
  const u32 bits = bits_from(window, coded.lengths_bit - match_bits - literal_bits);
  return {0, LEAST_LITERAL_BYTES[coded.literal.symbol()] + low_bits(bits, literal_bits),
          LEAST_MATCH_BYTES[coded.match.symbol()] + low_bits(bits >> literal_bits, match_bits), coded.offset};
}

// Takes from `literals` those that the sequences use.
DEVICE bool decode_sequences(Input input, u32 count, Input& literals, sequences::Output& output, SequenceTables& tables,
                             SequenceReader& reader, sequences::Shared& executor) {
  BitStream stream = BitStream::of(input);
  if (stream.is_overdrawn()) return false;
  i32 start = stream.next_bit;
  for (u32 done = 0; done < count; done += TEAM) {
    if (u32(stream.next_bit - start) < MOST_BATCH_BITS) {
      start = stream.window_start<SEQUENCE_WINDOW>();
      EACH_LANE(lane) stage<SEQUENCE_WINDOW>({stream}, reader.windows, lane);
    }
    const u32 size = least<u32>(count - done, TEAM);
    const bool is_last = done + size == count;
    ONE_LANE {
      u32 bit = stream.next_bit - start;
      for (u32 field = 0; !done && field < FIELDS; ++field) {
        bit -= tables.logs[field];
        reader.states[field] = low_bits(bits_from(reader.windows[0], bit), tables.logs[field]);
      }
      reader.bit = follow_states(bit, size, is_last, tables, reader);
    }
    stream.next_bit = start + i32(reader.bit);
    if (is_last ? !stream.is_finished() : stream.is_overdrawn()) return false;

    PerLane<sequences::Sequence> batch;
    PerLane<u32> literal_starts;
    EACH_LANE(lane) {
      batch[lane] = u32(lane) < size ? with_lengths(reader.batch[lane], reader.windows[0]) : sequences::Sequence{};
      literal_starts[lane] = batch[lane].literal_bytes;
    }
    const u32 literal_bytes = exclusive_sum(literal_starts);
    if (literal_bytes > literals.size) return false;
    EACH_LANE(lane) batch[lane].literal_start = literal_starts[lane];
    if (!sequences::execute(batch, literals.take(literal_bytes).bytes, output, executor)) return false;
  }
  return true;
}

}  // namespace zstd

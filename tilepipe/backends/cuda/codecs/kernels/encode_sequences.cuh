// A block's sequences section (RFC 8878, 3.1.1.3.2). Each lane codes an equal share of the sequences.
#pragma once
#include "encode_fse.cuh"
#include "encode_matches.cuh"

namespace encode {

enum Field { LITERAL_LENGTH, OFFSET, MATCH_LENGTH, FIELDS };
constexpr int MOST_CODES = 53;

TABLE i8 PREDEFINED[FIELDS][MOST_CODES] = {
    {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1},
    {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1},
    {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,  1,  1,  1,  1,  1,  1, 1,
     1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1}};

// A field's symbol, and the low bits of its value that follow.
struct Code {
  u32 symbol, value, bits;
};

// Lengths below `PLAIN` are their own symbols, and from 4 * `PLAIN` on each power of two has one.
template <u32 PLAIN>
DEVICE Code length_code(u32 value) {
  const u32 top = highest_bit(value | 1);
  if (value < PLAIN) return {value, value, 0};
  if (value >= 4 * PLAIN) return {top + (PLAIN == 16 ? 19 : 36), value, top};
  const u32 past = value - PLAIN, bits = highest_bit(past | 4) - 1;
  return {PLAIN + 2 * (bits - 1) + (past >> bits), value, bits};
}

// The numbers of the three latest distances, the newest in the lowest four bits. Those of earlier blocks are unknown.
constexpr u32 UNKNOWN = 15, NO_HISTORY = 0xFFF;
DEVICE u32 place_in(u32 history, u32 number) {
  if (HASHING && number == HASHED) return 3;
  return (history & 15) == number ? 0 : (history >> 4 & 15) == number ? 1 : history >> 8 == number ? 2 : 3;
}
DEVICE u32 with_latest(u32 history, u32 number) {
  const u32 place = place_in(history, number), moved = place == 0 ? 0xF : place == 1 ? 0xFF : 0xFFF;
  return number == UNKNOWN ? history : (history & ~moved) | (history << 4 & moved) | number;
}

struct Sequences {
  struct List {
    Span spans[MOST_IN_SEGMENT * TEAM];
    // A distance's number. Later an index of `offset_values` in four bits, and the lengths' symbols in six each.
    u16 symbols[MOST_IN_SEGMENT * TEAM];
  };
  struct Shared {
    Fse<MOST_CODES, 8> tables[FIELDS];
    Note<80> descriptions[FIELDS];
    u32 modes[FIELDS], offset_values[3 + DISTANCES], passed[TEAM];
  };
  enum Mode : u32 { PREDEFINED_TABLE, ONE_SYMBOL, OWN_TABLE };

  List& list;
  Shared& shared;
  const u32 count, each, lanes;
  u32 size = 1, all_bits = 0;
  PerLane<u32> entry, bits_before;  // the three states that a lane starts from, a byte each

  // An odd share keeps the lanes in different banks.
  DEVICE Sequences(List& list, Shared& shared, u32 count)
      : list(list), shared(shared), count(count), each(greatest((count + TEAM - 1) / TEAM, 15u) | 1),
        lanes((count + each - 1) / each) {}

  DEVICE u32 share_end(u32 lane) const { return least((lane + 1) * each, count); }
  DEVICE u32 literal_length(u32 at) const { return list.spans[at].start() - (at ? list.spans[at - 1].end() : 0); }
  DEVICE u32 offset_value(u32 at) const {
    return list.spans[at].is_hashed() ? list.spans[at].distance() + 3 : shared.offset_values[list.symbols[at] & 15];
  }

  DEVICE void get_codes(u32 at, Code* codes) const {
    const u32 offset = offset_value(at);
    codes[LITERAL_LENGTH] = length_code<16>(literal_length(at));
    codes[OFFSET] = {highest_bit(offset), offset, highest_bit(offset)};
    codes[MATCH_LENGTH] = length_code<32>(list.spans[at].end() - list.spans[at].start() - 3);
  }

  // Makes the tables, and works the size out.
  DEVICE void plan(const u32* distances, u32* sums) {
    if (!count) return;
    EACH_LANE(lane) {
      if (lane < FIELDS * MOST_CODES) shared.tables[lane / MOST_CODES].counts[lane % MOST_CODES] = 0;
      if (lane < 3 + DISTANCES) shared.offset_values[lane] = lane < 3 ? lane + 1 : distances[lane - 3] + 3;
    }
    find_repeats();
    EACH_LANE(lane) {
      if (lane % 32 == 0 && lane / 32 < FIELDS) choose_table(lane / 32);
    }
    settle_states(sums);
    EACH_LANE(lane) {
      u32 bits = 0;
      run(lane, entry[lane], [&](u32, u32 more) { bits += more; });
      bits_before[lane] = bits;
    }
    all_bits = team_sum(bits_before, sums);
    size = description_start(FIELDS) + (all_bits + log(LITERAL_LENGTH) + log(OFFSET) + log(MATCH_LENGTH)) / 8 + 1;
  }

  // Turns distances into repeat offsets where it can, and counts the symbols. The history is a prefix scan.
  DEVICE void find_repeats() {
    PerLane<u32> history;
    EACH_LANE(lane) {
      u32 own = NO_HISTORY;
      for (u32 at = lane * each; at < share_end(lane); ++at) own = with_latest(own, list.symbols[at]);
      shared.passed[lane] = history[lane] = own;
    }
    for (u32 step = 1; step < lanes; step *= 2) {
      EACH_LANE(lane) {
        const u32 older = u32(lane) >= step ? shared.passed[lane - step] : NO_HISTORY, own = history[lane];
        history[lane] = with_latest(with_latest(with_latest(older, own >> 8), own >> 4 & 15), own & 15);
      }
      EACH_LANE(lane) shared.passed[lane] = history[lane];
    }
    EACH_LANE(lane) {
      u32 known = lane ? shared.passed[lane - 1] : NO_HISTORY;
      for (u32 at = lane * each; at < share_end(lane); ++at) {
        const u32 number = list.symbols[at], place = place_in(known, number);
        list.symbols[at] = u16(place == 3 ? 3 + number : place - (literal_length(at) == 0));
        known = with_latest(known, number);
        Code codes[FIELDS];
        get_codes(at, codes);
        list.symbols[at] |= u16(codes[LITERAL_LENGTH].symbol << 4 | codes[MATCH_LENGTH].symbol << 10);
#pragma unroll
        for (int field = 0; field < FIELDS; ++field) atomic_add(&shared.tables[field].counts[codes[field].symbol], 1);
      }
    }
  }

  DEVICE void choose_table(u32 field) {
    auto& table = shared.tables[field];
    auto& description = shared.descriptions[field];
    const u32 predefined_log = field == OFFSET ? 5 : 6;
    u32 first = 0;
    while (!table.counts[first]) ++first;
    if (table.counts[first] == count) {
      for (u32 symbol = 0; symbol < MOST_CODES; ++symbol) table.shares[symbol] = symbol == first;
      shared.modes[field] = ONE_SYMBOL, table.log = 0, description.size = 1, description.bytes[0] = u8(first);
    } else {
      table.normalize(count, field == OFFSET ? 6 : 8);
      NoteWriter writer(description.bytes);
      table.describe(writer);
      shared.modes[field] = OWN_TABLE, description.size = writer.size;
      const u32 own_cost = table.cost(table.shares, MOST_CODES, table.log) + 8 * BIT * writer.size;
      if (table.cost(PREDEFINED[field], MOST_CODES, predefined_log) <= own_cost) {
        for (u32 symbol = 0; symbol < MOST_CODES; ++symbol) table.shares[symbol] = PREDEFINED[field][symbol];
        shared.modes[field] = PREDEFINED_TABLE, table.log = predefined_log, description.size = 0;
      }
    }
    table.build();
  }

  // Codes a lane's share from the given states, and gives those after it. Lane 0 has the last sequences.
  template <class Put>
  DEVICE u32 run(u32 lane, u32 given, Put put) const {
    u32 states[FIELDS] = {given & 255, given >> 8 & 255, given >> 16};
    for (u32 turn = lane * each; turn < share_end(lane); ++turn) {
      Code codes[FIELDS];
      get_codes(count - 1 - turn, codes);
      u32 shed = 0, bits = 0;
#pragma unroll
      for (int step = 0; step < FIELDS; ++step) {
        const int field = (OFFSET + step) % FIELDS;
        const u32 state = states[field];
        const u32 more = turn ? shared.tables[field].step(states[field], codes[field].symbol) : 0;
        shed |= low_bits(state, more) << bits, bits += more;
      }
      put(shed, bits);
      const Code &literals = codes[LITERAL_LENGTH], &match = codes[MATCH_LENGTH], &offset = codes[OFFSET];
      put(low_bits(literals.value, literals.bits) | low_bits(match.value, match.bits) << literals.bits,
          literals.bits + match.bits);
      put(low_bits(offset.value, offset.bits), offset.bits);
    }
    return states[0] | states[1] << 8 | states[2] << 16;
  }

  // As `run`, for the states alone.
  DEVICE u32 skim(u32 lane, u32 given) const {
    u32 literals = given & 255, offset = given >> 8 & 255, match = given >> 16;
    for (u32 turn = greatest(lane * each, 1u); turn < share_end(lane); ++turn) {
      const u32 symbols = list.symbols[count - 1 - turn];
      shared.tables[LITERAL_LENGTH].step(literals, symbols >> 4 & 63);
      shared.tables[OFFSET].step(offset, highest_bit(offset_value(count - 1 - turn)));
      shared.tables[MATCH_LENGTH].step(match, symbols >> 10);
    }
    return literals | offset << 8 | match << 16;
  }

  // Each state follows from the one before, but soon forgets where it began. So every lane starts from a guess, and
  // again from where its neighbour ended, until nothing changes. That is the serial result, in a few hundred steps.
  DEVICE void settle_states(u32* sums) {
    Code last[FIELDS];
    get_codes(count - 1, last);
    u32 first = 0;
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) {
      first |= shared.tables[field].first_state(last[field].symbol) << 8 * field;
    }
    PerLane<u32> changes;
    PerLane<bool> is_stale;
    EACH_LANE(lane) entry[lane] = first, is_stale[lane] = u32(lane) < lanes;
    do {
      EACH_LANE(lane) {
        if (is_stale[lane]) shared.passed[lane] = skim(lane, entry[lane]);
      }
      EACH_LANE(lane) {
        const u32 given = lane && u32(lane) < lanes ? shared.passed[lane - 1] : first;
        changes[lane] = is_stale[lane] = given != entry[lane];
        entry[lane] = given;
      }
    } while (team_sum(changes, sums));
  }

  DEVICE u32 log(u32 field) const { return shared.tables[field].log; }
  DEVICE u32 description_start(u32 field) const {
    u32 start = count < 128 ? 2 : 3;
    for (u32 earlier = 0; earlier < field; ++earlier) start += shared.descriptions[earlier].size;
    return start;
  }

  DEVICE void write(u32* out, u32 start) const {
    if (!count) return;
    EACH_LANE(lane) {
      if (lane == 0) {
        BitWriter header(out, 8 * start);
        if (count >= 128) header.put(128 + count / 256, 8);
        header.put(count % 256, 8);
        header.put(shared.modes[LITERAL_LENGTH] << 6 | shared.modes[OFFSET] << 4 | shared.modes[MATCH_LENGTH] << 2, 8);
        header.finish();
      }
      for (u32 field = 0; field < FIELDS; ++field) {
        shared.descriptions[field].copy(lane, out, start + description_start(field));
      }
      if (u32(lane) < lanes) {
        BitWriter writer(out, 8 * (start + description_start(FIELDS)) + bits_before[lane]);
        const u32 states = run(lane, entry[lane], [&](u32 value, u32 bits) { writer.put(value, bits); });
        if (u32(lane) == lanes - 1) {
          for (int field = FIELDS; field--;) writer.put(states >> 8 * field & 255, log(field));
          writer.put(1, 1);
        }
        writer.finish();
      }
    }
  }
};

}  // namespace encode

// A deflate block's Huffman codes, and the header that describes them (RFC 1951, 3.2.2 and 3.2.7).
#pragma once
#include "encode_bits.cuh"
#include "encode_tree.cuh"

namespace encode {

// Always complete, with two symbols or more, since readers differ in which other codes they take.
template <u32 SYMBOLS, u32 LONGEST>
struct CanonicalCode {
  static constexpr u32 WORDS = (SYMBOLS + 31) / 32;

  u32 counts[SYMBOLS];  // less than 2^16 in all
  u32 codes[SYMBOLS];  // in the stream's order of bits, above four bits of length; 0 for an unused symbol
  u16 sums[2 * SYMBOLS], parents[2 * SYMBOLS], sorted[SYMBOLS];
  u32 of_length[LONGEST + 1], members[LONGEST + 1][WORDS];  // a bit for each symbol of a length
  u32 used, end;  // one more than the last that is used

  DEVICE void clear(u32 lane) {
    for (u32 symbol = lane; symbol < SYMBOLS; symbol += TEAM) counts[symbol] = codes[symbol] = 0;
    for (u32 at = lane; at < (LONGEST + 1) * WORDS; at += TEAM) members[at / WORDS][at % WORDS] = 0;
    if (lane <= LONGEST) of_length[lane] = 0;
    if (lane == 0) used = end = 0;
  }

  DEVICE u32 length(u32 symbol) const { return codes[symbol] & 15; }

  // Of a symbol and the extra bits after it.
  template <class Put>
  DEVICE void put(u32 symbol, u32 extra, u32 extra_bits, Put put_bits) const {
    const u32 code = codes[symbol];
    put_bits(code >> 4 | extra << (code & 15), (code & 15) + extra_bits);
  }

  DEVICE void build() {
    EACH_LANE(lane) {
      for (u32 symbol = lane; symbol < SYMBOLS; symbol += TEAM) {
        if (counts[symbol]) atomic_add(&used, 1), atomic_max(&end, symbol + 1);
      }
    }
    ONE_LANE {
      for (u32 symbol = 0; symbol < 2 && used < 2; ++symbol) {
        if (!counts[symbol]) counts[symbol] = 1, ++used, end = greatest(end, symbol + 1);
      }
    }
    EACH_LANE(lane) {
      for (u32 symbol = lane; symbol < SYMBOLS; symbol += TEAM) {
        const u32 count = counts[symbol];
        if (!count) continue;
        u32 rank = used - end;  // the unused symbols come first
        for (u32 other = 0; other < end; ++other) rank += counts[other] < count + (other < symbol);
        sorted[rank] = u16(symbol), sums[rank] = u16(count);
      }
    }
    ONE_LANE join_leaves<SYMBOLS>(sums, parents, used);
    EACH_LANE(lane) {
      for (u32 leaf = lane; leaf < used; leaf += TEAM) {
        u32 depth = 1;
        for (u32 node = parents[leaf]; node != used - 2 && depth < LONGEST; node = parents[SYMBOLS + node]) ++depth;
        atomic_add(&of_length[depth], 1);
      }
    }
    ONE_LANE limit_lengths<LONGEST>(of_length);
    EACH_LANE(lane) {
      for (u32 leaf = lane; leaf < used; leaf += TEAM) {
        u32 bits = LONGEST;
        for (u32 passed = of_length[bits]; passed <= leaf && bits > 1; passed += of_length[bits]) --bits;
        codes[sorted[leaf]] = bits;
        atomic_or(&members[bits][sorted[leaf] / 32], 1u << sorted[leaf] % 32);
      }
    }
    EACH_LANE(lane) {
      for (u32 symbol = lane; symbol < SYMBOLS; symbol += TEAM) {
        const u32 bits = codes[symbol];
        if (!bits) continue;
        u32 code = 0;
        for (u32 shorter = 1; shorter < bits; ++shorter) code = 2 * (code + of_length[shorter]);
        for (u32 word = 0; word < symbol / 32; ++word) code += count_ones(members[bits][word]);
        code += count_ones(low_bits(members[bits][symbol / 32], symbol % 32));
        codes[symbol] = reversed_bits(code) >> (32 - bits) << 4 | bits;
      }
    }
  }
};

constexpr u32 END_OF_BLOCK = 256, LENGTH_SYMBOLS = 286, DISTANCE_SYMBOLS = 30, HEADER_SYMBOLS = 19;
TABLE u8 HEADER_ORDER[HEADER_SYMBOLS] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};

// The header lists the lengths of the other two codes, with runs shortened. Each lane has two places in that list.
struct DeflateCodes {
  static constexpr u32 MOST_LISTED = LENGTH_SYMBOLS + DISTANCE_SYMBOLS, WORDS = MOST_LISTED / 32 + 1;
  static_assert(MOST_LISTED < 2 * TEAM, "two places for each lane, and one for the list's end");

  CanonicalCode<LENGTH_SYMBOLS, 15> lengths;  // and literals
  CanonicalCode<DISTANCE_SYMBOLS, 15> distances;
  CanonicalCode<HEADER_SYMBOLS, 7> header;
  u32 run_starts[WORDS];  // a bit for each place, and one for the list's end
  u32 header_listed;

  DEVICE void clear(u32 lane) {
    lengths.clear(lane), distances.clear(lane), header.clear(lane);
    if (lane < WORDS) run_starts[lane] = 0;
    if (lane == 0) header_listed = 4;
  }

  DEVICE u32 listed() const { return lengths.end + distances.end; }
  DEVICE u32 length_at(u32 at) const {
    return at < lengths.end ? lengths.length(at) : distances.length(at - lengths.end);
  }

  // From the counts of the lengths and the distances.
  DEVICE void build() {
    lengths.build(), distances.build();
    EACH_LANE(lane) {
      for (u32 at = lane; at <= listed(); at += TEAM) {
        const bool is_start = at == 0 || at == listed() || length_at(at) != length_at(at - 1);
        if (is_start) atomic_or(&run_starts[at / 32], 1u << at % 32);
      }
    }
    EACH_LANE(lane) visit(lane, [&](u32 symbol, u32, u32) { atomic_add(&header.counts[symbol], 1); });
    header.build();
    EACH_LANE(lane) {
      if (u32(lane) < HEADER_SYMBOLS && header.length(HEADER_ORDER[lane])) atomic_max(&header_listed, lane + 1);
    }
  }

  // A run is cut into the longest pieces that a symbol can stand for, so each place can tell if one begins there.
  template <class Visit>
  DEVICE void visit(u32 lane, Visit visitor) const {
    for (u32 at = 2 * lane; at < least(2 * lane + 2, listed()); ++at) {
      u32 word = at / 32, bits = run_starts[word] & ~0u >> (31 - at % 32);
      while (!bits && word) bits = run_starts[--word];
      const u32 length = length_at(at), first = 32 * word + highest_bit(bits) + (length != 0);  // of the repeats
      word = at / 32, bits = run_starts[word] & ~1u << at % 32;
      while (!bits && word + 1 < WORDS) bits = run_starts[++word];
      const u32 end = 32 * word + trailing_zeros(bits), into = length ? (at - first) % 6 : (at - first) % 138;
      const u32 piece = at < first ? 0 : least(end - at + into, length ? 6u : 138u);
      if (piece < 3) {
        visitor(length, 0, 0);
      } else if (into == 0) {
        const bool is_long = piece >= 11;
        visitor(length ? 16 : 17 + is_long, piece - (is_long ? 11 : 3), length ? 2 : is_long ? 7 : 3);
      }
    }
  }

  // What comes before the list.
  DEVICE u32 preamble_bits() const { return 17 + 3 * header_listed; }
  DEVICE void write_preamble(u32 lane, bool is_last, u32* out) const {
    constexpr u32 DYNAMIC = 2;
    const u32 sizes = (lengths.end - 257) | (distances.end - 1) << 5 | (header_listed - 4) << 10;
    if (lane == 0) put_at(out, 0, is_last | DYNAMIC << 1 | sizes << 3, 17);
    if (lane < header_listed) put_at(out, 17 + 3 * lane, header.length(HEADER_ORDER[lane]), 3);
  }

  template <class Put>
  DEVICE void put_list(u32 lane, Put put) const {
    visit(lane, [&](u32 symbol, u32 extra, u32 extra_bits) { header.put(symbol, extra, extra_bits, put); });
  }
};

}  // namespace encode

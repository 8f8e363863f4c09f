// Deflate (RFC 1951), with all lanes decoding at once.
//
// Each lane takes a stretch of a block's bits, and guesses that a token (a literal or a match) starts there. A Huffman
// decoder that starts wrongly soon falls into step, so most lanes end rightly even so. Each then starts again where the
// lane before it ended, until no start changes (Klein and Wiseman, 2003; Weissenberger and Schmidt, 2018). The first
// lane's start is known, so each pass settles at least one more. A last pass writes the literals and lists the matches.
#pragma once
#include "stream_window.cuh"

namespace deflate {

static_assert(TEAM == 32);

constexpr u32 STRETCH_WORDS = 17, STRETCH_BITS = 32 * STRETCH_WORDS;  // odd, to start the lanes in different banks
constexpr u32 MOST_MATCHES = 1024;
static_assert(MOST_MATCHES >= STRETCH_BITS / 2, "those of one stretch must fit");
constexpr u32 LONGEST_CODE = 15, END_SYMBOL = 256, LENGTH_SYMBOLS = 288, DISTANCE_SYMBOLS = 32, HEADER_SYMBOLS = 19;
constexpr u32 LONGEST_LONE_COPY = 24;

// A table's entry has the code's bits in its lowest 4 bits, a kind in the next 4, and a value in the rest.
// A kind below LITERAL is the number of extra bits of a length or a distance.
constexpr u32 LITERAL = 14, STOP = 15;
constexpr u32 END_OF_BLOCK = STOP << 4, NO_SYMBOL = 1 << 8 | STOP << 4;
DEVICE u32 bits_of(u32 entry) { return entry & 15; }
DEVICE u32 kind_of(u32 entry) { return entry >> 4 & 15; }
DEVICE u32 value_of(u32 entry) { return entry >> 8; }
DEVICE u32 lowest(u32 bits, u32 count) { return bits & ((1u << count) - 1); }

enum class Alphabet { header, lengths, distances };

// The value of a length is 3 less than its base. That of a distance, shifted by its extra bits, is 1 less.
DEVICE u32 entry_of(Alphabet alphabet, u32 symbol) {
  if (alphabet == Alphabet::distances) {
    if (symbol >= 30) return NO_SYMBOL;
    return symbol < 4 ? symbol << 8 : (2 + symbol % 2) << 8 | (symbol / 2 - 1) << 4;
  }
  if (symbol < END_SYMBOL) return symbol << 8 | LITERAL << 4;
  if (symbol == END_SYMBOL) return END_OF_BLOCK;
  if (symbol >= 285) return symbol == 285 ? 255 << 8 : NO_SYMBOL;
  const u32 number = symbol - 257, extra = number / 4 - 1;
  return number < 8 ? number << 8 : (4 + number % 4) << extra << 8 | extra << 4;
}

// A canonical Huffman code.
template <u32 SYMBOLS, u32 TABLE_BITS>
struct Code {
  u16 table[1 << TABLE_BITS];  // by the next bits; 0 where the code is longer
  u16 sorted[SYMBOLS];         // by code
  // By length: where its codes end, when padded to 15 bits, and where they begin in `sorted`.
  u32 ends[LONGEST_CODE + 1], firsts[LONGEST_CODE + 1];

  template <u32 SHORTEST>
  DEVICE u32 search(u32 bits) const {
    const u32 code = reversed_bits(bits) >> (32 - LONGEST_CODE);
    if (code >= ends[LONGEST_CODE]) return NO_SYMBOL | 1;
    u32 length = SHORTEST;
#pragma unroll
    for (u32 each = SHORTEST; each < LONGEST_CODE; ++each) length += code >= ends[each];
    return sorted[firsts[length] + ((code - ends[length - 1]) >> (LONGEST_CODE - length))];
  }

  DEVICE u32 entry(u32 bits) const {
    const u32 found = table[lowest(bits, TABLE_BITS)];
    return found ? found : search<TABLE_BITS + 1>(bits);
  }

  // As in zlib, a code must be complete, or else have just one symbol of one bit, or none.
  DEVICE bool build(Alphabet alphabet, const u8* lengths, u32 symbols) {
    EACH_LANE(lane) if (lane <= LONGEST_CODE) firsts[lane] = 0;
    EACH_LANE(lane) {
      for (u32 symbol = lane; symbol < symbols; symbol += TEAM) atomic_add(&firsts[lengths[symbol]], 1);
    }
    PerLane<u32> counts, before, shares;  // a lane to a length
    EACH_LANE(lane) {
      before[lane] = counts[lane] = lane && lane <= LONGEST_CODE ? firsts[lane] : 0;
      shares[lane] = counts[lane] << LONGEST_CODE >> lane;
    }
    const u32 used = exclusive_sum(before), space = exclusive_sum(shares);
    const bool is_sparse = used <= 1 && space == used << (LONGEST_CODE - 1) && alphabet != Alphabet::header;
    if (space != 1 << LONGEST_CODE && !is_sparse) return false;

    EACH_LANE(lane) if (lane <= LONGEST_CODE) {
      ends[lane] = shares[lane] + (counts[lane] << LONGEST_CODE >> lane);
      u32 at = firsts[lane] = before[lane];
      if (counts[lane]) {
        for (u32 symbol = 0; symbol < symbols; ++symbol) {
          if (lengths[symbol] == lane) sorted[at++] = symbol;
        }
      }
    }
    EACH_LANE(lane) {
      for (u32 at = lane; at < used; at += TEAM) sorted[at] = entry_of(alphabet, sorted[at]) | lengths[sorted[at]];
    }
    EACH_LANE(lane) {
      for (u32 bits = lane; bits < 1 << TABLE_BITS; bits += TEAM) {
        const u32 found = search<1>(bits);
        table[bits] = bits_of(found) <= TABLE_BITS ? found : 0;
      }
    }
    return true;
  }
};

struct Matches {
  u32 begins[MOST_MATCHES];
  u16 distances[MOST_MATCHES];
  u8 lengths_less_3[MOST_MATCHES];
  DEVICE u32 length(u32 number) const { return lengths_less_3[number] + 3; }
};

struct Header {
  Code<HEADER_SYMBOLS, 7> code;
  u8 lengths[LENGTH_SYMBOLS + DISTANCE_SYMBOLS];
  u32 end;  // 0 if it is not sound
};

struct Shared {
  StreamWindow<TEAM * STRETCH_WORDS + 2, false> window;
  Code<LENGTH_SYMBOLS, 11> lengths;
  Code<DISTANCE_SYMBOLS, 9> distances;
  u32 stretch_ends[TEAM];
  union {
    Header header;
    Matches matches;
  };
};

// The blocks are read from `bit` up to `end_bit` at most.
struct Stream {
  const u8* source;
  u32 source_bytes, bit, end_bit;
  u8* target;
  u32 target_bytes, written, farthest;
};

// Gives the bit at which the window begins.
DEVICE u32 move_window(const Stream& stream, Shared& shared) {
  shared.window.fill(stream.source, stream.source_bytes, stream.bit / 32);
  return stream.bit & ~31u;
}

// Repeats the `period` bytes at `from`. Loads come before stores, to wait for memory only once.
DEVICE void copy_alone(u8* to, const u8* from, u32 bytes, u32 period) {
  constexpr u32 EACH = 8;
  for (u32 done = 0, at = 0; done < bytes; done += EACH) {
    u8 loaded[EACH];
#pragma unroll
    for (u32 step = 0; step < EACH; ++step) {
      loaded[step] = done + step < bytes ? from[at] : 0;
      at = at + 1 == period ? 0 : at + 1;
    }
#pragma unroll
    for (u32 step = 0; step < EACH; ++step) {
      if (done + step < bytes) to[done + step] = loaded[step];
    }
  }
}

DEVICE void copy_together(u8* to, const u8* from, u32 bytes, u32 period) {
  constexpr u32 EACH = 9;  // enough for the longest match
  EACH_LANE(lane) {
    const u32 stride = period > TEAM ? TEAM : TEAM % period;
    for (u32 done = lane, at = period > TEAM ? lane : lane % period; done < bytes; done += EACH * TEAM) {
      u8 loaded[EACH];
#pragma unroll
      for (u32 step = 0; step < EACH; ++step) {
        loaded[step] = done + step * TEAM < bytes ? from[at] : 0;
        at += at + stride < period ? stride : stride - period;
      }
#pragma unroll
      for (u32 step = 0; step < EACH; ++step) {
        if (done + step * TEAM < bytes) to[done + step * TEAM] = loaded[step];
      }
    }
  }
}

// How many of the first `count`, which is less than 32, lie before `at`.
DEVICE u32 count_before(const u32* begins, u32 count, u32 at) {
  u32 found = 0;
#pragma unroll
  for (u32 step = TEAM / 2; step; step /= 2) found += found + step <= count && begins[found + step - 1] < at ? step : 0;
  return found;
}

// A lane to a match. It waits only for those that write what it reads.
DEVICE void copy_matches(const Matches& matches, u32 first, u32 count, u8* target) {
  PerLane<u32> awaited;
  PerLane<bool> flags;
  EACH_LANE(lane) {
    awaited[lane] = 0, flags[lane] = false;
    if (lane >= count) continue;
    const u32 *begins = matches.begins + first, length = matches.length(first + lane);
    const u32 from = begins[lane] - matches.distances[first + lane], end = least(from + length, begins[lane]);
    flags[lane] = length > LONGEST_LONE_COPY;
    if (end <= begins[0]) continue;
    u32 low = count_before(begins, lane, from);
    const u32 high = count_before(begins, lane, end);
    if (low && begins[low - 1] + matches.length(first + low - 1) > from) --low;
    awaited[lane] = (1u << high) - (1u << low);
  }
  const u32 long_ones = ballot(flags);
  for (u32 pending = ~0u >> (TEAM - count); pending;) {  // the first of them is always ready
    EACH_LANE(lane) {
      flags[lane] = (pending >> lane & 1) && !(awaited[lane] & pending);
      if (!flags[lane] || (long_ones >> lane & 1)) continue;
      const u32 begin = matches.begins[first + lane], distance = matches.distances[first + lane];
      copy_alone(target + begin, target + begin - distance, matches.length(first + lane), distance);
    }
    const u32 ready = ballot(flags);
    for (u32 left = ready & long_ones; left; left &= left - 1) {
      const u32 number = first + trailing_zeros(left);
      const u32 begin = matches.begins[number], distance = matches.distances[number];
      copy_together(target + begin, target + begin - distance, matches.length(number), distance);
    }
    pending &= ~ready;
  }
}

// Reads the tokens that begin from `bit` and before `end_bit` in the window. Gives the entry that stopped it, or 0.
template <class Sink>
DEVICE u32 read_tokens(const Shared& shared, u32& bit, u32 end_bit, Sink& sink) {
  u32 stop = 0;
  while (bit < end_bit && !stop) {
    const u32 bits = shared.window.peek(bit), later_bits = shared.window.peek(bit + 32);
    const u32 entry = shared.lengths.entry(bits), kind = kind_of(entry);
    bit += bits_of(entry);
    if (kind == LITERAL) {
      sink.literal(value_of(entry));
    } else if (kind == STOP) {
      stop = entry & ~15u;
    } else {
      const u32 rest = u32((u64(later_bits) << 32 | bits) >> ((bits_of(entry) + kind) & 31));
      const u32 second = shared.distances.entry(rest), extra = kind_of(second);
      if (extra == STOP) stop = NO_SYMBOL;
      bit += kind + bits_of(second) + extra;
      sink.match(3 + value_of(entry) + lowest(bits >> bits_of(entry), kind),
                 1 + (value_of(second) << extra) + lowest(rest >> bits_of(second), extra));
    }
  }
  return stop;
}

struct Counter {
  u32 bytes, matches;
  DEVICE void literal(u32) { ++bytes; }
  DEVICE void match(u32 length, u32) { bytes += length, ++matches; }
};

// Gathers literals into the words that are wholly this lane's. Matches overwrite their share of those later.
struct Writer {
  u8* target;
  Matches& matches;
  u32 at, number, farthest, words_begin, words_end;
  u32 word = 0;
  bool is_too_far = false;

  DEVICE void literal(u32 value) {
    if (at < words_begin || at >= words_end) target[at] = value;
    else word |= value << at % 4 * 8;
    advance(1);
  }
  DEVICE void match(u32 length, u32 distance) {
    is_too_far |= distance > least(at, farthest);
    matches.begins[number] = at, matches.distances[number] = distance, matches.lengths_less_3[number] = length - 3;
    ++number;
    advance(length);
  }
  DEVICE void advance(u32 bytes) {
    if (at % 4 + bytes >= 4) {
      if (at >= words_begin && at < words_end) ((u32*)target)[at / 4] = word;
      word = 0;
    }
    at += bytes;
  }
};

// Decodes up to one window of a block. Gives END_OF_BLOCK, NO_SYMBOL for any fault, or 0 if there is more.
DEVICE u32 decode_window(Stream& stream, Shared& shared) {
  if (stream.bit >= stream.end_bit) return NO_SYMBOL;
  const u32 window_bit = move_window(stream, shared);
  PerLane<u32> starts, limits, stops, bytes, matches;
  PerLane<bool> has_moved, flags;
  EACH_LANE(lane) {
    starts[lane] = lane ? lane * STRETCH_BITS : stream.bit - window_bit;
    limits[lane] = least((lane + 1) * STRETCH_BITS, stream.end_bit - window_bit);
    stops[lane] = bytes[lane] = matches[lane] = 0;
    has_moved[lane] = true;
  }
  u32 lanes = TEAM;
  for (u32 settled = 0; settled < lanes;) {
    EACH_LANE(lane) {
      if (has_moved[lane]) {
        Counter counter{0, 0};
        u32 bit = starts[lane];
        stops[lane] = read_tokens(shared, bit, limits[lane], counter);
        shared.stretch_ends[lane] = stops[lane] ? 0 : bit;
        bytes[lane] = counter.bytes, matches[lane] = counter.matches;
      }
      flags[lane] = stops[lane];
    }
    lanes = least(trailing_zeros(ballot(flags)) + 1, TEAM);
    EACH_LANE(lane) {
      const u32 start = lane ? shared.stretch_ends[lane - 1] : 0;
      has_moved[lane] = start && start != starts[lane];
      if (start) starts[lane] = start;
    }
    settled = trailing_zeros(ballot(has_moved));
  }

  PerLane<u32> bytes_before = bytes, matches_before = matches;
  exclusive_sum(bytes_before), exclusive_sum(matches_before);
  EACH_LANE(lane) {
    bytes[lane] += bytes_before[lane], matches[lane] += matches_before[lane];
    flags[lane] = matches[lane] > MOST_MATCHES;
  }
  lanes = least(lanes, u32(trailing_zeros(ballot(flags))));
  const u32 stop = from_lane(stops, lanes - 1);
  const u32 all_bytes = from_lane(bytes, lanes - 1), all_matches = from_lane(matches, lanes - 1);
  if (stop == NO_SYMBOL || all_bytes > stream.target_bytes - stream.written) return NO_SYMBOL;

  EACH_LANE(lane) {
    flags[lane] = false;
    if (lane >= lanes) continue;
    const u32 begin = stream.written + bytes_before[lane], end = stream.written + bytes[lane];
    Writer writer{stream.target, shared.matches, begin, matches_before[lane], stream.farthest, (begin + 3) & ~3u,
                  end & ~3u};
    read_tokens(shared, starts[lane], limits[lane], writer);
    flags[lane] = writer.is_too_far;
  }
  if (ballot(flags)) return NO_SYMBOL;
  for (u32 first = 0; first < all_matches; first += TEAM) {
    copy_matches(shared.matches, first, least(all_matches - first, u32(TEAM)), stream.target);
  }
  stream.bit = window_bit + from_lane(starts, lanes - 1), stream.written += all_bytes;
  return stop;
}

// For one lane. Gives the bit after them, or 0.
DEVICE u32 read_code_lengths(Shared& shared, u32 bit, u32 count) {
  for (u32 at = 0, length = 0; at < count;) {
    const u32 bits = shared.window.peek(bit), entry = shared.header.code.table[lowest(bits, 7)];
    const u32 symbol = value_of(entry);
    bit += bits_of(entry);
    if (symbol < 16) {
      shared.header.lengths[at++] = length = symbol;
      continue;
    }
    const u32 extra = symbol == 18 ? 7 : symbol - 14;
    const u32 end = at + (symbol == 18 ? 11 : 3) + lowest(bits >> bits_of(entry), extra);
    if (end > count || (symbol == 16 && !at)) return 0;
    bit += extra, length = symbol == 16 ? length : 0;
    while (at < end) shared.header.lengths[at++] = length;
  }
  return bit;
}

TABLE u8 HEADER_ORDER[HEADER_SYMBOLS] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
static_assert(31 + 17 + 3 * HEADER_SYMBOLS + 7 * (LENGTH_SYMBOLS + DISTANCE_SYMBOLS) < TEAM * STRETCH_BITS);

DEVICE bool read_codes(Stream& stream, bool is_fixed, u32 window_bit, Shared& shared) {
  Header& header = shared.header;
  u32 lengths = LENGTH_SYMBOLS, distances = DISTANCE_SYMBOLS;
  if (is_fixed) {
    EACH_LANE(lane) {
      for (u32 at = lane; at < lengths + distances; at += TEAM) {
        header.lengths[at] = at < 144 ? 8 : at < 256 ? 9 : at < 280 ? 7 : at < lengths ? 8 : 5;
      }
    }
  } else {
    const u32 bit = stream.bit - window_bit, counts = shared.window.peek(bit), given = 4 + lowest(counts >> 10, 4);
    lengths = 257 + lowest(counts, 5), distances = 1 + lowest(counts >> 5, 5);
    if (lengths > 286 || distances > 30) return false;
    EACH_LANE(lane) if (lane < HEADER_SYMBOLS) {
      header.lengths[HEADER_ORDER[lane]] = lane < given ? lowest(shared.window.peek(bit + 14 + 3 * lane), 3) : 0;
    }
    if (!header.code.build(Alphabet::header, header.lengths, HEADER_SYMBOLS)) return false;
    ONE_LANE header.end = read_code_lengths(shared, bit + 14 + 3 * given, lengths + distances);
    if (!header.end || !header.lengths[END_SYMBOL]) return false;
    stream.bit = window_bit + header.end;
  }
  return shared.lengths.build(Alphabet::lengths, header.lengths, lengths) &&
         shared.distances.build(Alphabet::distances, header.lengths + lengths, distances);
}

DEVICE bool copy_stored(Stream& stream, u32 window_bit, const Shared& shared) {
  const u32 begin = (stream.bit + 7) / 8 + 4, sizes = shared.window.peek(8 * (begin - 4) - window_bit);
  const u32 bytes = lowest(sizes, 16);
  stream.bit = 8 * (begin + bytes);
  if ((bytes ^ sizes >> 16) != 0xFFFF || stream.bit > stream.end_bit) return false;
  if (bytes > stream.target_bytes - stream.written) return false;
  copy_together(stream.target + stream.written, stream.source + begin, bytes, MOST_STREAM_BYTES);
  stream.written += bytes;
  return true;
}

// Whether the blocks fill just the bytes from `begin` to `end`, give just `target_bytes`, and reach no farther back.
DEVICE bool inflate(const u8* source, u32 begin, u32 end, u8* target, u32 target_bytes, u32 farthest, Shared& shared) {
  if (greatest(end, target_bytes) > MOST_STREAM_BYTES) return false;
  Stream stream{source, end, 8 * begin, 8 * end, target, target_bytes, 0, farthest};
  // Each block costs its tables, so a stream of nearly empty ones would hold the device for seconds.
  for (u32 blocks_left = 16 + target_bytes / 64; blocks_left && stream.bit < stream.end_bit; --blocks_left) {
    const u32 window_bit = move_window(stream, shared), start = shared.window.peek(stream.bit - window_bit);
    const u32 is_last = start & 1, type = start >> 1 & 3;
    stream.bit += 3;
    if (type == 0) {
      if (!copy_stored(stream, window_bit, shared)) return false;
    } else {
      if (type == 3 || !read_codes(stream, type == 1, window_bit, shared)) return false;
      u32 stop = 0;
      while (!stop) stop = decode_window(stream, shared);
      if (stop != END_OF_BLOCK) return false;
    }
    if (is_last) return (stream.bit + 7) / 8 == end && stream.written == target_bytes;
  }
  return false;
}

// For the checksums, which read the target again.
struct alignas(16) Sixteen {
  u32 words[4];
};

}  // namespace deflate

// TIFF's LZW (TIFF 6.0, section 13), 32 codes at a time.
//
// After a clear code, the place and width of a code follow from its number alone. The code 258 + n stands for the
// string of code number n, and then the first byte of the string of code number n + 1.
#pragma once
#include "stream_window.cuh"

namespace lzw {

static_assert(TEAM == 32);

constexpr u32 CLEAR = 256, END = 257, FIRST_STRING = 258;
constexpr u32 MOST_CODES = 3840;  // between two clear codes: the table is full by then
constexpr u32 WINDOW_WORDS = 256;
constexpr u32 BLANK_BYTES = 6;  // SHORT_BLANK in stream_ends.py

// A code that has been read, with the length and the first byte of its string.
struct String {
  u32 bits;
  static DEVICE String of(u32 code, u32 length, u32 first) { return {code << 20 | length << 8 | first}; }
  DEVICE u32 code() const { return bits >> 20; }
  DEVICE u32 length() const { return bits >> 8 & 0xFFF; }
  DEVICE u32 first() const { return bits & 0xFF; }
};

struct Shared {
  StreamWindow<WINDOW_WORDS, true> window;
  String strings[MOST_CODES];
};

// In bits after the clear code.
DEVICE u32 place(i32 number) {
  return 9 * number + greatest(number - 254, 0) + greatest(number - 766, 0) + greatest(number - 1790, 0);
}
DEVICE u32 width(u32 number) { return 9 + (number >= 254) + (number >= 766) + (number >= 1790); }

// Of the strings from number `known` on, only the codes are there yet.
DEVICE String measured(u32 code, u32 known, const String* strings) {
  u32 start = code, added = 0;
  for (; start >= FIRST_STRING + known; ++added) start = strings[start - FIRST_STRING].code();
  if (start < CLEAR) return String::of(code, added + 1, start);
  const String prefix = strings[start - FIRST_STRING];
  return String::of(code, prefix.length() + added + 1, prefix.first());
}

// From its last byte to its first, and in whole words where it can.
DEVICE void spell(String string, const String* strings, u8* target, u32 begin) {
  const u32 end = begin + string.length(), words_begin = (begin + 3) & ~3u, words_end = end & ~3u;
  u32 code = string.code(), word = 0;
  for (u32 at = end - 1; at > begin; --at) {
    const u32 byte = strings[code - FIRST_STRING + 1].first();
    code = strings[code - FIRST_STRING].code();
    word = word << 8 | byte;
    if (at < words_begin || at >= words_end) target[at] = byte;
    else if (at % 4 == 0) *(u32*)(target + at) = word;
  }
  if (begin == words_begin && begin < words_end) *(u32*)(target + begin) = word << 8 | code;
  else target[begin] = code;
}

DEVICE u32 code_at(const u8* source, u32 source_bytes, u32 bit, u32 bits) {
  u32 three = 0;
  for (u32 at = bit / 8; at < bit / 8 + 3; ++at) three = three << 8 | (at < source_bytes ? source[at] : 0);
  return three >> (24 - bits - bit % 8) & ((1 << bits) - 1);
}

// Some encoders write no end code, and some pad with zeros then. Many zeros are what is left of a lost end.
DEVICE bool ends_at(const u8* source, u32 source_bytes, u32 bit, u32 bits) {
  const u32 end_bit = 8 * source_bytes;
  if (bit + bits <= end_bit && code_at(source, source_bytes, bit, bits) == CLEAR) bit += bits, bits = 9;
  if (code_at(source, source_bytes, bit, bits) == END) return true;
  u32 zeros = 0;
  while (zeros < least(BLANK_BYTES, source_bytes) && !source[source_bytes - 1 - zeros]) ++zeros;
  if (zeros == BLANK_BYTES) return false;
  return bit + bits > end_bit || (bit + 8 >= end_bit - 8 * zeros && !code_at(source, source_bytes, bit, 8));
}

// imagecodecs takes as zeros the bits of a code's third byte, where that is the stream's last. Both must give the same.
DEVICE bool host_misreads(const u8* source, u32 source_bytes, u32 code_begin, u32 code_end) {
  if (code_begin / 8 + 3 != source_bytes || code_end <= 8 * (source_bytes - 1)) return false;
  return source[source_bytes - 1] >> (8 * source_bytes - code_end);
}

DEVICE bool decode(const u8* source, u32 source_bytes, u8* target, u32 target_bytes, u8*, Shared& shared) {
  if (source_bytes < 2 || greatest(source_bytes, target_bytes) > MOST_STREAM_BYTES) return false;
  if (code_at(source, source_bytes, 0, 9) != CLEAR) return false;  // as in the old style, with the lowest bit first
  String* const strings = shared.strings;
  u32 cleared_at = 9, known = 0, written = 0, window_bit = 0, clears_left = 16 + target_bytes / 16;
  shared.window.fill(source, source_bytes, 0);

  while (written < target_bytes) {
    if (cleared_at + place(known + TEAM) + 64 > window_bit + 32 * WINDOW_WORDS) {
      window_bit = (cleared_at + place(known)) & ~31u;
      shared.window.fill(source, source_bytes, window_bit / 32);
    }
    PerLane<u32> codes, begins;
    PerLane<bool> stops;
    EACH_LANE(lane) {
      const u32 number = known + lane, bit = cleared_at + place(number), bits = width(number);
      const u32 code = bit + bits <= 8 * source_bytes ? shared.window.peek(bit - window_bit) >> (32 - bits) : END;
      codes[lane] = code;
      stops[lane] = code == CLEAR || code == END || code >= FIRST_STRING + number || number >= MOST_CODES;
      if (!stops[lane]) strings[number] = String::of(code, 0, 0);
    }
    u32 count = trailing_zeros(ballot(stops));

    PerLane<String> found;
    EACH_LANE(lane) {
      found[lane] = lane < count ? measured(codes[lane], known, strings) : String{0};
      begins[lane] = found[lane].length();
    }
    u32 bytes = exclusive_sum(begins);
    if (bytes > target_bytes - written) {  // what is over may be padding
      EACH_LANE(lane) stops[lane] = lane < count && begins[lane] == target_bytes - written;
      count = trailing_zeros(ballot(stops)), bytes = target_bytes - written;
      if (count == TEAM) return false;
    }
    EACH_LANE(lane) if (lane < count) strings[known + lane] = found[lane];
    EACH_LANE(lane) if (lane < count) spell(found[lane], strings, target, written + begins[lane]);
    known += count, written += bytes;

    if (count < TEAM && written < target_bytes) {
      if (from_lane(codes, count) != CLEAR || !clears_left--) return false;
      cleared_at += place(known + 1), known = 0;
    }
  }
  const u32 end = cleared_at + place(known);
  if (known && host_misreads(source, source_bytes, end - width(known - 1), end)) return false;
  return ends_at(source, source_bytes, end, width(known));
}

}  // namespace lzw

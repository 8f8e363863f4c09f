// The tables of Finite State Entropy, Collet's form of Duda's tabled ANS (RFC 8878, 4.1.1). This is one lane's work.
#pragma once
#include "zstd_bits.cuh"

namespace zstd {

constexpr u32 MOST_FSE_SYMBOLS = 53;

// The shares sum to 2^log. One of -1 counts as 1, and marks a symbol that is rarer still.
struct Distribution {
  u32 log, symbols;
  i16 shares[MOST_FSE_SYMBOLS];
};

// The fields lie so that `all_bits` can be taken from the sum of three cells.
struct Cell {
  u32 fields;

  DEVICE static Cell of(u32 symbol, u32 extra_bits, u32 state_bits, u32 first_state) {
    return {state_bits | (state_bits + extra_bits) << 5 | symbol << 12 | first_state << 18};
  }
  DEVICE u32 state_bits() const { return fields & 31; }
  DEVICE u32 all_bits() const { return fields >> 5 & 127; }
  DEVICE u32 extra_bits() const { return all_bits() - state_bits(); }
  DEVICE u32 symbol() const { return fields >> 12 & 63; }
  DEVICE u32 next_state(u32 bits) const { return (fields >> 18) + low_bits(bits, state_bits()); }
};

DEVICE bool read_distribution(Input& input, u32 most_log, u32 most_symbols, Distribution& distribution) {
  const u32 log = 5 + input.bits(0, 4);
  if (log > most_log) return false;
  u32 bit = 4, symbols = 0;
  for (u32 left = 1u << log; left;) {
    if (symbols == most_symbols) return false;
    // Values run from 0 to left + 1, and the smallest take one bit less.
    const u32 width = highest_bit(left + 1), short_ones = (2u << width) - (left + 2);
    u32 value = input.bits(bit, width + 1);
    if (low_bits(value, width) < short_ones) {
      value = low_bits(value, width), bit += width;
    } else {
      value -= value >> width ? short_ones : 0, bit += width + 1;
    }
    distribution.shares[symbols++] = i16(i32(value) - 1);
    left -= value ? value - 1 : 1;
    for (u32 zeros = 3; value == 1 && zeros == 3; bit += 2) {
      zeros = input.bits(bit, 2);
      if (symbols + zeros > most_symbols) return false;
      for (u32 each = 0; each < zeros; ++each) distribution.shares[symbols++] = 0;
    }
  }
  if (bit > 8 * input.size) return false;
  input.take((bit + 7) / 8);
  distribution.log = log, distribution.symbols = symbols;
  return true;
}

// Uses up the shares, as counters. `extra_bits_of` a symbol is how many plain bits go with it.
template <class ExtraBits>
DEVICE void build_cells(Distribution& distribution, Cell* cells, ExtraBits extra_bits_of) {
  const u32 log = distribution.log, symbols = distribution.symbols, size = 1u << log;
  u32 common_cells = size;
  for (u32 symbol = 0; symbol < symbols; ++symbol) {
    if (distribution.shares[symbol] < 0) cells[--common_cells] = Cell::of(symbol, extra_bits_of(symbol), 0, 0);
  }
  // The step is odd, so it visits every cell.
  const u32 step = (size / 2 + size / 8 + 3) | 1;
  for (u32 symbol = 0, at = 0; symbol < symbols; ++symbol) {
    const i32 share = distribution.shares[symbol];
    const Cell cell = Cell::of(symbol, extra_bits_of(symbol), 0, 0);
    for (i32 left = share; left > 0; at = (at + step) & (size - 1)) {
      if (at < common_cells) cells[at] = cell, --left;
    }
    if (share < 0) distribution.shares[symbol] = 1;
  }
  for (u32 at = 0; at < size; ++at) {
    const Cell cell = cells[at];
    const u32 number = distribution.shares[cell.symbol()]++, state_bits = log - highest_bit(number);
    cells[at].fields = cell.fields + Cell::of(0, 0, state_bits, (number << state_bits) - size).fields;
  }
}

}  // namespace zstd

// Finite State Entropy tables (RFC 8878, 4.1), which are Duda's tabled asymmetric numeral systems. One lane builds one.
#pragma once
#include "encode_bits.cuh"

namespace encode {

template <int SYMBOLS, int MOST_LOG>
struct Fse {
  static_assert(MOST_LOG <= 8 && SYMBOLS <= 1 << MOST_LOG, "a cell's number is a byte, and each symbol needs a cell");

  // Collet's form of a step: adding `bias` to a state leaves in its upper half the number of bits that it sheds.
  struct alignas(8) Step {
    i32 bias, first;
  };

  Step steps[SYMBOLS];
  u32 counts[SYMBOLS], log;
  i16 shares[SYMBOLS];  // of the cells; -1 is one cell at the table's end
  u16 filled[SYMBOLS];
  u8 owners[1 << MOST_LOG], cells[1 << MOST_LOG];  // each cell's symbol, and the cells in order of symbol

  // Shares 2 ** `log` cells out by `counts`.
  DEVICE void normalize(u32 total, u32 most_log) {
    u32 used = 0;
    for (int symbol = 0; symbol < SYMBOLS; ++symbol) used += counts[symbol] != 0;
    const u32 bits = least(greatest(greatest(highest_bit(total), 6u) - 1, highest_bit(used) + 2), most_log);
    log = bits;
    i32 spare = 1 << bits;
#pragma unroll 1
    for (int symbol = 0; symbol < SYMBOLS; ++symbol) {
      const u32 count = counts[symbol];
      spare -= shares[symbol] = i16(count ? greatest(((count << bits) + total / 2) / total, 1u) : 0);
    }
    while (spare) {
      i32 largest = 0, most = 0;
      for (int symbol = 0; symbol < SYMBOLS; ++symbol) {
        if (shares[symbol] > most) most = shares[symbol], largest = symbol;
      }
      const i32 change = greatest(spare, -(most + 3) / 4);
      shares[largest] += change, spare -= change;
    }
  }

  // Of the counted symbols under the given shares, in parts of a bit.
  template <class Share>
  DEVICE u32 cost(const Share* given, int symbols, u32 bits) const {
    u32 sum = bits * BIT;
#pragma unroll 1
    for (int symbol = 0; symbol < symbols; ++symbol) {
      if (counts[symbol]) sum += counts[symbol] * (bits * BIT - logarithm(greatest<i32>(given[symbol], 1)));
    }
    return sum;
  }

  DEVICE void describe(NoteWriter& writer) const {
    writer.put(log - 5, 4);
    for (u32 symbol = 0, left = (1 << log) + 1; left > 1;) {
      const u32 share = shares[symbol++], value = share + 1, bits = highest_bit(left), spare = (2 << bits) - 1 - left;
      writer.put(value >> bits ? value + spare : value, value < spare ? bits : bits + 1);
      left -= share;
      if (share) continue;
      u32 zeros = 0;
      for (; !shares[symbol]; ++symbol) ++zeros;
      for (; zeros >= 3; zeros -= 3) writer.put(3, 2);
      writer.put(zeros, 2);
    }
    writer.finish();
  }

  // From `shares` and `log`.
  DEVICE void build() {
    const u32 bits = log, size = 1 << bits, stride = size / 2 + size / 8 + 3;
    u32 end = size, cell = 0, before = 0;
    for (int symbol = 0; symbol < SYMBOLS; ++symbol) {
      if (shares[symbol] < 0) owners[--end] = u8(symbol);
    }
#pragma unroll 1
    for (int symbol = 0; symbol < SYMBOLS; ++symbol) {
      const i32 given = shares[symbol], share = greatest(given, 1), shed = bits - highest_bit(share);
      if (!given) continue;
      steps[symbol] = {(shed << 16) - (share << shed), i32(before) - share};
      filled[symbol] = u16(before), before += share;
      for (i32 turn = 0; turn < given; ++turn) {
        owners[cell] = u8(symbol);
        do cell = (cell + stride) & (size - 1);
        while (cell >= end);
      }
    }
    for (cell = 0; cell < size; ++cell) cells[filled[owners[cell]]++] = u8(cell);
  }

  // A state is a cell's number. Of a symbol's cells this one reads the most bits, which a stream's end relies on.
  DEVICE u32 first_state(u32 symbol) const { return cells[steps[symbol].first + greatest<i32>(shares[symbol], 1)]; }

  // Takes a symbol into the state, and gives the number of the old state's low bits that must be written.
  DEVICE u32 step(u32& state, u32 symbol) const {
    const Step step = steps[symbol];
    const i32 whole = state + (1 << log), shed = (whole + step.bias) >> 16;
    state = cells[step.first + (whole >> shed)];
    return shed;
  }
};

}  // namespace encode

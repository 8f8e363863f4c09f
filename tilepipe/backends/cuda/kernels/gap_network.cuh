// The part of network.cu for a tile with missing pixels. They sort last, a second network finds every rank up to the
// full window's, and each window's count of them picks one. It takes one key of a word at a time.
#pragma once

constexpr int PICKED_ROWS = GAP_ROWS ? GAP_ROWS : 1;

struct Picked {
  int absent;
  Key keys[PICKS];  // the rank's, and for a mean the lower middle's
};

__device__ inline Key key_in(Key word, int half) { return LANES == 2 ? word >> 16 * half & 0xffff : word; }

// As `is_missing`, in fewer steps than by way of the bits. The keys of NaN lie beyond those of the infinities.
__device__ inline bool is_missing_key(const Job& job, Key key) {
  const Key least = key_of(FLIP | INFINITY_BITS), greatest = key_of(INFINITY_BITS);
  const bool is_nan = NEGATIVE_FLIP != 0 && key - least > greatest - least;
  return is_nan | (HAS_NODATA && (bits_of(key) & Key(job.nodata_mask)) == Key(job.nodata_value));
}

__device__ __forceinline__ void run_gap_network(const Job& job, const Key* staged, int half, Picked (&picked)[PICKED_ROWS][BX]) {
  const auto lesser = [](Key a, Key b) { return min(a, b); };
  const auto greater = [](Key a, Key b) { return max(a, b); };
  const auto load = [&](int z, int y, int x, u32& gaps, u32 bit) {
    Key key = key_in(staged[staged_at(z * HEIGHT + y, x)], half);
    if (is_missing_key(job, key)) key = Bits(~0ull), gaps |= bit;
    return key;
  };
#include "gaps.inc"
}

__device__ inline Key result_of(const Job& job, const Picked& picked, Key own) {
  Key result = bits_of(picked.keys[0]);
  if (PICKS > 1) {
    const Key mean = mean_of(bits_of(picked.keys[PICKS - 1]), result);
    if (!is_missing(job, mean)) result = mean;
  }
  const bool is_empty = picked.absent == WINDOW_PIXELS;
  if (is_empty) result = Key(job.marker);
  return (job.keep_holes || is_empty) && is_missing_key(job, own) ? bits_of(own) : result;
}

template <class Write>
__device__ __forceinline__ void filter_with_gaps(const Job& job, const Key* staged, Write write) {
  constexpr int BANDS = HALF / PICKED_ROWS;
  const int own_row = int(job.before[0]) * HEIGHT + int(job.before[1]);
#pragma unroll 1
  for (int band = threadIdx.x / 32; band < TZ * LANES * BANDS; band += WARPS) {
    const int z = band / (LANES * BANDS), half = band / BANDS % LANES, top = band % BANDS * PICKED_ROWS;
    const Key* first = staged + (z * HEIGHT + top) * PITCH + threadIdx.x % 32;
    Picked picked[PICKED_ROWS][BX];
    run_gap_network(job, first, half, picked);
#pragma unroll
    for (int row = 0; row < PICKED_ROWS; ++row) {
      Run run;
#pragma unroll
      for (int x = 0; x < BX; ++x) {
        const Key own = key_in(first[staged_at(own_row + row, u16(job.before[2] + x))], half);
        run.pixels[x] = Bits(result_of(job, picked[row][x], own));
      }
      write(z, top + row + half * HALF, run);
    }
  }
}

// Sorts a tile's pixels in shared memory, on only the bits in which their keys differ.
//
// An item is the next 16 bits of a key above the pixel's 16-bit index in the tile. The order of equal keys does not
// matter, so the first pass need not be stable: it takes a wide digit and places items with plain atomics.
#pragma once
#include "radix.cuh"
#include "tile.cuh"

constexpr int ITEMS = ceil_div(PIXELS, THREADS);
constexpr int FIRST_COUNTERS = 1 << FIRST_BITS;
constexpr u32 INDEX_MASK = 0xffff;
static_assert(PIXELS < INDEX_MASK && ITEMS <= 64, "a tile's indices must fit an item");

union alignas(16) Counters {
  u32 first[padded(FIRST_COUNTERS)];
  u32 later[8 * sizeof(Bits) > FIRST_BITS ? padded(DIGIT_COUNTERS) : 1];
};

// Stores the low 32 bits of each key at the pixel's index. Returns which of the thread's pixels are missing.
__device__ inline u64 load_keys(const Job& job, Tile& tile, u32* keys) {
  constexpr int AHEAD = ceil_div(ITEMS, ceil_div(ITEMS, 10));  // loads in flight
  u64 missing = 0;
  Key least = ~Key(0), greatest = 0;
#pragma unroll 1
  for (u32 first = 0; first < ITEMS; first += AHEAD) {
    Key bits[AHEAD];
#pragma unroll
    for (int next = 0; next < AHEAD; ++next)
      bits[next] = tile.bits(job, min((first + next) * THREADS + threadIdx.x, u32(PIXELS - 1)));
#pragma unroll
    for (int next = 0; next < AHEAD; ++next) {
      const u32 index = (first + next) * THREADS + threadIdx.x;
      const Key key = key_of(bits[next]);
      if (index < PIXELS) keys[index] = u32(key);
      if (!is_missing(job, bits[next])) {
        least = min(least, key), greatest = max(greatest, key);
      } else if (index < PIXELS) {
        missing |= 1ull << (first + next);
      }
    }
  }
  tile.widen_range(least, greatest);
  __syncthreads();
  return missing;
}

// Missing pixels go last and stay there, having every key bit set.
__device__ inline void sort_by_first_digit(Tile& tile, u32* items, u32* counters, u64 missing) {
  // Where the keys leave counters unused, lanes with equal keys spread over them instead of queueing for one.
  int spread = min(5, max(0, FIRST_BITS - tile.differing_bits()));
  const u32 own_slot = threadIdx.x % (1u << spread), low = u32(tile.low);
  const auto counter = [&](u32 key) { return counters + padded((key << spread | own_slot) % FIRST_COUNTERS); };
  const auto exists = [](int item) { return item < ITEMS - 1 || item * THREADS + threadIdx.x < PIXELS; };
  const auto is_sorted = [&](int item) { return exists(item) && !(CAN_BE_MISSING && missing >> item & 1); };
  u32 keys[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    keys[item] = exists(item) ? items[item * THREADS + threadIdx.x] - low : 0;
    if (is_sorted(item)) atomicAdd(counter(keys[item]), 1);
  }
  scan_counters<FIRST_COUNTERS>(counters, tile.warp_sums);
  const u32 thread = tile.afresh(threadIdx.x);
  spread = tile.afresh(spread);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const u32 key = keys[item];
    if (is_sorted(item)) items[atomicAdd(counter(key), 1)] = key >> FIRST_BITS << 16 | item * THREADS + thread;
  }
  for (; missing; missing &= missing - 1)
    items[PIXELS - 1 - atomicAdd(&tile.absent, 1)] = ~INDEX_MASK | (__ffsll(missing) - 1) * THREADS + thread;
  if (!exists(ITEMS - 1)) items[(ITEMS - 1) * THREADS + thread] = ~0u;
  __syncthreads();
}

template <int WIDTH>
__device__ inline void sort_by_digit(Tile& tile, u32* items, u32* counters, int shift) {
  const u32* stretch = items + threadIdx.x / 32 * ITEMS * 32 + threadIdx.x % 32;
  clear_counters<ceil_div(WARPS << WIDTH, 128) * 128>(counters);
  __syncthreads();
  u32 own[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    own[item] = stretch[32 * item];
    atomicAdd(&digit_counter(counters, (own[item] >> shift) % (1 << WIDTH)), 1);
  }
  scan_counters<(WARPS << WIDTH)>(counters, tile.warp_sums);
  shift = tile.afresh(shift);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    items[claim_place<WIDTH>(counters, (own[item] >> shift) % (1 << WIDTH))] = own[item];
  __syncthreads();
}

// Begins tile `number`, and sorts it. Afterwards `items` is in order and `space` is free.
__device__ inline void sort_in_shared_memory(const Job& job, u32 number, Tile& tile, u32* items, Counters& space) {
  u32* const counters = reinterpret_cast<u32*>(&space);
  __syncthreads();
  tile.begin(job, number);
  clear_counters<FIRST_COUNTERS>(counters);
  __syncthreads();
  sort_by_first_digit(tile, items, counters, load_keys(job, tile, items));
  tile.report_holes(job, number);
  if (8 * sizeof(Bits) <= FIRST_BITS) return;

  const int bits = tile.differing_bits();
#pragma unroll 1
  for (int done = FIRST_BITS; done < bits; done += DIGIT_BITS) {
    const int shift = 16 + (done - FIRST_BITS) % 16;
    if (sizeof(Bits) > 2 && shift == 16 && done > FIRST_BITS) {
#pragma unroll 4
      for (u32 place = threadIdx.x; place < PIXELS - tile.absent; place += THREADS) {
        const u32 index = items[place] & INDEX_MASK;
        items[place] = u32((key_of(tile.bits(job, index)) - tile.low) >> done) << 16 | index;
      }
    }
    if (8 * sizeof(Bits) > FIRST_BITS + DIGIT_BITS / 2 && bits - done > DIGIT_BITS / 2) {
      sort_by_digit<DIGIT_BITS>(tile, items, counters, shift);
    } else {
      sort_by_digit<DIGIT_BITS / 2>(tile, items, counters, shift);
    }
  }
}

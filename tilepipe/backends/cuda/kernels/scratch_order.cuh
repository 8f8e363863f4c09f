// Sorts the pixels of a tile of any size in global scratch memory, on only the bits in which their keys differ.
#pragma once
#include "radix.cuh"
#include "tile.cuh"

// A thread block has two buffers of items. The room to spare lets a reader run past the last one.
constexpr int BUFFER = SCRATCH_ITEMS / 2;
constexpr int DIGITS = 1 << DIGIT_BITS, STEP = THREADS * STEP_ITEMS;
static_assert(BUFFER >= PIXELS + 256 && THREADS >= DIGITS, "variants.py must reserve enough");

// An item is 32 bits of a key above the pixel's place, which is its z, y and x in bit fields.
__device__ constexpr int bit_length(int value) { return value ? 1 + bit_length(value / 2) : 0; }
constexpr int Y_SHIFT = bit_length(SX - 1), Z_SHIFT = Y_SHIFT + bit_length(SY - 1);
static_assert(Z_SHIFT + bit_length(SZ - 1) < 32, "a place must fit an item");

__device__ inline u32 x_of(u32 place) { return place % (1u << Y_SHIFT); }
__device__ inline u32 y_of(u32 place) { return (SZ == 1 ? place : place % (1u << Z_SHIFT)) >> Y_SHIFT; }
__device__ inline u32 z_of(u32 place) { return SZ == 1 ? 0 : place >> Z_SHIFT; }
__device__ inline u32 index_of(u32 place) { return (z_of(place) * SY + y_of(place)) * SX + x_of(place); }

struct alignas(16) SortSpace {
  u32 counters[padded(DIGIT_COUNTERS)];
  u32 totals[padded(DIGITS)];  // of the next pass's digits
  u32 shifts[DIGITS];          // from a staged item's position to its position in the whole tile
  u64 staged[STEP];
};

struct ScratchOrder {
  u64* items;  // in order, the missing pixels last
  u64* spare;
  int total;

  // For each result, a place or NO_ANSWER.
  __device__ u32* answers() const { return reinterpret_cast<u32*>(spare); }

  // For box_select.cuh.
  __device__ void locate(int position, int& row, int& column) const {
    const u32 place = position < total ? u32(items[position]) : 0;
    row = position < total ? z_of(place) * SY + y_of(place) : SZ * SY, column = x_of(place);
  }

  // Writes the results from their answers. Synchronises before.
  __device__ void finish(const Job& job, const Tile& tile) const {
    __syncthreads();
#pragma unroll 4
    for (int index = threadIdx.x; index < tile.size[0] * TY * TX; index += THREADS) {
      const u32 answer = answers()[index];
      tile.finish(job, index / (TY * TX), index / TX % TY, index % TX, answer == Tile::NO_ANSWER ? answer : index_of(answer));
    }
  }
};

// Gathers the pixels that the tile's results need, and counts their keys' lowest digits. Missing pixels go to the end
// of both buffers, and are never sorted.
__device__ inline void load_items(const Job& job, Tile& tile, const ScratchOrder& order, u32* totals) {
  constexpr int AHEAD = 4;  // loads in flight
  const u32 height = tile.size[1] + KY - 1, width = tile.size[2] + KX - 1, total = order.total;
  Key least = ~Key(0), greatest = 0;
  for (u32 first = 0; first < total; first += AHEAD * THREADS) {
    Key bits[AHEAD];
    u32 places[AHEAD];
#pragma unroll
    for (int next = 0; next < AHEAD; ++next) {
      const u32 index = min(first + next * THREADS + threadIdx.x, total - 1);
      const u32 row = width == SX ? index / SX : index / width, z = SZ == 1 ? 0 : row / height;
      const u32 y = row - z * height, x = index - row * width;
      bits[next] = tile.bits(job, z, y, x), places[next] = z << Z_SHIFT | y << Y_SHIFT | x;
    }
#pragma unroll
    for (int next = 0; next < AHEAD; ++next) {
      const u32 index = first + next * THREADS + threadIdx.x;
      const bool is_present = index < total && !is_missing(job, bits[next]);
      u32 target = index;
      if (CAN_BE_MISSING) {
        const u32 present = __ballot_sync(ALL_LANES, is_present);
        if (threadIdx.x % 32 == 0) target = atomicAdd(&tile.present, __popc(present));
        target = __shfl_sync(ALL_LANES, target, 0) + __popc(present & lanes_before());
      }
      if (is_present) {
        const Key key = key_of(bits[next]);
        least = min(least, key), greatest = max(greatest, key);
        order.items[target] = u64(key) << 32 | places[next];
        atomicAdd(&totals[padded(key % DIGITS)], 1);
      } else if (index < total) {
        target = total - 1 - atomicAdd(&tile.absent, 1);
        order.items[target] = order.spare[target] = places[next];
      }
    }
  }
  tile.widen_range(least, greatest);
  __syncthreads();
}

// One stable pass over the digit at `shift` of item - base, which also counts the digit after it. Items are ordered in
// shared memory a step at a time, so that they leave in runs: written singly, they cost ten times as much.
__device__ inline void sort_by_digit(Tile& tile, const ScratchOrder& order, SortSpace& space, int count, u32 base, int shift) {
  const auto digit_of = [&](u64 item, int lowest) { return (u32(item >> 32) - base) >> lowest % 32 & DIGITS - 1; };
  scan_counters<DIGITS>(space.totals, tile.warp_sums);
  u32 next_place = 0;  // for this thread's digit
  if (threadIdx.x < DIGITS) next_place = space.totals[padded(threadIdx.x)], space.totals[padded(threadIdx.x)] = 0;

  for (int start = 0; start < count; start += STEP) {
    const int first = start + threadIdx.x / 32 * 32 * STEP_ITEMS + threadIdx.x % 32;
    const u64 last_of_all = u64(base - 1) << 32;
    u64 own[STEP_ITEMS];
#pragma unroll
    for (int item = 0; item < STEP_ITEMS; ++item) own[item] = first + 32 * item < count ? order.items[first + 32 * item] : last_of_all;
    clear_counters<DIGIT_COUNTERS>(space.counters);
    __syncthreads();
#pragma unroll
    for (int item = 0; item < STEP_ITEMS; ++item) atomicAdd(&digit_counter(space.counters, digit_of(own[item], shift)), 1);
    scan_counters<DIGIT_COUNTERS>(space.counters, tile.warp_sums);
#pragma unroll
    for (int item = 0; item < STEP_ITEMS; ++item)
      space.staged[claim_place<DIGIT_BITS>(space.counters, digit_of(own[item], shift))] = own[item];
    __syncthreads();
    if (threadIdx.x < DIGITS) {
      // The last warp's counter has ended up at the end of its digit's run.
      const u32 run_start = threadIdx.x ? space.counters[padded(threadIdx.x * WARPS - 1)] : 0;
      space.shifts[threadIdx.x] = next_place - run_start;
      next_place += space.counters[padded((threadIdx.x + 1) * WARPS - 1)] - run_start;
    }
    __syncthreads();
#pragma unroll
    for (int item = 0; item < STEP_ITEMS; ++item) {
      const u32 position = item * THREADS + threadIdx.x;
      if (start + position >= count) break;
      const u64 staged = space.staged[position];
      order.spare[position + space.shifts[digit_of(staged, shift)]] = staged;
      if (sizeof(Bits) > 1) atomicAdd(&space.totals[padded(digit_of(staged, shift + DIGIT_BITS))], 1);
    }
  }
  __syncthreads();
}

// Begins tile `number`, and sorts it.
__device__ inline ScratchOrder sort_in_scratch(const Job& job, u32 number, Tile& tile, SortSpace& space) {
  __syncthreads();
  tile.begin(job, number);
  clear_counters<DIGITS>(space.totals);
  __syncthreads();
  u64* const scratch = job.scratch + u64(blockIdx.x) * SCRATCH_ITEMS;
  ScratchOrder order = {scratch, scratch + BUFFER, (tile.size[0] + KZ - 1) * (tile.size[1] + KY - 1) * (tile.size[2] + KX - 1)};
  load_items(job, tile, order, space.totals);
  tile.report_holes(job, number);

  // Digits are those of key - low, which loading could not know: the lowest digit's counts need only be rotated.
  const u32 rotated = space.totals[padded((threadIdx.x + u32(tile.low)) % DIGITS)];
  __syncthreads();
  if (threadIdx.x < DIGITS) space.totals[padded(threadIdx.x)] = rotated;

  const int present = order.total - tile.absent, bits = tile.differing_bits();
#pragma unroll 1
  for (int done = 0; done < bits; done += DIGIT_BITS) {
    if (sizeof(Bits) > 4 && done == 32) {
      clear_counters<DIGITS>(space.totals);
      __syncthreads();
      for (int index = threadIdx.x; index < present; index += THREADS) {
        const u32 place = u32(order.items[index]), high = u64(key_of(tile.bits(job, index_of(place))) - tile.low) >> 32;
        order.items[index] = u64(high) << 32 | place;
        atomicAdd(&space.totals[padded(high % DIGITS)], 1);
      }
    }
    sort_by_digit(tile, order, space, present, done < 32 ? u32(tile.low) : 0, done);
    order = {order.spare, order.items, order.total};
  }
  __syncthreads();
  return order;
}

// Any footprint and any size: sort a tile in global scratch, then slide each window along with a pivot.
//
// After Weiss 2025 ("Fast Isotropic Median Filtering"). A warp follows one window down a column of results. It keeps a
// pivot in the sorted order and the count of the window's pixels before it, updates the count from the pixels that
// enter and leave, and walks from the pivot to the wanted rank. All lanes work on the one window, so none diverges.
#include "radix.cuh"
#include "tile.cuh"

constexpr int STRIDE = 32 * STRIDE_WORDS;  // sorted pixels tested in one step of a walk
constexpr int BUFFER = ceil_div(PIXELS + STRIDE, 32) * 32;
static_assert(2 * BUFFER <= SCRATCH_ITEMS, "variants.py must reserve enough");

// An item is 32 bits of a key above the pixel's place, which is its z, y and x in bit fields.
__device__ constexpr int bit_length(int value) { return value ? 1 + bit_length(value / 2) : 0; }
constexpr int Y_SHIFT = bit_length(SX - 1), Z_SHIFT = Y_SHIFT + bit_length(SY - 1);
static_assert(Z_SHIFT + bit_length(SZ - 1) < 32, "a place must fit an item");

__device__ inline u32 x_of(u32 place) { return place % (1u << Y_SHIFT); }
__device__ inline u32 y_of(u32 place) { return (SZ == 1 ? place : place % (1u << Z_SHIFT)) >> Y_SHIFT; }
__device__ inline u32 z_of(u32 place) { return SZ == 1 ? 0 : place >> Z_SHIFT; }
__device__ inline u32 index_of(u32 place) { return (z_of(place) * SY + y_of(place)) * SX + x_of(place); }

// Gathers the pixels that the tile's results need. Missing ones go to the end of both buffers, and are never sorted.
__device__ inline void load_items(const Job& job, Tile& tile, const int (&span)[3], u64* items, u64* spare) {
  const u32 total = span[0] * span[1] * span[2];
  Key least = ~Key(0), greatest = 0;
  for (u32 first = threadIdx.x / 32 * 32; first < total; first += THREADS) {
    const u32 index = first + threadIdx.x % 32;
    const u32 clamped = min(index, total - 1), row = clamped / span[2], z = SZ == 1 ? 0 : row / span[1];
    const u32 y = row - z * span[1], x = clamped - row * span[2], place = z << Z_SHIFT | y << Y_SHIFT | x;
    const Key bits = tile.bits(job, z, y, x), key = key_of(bits);
    const bool is_present = index < total && !is_missing(job, bits);
    u32 target = index;
    if (CAN_BE_MISSING) {
      const u32 present = __ballot_sync(ALL_LANES, is_present);
      if (threadIdx.x % 32 == 0) target = atomicAdd(&tile.present, __popc(present));
      target = __shfl_sync(ALL_LANES, target, 0) + __popc(present & lanes_before());
    }
    if (is_present) {
      least = min(least, key), greatest = max(greatest, key);
      items[target] = u64(key) << 32 | place;
    } else if (index < total) {
      target = total - 1 - atomicAdd(&tile.absent, 1);
      items[target] = spare[target] = place;
    }
  }
  tile.widen_range(least, greatest);
  __syncthreads();
}

__device__ inline void sort_by_digit(Tile& tile, const u64* items, u64* out, u32* counters, int count, u64 base, int shift) {
  constexpr int AHEAD = 4;  // loads in flight
  const int each = ceil_div(count, THREADS) * 32;
  const int first = threadIdx.x / 32 * each, stop = min(first + each, count), lane = threadIdx.x % 32;
  const auto digit_of = [&](u64 item) { return u32((item - base) >> shift) % (1 << DIGIT_BITS); };
  clear_counters<DIGIT_COUNTERS>(counters);
  __syncthreads();
#pragma unroll AHEAD
  for (int index = first + lane; index < stop; index += 32) atomicAdd(&digit_counter(counters, digit_of(items[index])), 1);
  scan_counters<DIGIT_COUNTERS>(counters, tile.warp_sums);
  for (int start = first; start < stop; start += 32 * AHEAD) {
    u64 own[AHEAD];
#pragma unroll
    for (int next = 0; next < AHEAD; ++next) own[next] = items[min(start + 32 * next + lane, stop - 1)];
#pragma unroll
    for (int next = 0; next < AHEAD; ++next) {
      const bool is_active = start + 32 * next + lane < stop;
      const u32 target = claim_place<DIGIT_BITS>(counters, digit_of(own[next]), __ballot_sync(ALL_LANES, is_active));
      if (is_active) out[target] = own[next];
    }
  }
  __syncthreads();
}

// One window on its way through a sorted tile. Every lane of the warp holds the same values.
struct Slider {
  int z, y, x;
  int pivot, below;  // `below` of the window's pixels sort before `pivot`
  int count;         // pixels present

  __device__ bool holds(const Job& job, u32 place) const {
    const u32 dz = z_of(place) - z, dy = y_of(place) - y, dx = x_of(place) - x;
    const bool is_in_box = (SZ == 1 || dz < KZ) && dy < KY && dx < KX;
    return is_in_box && (IS_BOX || __ldg(job.footprint + (dz * KY + dy) * KX + dx));
  }

  // `moves` pairs the offset of an entering pixel with that of a leaving one.
  template <int PAIRS>
  __device__ void account_for_move(const int2* moves, const u32* ordinals, int present, bool has_holes) {
    const u32* corner = ordinals + (z * SY + y) * SX + x;
    int gained = 0, more_present = 0;
#pragma unroll 4
    for (int first = 0; first < PAIRS; first += 32) {
      const int pair = first + threadIdx.x % 32;
      if (pair < PAIRS) {
        const int2 move = __ldg(moves + pair);
        const int entering = corner[move.x], leaving = corner[move.y];
        gained += (entering < pivot) - (leaving < pivot);
        more_present += (entering < present) - (leaving < present);
      }
    }
    below += warp_sum(gained);
    if (has_holes) count += warp_sum(more_present);
  }

  // Walks to the pixel of `rank`. The one lane that meets it writes its index to `answer`.
  __device__ void find(const Job& job, const u32* places, int rank, u32* answer) {
    const bool is_descending = below > rank;
    u32 own[STRIDE_WORDS], words[STRIDE_WORDS];
    while (true) {
      if (is_descending) pivot -= STRIDE;
      int inside = 0;
#pragma unroll
      for (int word = 0; word < STRIDE_WORDS; ++word) own[word] = places[pivot + 32 * word + threadIdx.x % 32];
#pragma unroll
      for (int word = 0; word < STRIDE_WORDS; ++word) {
        words[word] = __ballot_sync(ALL_LANES, holds(job, own[word]));
        inside += __popc(words[word]);
      }
      if (is_descending) below -= inside;
      if (u32(rank - below) < u32(inside)) break;
      if (!is_descending) below += inside, pivot += STRIDE;
    }
    int skip = rank - below;
#pragma unroll
    for (int word = 0; word < STRIDE_WORDS; ++word) {
      if (words[word] >> threadIdx.x % 32 & 1 && __popc(words[word] & lanes_before()) == skip) *answer = own[word];
      skip -= __popc(words[word]);
    }
  }
};

__device__ inline void slide_windows(const Job& job, const int (&size)[3], const u32* places, const u32* ordinals,
                                     int present, int total, u32* answers) {
  const bool has_holes = CAN_BE_MISSING && present < total;
  const int2* moves = reinterpret_cast<const int2*>(job.moves);
  const int full_rank = rank_among(job, WINDOW_PIXELS);
  const int columns = size[0] * size[2], each = ceil_div(columns, WARPS), first = threadIdx.x / 32 * each;
  Slider top = {};
  for (int column = first; column < min(first + each, columns); ++column) {
    Slider slider = top;
    slider.z = column / size[2], slider.x = column % size[2];
    if (column == first || slider.x == 0) {
      int absent = 0;
      for (int index = present + threadIdx.x % 32; index < total; index += 32) absent += slider.holds(job, places[index]);
      slider.pivot = slider.below = 0, slider.count = WINDOW_PIXELS - warp_sum(absent);
    } else {
      slider.account_for_move<X_MOVES>(moves + Y_MOVES, ordinals, present, has_holes);
    }
    for (; slider.y < size[1]; ++slider.y) {
      if (slider.y) slider.account_for_move<Y_MOVES>(moves, ordinals, present, has_holes);
      u32* answer = answers + (slider.z * TY + slider.y) * TX + slider.x;
      if (slider.count) {
        slider.find(job, places, has_holes ? rank_among(job, slider.count) : full_rank, answer);
      } else if (threadIdx.x % 32 == 0) {
        *answer = Tile::NO_ANSWER;
      }
      if (slider.y == 0) top = slider;
    }
  }
}

__device__ inline void filter_tile(const Job& job, u32 number, Tile& tile, u32* counters) {
  u64* items = job.scratch + u64(blockIdx.x) * SCRATCH_ITEMS;
  u64* spare = items + BUFFER;
  __syncthreads();
  tile.begin(job, number);
  __syncthreads();
  const int size[3] = {tile.size[0], tile.size[1], tile.size[2]};
  const int span[3] = {size[0] + KZ - 1, size[1] + KY - 1, size[2] + KX - 1};
  load_items(job, tile, span, items, spare);

  const int total = span[0] * span[1] * span[2], present = total - tile.absent, bits = tile.differing_bits();
  for (int done = 0; done < bits; done += DIGIT_BITS) {
    if (sizeof(Bits) > 4 && done == 32) {
      for (int index = threadIdx.x; index < present; index += THREADS) {
        const u32 place = u32(items[index]);
        items[index] = u64(key_of(tile.bits(job, index_of(place))) - tile.low) >> 32 << 32 | place;
      }
    }
    sort_by_digit(tile, items, spare, counters, present, done < 32 ? u64(tile.low) << 32 : 0, 32 + done % 32);
    u64* const sorted = spare;
    spare = items, items = sorted;
  }

  u32* places = reinterpret_cast<u32*>(spare);
  u32* ordinals = places + BUFFER;
  for (int index = threadIdx.x; index < total + STRIDE; index += THREADS) {
    places[index] = index < total ? u32(items[index]) : 0;
    if (index < total) ordinals[index_of(u32(items[index]))] = index;
  }
  __syncthreads();
  u32* answers = reinterpret_cast<u32*>(items);
  slide_windows(job, size, places, ordinals, present, total, answers);
  __syncthreads();

  for (int index = threadIdx.x; index < size[0] * TY * TX; index += THREADS) {
    const int z = index / (TY * TX), y = index / TX % TY, x = index % TX;
    if (y < size[1] && x < size[2])
      tile.finish(job, z, y, x, answers[index] == Tile::NO_ANSWER ? Tile::NO_ANSWER : index_of(answers[index]));
  }
}

struct Shared {
  alignas(16) u32 counters[padded(DIGIT_COUNTERS)];
  Tile tile;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "variants.py must reserve enough");

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) pivot(const __grid_constant__ Job job) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (!has_work(job)) return;
  for (u32 tile = blockIdx.x; tile < job.tiles[3]; tile += gridDim.x)
    if (is_wanted(job, tile)) filter_tile(job, tile, shared.tile, shared.counters);
}

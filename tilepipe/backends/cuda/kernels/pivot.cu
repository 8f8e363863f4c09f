// Any footprint: sort a tile in global scratch, then slide each window along with a pivot.
//
// After Weiss 2025 ("Fast Isotropic Median Filtering"). A warp follows one window down a column of results. It keeps a
// pivot in the sorted order and the count of the window's pixels before it, updates the count from the pixels that
// enter and leave, and walks from the pivot to the wanted rank. All lanes work on the one window, so none diverges.
#include "scratch_order.cuh"

constexpr int STRIDE = 32 * STRIDE_WORDS;  // sorted pixels tested in one step of a walk
static_assert(BUFFER >= PIXELS + STRIDE, "a walk's last step must stay in the buffer");

// One window on its way through a sorted tile. Every lane of the warp holds the same values.
struct Slider {
  int z, y, x;
  int pivot, below;  // `below` of the window's pixels sort before `pivot`
  int count;         // pixels present

  __device__ bool holds(const Job& job, u32 place) const {
    const u32 dz = z_of(place) - z, dy = y_of(place) - y, dx = x_of(place) - x;
    const bool is_in_box = (SZ == 1 || dz < KZ) && dy < KY && dx < KX;
    return is_in_box && __ldg(job.footprint + (dz * KY + dy) * KX + dx);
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

  // Walks to the pixel of `rank`. The one lane that meets it writes its place to `answer`.
  // The walk ends for any pixels: `places` holds each place of the tile once, and `rank` is below `count`.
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

struct Shared {
  SortSpace space;
  Tile tile;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "variants.py must reserve enough");

__device__ inline void filter_tile(const Job& job, u32 number, Shared& shared) {
  const Tile& tile = shared.tile;
  ScratchOrder order = sort_in_scratch(job, number, shared.tile, shared.space);
  u32* places = reinterpret_cast<u32*>(order.spare);
  u32* ordinals = places + BUFFER;
#pragma unroll 4
  for (int position = threadIdx.x; position < order.total + STRIDE; position += THREADS) {
    const u32 place = position < order.total ? u32(order.items[position]) : 0;
    places[position] = place;
    if (position < order.total) ordinals[index_of(place)] = position;
  }
  __syncthreads();
  order.spare = order.items;  // the items have served, so the answers can take their place
  const int size[3] = {tile.size[0], tile.size[1], tile.size[2]};
  slide_windows(job, size, places, ordinals, order.total - tile.absent, order.total, order.answers());
  order.finish(job, tile);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) pivot(const __grid_constant__ Job job) {
  extern __shared__ uint4 memory[];
  for_each_tile(job, [&](u32 number) { filter_tile(job, number, *reinterpret_cast<Shared*>(memory)); });
}

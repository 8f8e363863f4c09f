// Footprints whose tile fits in shared memory. A patch's windows have nearly the same answers, so they share a pivot in
// the sorted order: each counts its pixels before the pivot, and they walk from there together.
#include "patches.cuh"

constexpr int WALK_WORDS = WALK_STEP / 32;
// From so many ranks away, counting again at a better pivot costs less than the walk.
constexpr int FAR = 16 + WINDOW_PIXELS / 16, MOST_COUNTS = 4;
constexpr int MIDDLE_LANE = PATCH_X + PATCH_X / 2;

// The pixels of the lane's window that sort before `position`. The note at a pixel's index is its position.
__device__ inline int count_before(const Job& job, const Shared& shared, const Patch& patch, int position) {
  const uint2* steps = reinterpret_cast<const uint2*>(job.moves + HOLDERS) + threadIdx.x % 32;
  const Item* corner = shared.items + patch.corner;
  int count = 0;
#pragma unroll 8
  for (int step = 0; step < COUNTING_STEPS; ++step) {
    const uint2 own = __ldg(steps + 32 * step);
    count += __popc(__ballot_sync(ALL_LANES, corner[own.x].note < position) & own.y);
  }
  return count;
}

// Moves `pivot` near the middle window's answer, by interpolation. Returns the lane's count before it.
__device__ inline int settle_pivot(const Job& job, const Shared& shared, const Patch& patch, int rank, int count, int& pivot) {
  const int wanted = __shfl_sync(ALL_LANES, rank, MIDDLE_LANE);
  int low = 0, before_low = 0, high = PIXELS - shared.tile.absent, before_high = __shfl_sync(ALL_LANES, count, MIDDLE_LANE);
#pragma unroll 1
  for (int counts = 1;; ++counts) {
    pivot = min(pivot + WALK_STEP / 2, high) / WALK_STEP * WALK_STEP;
    const int own = count_before(job, shared, patch, pivot), before = __shfl_sync(ALL_LANES, own, MIDDLE_LANE);
    if (before <= wanted) {
      low = pivot, before_low = before;
    } else {
      high = pivot, before_high = before;
    }
    const bool is_among_answers = __any_sync(ALL_LANES, own <= rank) && __any_sync(ALL_LANES, own > rank);
    if (is_among_answers || counts == MOST_COUNTS || abs(before - wanted) < FAR || wanted < 0) return own;
    pivot = low + (high - low) * (wanted - before_low) / (before_high - before_low);
  }
}

// The position of the pixel that is `skip` of the window's pixels from `pivot` on, or before it if that is negative.
// The walks end for any pixels: each index occurs once, and a window that `wants` an answer has one.
__device__ inline int walk(const Shared& shared, const Patch& patch, int pivot, int skip, bool wants) {
  const auto held = [&](int start) { return transpose(patch.holders(shared, shared.items[start + threadIdx.x % 32].index)); };
  u32 last_word = 0;
  int last_start = pivot, last_skip = 0, left = wants ? skip : -1;
#pragma unroll 1
  for (int start = pivot; __any_sync(ALL_LANES, left >= 0); start += WALK_STEP) {
#pragma unroll
    for (int step = 0; step < WALK_WORDS; ++step) {
      const u32 word = held(start + 32 * step);
      if (left >= 0) last_word = word, last_start = start + 32 * step, last_skip = left;
      left -= __popc(word);
    }
  }
  left = wants ? skip : 0;
#pragma unroll 1
  for (int start = pivot; __any_sync(ALL_LANES, left < 0); start -= WALK_STEP) {
#pragma unroll
    for (int step = 1; step <= WALK_WORDS; ++step) {
      const u32 word = held(start - 32 * step);
      if (left < 0) last_word = word, last_start = start - 32 * step, last_skip = left += __popc(word);
    }
  }
  return last_start + find_bit(last_word, last_skip);
}

__device__ inline void filter_tile(const Job& job, u32 number, Shared& shared) {
  const Tile& tile = shared.tile;
  prepare_patches(job, number, shared);
#pragma unroll 4
  for (int position = threadIdx.x; position < PIXELS; position += THREADS)
    shared.items[shared.items[position].index].note = position;
  __syncthreads();

  const int full_rank = rank_among(job, WINDOW_PIXELS), present = PIXELS - tile.absent;
  const bool has_holes = CAN_BE_MISSING && present < PIXELS;
  int pivot = u32(present) * u32(full_rank) / WINDOW_PIXELS;
  for_each_patch(tile, [&](const Patch& patch) {
    const int count = has_holes ? count_before(job, shared, patch, present) : WINDOW_PIXELS;
    const int rank = has_holes ? rank_among(job, count) : full_rank;
    const int before = settle_pivot(job, shared, patch, rank, count, pivot);
    const int position = walk(shared, patch, pivot, rank - before, count > 0);
    tile.finish(job, patch.z, patch.y, patch.x, count > 0 ? shared.items[position].index : Tile::NO_ANSWER);
    pivot = __shfl_sync(ALL_LANES, count > 0 ? position : pivot, 32 - PATCH_X / 2);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) patch_walk(const __grid_constant__ Job job) {
  extern __shared__ uint4 memory[];
  for_each_tile(job, [&](u32 number) { filter_tile(job, number, *reinterpret_cast<Shared*>(memory)); });
}

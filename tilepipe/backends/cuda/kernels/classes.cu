// Counts each of the different values in each window. In a sorted tile, equal values are runs.
//
// With ROOM it writes the lists of `Classes` in stages.py, and without it the least of the commonest values.
#include "patches.cuh"

// -0 counts as +0.
__device__ inline Key class_at(const Job& job, const Shared& shared, int position) {
  const Key bits = shared.tile.bits(job, shared.items[position].index);
  return NEGATIVE_FLIP != 0 && bits == FLIP ? 0 : bits;
}

// Calls `found(position, count)` for each class in the lane's window, in order. An item's note says that a run begins.
template <class Found>
__device__ inline void for_each_class(const Shared& shared, const Patch& patch, int present, Found found) {
  int position = 0, count = 0;
  bool has_ended = true;
#pragma unroll 1
  for (int start = 0; start < present; start += 32) {
    const Item item = shared.items[start + threadIdx.x % 32];
    const u32 holders = start + threadIdx.x % 32 < present ? patch.holders(shared, item.index) : 0;
    u32 beginnings = __ballot_sync(ALL_LANES, item.note != 0);
    for (u32 word = __any_sync(ALL_LANES, holders != 0) ? transpose(holders) : 0; word;) {
      const u32 through_first = word ^ (word - 1);
      if (has_ended || beginnings & through_first) {
        if (count) found(position, count);
        position = start + __popc(through_first) - 1, count = 0, has_ended = false;
      }
      beginnings &= ~through_first;
      const u32 run = ~beginnings & (beginnings - 1);
      count += __popc(word & run), word &= ~run;
    }
    has_ended |= beginnings != 0;
  }
  if (count) found(position, count);
}

__device__ inline void filter_tile(const Job& job, u32 number, Shared& shared) {
  const Tile& tile = shared.tile;
  prepare_patches(job, number, shared);
  const int present = PIXELS - tile.absent;
#pragma unroll 2
  for (int position = threadIdx.x; position < present; position += THREADS)
    shared.items[position].note = class_at(job, shared, position) != class_at(job, shared, max(position - 1, 0));
  __syncthreads();

  for_each_patch(tile, [&](const Patch& patch) {
    const bool has_result = tile.has_result(patch.z, patch.y, patch.x);
    Bits* const out = tile.out + patch.z * job.out_stride[1] + patch.y * job.out_stride[2] + patch.x;
    if constexpr (ROOM > 0) {
      const i64 step = job.out_stride[2] / (ROOM + 1);
      u16* const counts = job.counts + (out - job.out);
      int length = 0;
      for_each_class(shared, patch, present, [&](int position, int count) {
        if (!has_result) return;
        counts[++length * step] = count;
        if (HAS_VALUES) out[length * step] = Bits(tile.bits(job, shared.items[position].index));
      });
      if (has_result) *counts = length;
    } else {
      int best = 0, most = 0;
      for_each_class(shared, patch, present, [&](int position, int count) {
        if (count > most) best = position, most = count;
      });
      if (has_result) *out = Bits(class_at(job, shared, best));
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) classes(const __grid_constant__ Job job) {
  extern __shared__ uint4 memory[];
  for_each_tile(job, [&](u32 number) { filter_tile(job, number, *reinterpret_cast<Shared*>(memory)); });
}

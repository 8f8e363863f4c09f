// Boxes too large for tile_sort.cu: the same counting, over pixels sorted in global scratch memory.
#include "box_select.cuh"
#include "scratch_order.cuh"

struct Shared {
  union alignas(16) {
    SortSpace space;
    Masks masks;
  };
  Tile tile;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "variants.py must reserve enough");

__device__ inline void filter_tile(const Job& job, u32 number, Shared& shared) {
  const ScratchOrder order = sort_in_scratch(job, number, shared.tile, shared.space);
  const auto answer = [&](int result) -> u32& { return order.answers()[row_of(result) * TX + column_of(result)]; };
#pragma unroll
  for (int result = 0; result < RESULTS; ++result) answer(result) = Tile::NO_ANSWER;
  select_in_boxes(job, shared.tile, order, shared.masks,
                  [&](int result, int position) { answer(result) = u32(order.items[position]); });
  order.finish(job, shared.tile);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) wide_tile_sort(const __grid_constant__ Job job) {
  extern __shared__ uint4 memory[];
  for_each_tile(job, [&](u32 number) { filter_tile(job, number, *reinterpret_cast<Shared*>(memory)); });
}

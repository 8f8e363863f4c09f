// Boxes whose tile fits in shared memory: sort the pixels under a tile of windows once, then count through them.
#include "box_select.cuh"
#include "shared_order.cuh"

struct Shared {
  union alignas(16) {
    Counters counters;
    Masks masks;
  };
  u32 items[ITEMS * THREADS];
  Tile tile;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "variants.py must reserve enough");

struct Order {
  static constexpr int total = PIXELS;
  const u32* items;

  __device__ void locate(int position, int& row, int& column) const {
    const u32 index = position < PIXELS ? items[position] & INDEX_MASK : PIXELS;
    row = divided<SX>(index), column = index - row * SX;
  }
};

__device__ inline void filter_tile(const Job& job, u32 number, Shared& shared) {
  Tile& tile = shared.tile;
  sort_in_shared_memory(job, number, tile, shared.items, shared.counters);

  u32 answers[RESULTS];
#pragma unroll
  for (int result = 0; result < RESULTS; ++result) answers[result] = Tile::NO_ANSWER;
  select_in_boxes(job, tile, Order{shared.items}, shared.masks,
                  [&](int result, int position) { answers[result] = shared.items[position] & INDEX_MASK; });
#pragma unroll
  for (int result = 0; result < RESULTS; ++result)
    tile.finish(job, row_of(result) / TY, row_of(result) % TY, column_of(result), answers[result]);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) tile_sort(const __grid_constant__ Job job) {
  extern __shared__ uint4 memory[];
  for_each_tile(job, [&](u32 number) { filter_tile(job, number, *reinterpret_cast<Shared*>(memory)); });
}

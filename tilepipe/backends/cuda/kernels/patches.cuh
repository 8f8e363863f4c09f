// A warp takes a patch of 4 x 8 windows, one to each lane, through a tile's sorted pixels. Any footprint will do.
//
// The lanes read 32 sorted pixels, and look up which of the patch's windows hold each. Those 32 words, transposed, tell
// each lane which of the pixels its own window holds.
#pragma once
#include "bit_masks.cuh"
#include "shared_order.cuh"

constexpr int PATCH_Y = 4, PATCH_X = 8, PATCHES = TZ * TY * TX / 32;
static_assert(TY % PATCH_Y == 0 && TX % PATCH_X == 0 && PATCHES % WARPS == 0, "warps must cover the tile");

// Once the tile is sorted, the upper half of each item is free.
struct alignas(4) Item {
  u16 index, note;
};

struct Shared {
  union alignas(16) {
    Counters counters;
    u32 holders[HOLDERS];  // see patch_variants.py
  };
  Item items[ITEMS * THREADS + WALK_STEP];
  Tile tile;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "patch_variants.py must reserve enough");

// The caller synchronises after. Past the last pixel, a walk meets indices that are in no window.
__device__ inline void prepare_patches(const Job& job, u32 number, Shared& shared) {
  sort_in_shared_memory(job, number, shared.tile, reinterpret_cast<u32*>(shared.items), shared.counters);
  if (threadIdx.x < WALK_STEP) shared.items[ITEMS * THREADS + threadIdx.x] = {INDEX_MASK, 0};
  for (int index = threadIdx.x; index < HOLDERS / 4; index += THREADS)
    reinterpret_cast<uint4*>(shared.holders)[index] = __ldg(reinterpret_cast<const uint4*>(job.moves) + index);
}

struct Patch {
  int z, y, x;  // of the lane's window
  u32 corner;   // the index of the first window's

  // The windows that hold a pixel of the tile.
  __device__ u32 holders(const Shared& shared, u32 index) const { return shared.holders[min(index - corner, u32(HOLDERS - 1))]; }
};

// A warp's patches follow one another down the tile, so that each is like the last.
template <class Visit>
__device__ inline void for_each_patch(const Tile& tile, Visit visit) {
  constexpr int DOWN = TY / PATCH_Y, EACH = PATCHES / WARPS;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int turn = 0; turn < EACH; ++turn) {
    const int number = threadIdx.x / 32 * EACH + turn;
    const int y = number % DOWN * PATCH_Y, z = number / DOWN % TZ, x = number / (DOWN * TZ) * PATCH_X;
    if (tile.has_result(z, y, x)) visit(Patch{z, y + lane / PATCH_X, x + lane % PATCH_X, u32((z * SY + y) * SX + x)});
  }
}

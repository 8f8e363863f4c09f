// Counts through a tile's sorted pixels for all of its box windows together.
//
// Over the sorted order, bit i of a row's mask says whether pixel i lies in the rows (and layers) of that output row's
// windows, and a column's mask likewise. A window is the AND of the two, and its answer is the set bit at which the
// count passes the rank. AND and count over 256 bits, for 16 rows by 8 columns, is one tensor-core instruction.
#pragma once
#include "bit_masks.cuh"
#include "tile.cuh"

constexpr int ROWS = TZ * TY;
constexpr int GROUP = 256, GROUPS = CHUNK / GROUP;  // masks are built for CHUNK sorted pixels at a time
constexpr int MASK_PITCH = CHUNK / 32 + 4;          // the spare words spread the rows over the banks

// A warp owns 16 rows of PATCHES x 8 columns, and each of its threads four results in a patch.
constexpr int WARPS_ACROSS = WARPS / (ROWS / 16), PATCHES = TX / 8 / WARPS_ACROSS, RESULTS = 4 * PATCHES;
static_assert(ROWS % 32 == 0 && WARPS_ACROSS * ROWS == 16 * WARPS && PATCHES * WARPS_ACROSS * 8 == TX, "uneven tile");
static_assert(GROUPS <= 32 && (TZ == 1 || 32 % TY == 0), "a group's number takes 5 bits; layers share mask words");

__device__ inline int first_row() { return threadIdx.x / 32 / WARPS_ACROSS * 16; }
__device__ inline int first_column() { return threadIdx.x / 32 % WARPS_ACROSS * PATCHES * 8; }
__device__ inline int row_of(int result) { return first_row() + threadIdx.x % 32 / 4 + result / 2 % 2 * 8; }
__device__ inline int column_of(int result) { return first_column() + result / 4 * 8 + threadIdx.x % 4 * 2 + result % 2; }

using Masks = u32[ROWS + TX][MASK_PITCH];  // aligned to 16 bytes

// The bits from `start` up to `stop` that fall within a word.
__device__ inline u32 bit_range(int start, int stop) {
  return __funnelshift_lc(~0u, 0, max(stop, 0)) & ~__funnelshift_lc(~0u, 0, max(start, 0));
}

// Which of the 32 output rows from `first` have windows that hold a pixel of tile row `row`.
__device__ inline u32 rows_holding(int row, int first) {
  if (TZ == 1) return bit_range(row - KY + 1 - first, row + 1 - first);
  constexpr u32 IN_EVERY_LAYER = u32(0xffffffffull / ((1ull << (TY < 32 ? TY : 32)) - 1));
  const int z = divided<SY>(row), y = row - z * SY;
  return bit_range(y - KY + 1, min(y + 1, TY)) * IN_EVERY_LAYER & bit_range((z - KZ + 1) * TY - first, (z + 1) * TY - first);
}

// Builds the masks of the sorted pixels from `start`. The caller synchronises before; this does so after.
template <class Order>
__device__ inline void build_masks(const Order& order, Masks& masks, int start) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int turn = 0; turn < ceil_div(CHUNK, 4 * THREADS); ++turn) {
    const int word = (turn * WARPS + threadIdx.x / 32) * 4;
    if (CHUNK % (4 * THREADS) != 0 && word >= CHUNK / 32) break;
    int rows[4], columns[4];
#pragma unroll
    for (int next = 0; next < 4; ++next) order.locate(start + (word + next) * 32 + lane, rows[next], columns[next]);
#pragma unroll
    for (int first = 0; first < ROWS + TX; first += 32) {
      u32 words[4];
#pragma unroll
      for (int next = 0; next < 4; ++next) {
        const int stop = columns[next] + 1 - (first - ROWS);
        words[next] = transpose(first < ROWS ? rows_holding(rows[next], first) : bit_range(stop - KX, stop));
      }
      if (first + 32 <= ROWS + TX || first + lane < ROWS + TX)
        *reinterpret_cast<uint4*>(&masks[first + lane][word]) = {words[0], words[1], words[2], words[3]};
    }
  }
  __syncthreads();
}

// The eight mask words of one window in one group.
__device__ inline void load_window(const Masks& masks, int result, int group, u32 (&words)[8]) {
#pragma unroll
  for (int first = 0; first < 8; first += 4) {
    const uint4 row = *reinterpret_cast<const uint4*>(&masks[row_of(result)][group * 8 + first]);
    const uint4 column = *reinterpret_cast<const uint4*>(&masks[ROWS + column_of(result)][group * 8 + first]);
    words[first] = row.x & column.x, words[first + 1] = row.y & column.y;
    words[first + 2] = row.z & column.z, words[first + 3] = row.w & column.w;
  }
}

// Adds to each count the pixels of `group` that lie in its window.
__device__ inline void count_group(const Masks& masks, int group, int (&counts)[RESULTS]) {
  if constexpr (USE_TENSOR_CORES) {
    const int lane = threadIdx.x % 32;
    const u32* rows = &masks[first_row() + lane / 4][group * 8 + lane % 4];
    const u32 a0 = rows[0], a1 = rows[8 * MASK_PITCH], a2 = rows[4], a3 = rows[8 * MASK_PITCH + 4];
#pragma unroll
    for (int patch = 0; patch < PATCHES; ++patch) {
      const u32* columns = &masks[ROWS + first_column() + patch * 8 + lane / 4][group * 8 + lane % 4];
      int* sums = counts + 4 * patch;
      asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
          : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(columns[0]), "r"(columns[4]));
    }
  } else {
#pragma unroll
    for (int result = 0; result < RESULTS; ++result) {
      u32 words[8];
      load_window(masks, result, group, words);
#pragma unroll
      for (int word = 0; word < 8; ++word) counts[result] += __popc(words[word]);
    }
  }
}

// The place within `group` of the window's pixel that has `skip` of the window's pixels before it there.
__device__ inline int find_in_group(const Masks& masks, int result, int group, int skip) {
  u32 words[8];
  load_window(masks, result, group, words);
  int place = 0;
#pragma unroll
  for (int level = 2; level >= 0; --level) {
    const int half = 1 << level;
    int count = 0;
#pragma unroll
    for (int word = 0; word < half; ++word) count += __popc(words[word]);
    const bool is_later = count <= skip;
#pragma unroll
    for (int word = 0; word < half; ++word) words[word] = is_later ? words[half + word] : words[word];
    if (is_later) skip -= count, place += 32 * half;
  }
  return place + find_bit(words[0], skip);
}

// Calls `found(result, position)` with the sorted position of the answer of each of the thread's results that has one.
// `order` has `total` pixels, the missing ones last. Its `locate` gives the tile row (z * SY + y) and the column of a
// sorted pixel; past the last one, the row SZ * SY, which is in no window.
template <class Order, class Found>
__device__ inline void select_in_boxes(const Job& job, const Tile& tile, const Order& order, Masks& masks, Found found) {
  // A count starts at -(rank + 1), so it turns non-negative in the group that holds the answer.
  int counts[RESULTS] = {};
  const int present = order.total - (CAN_BE_MISSING ? tile.absent : 0);
  if (present < order.total) {
#pragma unroll 1
    for (int start = present; start < order.total; start += CHUNK) {
      build_masks(order, masks, start);
#pragma unroll 1
      for (int group = 0; group < GROUPS; ++group) count_group(masks, group, counts);
      __syncthreads();
    }
#pragma unroll
    for (int result = 0; result < RESULTS; ++result) counts[result] = ~rank_among(job, KZ * KY * KX - counts[result]);
  } else {
    const int rank = rank_among(job, KZ * KY * KX);
#pragma unroll
    for (int result = 0; result < RESULTS; ++result) counts[result] = ~rank;
  }

#pragma unroll 1
  for (int start = 0; start < present; start += CHUNK) {
    build_masks(order, masks, start);
    // As unsigned numbers, the greatest count * 32 + group is that of the last group to begin with a negative count.
    u32 latest[RESULTS] = {};
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
#pragma unroll
      for (int result = 0; result < RESULTS; ++result)
        latest[result] = max(latest[result], u32(counts[result]) * 32 + group);
      count_group(masks, group, counts);
    }
    int signs = 0;
#pragma unroll
    for (int result = 0; result < RESULTS; ++result) {
      if (int(latest[result] & ~counts[result]) < 0) {
        const int group = latest[result] % 32, before = int(latest[result]) >> 5;
        found(result, start + group * GROUP + find_in_group(masks, result, group, ~before));
      }
      signs |= counts[result];
    }
    if (__syncthreads_and(signs >= 0)) break;
  }
}

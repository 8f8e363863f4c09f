// The SZ x SY x SX pixels under a tile of windows, for the kernels that can leave out missing ones.
#pragma once
#include "job.cuh"

constexpr int SZ = TZ + KZ - 1, SY = TY + KY - 1, SX = TX + KX - 1, PIXELS = SZ * SY * SX;

// For a value within a tile. Below 2^16 one multiplication is exact, and the compiler's own division takes five steps.
template <u32 DIVISOR>
__device__ inline u32 divided(u32 value) {
  return PIXELS < 65536 && DIVISOR > 1 ? __umulhi(value, 0xffffffffu / DIVISOR + 1) : value / DIVISOR;
}

// Lives in shared memory. Its tables hold offsets in the source, negative for the constant, and so settle the edges.
struct Tile {
  i64 z_offsets[SZ], y_offsets[SY], x_offsets[SX];
  Bits* out;    // the first result
  int size[3];  // results within the image
  Key low, high;  // of the keys present
  u32 present, absent, zero;
  u32 warp_sums[WARPS];

  // The caller synchronises before and after.
  __device__ void begin(const Job& job, u32 number) {
    if (threadIdx.x >= SZ && threadIdx.x >= SY && threadIdx.x >= SX) return;
    const Corner corner(job, number);
    const auto offset = [&](int axis, i64 position, i64 stride) {
      const i64 index = source_index(job, axis, position + job.offset[axis]);
      return index < 0 ? -1 : index * stride;
    };
    for (int z = threadIdx.x; z < SZ; z += THREADS) z_offsets[z] = offset(0, corner.z + z, job.source_stride[1]);
    for (int x = threadIdx.x; x < SX; x += THREADS) x_offsets[x] = offset(2, corner.x + x, 1);
    for (int y = threadIdx.x; y < SY; y += THREADS) {
      // A flat tile takes its plane and layer into the rows' offsets, which saves a look-up for each pixel.
      const i64 layer = SZ == 1 ? offset(0, corner.z, job.source_stride[1]) : 0;
      const i64 row = offset(1, corner.y + y, job.source_stride[2]);
      y_offsets[y] = (layer | row) < 0 ? -1 : corner.plane * job.source_stride[0] + layer + row;
    }
    if (threadIdx.x != 0) return;
    out = corner.out(job, 0, 0, 0);
    size[0] = min(i64(TZ), job.out_size[0] - corner.z);
    size[1] = min(i64(TY), job.out_size[1] - corner.y);
    size[2] = min(i64(TX), job.out_size[2] - corner.x);
    low = ~Key(0), high = 0, present = absent = zero = 0;
  }

  // `value`, but the compiler cannot know. It would keep what one phase derived from it for the next, and spill it all.
  __device__ u32 afresh(u32 value) const { return value + zero; }

  __device__ Key bits(const Job& job, u32 z, u32 y, u32 x) const {
    const i64 layer = SZ == 1 ? 0 : z_offsets[z], row = y_offsets[y], column = x_offsets[x];
    return (layer | row | column) < 0 ? Key(job.cval) : __ldg(job.source + (layer + row + column));
  }

  __device__ Key bits(const Job& job, u32 index) const {
    const u32 row = divided<SX>(index), z = SZ == 1 ? 0 : divided<SY>(row);
    return bits(job, z, row - z * SY, index - row * SX);
  }

  // Every thread reports the range of the keys that it read.
  __device__ void widen_range(Key least, Key greatest) {
#pragma unroll
    for (int level = 0; level < 5; ++level) {
      least = min(least, __shfl_xor_sync(ALL_LANES, least, 1 << level));
      greatest = max(greatest, __shfl_xor_sync(ALL_LANES, greatest, 1 << level));
    }
    if (threadIdx.x % 32 == 0) atomicMin(&low, least), atomicMax(&high, greatest);
  }

  // Once `absent` is known.
  __device__ void report_holes(const Job& job, u32 number) const {
    if (CAN_BE_MISSING && threadIdx.x == 0 && job.holes != nullptr && absent) job.holes[0] = job.holes[1 + number] = 1;
  }

  __device__ int differing_bits() const { return high > low ? 64 - __clzll(u64(high - low)) : 0; }

  __device__ bool has_result(int z, int y, int x) const {
    return (TZ == 1 || z < size[0]) && y < size[1] && x < size[2];
  }

  // Writes the result at z, y, x of the tile. It `is_empty` if its window had no pixel present.
  __device__ void write(const Job& job, int z, int y, int x, Key result, bool is_empty, bool may_be_hole) const {
    if (CAN_BE_MISSING && is_empty) result = Key(job.marker);
    if (CAN_BE_MISSING && may_be_hole && (job.keep_holes || is_empty)) {
      const Key own = bits(job, z + job.before[0], y + job.before[1], x + job.before[2]);
      if (is_missing(job, own)) result = own;
    }
    out[(TZ > 1 ? z * job.out_stride[1] : 0) + y * job.out_stride[2] + x] = Bits(result);
  }

  // The same once the tile is sorted, from the index of the pixel that is the answer.
  static constexpr u32 NO_ANSWER = 0x7fffffff;
  __device__ void finish(const Job& job, int z, int y, int x, u32 answer) const {
    const bool is_empty = CAN_BE_MISSING && answer == NO_ANSWER;
    if (has_result(z, y, x)) write(job, z, y, x, is_empty ? 0 : bits(job, answer), is_empty, absent);
  }
};

// What every kernel is told, and how it reads pixels. "variant.cuh" is generated: see variant.py.
#pragma once

#include "edges.cuh"
#include "variant.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int WARPS = THREADS / 32;
constexpr bool CAN_BE_MISSING = NEGATIVE_FLIP != 0 || HAS_NODATA;

// launch.py packs these fields in this order. Strides count pixels, for plane, z and y; sizes are z, y, x.
struct Job {
  const Bits* source;
  Bits* out;
  i64 source_stride[3], out_stride[3], source_size[3], out_size[3];
  i64 offset[3];  // of the first window's corner in the source
  i64 before[3];  // of a window's own pixel from its corner
  i64 mode, keep_holes;
  u64 cval, nodata_mask, nodata_value, marker;
  double rule_times, rule_minus, rule_over;
  i64 tiles[4];  // along z, y and x, and in all
  // Flags, or null: [0] for any tile, and [1 + t] for tile t of the kernel that can leave out missing pixels.
  const u8* only;  // the tiles to do
  u8* holes;       // to be set for the tiles that have a missing pixel under them
  i64 hole_tile[3], hole_tiles[3];
  u64* scratch;
  const int* moves;
  const u8* footprint;
  u16* counts;  // for classes.cu
};

__device__ constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Keys order as the pixels do: see keys.py.
__device__ inline Key key_of(Key bits) { return bits ^ FLIP ^ (bits & FLIP ? NEGATIVE_FLIP : Key(0)); }
__device__ inline Key bits_of(Key key) { return key ^ FLIP ^ (key & FLIP ? Key(0) : NEGATIVE_FLIP); }

__device__ inline bool is_missing(const Job& job, Key bits) {
  const bool is_nan = NEGATIVE_FLIP != 0 && (bits & NEGATIVE_FLIP) > INFINITY_BITS;
  return is_nan | (HAS_NODATA && (bits & Key(job.nodata_mask)) == Key(job.nodata_value));
}

__device__ inline int rank_among(const Job& job, int present) {
  return min(present - 1, int((present * job.rule_times - job.rule_minus) / job.rule_over));
}

// The source's pixel at a position along an axis, or -1 for the constant.
__device__ inline i64 source_index(const Job& job, int axis, i64 position) {
  const i64 length = job.source_size[axis];
  return u64(position) < u64(length) ? position : index_beyond_edge(position, length, int(job.mode));
}

// The first result of a tile of TZ x TY x TX.
struct Corner {
  i64 plane, z, y, x;

  __device__ Corner(const Job& job, u32 tile) {
    const u32 row = tile / u32(job.tiles[2]);
    const u32 layer = row / u32(job.tiles[1]);
    plane = layer / u32(job.tiles[0]);
    z = i64(layer - u32(plane) * u32(job.tiles[0])) * TZ;
    y = i64(row - layer * u32(job.tiles[1])) * TY;
    x = i64(tile - row * u32(job.tiles[2])) * TX;
  }

  __device__ Bits* out(const Job& job, int dz, int dy, int dx) const {
    return job.out + plane * job.out_stride[0] + (z + dz) * job.out_stride[1] + (y + dy) * job.out_stride[2] + x + dx;
  }

  __device__ bool has_result(const Job& job, int dz, int dy, int dx) const {
    return z + dz < job.out_size[0] && y + dy < job.out_size[1] && x + dx < job.out_size[2];
  }
};

// The thread block's share of the tiles that are to be done.
template <class Filter>
__device__ inline void for_each_tile(const Job& job, Filter filter) {
  if (job.only != nullptr && !job.only[0]) return;
  for (u32 number = blockIdx.x; number < job.tiles[3]; number += gridDim.x)
    if (job.only == nullptr || job.only[1 + number]) filter(number);
}

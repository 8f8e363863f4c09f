// A `Stencil` of stages.py. A thread block stages the planes under a tile of windows, in shared memory if they fit
// and otherwise in its own part of the scratch, so that the loops over a window have constant strides and no edges.
// A thread computes ROWS windows, one below the other, which share most of their loads.
#include "program.cuh"

#define EACH_ROW _Pragma("unroll") for (int row = 0; row < ROWS; row++)
// Generated: Source, Planes, stage and compute.
#include "body.cuh"

// A thread stages every STEP-th pixel down a column.
constexpr int COLUMNS = SPAN_X < THREADS ? SPAN_X : THREADS, STEP = THREADS / COLUMNS;
constexpr int LOADS = (SPAN_Y + STEP - 1) / STEP, IN_FLIGHT = LOADS <= 24 ? LOADS : 16;

__device__ inline void stage_inside(Column<Source> column, int y, Planes& planes, int at) {
  column.pitch *= STEP;
#pragma unroll 1
  for (int first = 0; first < LOADS; first += IN_FLIGHT) {
    Source pixels[IN_FLIGHT];
    const auto is_staged = [&](int step) { return first + step < LOADS - 1 || y + (first + step) * STEP < SPAN_Y; };
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; step++, column.top += column.pitch)
      if (is_staged(step)) pixels[step] = column.read(0);
#pragma unroll
    for (int step = 0; step < IN_FLIGHT; step++)
      if (is_staged(step)) stage(planes, at + (y + (first + step) * STEP) * SPAN_X, pixels[step]);
  }
}

__device__ inline void stage_tile(const Job& job, const Place& corner, Planes& planes) {
  const int first = threadIdx.x / COLUMNS;
  if (first >= STEP) return;
  const i64 top = job.offset[1] + corner.y;
#pragma unroll 1
  for (int x = threadIdx.x % COLUMNS; x < SPAN_X; x += COLUMNS) {
#pragma unroll 1
    for (int z = 0; z < SPAN_Z; z++) {
      Place place{corner.plane, source_index(job, 0, corner.z + z), top + first, source_index(job, 2, corner.x + x)};
      const int at = z * SPAN_Y * SPAN_X + x;
      if ((place.z | top | place.x) >= 0 && top + SPAN_Y <= job.source_size[1]) {
        stage_inside(job.arrays[0].from<Source>(place), first, planes, at);
        continue;
      }
#pragma unroll 1
      for (int y = first; y < SPAN_Y; y += STEP) {
        place.y = source_index(job, 1, corner.y + y);
        const bool is_constant = (place.z | place.y | place.x) < 0;
        stage(planes, at + y * SPAN_X, is_constant ? from_bits<Source>(job.cval) : job.arrays[0].at<Source>(place));
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) stencil(const __grid_constant__ Job job) {
  extern __shared__ u64 shared[];
  Planes& planes = IN_SCRATCH ? reinterpret_cast<Planes*>(job.scratch)[blockIdx.x] : *reinterpret_cast<Planes*>(shared);
  const u32 tiles = u32(job.size[0] * job.size[1] * ((job.size[2] + TY - 1) / TY) * ((job.size[3] + TX - 1) / TX));
  u32 tile = blockIdx.x;
  do {
    u32 number = tile;
    const i64 left = next_tile(number, job.size[3], TX), top = next_tile(number, job.size[2], TY);
    const i64 z = next_tile(number, job.size[1], 1);
    if constexpr (HAS_PLANES) {
      if constexpr (IN_SCRATCH) __syncthreads();
      stage_tile(job, Place{number, z, top, left}, planes);
      __syncthreads();
    }
    const int x = threadIdx.x % TX, height = job.size[2] - top < TY ? int(job.size[2] - top) : TY;
    if (left + x >= job.size[3]) continue;
#pragma unroll 1
    for (int y = threadIdx.x / TX * ROWS; y < height; y += THREADS / TX * ROWS)
      compute(job, Place{number, z, top + y, left + x}, height - y, planes, y * SPAN_X + x);
  } while (IN_SCRATCH && (tile += gridDim.x) < tiles);
}

// A thread block stages the planes under a tile of windows, in shared memory if they fit and otherwise in its own part
// of the scratch, so that what reads them has constant strides and no edges. It needs Source, Planes and `stage`.
#pragma once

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

// Calls `visit(corner, planes)` for each of the thread block's tiles, once it is staged.
template <class Visit>
__device__ __forceinline__ void for_each_staged_tile(const Job& job, Visit visit) {
  extern __shared__ u64 shared[];
  Planes& planes = IN_SCRATCH ? reinterpret_cast<Planes*>(job.scratch)[blockIdx.x] : *reinterpret_cast<Planes*>(shared);
  const u32 tiles = u32(job.size[0] * job.size[1] * ((job.size[2] + TY - 1) / TY) * ((job.size[3] + TX - 1) / TX));
  u32 tile = blockIdx.x;
  do {
    u32 number = tile;
    const i64 left = next_tile(number, job.size[3], TX), top = next_tile(number, job.size[2], TY);
    const i64 z = next_tile(number, job.size[1], 1);
    const Place corner{number, z, top, left};
    if constexpr (HAS_PLANES) {
      if constexpr (IN_SCRATCH) __syncthreads();
      stage_tile(job, corner, planes);
      __syncthreads();
    }
    visit(corner, planes);
  } while (IN_SCRATCH && (tile += gridDim.x) < tiles);
}

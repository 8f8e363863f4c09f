// A `Stencil` of stages.py. A thread block stages the planes under a tile of windows, in shared memory if they fit
// and otherwise in its own part of the scratch, so that the loops over a window have constant strides and no edges.
#include "program.cuh"
// Generated: Source, Planes, stage and compute.
#include "body.cuh"

__device__ inline void stage_tile(const Job& job, const Place& corner, Planes& planes) {
  for (int at = threadIdx.x; at < SPAN_Z * SPAN_Y * SPAN_X; at += THREADS) {
    const Place place{corner.plane, source_index(job, 0, corner.z + at / (SPAN_Y * SPAN_X)),
                      source_index(job, 1, corner.y + at / SPAN_X % SPAN_Y), source_index(job, 2, corner.x + at % SPAN_X)};
    const bool is_constant = (place.z | place.y | place.x) < 0;
    stage(planes, at, is_constant ? from_bits<Source>(job.cval) : job.arrays[0].at<Source>(place));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) stencil(const __grid_constant__ Job job) {
  extern __shared__ u64 shared[];
  Planes& planes = IN_SCRATCH ? reinterpret_cast<Planes*>(job.scratch)[blockIdx.x] : *reinterpret_cast<Planes*>(shared);
  const u32 tiles = u32(job.size[0] * job.size[1] * ((job.size[2] + TY - 1) / TY) * ((job.size[3] + TX - 1) / TX));
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    u32 number = tile;
    const i64 left = next_cell(number, job.size[3], TX), top = next_cell(number, job.size[2], TY);
    const i64 z = next_cell(number, job.size[1], 1);
    if constexpr (HAS_PLANES) {
      __syncthreads();
      stage_tile(job, Place{number, z, top, left}, planes);
      __syncthreads();
    }
    const int x = threadIdx.x % TX;
#pragma unroll 1
    for (int y = threadIdx.x / TX; y < TY; y += THREADS / TX)
      if (top + y < job.size[2] && left + x < job.size[3])
        compute(job, Place{number, z, top + y, left + x}, planes, y * SPAN_X + x);
  }
}

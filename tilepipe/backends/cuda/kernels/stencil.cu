// A `Stencil` of stages.py. A thread computes ROWS windows, one below the other, which share most of their loads.
#include "program.cuh"

#define EACH_ROW _Pragma("unroll") for (int row = 0; row < ROWS; row++)
// Generated: Source, Planes, stage and compute.
#include "body.cuh"
#include "staging.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) stencil(const __grid_constant__ Job job) {
  for_each_staged_tile(job, [&](const Place& corner, const Planes& planes) {
    const int x = threadIdx.x % TX, height = job.size[2] - corner.y < TY ? int(job.size[2] - corner.y) : TY;
    if (corner.x + x >= job.size[3]) return;
#pragma unroll 1
    for (int y = threadIdx.x / TX * ROWS; y < height; y += THREADS / TX * ROWS)
      compute(job, Place{corner.plane, corner.z, corner.y + y, corner.x + x}, height - y, planes, y * SPAN_X + x);
  });
}

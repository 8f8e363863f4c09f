// `Chords` of stages.py. One plane holds a tile's results for runs of pixels, whose length doubles in place.
#include "program.cuh"
// Generated: Source, Planes, stage, Value, identity, combined, and the RUNS that begin at each of LEVEL_STARTS.
#include "body.cuh"
#include "staging.cuh"

constexpr int SPAN = SPAN_Z * SPAN_Y * SPAN_X, ROWS = TY * TX / THREADS, HELD = 16;

// A stretch reads only itself and what follows, so the stretches go in order. Runs that leave their row are never used.
__device__ inline void double_runs(Value* table, int length) {
#pragma unroll 1
  for (int first = threadIdx.x; first - int(threadIdx.x) < SPAN - length; first += HELD * THREADS) {
    Value doubled[HELD];
#pragma unroll
    for (int step = 0; step < HELD; step++) {
      const int at = first + step * THREADS;
      if (at < SPAN - length) doubled[step] = combined(table[at], table[at + length]);
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < HELD; step++)
      if (first + step * THREADS < SPAN - length) table[first + step * THREADS] = doubled[step];
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) chords(const __grid_constant__ Job job) {
  for_each_staged_tile(job, [&](const Place& corner, Planes& planes) {
    const int y = threadIdx.x / TX * ROWS, x = threadIdx.x % TX;
    Value totals[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) totals[row] = identity();
#pragma unroll 1
    for (int level = 0; level < LEVELS; level++) {
      if (level) double_runs(planes.p0, 1 << level - 1);
#pragma unroll 2
      for (u32 run = LEVEL_STARTS[level]; run < LEVEL_STARTS[level + 1]; run++) {
        const Value* first = planes.p0 + y * SPAN_X + x + RUNS[run];
#pragma unroll
        for (int row = 0; row < ROWS; row++) totals[row] = combined(totals[row], first[row * SPAN_X]);
      }
    }
    if (corner.x + x >= job.size[3]) return;
    const auto out = job.arrays[1].from<Value>(Place{corner.plane, corner.z, corner.y + y, corner.x + x});
#pragma unroll
    for (int row = 0; row < ROWS; row++)
      if (corner.y + y + row < job.size[2]) out[row] = totals[row];
  });
}

// The last two scans of a `Sweep` of stages.py in one kernel, so that nothing between them goes to device memory.
// A thread block runs down a SEGMENT of THREADS columns. It scans each band of ROWS rows across, in shared memory.
#include "scanning.cuh"

using Across = Cuts<SIDE_X, CHUNK_X>;

// A thread takes ROWS columns of one row. The results replace the states at the windows' first columns.
__device__ __forceinline__ void scan_across(States& band) {
  const int y = threadIdx.x % ROWS, x = threadIdx.x / ROWS * ROWS;
  const auto at = [&](int step) { return get(band, y * PITCH + x + step); };
  // The chunks' totals lie after the band.
  const int own_total = ROWS * PITCH + threadIdx.x;
  if constexpr (Across::TOTALS > 0) {
    if (x + Across::ODD + ROWS <= THREADS) put(band, own_total, total_of<ROWS, ROWS>(at, Across::ODD));
    __syncthreads();
  }
  State results[ROWS];
  if (x < TX) {
    const auto total = [&](int slot) { return get(band, own_total + (slot + 1) * ROWS); };
#pragma unroll
    for (int first = 0; first < ROWS; first += CHUNK_X)
      scan_chunk<Across, ROWS>(at, total, first, [&](int step, State state) { results[step] = state; });
  }
  __syncthreads();
  if (x < TX) {
#pragma unroll
    for (int step = 0; step < ROWS; step++) put(band, y * PITCH + x + step, results[step]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) box_scan(const __grid_constant__ Job job) {
  extern __shared__ u64 shared[];
  States& band = *reinterpret_cast<States*>(shared);
  const int x = threadIdx.x;
  u32 number = blockIdx.x;
  const i64 left = next_tile(number, job.size[3], TX), top = next_tile(number, job.size[2], SEGMENT);
  const i64 z = next_tile(number, job.size[1], 1), plane = number;

  // A column that no window needs repeats the last that one does, and so takes no slow path beyond the edge.
  Scanner scanner(job, plane, z, top, minimum(left + x, job.size[3] + SIDE_X - 2));
#pragma unroll 1
  for (i64 row = top; row < top + SEGMENT && row < job.size[2]; row += ROWS) {
    scanner.scan(row, [&](int y, State state) { put(band, y * PITCH + x, state); });
    __syncthreads();
    scan_across(band);
    __syncthreads();
    // Each thread reads only the column that it writes next, so no barrier follows.
    if (x < TX && left + x < job.size[3])
      finish_column<ROWS, 1>(job, Place{plane, z, row, left + x}, job.size[2] - row, [&](int y) { return get(band, y * PITCH + x); });
  }
}

// The last scan of a `Sweep` too wide for box_scan.cu. A thread block holds a stretch of one row in shared memory, so
// the states that come from the scan down the columns are read once, and need no turn.
#include "scanning.cuh"

using Across = Cuts<SIDE, CHUNK>;
static_assert(CHUNK == ROWS && TX % ROWS == 0 && TX + SIDE <= THREADS * ROWS, "a thread takes one chunk");

// A gap after each chunk spreads the threads over the banks. The chunks' totals lie in the gaps.
__device__ constexpr int spread(int column) { return column + column / ROWS; }

extern "C" __global__ void __launch_bounds__(THREADS) row_scan(const __grid_constant__ Job job) {
  extern __shared__ u64 shared[];
  States& row = *reinterpret_cast<States*>(shared);
  u32 number = blockIdx.x;
  const i64 left = next_tile(number, job.size[3], TX), y = next_tile(number, job.size[2], 1);
  const i64 z = next_tile(number, job.size[1], 1), plane = number;
  const int width = int(minimum(i64(TX), job.size[3] - left));
#pragma unroll
  for (int step = 0; step < ROWS; step++) {
    const int column = step * THREADS + threadIdx.x;
    const Place place{plane, z, y, left + minimum(column, width + SIDE - 2)};
    put(row, spread(column), element(job, sources_from(job, place), 0, false));
  }
  __syncthreads();

  const int x = threadIdx.x * ROWS, own = threadIdx.x * (ROWS + 1);
  const auto at = [&](int step) { return get(row, own + spread(step)); };
  if (x + Across::ODD + ROWS <= THREADS * ROWS) put(row, own + ROWS, total_of<ROWS, ROWS>(at, Across::ODD));
  __syncthreads();
  State results[ROWS];
  const auto total = [&](int slot) { return get(row, own + ROWS + (slot + 1) * (ROWS + 1)); };
  if (x < width) scan_chunk<Across, ROWS>(at, total, 0, [&](int step, State state) { results[step] = state; });
  __syncthreads();
  if (x < width) {
#pragma unroll
    for (int step = 0; step < ROWS; step++) put(row, own + step, results[step]);
  }
  __syncthreads();
  // Threads with no result left write the last one again: loads without branches can all be in flight at once.
#pragma unroll(FINISH_UNROLL)
  for (int step = 0; step < TX / THREADS + (TX % THREADS > 0); step++) {
    const int column = minimum(step * THREADS + int(threadIdx.x), width - 1);
    finish(results_from(job, Place{plane, z, y, left + column}), 0, get(row, spread(column)));
  }
}

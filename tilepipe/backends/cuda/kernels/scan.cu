// A `Scan` of stages.py. A warp runs down a SEGMENT of 32 columns, one to each thread, so its loads are coalesced.
// Each ROWS results pass through shared memory, so that its stores are coalesced even where the scan turns.
#include "scanning.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) scan(const __grid_constant__ Job job) {
  __shared__ States squares[THREADS / 32];
  States& square = squares[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
  u32 number = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const i64 left = next_tile(number, job.size[3], 32), top = next_tile(number, job.size[2], SEGMENT);
  const i64 z = next_tile(number, job.size[1], 1), plane = number;
  if (plane >= job.size[0]) return;

  Scanner scanner(job, plane, z, top, left + lane);
#pragma unroll 1
  for (i64 row = top; row < top + SEGMENT && row < job.size[2]; row += ROWS) {
    scanner.scan(row, [&](int y, State state) { put(square, y * PITCH + lane, state); });
    __syncwarp();
    constexpr int STEP = TURNS ? 32 / ROWS : 1;
    const int y = TURNS ? lane % ROWS : 0, x = TURNS ? lane / ROWS : lane;
    if (row + y < job.size[2] && left + x < job.size[3]) {
      const Place first = TURNS ? Place{plane, z, left + x, row + y} : Place{plane, z, row + y, left + x};
      const i64 count = TURNS ? (job.size[3] - left - x + STEP - 1) / STEP : job.size[2] - row;
      finish_column<ROWS, STEP>(job, first, count, [&](int step) { return get(square, y * PITCH + x + step * (TURNS ? STEP : PITCH)); });
    }
    __syncwarp();
  }
}

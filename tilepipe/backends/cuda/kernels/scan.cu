// A `Scan` of stages.py. A warp runs down a SEGMENT of 32 columns, one to each thread, so its loads are coalesced.
// Each ROWS results pass through shared memory, so that its stores are coalesced even where the scan turns.
#include "program.cuh"
// Generated: State, identity, element, combined and finish.
#include "body.cuh"

constexpr int PITCH = 34;  // keeps both the rows and the half columns free of bank conflicts

struct Column {
  const Job& job;
  Place source;  // without its y
  State totals[TOTALS + 1];
  int oldest = 0;

  __device__ bool holds(i64 row, int count) const {
    const i64 first = job.offset[1] + row;
    return (source.z | source.x | first) >= 0 && first + count <= job.source_size[1];
  }

  template <bool IS_INSIDE>
  __device__ State at(i64 row) const {
    const i64 y = IS_INSIDE ? job.offset[1] + row : source_index(job, 1, row);
    return element(job, Place{source.plane, source.z, y, source.x}, !IS_INSIDE && (source.z | y | source.x) < 0);
  }

  template <bool IS_INSIDE, int COUNT>
  __device__ State plus_run(State total, i64 row) const {
#pragma unroll(IS_INSIDE ? ROWS : 1)
    for (int step = 0; step != COUNT; step++) total = combined(total, at<IS_INSIDE>(row + step));
    return total;
  }

  __device__ void begin(i64 row) {
#pragma unroll 1
    for (int slot = 0; slot != TOTALS; slot++) {
      const i64 first = row + ODD + (slot + 1) * CHUNK;
      totals[slot] = holds(first, CHUNK) ? plus_run<true, CHUNK>(identity(), first) : plus_run<false, CHUNK>(identity(), first);
    }
  }

  template <bool IS_INSIDE>
  __device__ void scan_chunk(i64 row, State* results) {
    State running = plus_run<IS_INSIDE, ODD>(identity(), row + CHUNK), suffixes[CHUNK];
#pragma unroll 8
    for (int slot = 0; slot != TOTALS; slot++) running = combined(running, totals[slot]);
#pragma unroll(IS_INSIDE ? ROWS : 1)
    for (int step = CHUNK - 1; step >= 0; step--) suffixes[step] = running = combined(running, at<IS_INSIDE>(row + step));
    results[0] = suffixes[0];
    running = at<IS_INSIDE>(row + SIDE);
#pragma unroll(IS_INSIDE ? ROWS : 1)
    for (int step = 1; step < CHUNK; step++) {
      results[step * PITCH] = combined(suffixes[step], running);
      running = combined(running, at<IS_INSIDE>(row + SIDE + step));
    }
    if constexpr (TOTALS > 0) {
      totals[oldest] = running;
      oldest = oldest + 1 == TOTALS ? 0 : oldest + 1;
    }
  }

  __device__ void scan_rows(i64 row, State* results) {
    if (holds(row, ROWS + SIDE)) {
#pragma unroll
      for (int first = 0; first < ROWS; first += CHUNK) scan_chunk<true>(row + first, results + first * PITCH);
    } else {
#pragma unroll 1
      for (int first = 0; first < ROWS; first += CHUNK) scan_chunk<false>(row + first, results + first * PITCH);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) scan(const __grid_constant__ Job job) {
  __shared__ State squares[THREADS / 32][ROWS * PITCH];
  State* square = squares[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
  u32 number = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const i64 left = next_cell(number, job.size[3], 32), top = next_cell(number, job.size[2], SEGMENT);
  const i64 z = next_cell(number, job.size[1], 1), plane = number;
  if (plane >= job.size[0]) return;

  Column column{job, Place{plane, source_index(job, 0, z), 0, source_index(job, 2, left + lane)}};
  column.begin(top);
#pragma unroll 1
  for (i64 row = top; row < top + SEGMENT && row < job.size[2]; row += ROWS) {
    column.scan_rows(row, square + lane);
    __syncwarp();
#pragma unroll 4
    for (int item = lane; item < ROWS * 32; item += 32) {
      const int dy = TURNS ? item % ROWS : item / 32, dx = TURNS ? item / ROWS : lane;
      const i64 y = row + dy, x = left + dx;
      if (y < job.size[2] && x < job.size[3])
        finish(job, TURNS ? Place{plane, z, x, y} : Place{plane, z, y, x}, square[dy * PITCH + dx]);
    }
    __syncwarp();
  }
}

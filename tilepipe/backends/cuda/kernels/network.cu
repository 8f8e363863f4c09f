// Small windows: each thread runs a selection network (networks.py) for a block of BZ x BY x BX results.
//
// A thread block stages its keys in shared memory first, so that edges, alignment and pixel types cost the network
// nothing. Where the device has two-lane min and max, a word holds two keys of up to 16 bits, HALF rows apart.
#include "middles.cuh"

constexpr int HALF = TY / LANES;
constexpr int DEPTH = TZ + KZ - 1, HEIGHT = HALF + KY - 1, WIDTH = TX + KX - 1, ROWS = DEPTH * HEIGHT;
static_assert(TZ == BZ && TX == 32 * BX && HALF % (WARPS * BY) == 0, "warps must cover the tile");

// Column c is kept in strand c % BX of its row, so that neighbouring threads read neighbouring banks.
constexpr int PITCH = BX * STRAND;
static_assert(STRAND >= ceil_div(WIDTH, BX) && SHARED_BYTES >= ROWS * PITCH * sizeof(Key), "the tile must fit");
__device__ constexpr int staged_at(int row, int column) { return row * PITCH + column % BX * STRAND + column / BX; }

__device__ inline Key lesser(Key a, Key b) { return LANES == 2 ? __vminu2(a, b) : min(a, b); }
__device__ inline Key greater(Key a, Key b) { return LANES == 2 ? __vmaxu2(a, b) : max(a, b); }

__device__ __forceinline__ void run_network(const Key* staged, Key (&results)[BZ][BY][BX]) {
  const auto load = [&](int z, int y, int x) { return staged[staged_at(z * HEIGHT + y, x)]; };
#include "network.inc"
}

__device__ inline Key pack(const Job& job, Key top, Key bottom, bool& met_missing) {
  met_missing |= is_missing(job, top) | (LANES == 2 && is_missing(job, bottom));
  return LANES == 2 ? __byte_perm(key_of(top), key_of(bottom), 0x5410) : key_of(top);
}

// For a tile whose windows lie wholly inside the source. Returns whether the thread met a missing pixel.
__device__ inline bool stage_inner(const Job& job, const Bits* first, Key* staged) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 to_bottom = HALF * job.source_stride[2];
  bool met_missing = false;
  const auto read = [&](int row, int column) {
    const int z = DEPTH == 1 ? 0 : row / HEIGHT;
    const Bits* pixel = first + z * job.source_stride[1] + (row - z * HEIGHT) * job.source_stride[2] + column;
    return pack(job, __ldg(pixel), LANES == 2 ? __ldg(pixel + to_bottom) : 0, met_missing);
  };
  // Threads with no pixel left read the last one again: loads without branches can all be in flight at once.
  constexpr int RIM = KX > 1 ? KX - 1 : 1, RIM_TURNS = ceil_div(ROWS * (KX - 1), THREADS);
#pragma unroll
  for (int turn = 0; turn < RIM_TURNS; ++turn) {
    const int index = min(turn * THREADS + int(threadIdx.x), ROWS * RIM - 1);
    const Key keys = read(index / RIM, TX + index % RIM);
    if (turn * THREADS + threadIdx.x < ROWS * RIM) staged[staged_at(index / RIM, TX + index % RIM)] = keys;
  }
#pragma unroll
  for (int turn = 0; turn < ceil_div(ROWS, WARPS); ++turn) {
    const bool is_sure = (turn + 1) * WARPS <= ROWS;
    const int row = turn * WARPS + warp;
#pragma unroll
    for (int step = 0; step < BX; ++step) {
      const Key keys = read(is_sure ? row : min(row, ROWS - 1), 32 * step + lane);
      if (is_sure || row < ROWS) staged[staged_at(row, lane) + step * (32 / BX)] = keys;
    }
  }
  return met_missing;
}

__device__ inline bool stage_at_edge(const Job& job, const Bits* plane, i64 z0, i64 y0, i64 x0, Key* staged) {
  bool met_missing = false;
  for (int row = threadIdx.x / 32; row < ROWS; row += WARPS) {
    const i64 z = source_index(job, 0, z0 + row / HEIGHT);
    const i64 top = source_index(job, 1, y0 + row % HEIGHT);
    const i64 bottom = source_index(job, 1, y0 + row % HEIGHT + (LANES - 1) * HALF);
    for (int column = threadIdx.x % 32; column < WIDTH; column += 32) {
      const i64 x = source_index(job, 2, x0 + column);
      const auto read = [&](i64 y) {
        return (z | y | x) < 0 ? Key(job.cval) : __ldg(plane + z * job.source_stride[1] + y * job.source_stride[2] + x);
      };
      staged[staged_at(row, column)] = pack(job, read(top), LANES == 2 ? read(bottom) : 0, met_missing);
    }
  }
  return met_missing;
}

// A large window has no network for missing pixels, so a second kernel does this tile's results.
__device__ inline void report_holes(const Job& job, const Corner& corner) {
  const i64 start[3] = {corner.z, corner.y, corner.x}, size[3] = {TZ, TY, TX};
  i64 first[3], last[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    first[axis] = start[axis] / job.hole_tile[axis];
    last[axis] = min((start[axis] + size[axis] - 1) / job.hole_tile[axis], job.hole_tiles[axis] - 1);
  }
  job.holes[0] = 1;
  for (i64 z = first[0]; z <= last[0]; ++z)
    for (i64 y = first[1]; y <= last[1]; ++y)
      for (i64 x = first[2]; x <= last[2]; ++x)
        job.holes[1 + ((corner.plane * job.hole_tiles[0] + z) * job.hole_tiles[1] + y) * job.hole_tiles[2] + x] = 1;
}

struct alignas(BX * sizeof(Bits) < 16 ? BX * sizeof(Bits) : 16) Run {
  Bits pixels[BX];
};

// The results at z, y of the tile in the thread's columns. A tile `is_plain` if it is whole and its rows are aligned.
__device__ inline void write_run(const Job& job, const Corner& corner, Bits* first_out, bool is_plain, int z, int y, Run run) {
  Bits* out = first_out + z * job.out_stride[1] + y * job.out_stride[2];
  if (is_plain) {
    *reinterpret_cast<Run*>(out) = run;
  } else {
#pragma unroll
    for (int x = 0; x < BX; ++x)
      if (corner.has_result(job, z, y, threadIdx.x % 32 * BX + x)) out[x] = run.pixels[x];
  }
}

#include "gap_network.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) network(const __grid_constant__ Job job) {
  extern __shared__ u64 shared[];
  Key* staged = reinterpret_cast<Key*>(shared);

  const Corner corner(job, blockIdx.x);
  const Bits* plane = job.source + corner.plane * job.source_stride[0];
  const i64 z0 = corner.z + job.offset[0], y0 = corner.y + job.offset[1], x0 = corner.x + job.offset[2];
  const bool is_inner = (z0 | y0 | x0) >= 0 && z0 + DEPTH <= job.source_size[0] &&
                        y0 + TY + KY - 1 <= job.source_size[1] && x0 + WIDTH <= job.source_size[2];
  const bool met_missing =
      is_inner ? stage_inner(job, plane + z0 * job.source_stride[1] + y0 * job.source_stride[2] + x0, staged)
               : stage_at_edge(job, plane, z0, y0, x0, staged);
  bool has_gaps = false;
  if (CAN_BE_MISSING) {
    has_gaps = __syncthreads_or(met_missing);
  } else {
    __syncthreads();
  }

  const int lane = threadIdx.x % 32;
  Bits* const first_out = corner.out(job, 0, 0, lane * BX);
  const u64 address_bits = reinterpret_cast<u64>(first_out) | (job.out_stride[1] | job.out_stride[2]) * sizeof(Bits);
  const bool is_plain = address_bits % alignof(Run) == 0 && corner.has_result(job, TZ - 1, TY - 1, TX - 1);
  const auto write = [&](int z, int y, Run run) { write_run(job, corner, first_out, is_plain, z, y, run); };
  if (has_gaps) {
    if constexpr (GAP_ROWS > 0) {
      filter_with_gaps(job, staged, write);
    } else if (threadIdx.x == 0) {
      report_holes(job, corner);
    }
    return;
  }
#pragma unroll 1
  for (int top = threadIdx.x / 32 * BY; top < HALF; top += WARPS * BY) {
    Key results[BZ][BY][BX];
    run_network(staged + top * PITCH + lane, results);
#pragma unroll
    for (int index = 0; index < BZ * BY * LANES; ++index) {
      const int z = index / (BY * LANES), row = index / LANES % BY, half = index % LANES;
      Run run;
#pragma unroll
      for (int x = 0; x < BX; ++x) run.pixels[x] = Bits(bits_of(results[z][row][x] >> 16 * half));
      write(z, top + row + half * HALF, run);
    }
  }
}

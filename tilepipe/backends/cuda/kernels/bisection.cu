// Sparse footprints: each thread finds its result's key two bits at a time, by counting the window's keys below three
// guesses. The work grows with the footprint's pixels and not with its box, most of which a sort would order in vain.
#include "tile.cuh"

static_assert(sizeof(Tile) <= SHARED_BYTES, "variants.py must reserve enough");

// `job.moves` holds the z, y and x of each pixel of the footprint.
template <class Visit>
__device__ inline void for_each_key(const Job& job, const Tile& tile, int z, int y, int x, Visit visit) {
#pragma unroll 4
  for (const int* offset = job.moves; offset < job.moves + 3 * WINDOW_PIXELS; offset += 3) {
    const Key bits = tile.bits(job, SZ == 1 ? 0 : z + __ldg(offset), y + __ldg(offset + 1), x + __ldg(offset + 2));
    if (!is_missing(job, bits)) visit(key_of(bits));
  }
}

__device__ inline void filter_tile(const Job& job, u32 number, Tile& tile) {
  __syncthreads();
  tile.begin(job, number);
  __syncthreads();
  bool met_missing = false;
  for (int index = threadIdx.x; index < TZ * TY * TX; index += THREADS) {
    const int z = index / (TY * TX), y = index / TX % TY, x = index % TX;
    if (!tile.has_result(z, y, x)) continue;
    int present = 0;
    Key in_all = ~Key(0), in_any = 0;
    for_each_key(job, tile, z, y, x, [&](Key key) { ++present, in_all &= key, in_any |= key; });
    met_missing |= present < WINDOW_PIXELS;

    // The leading bits that all keys share need no guessing.
    const int rank = rank_among(job, present), pairs = present ? (65 - __clzll(u64(in_all ^ in_any))) / 2 : 0;
    Key found = 2 * pairs < 8 * sizeof(Key) ? in_any >> 2 * pairs << 2 * pairs : 0;
    for (int shift = 2 * pairs - 2; shift >= 0; shift -= 2) {
      const Key step = Key(1) << shift;
      int below[3] = {};
      for_each_key(job, tile, z, y, x, [&](Key key) {
        below[0] += key < found + step, below[1] += key < found + 2 * step, below[2] += key < found + 3 * step;
      });
      found += step * ((below[0] <= rank) + (below[1] <= rank) + (below[2] <= rank));
    }
    tile.write(job, z, y, x, bits_of(found), present == 0, true);
  }
  if (__syncthreads_or(met_missing) && threadIdx.x == 0) tile.absent = 1;
  tile.report_holes(job, number);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) bisection(const __grid_constant__ Job job) {
  extern __shared__ uint4 memory[];
  for_each_tile(job, [&](u32 number) { filter_tile(job, number, *reinterpret_cast<Tile*>(memory)); });
}

// Averages a median's two middles: `out` holds the upper ones and `source` the lower.
#include "middles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) average(const __grid_constant__ Job job) {
  for_each_tile(job, [&](u32 number) {
    const Corner corner(job, number);
    const Bits* lower = job.source + corner.plane * job.source_stride[0] + corner.x;
    for (int index = threadIdx.x; index < TZ * TY * TX; index += THREADS) {
      const int z = index / (TY * TX), y = index / TX % TY, x = index % TX;
      if (!corner.has_result(job, z, y, x)) continue;
      Bits* upper = corner.out(job, z, y, x);
      const i64 row = (corner.z + z) * job.source_stride[1] + (corner.y + y) * job.source_stride[2];
      const Key mean = mean_of(lower[row + x], *upper);
      if (!is_missing(job, mean)) *upper = Bits(mean);
    }
  });
}

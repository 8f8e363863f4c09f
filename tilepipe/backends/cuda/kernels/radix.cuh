// The parts of a thread block's radix sort.
#pragma once
#include "job.cuh"

constexpr int DIGIT_BITS = 8;
constexpr int DIGIT_COUNTERS = WARPS << DIGIT_BITS;

// A gap after every 32 counters keeps strided access off a single bank.
__device__ constexpr u32 padded(u32 counter) { return counter + counter / 32; }

__device__ inline u32 lanes_before() { return (1u << threadIdx.x % 32) - 1; }

__device__ inline int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
  if (USE_WARP_SUM) return __reduce_add_sync(ALL_LANES, value);
#endif
  for (int level = 0; level < 5; ++level) value += __shfl_xor_sync(ALL_LANES, value, 1 << level);
  return value;
}

// `counters` is aligned to 16 bytes.
template <int COUNT>
__device__ inline void clear_counters(u32* counters) {
  static_assert(padded(COUNT) % 4 == 0, "counters are cleared four at a time");
  for (int index = threadIdx.x; index < padded(COUNT) / 4; index += THREADS) reinterpret_cast<uint4*>(counters)[index] = {};
}

// Turns each count into the sum of those before it. Synchronises before and after.
template <int COUNT>
__device__ inline void scan_counters(u32* counters, u32* warp_sums) {
  constexpr int EACH = ceil_div(COUNT, THREADS);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = threadIdx.x * EACH;
  const auto counter = [&](int index) -> u32& {
    return counters[32 % EACH == 0 ? padded(first) + index : padded(first + index)];
  };
  __syncthreads();
  u32 own = 0;
#pragma unroll
  for (int index = 0; index < EACH; ++index)
    if (COUNT % THREADS == 0 || first + index < COUNT) own += counter(index);
  u32 through = own;
#pragma unroll
  for (int level = 0; level < 5; ++level) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, through, 1 << level);
    if (lane >= 1 << level) through += earlier;
  }
  if (lane == 31) warp_sums[warp] = through;
  __syncthreads();
  u32 passed = warp_sum(lane < warp ? warp_sums[lane] : 0) + through - own;
#pragma unroll
  for (int index = 0; index < EACH; ++index) {
    if (COUNT % THREADS == 0 || first + index < COUNT) {
      const u32 count = counter(index);
      counter(index) = passed;
      passed += count;
    }
  }
  __syncthreads();
}

// Each warp sorts a stretch of the items and has its own counter for each digit, which keeps a pass stable.
__device__ inline u32& digit_counter(u32* counters, u32 digit) {
  return counters[padded(digit * WARPS + threadIdx.x / 32)];
}

// The lanes whose `digit` has the same `bit` as this lane's. From C++ the compiler makes twice the instructions.
__device__ inline u32 lanes_agreeing(u32 digit, u32 bit) {
  u32 lanes;
  asm volatile(
      "{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0;"
      " vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0; }"
      : "=&r"(lanes)
      : "r"(digit), "r"(bit));
  return lanes;
}

// Where each of a warp's next 32 items goes, once the counters are scanned. Only the `active` lanes have one.
template <int WIDTH>
__device__ inline u32 claim_place(u32* counters, u32 digit, u32 active = ALL_LANES) {
  u32 peers = active;
#pragma unroll
  for (int bit = 0; bit < WIDTH; ++bit) peers &= lanes_agreeing(digit, 1 << bit);
  u32& counter = digit_counter(counters, digit);
  const u32 place = counter + __popc(peers & lanes_before());
  __syncwarp();
  if (peers >> threadIdx.x % 32 == 1) counter = place + 1;
  __syncwarp();
  return place;
}

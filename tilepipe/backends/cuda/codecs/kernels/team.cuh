// Lets one source run on the device and, under the sanitizers, on the host.
//
// A team is a thread block of TEAM lanes. Code outside EACH_LANE and ONE_LANE is uniform: on the device every lane
// runs it with the same values, and on the host it runs once. It may read memory, but must write none.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

#ifndef TEAM
#define TEAM 32
#endif

// A shape, strides or a position, padded at the front.
constexpr int MOST_AXES = 8;
struct Axes {
  i64 at[MOST_AXES];
};

#ifdef __CUDACC_RTC__

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(TEAM) void
#define SHARED __shared__
#define TABLE __device__ const

DEVICE void barrier() { TEAM == 32 ? __syncwarp() : __syncthreads(); }

// Lanes run in any order or at once, between two barriers. The body must not `break` or `return`.
#define EACH_LANE(lane) for (int lane = (barrier(), threadIdx.x), once_ = 1; once_; once_ = 0, barrier())
// A launch has as many teams or lanes as suit the device, and these share the work out among them.
#define EACH_TEAM(team, count) for (i64 team = blockIdx.x; team < (count); team += gridDim.x, barrier())
#define EACH_ITEM(item, count) \
  for (i64 item = i64(blockIdx.x) * TEAM + threadIdx.x; item < (count); item += i64(gridDim.x) * TEAM)

// A value that each lane keeps from one EACH_LANE to the next. A lane may touch only its own.
template <class T>
struct PerLane {
  T value;
  DEVICE T& operator[](int) { return value; }
  DEVICE const T& operator[](int) const { return value; }
};

DEVICE u32 atomic_add(u32* at, u32 value) { return atomicAdd(at, value); }
DEVICE u32 atomic_or(u32* at, u32 value) { return atomicOr(at, value); }
DEVICE u32 atomic_min(u32* at, u32 value) { return atomicMin(at, value); }
DEVICE u32 atomic_max(u32* at, u32 value) { return atomicMax(at, value); }
DEVICE int leading_zeros(u32 value) { return __clz(value); }
DEVICE int trailing_zeros(u32 value) { return __clz(__brev(value)); }
DEVICE int count_ones(u32 value) { return __popc(value); }
DEVICE u32 reversed_bits(u32 value) { return __brev(value); }

// These three are uniform code, for teams of 32.
DEVICE u32 ballot(const PerLane<bool>& flags) { return __ballot_sync(~0u, flags.value); }
DEVICE u32 from_lane(const PerLane<u32>& values, int lane) { return __shfl_sync(~0u, values.value, lane); }
// Gives the total, and leaves each lane the sum of those before it.
DEVICE u32 exclusive_sum(PerLane<u32>& values) {
  u32 sum = values.value;
  for (int step = 1; step < 32; step *= 2) {
    const u32 other = __shfl_up_sync(~0u, sum, step);
    sum += threadIdx.x >= step ? other : 0;
  }
  values.value = sum - values.value;
  return __shfl_sync(~0u, sum, 31);
}

#else

#define DEVICE inline
#define KERNEL extern "C" void
#define SHARED
#define TABLE const

// With LANES_BACKWARDS, a body that counts on the lanes' order gives other results.
#ifdef LANES_BACKWARDS
#define EACH_LANE(lane) for (int lane = TEAM - 1; lane >= 0; --lane)
#else
#define EACH_LANE(lane) for (int lane = 0; lane < TEAM; ++lane)
#endif
#define EACH_TEAM(team, count) for (i64 team = 0; team < (count); ++team)
#define EACH_ITEM(item, count) EACH_TEAM(item, count)

template <class T>
struct PerLane {
  T values[TEAM];
  T& operator[](int lane) { return values[lane]; }
  const T& operator[](int lane) const { return values[lane]; }
};

inline u32 exchanged(u32* at, u32 value) {
  const u32 before = *at;
  *at = value;
  return before;
}
inline u32 atomic_add(u32* at, u32 value) { return exchanged(at, *at + value); }
inline u32 atomic_or(u32* at, u32 value) { return exchanged(at, *at | value); }
inline u32 atomic_min(u32* at, u32 value) { return exchanged(at, *at < value ? *at : value); }
inline u32 atomic_max(u32* at, u32 value) { return exchanged(at, *at > value ? *at : value); }
inline int leading_zeros(u32 value) { return value ? __builtin_clz(value) : 32; }
inline int trailing_zeros(u32 value) { return value ? __builtin_ctz(value) : 32; }
inline int count_ones(u32 value) { return __builtin_popcount(value); }
inline u32 reversed_bits(u32 value) {
  value = __builtin_bswap32(value);
  value = (value & 0x0F0F0F0F) << 4 | (value >> 4 & 0x0F0F0F0F);
  value = (value & 0x33333333) << 2 | (value >> 2 & 0x33333333);
  return (value & 0x55555555) << 1 | (value >> 1 & 0x55555555);
}

inline u32 ballot(const PerLane<bool>& flags) {
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(flags[lane]) << lane;
  return bits;
}
inline u32 from_lane(const PerLane<u32>& values, int lane) { return values[lane]; }
inline u32 exclusive_sum(PerLane<u32>& values) {
  u32 sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += exchanged(&values[lane], sum);
  return sum;
}

#endif

#define ONE_LANE EACH_LANE(lane_) if (lane_ == 0)

template <class T>
DEVICE T least(T one, T other) {
  return one < other ? one : other;
}
template <class T>
DEVICE T greatest(T one, T other) {
  return one > other ? one : other;
}

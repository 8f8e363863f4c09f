// Shares the items of an array out among lanes. A few neighbouring lanes take a run of a row, each every so many items.
#pragma once
#include "team.cuh"

#ifdef __CUDACC_RTC__
DEVICE u64 high_product(u64 one, u64 other) { return __umul64hi(one, other); }
#else
inline u64 high_product(u64 one, u64 other) { return u64((unsigned __int128)one * other >> 64); }
#endif

constexpr int ROW_AXIS = MOST_AXES - 1;
constexpr int LANE_ITEMS = 8;  // as in walk.py

// Gives the quotient and leaves the remainder, by Barrett's reduction. `reciprocal` is (2^63 - 1) / divisor.
DEVICE i64 divide(i64& number, i64 divisor, i64 reciprocal) {
  const i64 estimate = high_product(2 * number, reciprocal);
  number -= estimate * divisor;
  const bool is_short = number >= divisor;
  if (is_short) number -= divisor;
  return estimate + is_short;
}

template <class T>
DEVICE T swapped(T value) {
  T result = 0;
#pragma unroll
  for (u32 at = 0; at < sizeof(T); ++at) result |= T(T(u8(value >> 8 * at)) << 8 * (sizeof(T) - 1 - at));
  return result;
}

// It arrives as a tuple.
struct Walk {
  i64 lanes, lane_bits, first_axis, is_crosswise, width, unused[3];
};
static_assert(sizeof(Walk) == sizeof(Axes), "a tuple has the size of Axes");

// A lane has `count` items of a row, `step` apart.
struct Run {
  i64 first;
  int step, count;
};

// Calls `visit(axis, position)` for each axis but the row's. `shape` counts the runs of a row, not its items.
template <class Visit>
DEVICE Run run_of(i64 lane, const Walk& walk, const Axes& shape, const Axes& reciprocals, Visit visit) {
  const int bits = int(walk.lane_bits), step = 1 << bits;
  i64 rest = lane >> bits;
  const auto next = [&](int axis) {
    i64 position = rest;
    rest = divide(position, shape.at[axis], reciprocals.at[axis]);
    return position;
  };
  if (walk.is_crosswise) visit(ROW_AXIS - 1, next(ROW_AXIS - 1));
  const i64 first = (next(ROW_AXIS) * LANE_ITEMS << bits) + (lane & (step - 1));
#pragma unroll
  for (int axis = ROW_AXIS - 1; axis >= 0; --axis) {
    if (axis < int(walk.first_axis)) break;
    if (axis != ROW_AXIS - 1 || !walk.is_crosswise) visit(axis, next(axis));
  }
  return {first, step, int(least<i64>(LANE_ITEMS, (walk.width - first + step - 1) >> bits))};
}

// Makes one pixel of each 2 x 2, with just the bits that formats/layouts/pyramid.py gives.
// ITEM holds a pixel's bits, which IS_SIGNED and IS_FLOAT explain.
#include "walk.cuh"

using Item = ITEM;
constexpr int BITS = 8 * sizeof(Item), FRACTION_BITS = BITS == 64 ? 52 : BITS == 32 ? 23 : BITS == 16 ? 10 : 0;
constexpr Item SIGN = Item(1) << (BITS - 1), MAGNITUDE = SIGN - 1;
constexpr Item INFINITE = MAGNITUDE >> FRACTION_BITS << FRACTION_BITS;

template <class To, class From>
DEVICE To with_bits(From from) {
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

// Equal pixels have equal keys, and those of integers are in order from 0.
DEVICE Item key_of(Item pixel) {
  if (IS_FLOAT) return pixel == SIGN ? 0 : pixel;
  return IS_SIGNED ? pixel ^ SIGN : pixel;
}

struct Nodata {
  Item low, high;  // keys: several integers of 64 bits may equal one float
  Item nan;        // what the host makes of opposite infinities

  DEVICE bool equals(Item pixel) const { return low <= key_of(pixel) && key_of(pixel) <= high; }
  DEVICE bool hides(Item pixel) const { return equals(pixel) || (IS_FLOAT && (pixel & MAGNITUDE) > INFINITE); }
};

// Not for NaN.
DEVICE double widened(Item pixel) {
  if (BITS == 64) return with_bits<double>(u64(pixel));
  if (BITS == 32) return with_bits<float>(u32(pixel));
  const u64 magnitude = (pixel & MAGNITUDE) == INFINITE ? 0x7FFull << 52 : u64(pixel & MAGNITUDE) << 42;
  return with_bits<double>(u64(pixel & SIGN) << 48 | magnitude) * 0x1p1008;  // mends the exponent's bias
}

// Rounds once, to the nearest or else the even. Not for NaN.
DEVICE Item narrowed(double value) {
  const u64 bits = with_bits<u64>(value);
  if (BITS == 64) return Item(bits);
  if (BITS == 32) return Item(with_bits<u32>(float(value)));
  const u64 sign = bits >> 63 << 15, magnitude = bits << 1 >> 1;
  const double size = with_bits<double>(magnitude);
  // Doubles near 2^28 are as far apart as the denormals of float16.
  if (size < 0x1p-14) return Item(sign | u16(with_bits<u64>(size + 0x1p28)));
  const u64 rounded = (magnitude - (1008ull << 52) + (1ull << 41) - 1 + (magnitude >> 42 & 1)) >> 42;
  return Item(sign | least<u64>(rounded, INFINITE));
}

DEVICE Item float_mean(const Item (&four)[4], const Nodata& nodata) {
  double sum = 0;
  int count = 0;
#pragma unroll
  for (const Item pixel : four) {
    const bool is_missing = nodata.hides(pixel);
    sum += widened(is_missing ? 0 : pixel) * 0.25;
    count += !is_missing;
  }
  if (!count) return four[0];
  if (sum != sum) return nodata.nan;
  const Item mean = narrowed(count == 3 ? sum / 0.75 : sum * (count == 4 ? 1.0 : count == 2 ? 2.0 : 4.0));
  if (!nodata.equals(mean) || mean == INFINITE) return mean;
  return mean > SIGN ? mean - 1 : key_of(mean) + 1;  // the next one up, since a true mean must not read as missing
}

DEVICE Item integer_mean(const Item (&four)[4], const Nodata& nodata) {
  // The sum is 4 * fours + ones, and neither of those can overflow.
  decltype(Item() + 0u) fours = 0, floor;
  u32 ones = 0, count = 0, rest;
#pragma unroll
  for (const Item pixel : four)
    if (!nodata.hides(pixel)) fours += key_of(pixel) >> 2, ones += key_of(pixel) & 3, ++count;
  if (!count) return four[0];
  if (count == 3) {
    floor = fours + (fours + ones) / 3, rest = u32((fours + ones) % 3);
  } else {
    floor = (fours << (2 - count / 2)) + (ones >> count / 2), rest = ones & (count - 1);
  }
  const Item mean = key_of(Item(floor + (2 * rest + u32(floor & 1) > count)));  // halves go to the even side
  return mean + nodata.equals(mean);
}

// The first on a tie.
DEVICE Item commonest_of(const Item (&four)[4], const Nodata& nodata) {
  Item best = four[0];
  int most = 0;
#pragma unroll
  for (const Item pixel : four) {
    int votes = 0;
#pragma unroll
    for (const Item other : four) votes += key_of(pixel) == key_of(other);
    if (votes > most && !nodata.hides(pixel)) best = pixel, most = votes;
  }
  return best;
}

DEVICE Item mean_of(const Item (&four)[4], const Nodata& nodata) {
  return IS_FLOAT ? float_mean(four, nodata) : integer_mean(four, nodata);
}

// The walk is over the result, and `strides` lead from one 2 x 2 to the next. Along `y_axis`, the first `y_pairs` have
// a second row `y_stride` bytes on, and the last of an odd side repeats its first. Likewise for x.
KERNEL halve(Walk walk, Axes shape, Axes reciprocals, const u8* __restrict__ pixels, Axes strides,
             u8* __restrict__ result, Axes result_strides, i64 y_axis, i64 y_pairs, i64 y_stride, i64 x_axis,
             i64 x_pairs, i64 x_stride, i64 low, i64 high, i64 nan) {
  const Nodata nodata{Item(low), Item(high), Item(nan)};
  EACH_ITEM(lane, walk.lanes) {
    i64 from = 0, to = 0, y = 0, x = 0;
    const auto move = [&](int axis, i64 by) {
      from += by * strides.at[axis], to += by * result_strides.at[axis];
      y += axis == int(y_axis) ? by : 0, x += axis == int(x_axis) ? by : 0;
    };
    const Run run = run_of(lane, walk, shape, reciprocals, move);
    move(ROW_AXIS, run.first);
#pragma unroll 2
    for (int each = 0; each < run.count; ++each, move(ROW_AXIS, run.step)) {
      const u8 *upper = pixels + from, *lower = upper + (y < y_pairs ? y_stride : 0);
      const i64 right = x < x_pairs ? x_stride : 0;
      const Item four[4] = {*(const Item*)upper, *(const Item*)(upper + right), *(const Item*)lower,
                            *(const Item*)(lower + right)};
      *(Item*)(result + to) = RULE(four, nodata);
    }
  }
}

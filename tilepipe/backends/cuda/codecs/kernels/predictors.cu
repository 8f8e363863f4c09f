// Undoes TIFF's predictors (TIFF 6, section 14, and Adobe's Technical Note 3) in chunks that are `stride` bytes apart.
#include "walk.cuh"

using Item = ITEM;
// As in predictors.py. It is odd, so that the lanes' segments begin in different banks of shared memory.
constexpr int SEGMENT = 17;

// A team stages `batch_rows` whole rows, or one row piece by piece. A lane sums one sample over a segment of a row,
// and a Hillis-Steele scan joins the `segments` of each row or piece. batch_rows * segments * samples <= TEAM.
KERNEL accumulate(u8* chunks, i64 count, i64 stride, i64 rows, i64 width, i64 samples, i64 batch_rows, i64 segments,
                  i64 swaps) {
  SHARED Item staged[SEGMENT * TEAM];
  SHARED Item sums[2][TEAM];
  const int apart = int(samples), row_lanes = int(segments) * apart, piece = int(segments) * SEGMENT;
  PerLane<int> row, segment, sample;
  EACH_LANE(lane) row[lane] = lane / row_lanes, segment[lane] = lane % row_lanes / apart, sample[lane] = lane % apart;
  const i64 batches = (rows + batch_rows - 1) / batch_rows;
  EACH_TEAM(number, count * batches) {
    const i64 chunk = number / batches, first_row = (number - chunk * batches) * batch_rows;
    const int height = int(least(batch_rows, rows - first_row));
    PerLane<Item> carry;
    EACH_LANE(lane) carry[lane] = 0;
    for (i64 done = 0; done < width; done += piece) {
      Item* items = (Item*)(chunks + chunk * stride) + (first_row * width + done) * samples;
      const int pixels = int(least<i64>(piece, width - done)), total = height * pixels * apart;
      const auto first_of = [&](int lane) {
        return (row[lane] * pixels + segment[lane] * SEGMENT) * apart + sample[lane];
      };
      const auto length_of = [&](int lane) { return row[lane] < height ? pixels - segment[lane] * SEGMENT : 0; };
      EACH_LANE(lane) {
        Item loaded[SEGMENT];
#pragma unroll
        for (int each = 0; each < SEGMENT; ++each)
          loaded[each] = each * TEAM + lane < total ? items[each * TEAM + lane] : 0;
        if (swaps) {
#pragma unroll
          for (int each = 0; each < SEGMENT; ++each) loaded[each] = swapped(loaded[each]);
        }
#pragma unroll
        for (int each = 0; each < SEGMENT; ++each) staged[each * TEAM + lane] = loaded[each];
      }
      EACH_LANE(lane) {
        const int first = first_of(lane), length = length_of(lane);
        Item sum = carry[lane];
#pragma unroll
        for (int each = 0; each < SEGMENT; ++each)
          if (each < length) sum += staged[first + each * apart];
        sums[0][lane] = sum;
      }
      int side = 0;
      for (int reach = 1; reach < int(segments); reach *= 2, side ^= 1) {
        EACH_LANE(lane) {
          sums[side ^ 1][lane] = sums[side][lane] + (segment[lane] >= reach ? sums[side][lane - reach * apart] : 0);
        }
      }
      EACH_LANE(lane) {
        const int first = first_of(lane), length = length_of(lane);
        Item sum = segment[lane] ? sums[side][lane - apart] : carry[lane];
#pragma unroll
        for (int each = 0; each < SEGMENT; ++each)
          if (each < length) staged[first + each * apart] = sum += staged[first + each * apart];
        if (lane < apart) carry[lane] = sums[side][row_lanes - apart + lane];
      }
      EACH_LANE(lane) {
#pragma unroll
        for (int each = 0; each < SEGMENT; ++each)
          if (each * TEAM + lane < total) items[each * TEAM + lane] = staged[each * TEAM + lane];
      }
    }
  }
}

// With more samples than a team has lanes, each lane follows one along a whole row.
KERNEL accumulate_samples(u8* chunks, i64 count, i64 stride, i64 rows, i64 width, i64 samples, i64 swaps) {
  EACH_ITEM(number, count * rows * samples) {
    const i64 row = number / samples;
    Item* items = (Item*)(chunks + row / rows * stride) + row % rows * width * samples + number % samples;
    Item sum = 0;
    for (i64 at = 0; at < width * samples; at += samples) items[at] = sum += swaps ? swapped(items[at]) : items[at];
  }
}

// A row of `planes` has the highest byte of each item, then the next, and so on. The walk is over chunks, rows, items.
KERNEL interleave(Walk walk, Axes shape, Axes reciprocals, const u8* planes, u8* chunks, Axes strides) {
  EACH_ITEM(lane, walk.lanes) {
    i64 row = 0;
    const Run run = run_of(lane, walk, shape, reciprocals, [&](int axis, i64 to) { row += to * strides.at[axis]; });
    Item items[LANE_ITEMS] = {};
#pragma unroll
    for (u32 plane = 0; plane < sizeof(Item); ++plane) {
      const i64 first = row + plane * walk.width + run.first;
#pragma unroll
      for (int each = 0; each < LANE_ITEMS; ++each)
        items[each] = Item(items[each] << 8 | (each < run.count ? planes[first + each * run.step] : 0));
    }
#pragma unroll
    for (int each = 0; each < LANE_ITEMS; ++each)
      if (each < run.count) ((Item*)(chunks + row))[run.first + each * run.step] = items[each];
  }
}

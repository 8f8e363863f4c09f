// Moves items of type ITEM between a strided array and a grid of chunks. Strides are in bytes.
#include "walk.cuh"

using Item = ITEM;

// A place in the grid, which moves along a row without dividing.
struct Cursor {
  i64 at, in_chunk = 0, side = 0, step = 0, stride = 0, wrap = 0;

  DEVICE void enter(int axis, i64 position, const Axes& sides, const Axes& reciprocals, const Axes& within,
                    const Axes& between) {
    if (position >= sides.at[axis]) at += divide(position, sides.at[axis], reciprocals.at[axis]) * between.at[axis];
    at += position * within.at[axis];
    in_chunk = position;
  }

  DEVICE void start(i64 position, i64 by, const Axes& sides, const Axes& reciprocals, const Axes& within,
                    const Axes& between) {
    enter(ROW_AXIS, position, sides, reciprocals, within, between);
    side = sides.at[ROW_AXIS], step = by;
    if (step >= side) stride = divide(step, side, reciprocals.at[ROW_AXIS]) * between.at[ROW_AXIS];
    stride += step * within.at[ROW_AXIS];
    wrap = between.at[ROW_AXIS] - side * within.at[ROW_AXIS];
  }

  DEVICE void advance() {
    at += stride, in_chunk += step;
    if (in_chunk >= side) at += wrap, in_chunk -= side;
  }
};

KERNEL fill(Walk walk, Axes shape, Axes reciprocals, u8* pixels, Axes strides, i64 bits) {
  EACH_ITEM(lane, walk.lanes) {
    i64 at = 0;
    const Run run = run_of(lane, walk, shape, reciprocals, [&](int axis, i64 to) { at += to * strides.at[axis]; });
    at += run.first * strides.at[ROW_AXIS];
#pragma unroll
    for (int each = 0; each < LANE_ITEMS; ++each, at += run.step * strides.at[ROW_AXIS])
      if (each < run.count) *(Item*)(pixels + at) = Item(bits);
  }
}

KERNEL paste(Walk walk, Axes shape, Axes reciprocals, u8* pixels, Axes strides, const u8* chunks, Axes sides,
             Axes side_reciprocals, Axes within, Axes between, Axes offset, i64 start, i64 swaps) {
  EACH_ITEM(lane, walk.lanes) {
    i64 at = 0;
    Cursor cursor{start};
    const Run run = run_of(lane, walk, shape, reciprocals, [&](int axis, i64 to) {
      at += to * strides.at[axis];
      cursor.enter(axis, to + offset.at[axis], sides, side_reciprocals, within, between);
    });
    at += run.first * strides.at[ROW_AXIS];
    cursor.start(run.first + offset.at[ROW_AXIS], run.step, sides, side_reciprocals, within, between);
    Item items[LANE_ITEMS] = {};  // so that all the loads are under way at once
#pragma unroll
    for (int each = 0; each < LANE_ITEMS; ++each, cursor.advance())
      if (each < run.count) items[each] = *(const Item*)(chunks + cursor.at);
    if (swaps) {
#pragma unroll
      for (int each = 0; each < LANE_ITEMS; ++each) items[each] = swapped(items[each]);
    }
#pragma unroll
    for (int each = 0; each < LANE_ITEMS; ++each, at += run.step * strides.at[ROW_AXIS])
      if (each < run.count) *(Item*)(pixels + at) = items[each];
  }
}

// Walks the whole grid, of which the pixels take up `extent`. It calls all chunks blank, for `find_content` to deny.
KERNEL cut(Walk walk, Axes shape, Axes reciprocals, const u8* pixels, Axes strides, u8* chunks, Axes sides,
           Axes side_reciprocals, Axes within, Axes between, Axes extent, i64 bits, u8* is_blank, i64 count) {
  EACH_ITEM(chunk, count) is_blank[chunk] = true;
  EACH_ITEM(lane, walk.lanes) {
    i64 at = 0, left = extent.at[ROW_AXIS];
    Cursor cursor{0};
    const Run run = run_of(lane, walk, shape, reciprocals, [&](int axis, i64 to) {
      at += to * strides.at[axis];
      if (to >= extent.at[axis]) left = 0;
      cursor.enter(axis, to, sides, side_reciprocals, within, between);
    });
    at += run.first * strides.at[ROW_AXIS];
    cursor.start(run.first, run.step, sides, side_reciprocals, within, between);
    const int inside = int(greatest<i64>(0, least<i64>(left - run.first, LANE_ITEMS * run.step)));
    Item items[LANE_ITEMS];
#pragma unroll
    for (int each = 0; each < LANE_ITEMS; ++each, at += run.step * strides.at[ROW_AXIS])
      items[each] = each * run.step < inside ? *(const Item*)(pixels + at) : Item(bits);
#pragma unroll
    for (int each = 0; each < LANE_ITEMS; ++each, cursor.advance())
      if (each < run.count) *(Item*)(chunks + cursor.at) = items[each];
  }
}

// As `cut`, with each item less the one `lags` before it in its chunk. Only one axis has a lag, and the padding is 0.
KERNEL cut_differences(Walk walk, Axes shape, Axes reciprocals, const u8* pixels, Axes strides, u8* chunks, Axes sides,
                       Axes side_reciprocals, Axes within, Axes between, Axes extent, Axes lags, i64 lag_bytes,
                       u8* is_blank, i64 count) {
  EACH_ITEM(chunk, count) is_blank[chunk] = true;
  EACH_ITEM(lane, walk.lanes) {
    const i64 lag = lags.at[ROW_AXIS];
    i64 at = 0, left = extent.at[ROW_AXIS], earlier_left = left + lag;
    Cursor cursor{0};
    const Run run = run_of(lane, walk, shape, reciprocals, [&](int axis, i64 to) {
      at += to * strides.at[axis];
      cursor.enter(axis, to, sides, side_reciprocals, within, between);
      if (to >= extent.at[axis]) left = 0;
      if (to - lags.at[axis] >= extent.at[axis] || cursor.in_chunk < lags.at[axis]) earlier_left = 0;
    });
    at += run.first * strides.at[ROW_AXIS];
    cursor.start(run.first, run.step, sides, side_reciprocals, within, between);
    const int inside = int(greatest<i64>(0, least<i64>(left - run.first, LANE_ITEMS * run.step)));
    const int earlier_inside = int(greatest<i64>(0, least<i64>(earlier_left - run.first, LANE_ITEMS * run.step)));
    Item items[LANE_ITEMS], earlier[LANE_ITEMS];
    Cursor ahead = cursor;
#pragma unroll
    for (int each = 0; each < LANE_ITEMS; ++each, at += run.step * strides.at[ROW_AXIS], ahead.advance()) {
      const bool has_earlier = each * run.step < earlier_inside && ahead.in_chunk >= lag;
      items[each] = each * run.step < inside ? *(const Item*)(pixels + at) : 0;
      earlier[each] = has_earlier ? *(const Item*)(pixels + (at - lag_bytes)) : 0;
    }
#pragma unroll
    for (int each = 0; each < LANE_ITEMS; ++each, cursor.advance())
      if (each < run.count) *(Item*)(chunks + cursor.at) = Item(items[each] - earlier[each]);
  }
}

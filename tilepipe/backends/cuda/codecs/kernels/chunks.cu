// Moves items of type ITEM between a strided array and a grid of chunks. Strides are in bytes.
#include "cursor.cuh"

using Item = ITEM;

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

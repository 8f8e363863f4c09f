// TIFF's predictor 2, as chunks are cut. It is apart from chunks.cu so that only jobs that need it compile it.
#include "cursor.cuh"

using Item = ITEM;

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

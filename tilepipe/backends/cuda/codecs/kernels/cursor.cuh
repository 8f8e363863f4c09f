// Finds items in a grid of chunks. Strides are in bytes.
#pragma once
#include "walk.cuh"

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

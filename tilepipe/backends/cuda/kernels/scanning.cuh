// The method of `Scan` in stages.py, and a thread that runs it down one column.
#pragma once

#include "program.cuh"
// Generated: State, States, Sources, Results, and the functions on them.
#include "body.cuh"

template <int SIDE_, int CHUNK_>
struct Cuts {
  static constexpr int SIDE = SIDE_, CHUNK = CHUNK_, ODD = SIDE % CHUNK, TOTALS = SIDE / CHUNK - 1;
};

// UNROLL is 1 at the image's edges, where unrolled code would take minutes to compile for some cards.
template <int COUNT, int UNROLL, class At>
__device__ __forceinline__ State total_of(At at, int first) {
  if constexpr (COUNT == 0) return identity();
  State total = at(first);
#pragma unroll(UNROLL)
  for (int step = 1; step < COUNT; step++) total = combined(total, at(first + step));
  return total;
}

// Puts the results of the chunk at `first`, and returns the total of the prefix. `total(slot)` is part of the middle.
template <class Cut, int UNROLL, class At, class Total, class Put>
__device__ __forceinline__ State scan_chunk(At at, Total total, int first, Put put) {
  State running = total_of<Cut::ODD, UNROLL>(at, first + Cut::CHUNK), suffixes[Cut::CHUNK];
#pragma unroll(Cut::TOTALS <= 8 ? 8 : 1)
  for (int slot = 0; slot < Cut::TOTALS; slot++) running = combined(running, total(slot));
#pragma unroll(UNROLL)
  for (int step = Cut::CHUNK - 1; step >= 0; step--) suffixes[step] = running = combined(running, at(first + step));
  put(first, suffixes[0]);
  running = at(first + Cut::SIDE);
#pragma unroll(UNROLL)
  for (int step = 1; step < Cut::CHUNK; step++) {
    put(first + step, combined(suffixes[step], running));
    running = combined(running, at(first + Cut::SIDE + step));
  }
  return running;
}

class Scanner {
 public:
  // The results begin at the row `top`.
  __device__ Scanner(const Job& job, i64 plane, i64 z, i64 top, i64 x)
      : job_(job), source_{plane, source_index(job, 0, z), 0, source_index(job, 2, x)} {
#pragma unroll 1
    for (int slot = 0; slot < Down::TOTALS; slot++) {
      const i64 row = top + Down::ODD + (slot + 1) * CHUNK;
      push(holds(row, CHUNK) ? total_of<CHUNK, ROWS>(inside(row), 0) : total_of<CHUNK, 1>(anywhere(row), 0));
    }
  }

  // Puts the next ROWS results, which begin at `row`.
  template <class Put>
  __device__ __forceinline__ void scan(i64 row, Put put) {
    const auto total = [&](int slot) { return totals_[slot]; };
    if (holds(row, ROWS + SIDE)) {
      const Inside at = inside(row);
#pragma unroll
      for (int first = 0; first < ROWS; first += CHUNK) push(scan_chunk<Down, ROWS>(at, total, first, put));
    } else {
#pragma unroll 1
      for (int first = 0; first < ROWS; first += CHUNK) push(scan_chunk<Down, 1>(anywhere(row), total, first, put));
    }
  }

 private:
  using Down = Cuts<SIDE, CHUNK>;

  struct Inside {
    const Job& job;
    Sources sources;

    __device__ State operator()(int row) const { return element(job, sources, row, false); }
  };

  struct Anywhere {
    const Job& job;
    Place top;

    __device__ State operator()(int row) const {
      const Place place{top.plane, top.z, source_index(job, 1, top.y + row), top.x};
      return element(job, sources_from(job, place), 0, (place.z | place.y | place.x) < 0);
    }
  };

  const Job& job_;
  const Place source_;  // without its y
  State totals_[Down::TOTALS + 1];

  __device__ bool holds(i64 row, int count) const {
    const i64 first = job_.offset[1] + row;
    return (source_.z | source_.x | first) >= 0 && first + count <= job_.source_size[1];
  }

  __device__ Inside inside(i64 row) const {
    return {job_, sources_from(job_, Place{source_.plane, source_.z, job_.offset[1] + row, source_.x})};
  }

  __device__ Anywhere anywhere(i64 row) const { return {job_, Place{source_.plane, source_.z, row, source_.x}}; }

  // A few totals move along in registers, which no index could address.
  __device__ __forceinline__ void push(State total) {
    totals_[Down::TOTALS] = total;
#pragma unroll(Down::TOTALS <= 8 ? 8 : 1)
    for (int slot = 0; slot < Down::TOTALS; slot++) totals_[slot] = totals_[slot + 1];
  }
};

// Finishes `count` of the COUNT results that lie STEP rows apart from `top` on. `state(step)` is each one's.
template <int COUNT, int STEP, class Get>
__device__ __forceinline__ void finish_column(const Job& job, const Place& top, i64 count, Get state) {
  const Results results = results_from(job, top);
  if (count >= COUNT) {
#pragma unroll(FINISH_UNROLL)
    for (int step = 0; step < COUNT; step++) finish(results, step * STEP, state(step));
  } else {
#pragma unroll 1
    for (int step = 0; step < count; step++) finish(results, step * STEP, state(step));
  }
}

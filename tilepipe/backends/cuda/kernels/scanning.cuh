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

// Puts the results of the chunk at `first`, and returns the total of the prefix. The middle has TOTALS of `total(slot)`.
template <class Cut, int UNROLL, int TOTALS = Cut::TOTALS, class At, class Total, class Put>
__device__ __forceinline__ State scan_chunk(At at, Total total, int first, Put put) {
  State running = total_of<Cut::ODD, UNROLL>(at, first + Cut::CHUNK), suffixes[Cut::CHUNK];
#pragma unroll(TOTALS <= 8 ? 8 : 1)
  for (int slot = 0; slot < TOTALS; slot++) running = combined(running, total(slot));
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

// The totals of the last COUNT chunks, in PARTS that `operator()` gives. A few move along in registers.
template <int COUNT, bool IS_FEW = (COUNT <= 8)>
struct Totals {
  static constexpr int PARTS = COUNT;
  State slots[COUNT + 1];

  __device__ Totals(const Job&) {}
  __device__ __forceinline__ State operator()(int part) const { return slots[part]; }

  __device__ __forceinline__ void push(State total) {
    slots[COUNT] = total;
#pragma unroll
    for (int slot = 0; slot < COUNT; slot++) slots[slot] = slots[slot + 1];
  }
};

// Many are cut once more: a suffix of the last COUNT that were complete, and the total of those since.
template <int COUNT>
struct Totals<COUNT, false> {
  static constexpr int PARTS = 2;
  State* slots;  // in the scratch: as local memory, the driver would set them aside for every thread that the card holds
  State recent = identity();
  int filled = 0;

  __device__ Totals(const Job& job) : slots(reinterpret_cast<State*>(job.scratch) + u64(blockIdx.x) * COUNT * THREADS + threadIdx.x) {}
  __device__ __forceinline__ State operator()(int part) const { return part ? recent : slots[filled * THREADS]; }

  __device__ __forceinline__ void push(State total) {
    slots[filled * THREADS] = total, recent = combined(recent, total);
    if (++filled < COUNT) return;
#pragma unroll 1
    for (int slot = COUNT - 2; slot >= 0; slot--) slots[slot * THREADS] = total = combined(slots[slot * THREADS], total);
    recent = identity(), filled = 0;
  }
};

class Scanner {
 public:
  // The results begin at the row `top`.
  __device__ Scanner(const Job& job, i64 plane, i64 z, i64 top, i64 x)
      : job_(job), source_{plane, source_index(job, 0, z), 0, source_index(job, 2, x)}, totals_(job) {
#pragma unroll 1
    for (int slot = 0; slot < Down::TOTALS; slot++) {
      const i64 row = top + Down::ODD + (slot + 1) * CHUNK;
      if constexpr (IS_TALL) {
        const Even even = evenly(row, CHUNK);
        totals_.push(even.is_even ? total_of<CHUNK, ROWS>(even, 0) : total_of<CHUNK, 1>(anywhere(row), 0));
      } else {
        totals_.push(holds(row, CHUNK) ? total_of<CHUNK, ROWS>(inside(row), 0) : total_of<CHUNK, 1>(anywhere(row), 0));
      }
    }
  }

  // Puts the next ROWS results, which begin at `row`.
  template <class Put>
  __device__ __forceinline__ void scan(i64 row, Put put) {
    constexpr int PARTS = decltype(totals_)::PARTS;
    const auto total = [&](int part) { return totals_(part); };
    if constexpr (IS_TALL) {
      const Even head = evenly(row, 2 * ROWS), tail = evenly(row + SIDE, ROWS);
      if (head.is_even && tail.is_even) {
        const auto at = [&](int step) { return step >= SIDE ? tail(step - SIDE) : head(step); };
        return totals_.push(scan_chunk<Down, ROWS, PARTS>(at, total, 0, put));
      }
    } else if (holds(row, ROWS + SIDE)) {
      const Even at = inside(row);
#pragma unroll
      for (int first = 0; first < ROWS; first += CHUNK) totals_.push(scan_chunk<Down, ROWS, PARTS>(at, total, first, put));
      return;
    }
#pragma unroll 1
    for (int first = 0; first < ROWS; first += CHUNK) totals_.push(scan_chunk<Down, 1, PARTS>(anywhere(row), total, first, put));
  }

 private:
  using Down = Cuts<SIDE, CHUNK>;

  // Many rows of a tall window's results reach past the edge, so there its two ends are read apart.
  static constexpr bool IS_TALL = Down::TOTALS > 8;

  // Rows that lie evenly apart in the source.
  struct Even {
    const Job& job;
    Sources sources;
    bool is_even;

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
  Totals<Down::TOTALS> totals_;

  __device__ bool holds(i64 row, int count) const {
    const i64 first = job_.offset[1] + row;
    return (source_.z | source_.x | first) >= 0 && first + count <= job_.source_size[1];
  }

  __device__ Even inside(i64 row) const {
    return {job_, sources_from(job_, Place{source_.plane, source_.z, job_.offset[1] + row, source_.x}), true};
  }

  __device__ __forceinline__ Even evenly(i64 row, int count) const {
    const i64 start = job_.offset[1] + row, length = job_.source_size[1];
    Place top{source_.plane, source_.z, start, source_.x};
    const bool is_inside = (top.z | top.x | start) >= 0 && start + count <= length;
    if (is_inside) return {job_, sources_from(job_, top), is_inside};
    top.y = source_index(job_, 1, row);
    const i64 span = source_index(job_, 1, row + count - 1) - top.y;
    const bool is_beyond = (top.z | top.y | top.x) >= 0 && (start + count <= 0 || start >= length);
    // A short image could wrap round and seem to be read backwards.
    const bool is_run = length >= 2 * count && (job_.mode == NEAREST || span == count - 1 || span == 1 - count);
    return {job_, sources_from(job_, top, (span > 0) - (span < 0)), is_beyond && is_run};
  }

  __device__ Anywhere anywhere(i64 row) const { return {job_, Place{source_.plane, source_.z, row, source_.x}}; }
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

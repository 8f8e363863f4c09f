// What the kernels of a program are told. "constants.cuh" is generated: see stencil_variants.py and scan_variants.py.
#pragma once

#include "operations.cuh"
#include "constants.cuh"

struct Place {
  i64 plane, z, y, x;
};

template <class T>
struct Column {
  char* top;
  i64 pitch;

  __device__ T& operator[](u32 row) const { return *reinterpret_cast<T*>(top + row * pitch); }

  // For what the kernel does not write: such loads need not wait for its stores.
  __device__ T read(u32 row) const { return __ldg(&(*this)[row]); }

  // Of an array that has a list of `length` rows in place of each.
  __device__ T listed(u32 row, u32 index, u32 length) const {
    return __ldg(reinterpret_cast<T*>(top + row * pitch + index * (pitch / length)));
  }
};

struct Array {
  char* data;
  i64 stride[3];  // in bytes, for plane, z and y

  template <class T>
  __device__ T& at(const Place& place) const {
    return reinterpret_cast<T*>(data + place.plane * stride[0] + place.z * stride[1] + place.y * stride[2])[place.x];
  }

  template <class T>
  __device__ Column<T> from(const Place& top, int step = 1) const {
    Column<T> column{reinterpret_cast<char*>(&at<T>(top)), step * stride[2]};
    // Otherwise the compiler works each row's address out from scratch, which costs more than a small window.
    asm("" : "+l"(column.top), "+l"(column.pitch));
    __builtin_assume(__isGlobal(column.top));
    return column;
  }
};

// program_launch.py packs these fields in this order.
struct Job {
  i64 size[4];  // of the results, before any turn
  i64 source_size[3];
  i64 offset[3];  // of the first window in the sources
  i64 mode;
  u64 cval;
  char* scratch;
  Array arrays[ARRAYS];  // sources, inputs, results
};

// The source's pixel at a position from the first window's corner, or -1 for the constant.
__device__ inline i64 source_index(const Job& job, int axis, i64 from_corner) {
  const i64 position = job.offset[axis] + from_corner, length = job.source_size[axis];
  return u64(position) < u64(length) ? position : index_beyond_edge(position, length, int(job.mode));
}

// Takes the next digit off a number that counts the tiles along `length`, and gives the start of that tile.
__device__ inline i64 next_tile(u32& number, i64 length, int tile) {
  const u32 tiles = u32((length + tile - 1) / tile), digit = number % tiles;
  number /= tiles;
  return i64(digit) * tile;
}

// What a user's CUDA function is given: see docs/custom-windows.md. The generated body defines its constants first.
#pragma once

#ifndef NAN
#define NAN from_bits<float>(0x7fc00000)
#define INFINITY from_bits<float>(0x7f800000)
#endif

class Window {
 public:
  static constexpr int depth = WINDOW_DEPTH, height = WINDOW_HEIGHT, width = WINDOW_WIDTH, size = WINDOW_SIZE;

  __device__ explicit Window(const Pixel* corner) : corner_(corner) {}

  __device__ Pixel operator()(int z, int y, int x) const {
    const bool is_inside = u32(z) < u32(depth) && u32(y) < u32(height) && u32(x) < u32(width);
    return is_inside && (IS_BOX || FOOTPRINT[(z * height + y) * width + x]) ? at(z, y, x) : NAN;
  }

  __device__ Pixel operator()(int y, int x) const { return (*this)(0, y, x); }

  __device__ Pixel operator[](int index) const {
    if (u32(index) >= u32(size)) return NAN;
    const int position = IS_BOX ? index : SELECTED[index];
    return at(position / (height * width), position / width % height, position % width);
  }

  __device__ Pixel center() const { return at(WINDOW_OWN_Z, WINDOW_OWN_Y, WINDOW_OWN_X); }

 private:
  const Pixel* corner_;

  __device__ Pixel at(int z, int y, int x) const { return corner_[(z * SPAN_Y + y) * SPAN_X + x]; }
};

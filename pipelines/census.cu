// The share of a window's pixels that lie more than `margin` below its own pixel.
//
// tilepipe filter pipelines/census.cu:darker in.tif darker.zarr --size 15 --arg margin=10

__device__ Pixel darker(const Window& window) {
  const Pixel limit = window.center() - margin;
  if (isnan(limit)) return NAN;
  int below = 0, present = 0;
  for (int index = 0; index < window.size; index++) {
    below += window[index] < limit;
    present += !isnan(window[index]);
  }
  return Pixel(below) / present;
}

// The share of a window's pixels that lie more than `margin` below its middle one.
//
// tilepipe filter pipelines/census.cu:darker in.tif darker.zarr --size 15 --arg margin=10

__device__ Pixel darker(const Window& window) {
  const Pixel limit = window(window.depth / 2, window.height / 2, window.width / 2) - margin;
  int below = 0, present = 0;
  for (int index = 0; index < window.size; index++) {
    below += window[index] < limit;
    present += !isnan(window[index]);
  }
  return Pixel(below) / present;
}

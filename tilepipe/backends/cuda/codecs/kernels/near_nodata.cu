// The floats that GDAL takes for the nodata value become it; `near_nodata` in formats/tiff/nodata.py is the host's.
#include "team.cuh"

DEVICE PIXEL magnitude(PIXEL value) { return value < 0 ? -value : value; }

KERNEL snap_to_nodata(PIXEL* pixels, i64 count, const PIXEL* nodata) {
  const PIXEL epsilon = 0x1p-23f, wanted = *nodata;
  EACH_ITEM(item, count) {
    if (magnitude(pixels[item] - wanted) < epsilon * magnitude(pixels[item] + wanted) * 2) pixels[item] = wanted;
  }
}

# One cloud-free image from a season of Sentinel-2 scenes on one grid: each pixel's median over its clear dates.
#   tilepipe run pipelines/composite.yaml --input 'scenes/{t}_bands.tif' --with classes=classes.zarr
version: 1
inputs: "scenes/{t}_bands.tif"
with:
  classes: classes.zarr  # the scene classification, with the axes t, y and x
steps:
  # 4 to 6 are vegetation, bare ground and water.
  - calc: where(4 <= classes <= 6, input, nan)
  - filter: median
    along: t
    even: mean
output: composite.tif

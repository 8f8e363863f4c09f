# Cleans elevation models, and maps how level they are: 1 on a flat surface, and little on a slope or a peak.
#   tilepipe run pipelines/elevation.yaml --input dem.tif --output stability.zarr
version: 1
inputs: dems/*.tif
output: stability/{stem}.zarr
holes: fill  # closes gaps as far as the windows reach
steps:
  - filter: despike
    size: 5
    threshold: 15  # in the units of the heights
  - filter: median
    size: 5
    footprint: disk
  # The built-in leaves missing pixels out. A function of your own is named like stability.py:stability.
  - filter: stability
    size: [4, 7]
storage:
  layout: geo

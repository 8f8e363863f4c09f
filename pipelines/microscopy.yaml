# Denoises fluorescence z-stacks into OME-Zarr, with their pixel sizes and channel names.
#   tilepipe run pipelines/microscopy.yaml --input 'stacks/*.ome.tif' --output 'denoised/{stem}.ome.zarr'
version: 1
inputs: stacks/*.tif
output: denoised/{stem}.ome.zarr
steps:
  # Hot pixels first, so that the later steps do not smear them.
  - filter: despike
    size: 3
    threshold: 500  # in stored values; this suits 16-bit counts
  - filter: median
    size: [3, 5, 5]  # z, y, x
  # It gives floats. If all your stacks are uint16, adding `dtype: uint16` here halves the output.
  - filter: gaussian
    sigma: 1
storage:
  layout: ome

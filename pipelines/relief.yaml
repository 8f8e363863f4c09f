# Fills the voids of elevation models, and derives slope and shade from the filled heights.
#   tilepipe run pipelines/relief.yaml --input dem.tif
version: 1
inputs: dems/*.tif
steps:
  - name: filled
    filter: fill
    radius: 20  # pixels; the report's `missing` counts what lies further from any height
  - name: slope
    filter: slope
  - name: shade
    filter: hillshade
    from: filled
outputs:
  filled: filled/{stem}.tif
  slope: slope/{stem}.tif
  shade: shade/{stem}.tif

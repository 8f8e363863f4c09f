# Evens out the illumination of fluorescence slides, takes their background away, and brings out the spots.
#   tilepipe run pipelines/slide.yaml --input cells.ome.tif --with flat=flat.tif
version: 1
inputs: slides/*.ome.tif
with:
  flat: flat.tif  # an evenly lit field, with one plane for all channels or one for each
steps:
  - name: even
    calc: input / flat * mean(flat, along=('y', 'x'))
  - name: background
    filter: median
    size: 25um  # a few times the width of what is to stay
  - name: clean
    calc: maximum(even - background, 0)
    dtype: uint16
  - name: spots
    filter: dog
    from: even
    low_sigma: 0.5um
    high_sigma: 2um
outputs:
  clean: clean/{stem}.ome.tif
  spots: spots/{stem}.ome.zarr

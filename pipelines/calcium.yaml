# dF/F of calcium recordings against a sliding baseline, and its peak at each pixel. A file that does not state its
# frame interval needs --spacing, and one that does not name its time axis --axes tyx.
#   tilepipe run pipelines/calcium.yaml --input recording.ome.tif --spacing t=2s
version: 1
inputs: recordings/*.tif
steps:
  - name: baseline
    filter: percentile
    percentile: 8
    size: t=60s  # far longer than a transient, and shorter than the bleaching
  - name: dff
    calc: where(baseline > 0, (input - baseline) / baseline, nan)
  - name: peak
    filter: max
    along: t
outputs:
  dff: dff/{stem}.ome.zarr
  peak: peaks/{stem}.ome.tif

# Filters whatever has arrived in a folder since the last run. Copy this file to beside that folder.
# The folder scheduling/ has a cron line, a systemd timer and a Slurm script for it.
version: 1
inputs: incoming/**/*.tif
output: filtered/{folders}/{stem}.zarr
settle: 600  # seconds; an instrument on another machine may pause between planes
allow_empty: true
steps:
  - filter: median
    size: 15
storage:
  update: true  # a file that was exported again is filtered again

"""How a result is laid out in Zarr, and what describes it there."""

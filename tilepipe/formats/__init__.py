"""Reading TIFF and Zarr images, and writing the output."""

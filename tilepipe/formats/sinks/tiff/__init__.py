"""A result as one tiled TIFF: plain, a COG, or an OME-TIFF."""

"""TIFF input."""

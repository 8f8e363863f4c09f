"""Zarr input."""

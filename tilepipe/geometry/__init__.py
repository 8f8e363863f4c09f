"""Regions, tiles, edge modes, windows, axes and pixel types."""

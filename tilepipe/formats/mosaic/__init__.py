"""Georeferenced tiles on one grid as one image."""

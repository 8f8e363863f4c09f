"""Decides what a job is, how it is cut up and where it runs. Nothing here writes or starts anything."""

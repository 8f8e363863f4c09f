"""The Python interface to arrays, with the signatures of `scipy.ndimage`."""

from tilepipe.arrays.functions import median_filter, percentile_filter, rank_filter, window_filter

__all__ = ["median_filter", "percentile_filter", "rank_filter", "window_filter"]

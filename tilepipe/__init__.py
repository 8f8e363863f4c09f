"""Exact window filters for images larger than memory, on GPUs and CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilepipe.api import open, process, verify
from tilepipe.errors import InputError, OutputBusyError, RequestError, RunError, StoreError, TilepipeError
from tilepipe.version import __version__

if TYPE_CHECKING:
    from tilepipe.arrays import median_filter, percentile_filter, rank_filter, window_filter
    from tilepipe.arrays.calculation import calc
    from tilepipe.arrays.scipy_filters import (
        convolve,
        correlate,
        gaussian_filter,
        generic_filter,
        maximum_filter,
        minimum_filter,
        uniform_filter,
    )
    from tilepipe.pipeline.runner import run_pipeline

__all__ = [
    "InputError",
    "OutputBusyError",
    "RequestError",
    "RunError",
    "StoreError",
    "TilepipeError",
    "__version__",
    "calc",
    "convolve",
    "correlate",
    "gaussian_filter",
    "generic_filter",
    "maximum_filter",
    "median_filter",
    "minimum_filter",
    "open",
    "percentile_filter",
    "process",
    "rank_filter",
    "run_pipeline",
    "uniform_filter",
    "verify",
    "window_filter",
]


def __getattr__(name: str) -> object:
    """These are imported on first use, so that `tilepipe --help` does not wait for NumPy and Dask."""
    if name not in __all__:
        raise AttributeError(f"module 'tilepipe' has no attribute {name!r}")
    homes = {"run_pipeline": "pipeline.runner", "calc": "arrays.calculation"}
    homes |= dict.fromkeys(("median_filter", "percentile_filter", "rank_filter", "window_filter"), "arrays")
    home = import_module(f"tilepipe.{homes.get(name, 'arrays.scipy_filters')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return list(__all__)

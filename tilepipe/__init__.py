"""Exact window filters for images larger than memory, on GPUs and CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilepipe.errors import InputError, OutputBusyError, RequestError, RunError, TilepipeError
from tilepipe.version import __version__

if TYPE_CHECKING:
    from tilepipe.api import open, process, verify
    from tilepipe.arrays import median_filter, percentile_filter, rank_filter, window_filter
    from tilepipe.pipeline.runner import run_pipeline

__all__ = [
    "InputError",
    "OutputBusyError",
    "RequestError",
    "RunError",
    "TilepipeError",
    "__version__",
    "median_filter",
    "open",
    "percentile_filter",
    "process",
    "rank_filter",
    "run_pipeline",
    "verify",
    "window_filter",
]

# Imported on first use, so that `tilepipe --help` does not wait for NumPy and Dask.
_HOMES = {
    "median_filter": "arrays",
    "percentile_filter": "arrays",
    "rank_filter": "arrays",
    "window_filter": "arrays",
    "open": "api",
    "process": "api",
    "run_pipeline": "pipeline.runner",
    "verify": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilepipe' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"tilepipe.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)

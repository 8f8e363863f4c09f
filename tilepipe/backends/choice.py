"""Choosing a back end, without importing one before it is needed."""

from functools import cache
from typing import Any

import numpy as np

from tilepipe.backends import algorithms
from tilepipe.backends.base import Backend
from tilepipe.backends.cuda.device import Device, visible_devices
from tilepipe.errors import RequestError, require_choice
from tilepipe.filters.missing import MissingPolicy
from tilepipe.filters.rank import RankFilter

BACKENDS = ("auto", "cuda", "cpu")


def choose_backend(wanted: object) -> tuple[str, str]:
    """The back end's name, and the reason for it."""
    if require_choice("backend", wanted, BACKENDS) == "cpu":
        return "cpu", "as asked"
    try:
        return "cuda", visible_devices()[0].name
    except RequestError as error:
        if wanted == "cuda":
            raise RequestError(f"the cuda back end cannot run: {error}; or use --backend cpu") from error
        return "cpu", str(error)


@cache
def load_backend(name: str) -> Backend:
    if name == "cuda":
        from tilepipe.backends.cuda.backend import CudaBackend

        return CudaBackend()
    from tilepipe.backends.cpu.backend import CpuBackend

    return CpuBackend()


def algorithm_for(step: RankFilter, dtype: np.dtype[Any], missing: MissingPolicy, device: Device | None) -> str:
    """What will compute `step` on `device`, or for None on a CPU."""
    rank, share = step.rule.among(step.window.count), algorithms.compile_share(step)
    if device is None:
        has_network = algorithms.cpu_network_rows(step.window, rank, dtype, share)
        return algorithms.NETWORK if has_network else algorithms.cpu_general_algorithm(step.window, dtype)
    from tilepipe.backends.cuda.variants import Pixels, choose_variant

    pixels = Pixels(dtype, missing.nodata is not None)
    return choose_variant(step.window, rank, pixels, device, share).algorithm

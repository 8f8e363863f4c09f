"""Whether CUDA works here, and what the device can do."""

import os
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from tilepipe.errors import RequestError, first_line

OLDEST_ARCHITECTURE = 75
_COMPUTE_MODE = 20  # cudaDevAttrComputeMode
_INSTALL = "install tilepipe's cuda13 or cuda12 extra"


@dataclass(frozen=True)
class Device:
    name: str
    architecture: int
    shared_bytes: int  # the most that one thread block can ask for
    multiprocessors: int
    memory_bytes: int
    is_exclusive: bool = False  # only one process may use it


def visible_devices() -> tuple[Device, ...]:
    """Raises a RequestError that says why, if there are none that tilepipe can use. Creates no CUDA context."""
    found = _probe()
    if isinstance(found, str):
        raise RequestError(found)
    return found


def current_device() -> Device:
    devices = visible_devices()
    import cupy

    return devices[int(cupy.cuda.runtime.getDevice())]


@cache
def _probe() -> tuple[Device, ...] | str:
    if find_spec("cupy") is None:
        return f"CuPy is not installed; with an NVIDIA GPU, {_INSTALL}"
    try:
        import cupy

        runtime = cupy.cuda.runtime
        reports = [runtime.getDeviceProperties(number) for number in range(runtime.getDeviceCount())]
        modes = [runtime.deviceGetAttribute(_COMPUTE_MODE, number) for number in range(len(reports))]
    except (ImportError, RuntimeError, OSError) as error:
        return f"no usable GPU was found ({first_line(error)})"
    devices = tuple(
        Device(
            report["name"].decode(),
            10 * report["major"] + report["minor"],
            report["sharedMemPerBlockOptin"],
            report["multiProcessorCount"],
            _within_limit(report["totalGlobalMem"]),
            is_exclusive=bool(mode),
        )
        for report, mode in zip(reports, modes, strict=True)
    )
    for device in devices:
        if device.architecture < OLDEST_ARCHITECTURE:
            return f"{device.name} is older than compute capability 7.5; hide it with CUDA_VISIBLE_DEVICES"
    try:
        from tilepipe.backends.cuda.nvrtc import nvrtc_version

        nvrtc_version()
    except (ImportError, RuntimeError, OSError) as error:
        return f"NVRTC does not load ({first_line(error)}); {_INSTALL}"
    return devices or "no GPU was found"


def _within_limit(total: int) -> int:
    """CuPy's own variable caps what a process may allocate: in bytes, or as a percentage."""
    limit = os.environ.get("CUPY_GPU_MEMORY_LIMIT") or "0"
    return min(total, int(float(limit[:-1]) * total / 100 if limit.endswith("%") else int(limit)) or total)

"""Choosing a back end, without importing one before it is needed."""

from functools import cache, partial
from typing import Any

import numpy as np

from tilepipe.backends import algorithms
from tilepipe.backends.base import Backend
from tilepipe.backends.cuda.device import Device, visible_devices
from tilepipe.backends.programs.lowering import stages_of
from tilepipe.backends.programs.stages import Chords, Classes, Commonest, Ranking, Separable, Stencil, Sweep
from tilepipe.errors import RequestError
from tilepipe.graph.ops import Filter, Function, Op
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Step
from tilepipe.ops.program import ProgramFilter
from tilepipe.options import ClusterOptions, options_of

check_backend = partial(options_of(ClusterOptions)["backend"].check, "backend")


def choose_backend(wanted: object) -> tuple[str, str]:
    """The back end's name, and the reason for it."""
    if check_backend(wanted) == "cpu":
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


def check_runs_on(backend: str, reason: str, op: Op | Step) -> None:
    step = op.step if isinstance(op, Filter) else op
    if backend == "cpu" and isinstance(step, ProgramFilter) and step.needs_cuda:
        raise RequestError(
            f"{step.name} is CUDA code, which the cpu back end ({reason}) cannot run; use a GPU, or write it in NumPy"
        )
    if backend == "cuda" and isinstance(step, ProgramFilter) and step.calls is not None:
        raise RequestError(f"{step.name} cannot run on a GPU; use --backend cpu or auto. {step.calls.reason}")
    if backend == "cpu" and isinstance(op, Function) and op.function.takes_cupy:
        raise RequestError(f"{op.function.name} takes CuPy's arrays, which the cpu back end ({reason}) does not have")


def needs_a_gpu(op: Op) -> bool:
    if isinstance(op, Filter):
        return isinstance(op.step, ProgramFilter) and op.step.needs_cuda
    return isinstance(op, Function) and op.function.takes_cupy


def check_compiles(step: Step, device: Device) -> None:
    """Of a user's CUDA code."""
    if isinstance(step, ProgramFilter) and step.needs_cuda:
        from tilepipe.backends.cuda.compiler import cubin_for
        from tilepipe.backends.cuda.stencil_variants import stencil_variant

        for kernel in (each for each in stages_of(step.program, "cuda").kernels if isinstance(each, Stencil)):
            cubin_for(stencil_variant(kernel, device), device.architecture)


def algorithm_for(step: Step, dtype: np.dtype[Any], missing: MissingPolicy, device: Device | None) -> str:
    """What will compute `step` on `device`, or for None on a CPU."""
    if isinstance(step, ProgramFilter):
        return _program_algorithms(step, dtype, missing, device)
    if device is None:
        rank, share = step.rule.among(step.window.count), algorithms.compile_share(step.window, step.even)
        has_network = algorithms.cpu_network_rows(step.window, rank, dtype, share)
        return algorithms.NETWORK if has_network else algorithms.cpu_general_algorithm(step.window, dtype)
    from tilepipe.backends.cuda.variant import Pixels
    from tilepipe.backends.cuda.variants import choose_variant

    return choose_variant(
        step.window, step.rule, Pixels(dtype, missing.nodata is not None), device, step.even
    ).algorithm


def _program_algorithms(
    step: ProgramFilter, dtype: np.dtype[Any], missing: MissingPolicy, device: Device | None
) -> str:
    stages, names = stages_of(step.program, "cpu" if device is None else "cuda"), []
    kinds = {
        Sweep: algorithms.SCANS,
        Separable: algorithms.SEPARABLE,
        Chords: algorithms.CHORDS,
        **dict.fromkeys(
            (Commonest, Classes), algorithms.SLIDING_HISTOGRAM if device is None else algorithms.SORTED_RUNS
        ),
    }
    for stage in *stages.fields, stages.last:
        if isinstance(stage, Ranking):
            names.append(algorithm_for(stage.step, dtype, missing, device))
        elif not isinstance(stage, Stencil) or stage.planes:
            names.append(kinds.get(type(stage), algorithms.LOOPS))
    return " and ".join(dict.fromkeys(names)) or algorithms.POINTWISE

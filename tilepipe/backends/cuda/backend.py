"""Hands a block to the right CUDA kernels."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.algorithms import compile_share
from tilepipe.backends.base import Backend
from tilepipe.backends.cuda.commands import allocate, forgo_recording
from tilepipe.backends.cuda.device import Device, current_device
from tilepipe.backends.cuda.launch import Holes, Selection, launch, no_holes_yet
from tilepipe.backends.cuda.program_launch import launch_program
from tilepipe.backends.cuda.scan_variants import box_scan_variant, scan_variant
from tilepipe.backends.cuda.stencil_variants import stencil_variant
from tilepipe.backends.cuda.streams import current_stream
from tilepipe.backends.cuda.variants import Pixels, average_variant, choose_general_variant, choose_variant
from tilepipe.backends.keys import bits_of, bits_type, can_be_missing
from tilepipe.backends.programs.runner import Reading
from tilepipe.backends.programs.stages import Scan, Stages, Stencil, Sweep
from tilepipe.geometry.regions import Shape
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Pass
from tilepipe.ops.rank import LOWER_MIDDLE, RankFilter

# The share of the device's memory that the arrays between a program's kernels may take, on each stream.
_PIECE_SHARE = 1 / 128


class CudaBackend(Backend):
    """Works on the current device. Given a `device`, it picks the kernels that it would pick for that one."""

    name = "cuda"

    def __init__(self, device: Device | None = None) -> None:
        self._pretended = device

    def filter_block(self, block: NDArray[Any], current: Pass, missing: MissingPolicy, out: Any = None) -> NDArray[Any]:
        with self.working():
            return current_stream().download(self.run_pass(self.upload(block), current, missing), out)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with current_stream().stream as stream:
            try:
                yield
            except MemoryError:
                stream.synchronize()  # a copy may still be reading the buffer
                raise

    def upload(self, block: NDArray[Any]) -> Any:
        return current_stream().upload(block)

    def download(self, array: Any) -> NDArray[Any]:
        if not array.flags.c_contiguous:
            self.memory.copy(array, array := self._empty(array.shape, array.dtype))
        return current_stream().download(array)

    def from_host(self, array: Any) -> Any:
        return cupy.asarray(array)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.view(bits_type(array.dtype)).get().view(array.dtype))

    def host_block(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        return current_stream().room(shape, dtype)

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        forgo_recording()
        return cupy.empty(shape, dtype)

    def _fill(self, array: Any, value: float) -> None:
        forgo_recording()
        array.view(bits_type(array.dtype)).fill(bits_of(value, array.dtype))

    def _piece_pixels(self, stages: Stages) -> int:
        device, last = self._pretended or current_device(), stages.last
        is_lone_box = not stages.fields and isinstance(last, Sweep) and len(last.scans) == 2
        if not stages.bytes_between or (is_lone_box and box_scan_variant(*stages.kernels, device)):
            return sys.maxsize
        return int(device.memory_bytes * _PIECE_SHARE) // stages.bytes_between

    def _temporary(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return cupy.ndarray(shape, dtype, allocate(math.prod(shape) * dtype.itemsize))

    def _stencil(self, stencil: Stencil, reading: Reading, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        device = current_device()
        variant = stencil_variant(stencil, self._pretended or device)
        launch_program(variant, reading, (*inputs, *outs), outs[0].shape, device)

    def _scan(self, scan: Scan, reading: Reading, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        launch_program(scan_variant(scan), reading, (*inputs, *outs), scan.unturned(outs[0].shape), current_device())

    def _scan_box(self, down: Scan, across: Scan, reading: Reading, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        device = current_device()
        if (variant := box_scan_variant(down, across, self._pretended or device)) is None:
            super()._scan_box(down, across, reading, inputs, outs)
        else:
            launch_program(variant, reading, (*inputs, *outs), outs[0].shape, device)

    def _filter(self, source: Any, out: Any, step: RankFilter, offset: Shape, missing: MissingPolicy) -> None:
        device = current_device()
        pixels = Pixels(source.dtype, missing.nodata is not None)
        upper = Selection(source, out, step, step.rule, offset, missing)
        is_odd = step.window.count % 2 == 1
        holes = self._select(upper, pixels, device, wants_holes=step.even == "mean" and is_odd)
        if step.even != "mean" or (is_odd and holes is None):
            return
        lower = upper._replace(out=self._temporary(out.shape, out.dtype), rule=LOWER_MIDDLE)
        both = upper._replace(source=lower.out)
        if is_odd and holes is not None:
            # An odd window has two middles only where pixels are missing.
            launch(holes.variant, lower, device, only=holes)
            launch(average_variant(pixels, holes.variant.tile), both, device, only=holes)
        else:
            self._select(lower, pixels, device, wants_holes=False)
            launch(average_variant(pixels, (1, 8, 256)), both, device)

    def _select(self, selection: Selection, pixels: Pixels, device: Device, *, wants_holes: bool) -> Holes | None:
        window, target = selection.step.window, self._pretended or device
        variant = choose_variant(
            window, selection.rule.among(window.count), pixels, target, compile_share(selection.step)
        )
        is_network = variant.kernel == "network"
        if not can_be_missing(pixels.dtype, selection.missing) or not (is_network or wants_holes):
            launch(variant, selection, device)
            return None
        holes = no_holes_yet(choose_general_variant(window, pixels, target) if is_network else variant, selection.out)
        launch(variant, selection, device, marking=holes)
        if is_network:
            # This returns at once unless the network met a missing pixel, so the host need not wait to know.
            launch(holes.variant, selection, device, only=holes)
        return holes

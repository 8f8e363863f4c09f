"""Hands a block to the right CUDA kernels."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.base import Backend
from tilepipe.backends.cuda.commands import allocate, forgo_recording
from tilepipe.backends.cuda.device import Device, current_device
from tilepipe.backends.cuda.launch import Holes, Selection, launch, no_holes_yet
from tilepipe.backends.cuda.patch_variants import classes_variant
from tilepipe.backends.cuda.program_launch import launch_program
from tilepipe.backends.cuda.scan_variants import box_scan_variant, row_scan_variants, scan_variant
from tilepipe.backends.cuda.stencil_variants import chords_variant, stencil_variant
from tilepipe.backends.cuda.streams import current_stream
from tilepipe.backends.cuda.variant import Pixels
from tilepipe.backends.cuda.variants import average_variant, choose_general_variant, choose_variant
from tilepipe.backends.keys import bits_of, bits_type, can_be_missing
from tilepipe.backends.programs.runner import Reading
from tilepipe.backends.programs.stages import Chords, Classes, Commonest, Scan, Stages, Stencil, Sweep
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window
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
        return int(device.memory_bytes * _PIECE_SHARE) // (stages.bytes_between + stages.list_bytes)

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
        target, shape = self._pretended or device, outs[0].shape
        if (variant := box_scan_variant(down, across, target)) is not None:
            launch_program(variant, reading, (*inputs, *outs), shape, device)
        elif (pair := row_scan_variants(down, across, target)) is not None:
            columns = [self._temporary((*shape[:3], shape[3] + across.side - 1), each.dtype) for each in down.results]
            launch_program(pair[0], reading, columns, columns[0].shape, device)
            launch_program(pair[1], Reading.of_temporaries(columns), (*inputs, *outs), shape, device)
        else:
            super()._scan_box(down, across, reading, inputs, outs)

    def _chords(self, chords: Chords, reading: Reading, out: Any) -> None:
        device = current_device()
        variant = chords_variant(chords, reading.arrays[0].dtype, self._pretended or device)
        launch_program(variant, reading, [out], out.shape, device)

    def _commonest(self, field: Commonest, reading: Reading, out: Any) -> None:
        self._count_classes(field.window, reading, MissingPolicy(field.nodata), out)

    def _classes(self, field: Classes, reading: Reading, counts: Any, values: Any) -> None:
        out = counts if values is None else values
        self._count_classes(field.window, reading, field.missing, out[:, :, :: field.room + 1], field, counts)

    def _count_classes(
        self,
        window: Window,
        reading: Reading,
        missing: MissingPolicy,
        out: Any,
        lists: Classes | None = None,
        counts: Any = None,
    ) -> None:
        device, (source,) = current_device(), reading.arrays
        kept = (lists.room, lists.has_values) if lists else (0, True)
        variant = classes_variant(
            window, Pixels(source.dtype, missing.nodata is not None), self._pretended or device, *kept
        )
        step = RankFilter("classes", window, mode=reading.mode, cval=reading.cval)
        launch(variant, Selection(source, out, step, step.rule, reading.offset, missing, counts), device)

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
        variant = choose_variant(window, selection.rule, pixels, target, selection.step.even)
        is_network = variant.kernel == "network"
        # A network that leaves out missing pixels also averages the middles that they make.
        needs_holes = not variant.leaves_out_missing if is_network else wants_holes
        if not (needs_holes and can_be_missing(pixels.dtype, selection.missing)):
            launch(variant, selection, device)
            return None
        holes = no_holes_yet(choose_general_variant(window, pixels, target) if is_network else variant, selection.out)
        launch(variant, selection, device, marking=holes)
        if is_network:
            # This returns at once unless the network met a missing pixel, so the host need not wait to know.
            launch(holes.variant, selection, device, only=holes)
        return holes

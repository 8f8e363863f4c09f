"""Runs a program's stages, on pieces small enough to bound the arrays that pass between them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilepipe.backends.programs.lowering import stages_of
from tilepipe.backends.programs.stages import (
    Chords,
    Classes,
    Commonest,
    Field,
    Ranking,
    Scan,
    Stages,
    Stencil,
    Sweep,
)
from tilepipe.geometry.regions import Grid, Region, Shape, ceil_div
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.program import ProgramFilter
from tilepipe.ops.rank import RankFilter
from tilepipe.values import Number


class Reading(NamedTuple):
    """Arrays of the same layout, which `mode` extends. The first result's window begins at `offset` in them."""

    arrays: Sequence[Any]
    offset: Shape
    mode: str
    cval: Number
    is_temporary: bool = False

    @classmethod
    def of_temporaries(cls, arrays: Sequence[Any]) -> "Reading":
        """They hold every window, and nothing before the first."""
        return cls(arrays, (0, 0, 0), "nearest", 0, is_temporary=True)

    def moved(self, by: Shape) -> "Reading":
        z, y, x = self.offset
        return Reading(self.arrays, (z + by[0], y + by[1], x + by[2]), self.mode, self.cval)


class ProgramRunner(ABC):
    """The part of a back end that runs programs. Arrays have the axes (plane, z, y, x)."""

    name: ClassVar[str]

    def _run_program(
        self, source: Any, outs: Sequence[Any], step: ProgramFilter, offset: Shape, missing: MissingPolicy
    ) -> None:
        stages, shape = stages_of(step.program, self.name), outs[0].shape
        sides = piece_shape(shape, _halo_to_spare(stages, step.window.shape), self._piece_pixels(stages))
        if sides == shape:
            self._run_stages(stages, Reading([source], offset, step.mode, step.cval), outs, step, missing)
            return
        for piece in Grid(shape, sides):
            reading = Reading([source[piece.slices[0]]], offset, step.mode, step.cval).moved(piece.start[1:])
            self._run_stages(stages, reading, [out[piece.slices] for out in outs], step, missing)

    def _run_stages(
        self, stages: Stages, reading: Reading, outs: Sequence[Any], step: ProgramFilter, missing: MissingPolicy
    ) -> None:
        shape = outs[0].shape
        (z, y, x), (_, depth, height, width) = reading.moved(step.window.before).offset, shape
        inputs = [reading.arrays[0][:, z : z + depth, y : y + height, x : x + width]]
        assert inputs[0].shape == shape, "a window's center always lies in the source"
        for field in stages.fields:
            inputs += self._field(field, reading, shape, missing)
        if isinstance(stages.last, Sweep):
            self._sweep(stages.last, reading, shape, inputs, outs)
        else:
            self._stencil(stages.last, reading.moved(stages.last.box.start), inputs, outs)

    def _field(self, field: Field, reading: Reading, shape: Shape, missing: MissingPolicy) -> Sequence[Any]:
        if isinstance(field, Sweep):
            outs = [self._temporary(shape, each.dtype) for each in field.scans[-1].results]
            self._sweep(field, reading, shape, [], outs)
            return outs
        if isinstance(field, Ranking):
            (source,), step = reading.arrays, replace(field.step, mode=reading.mode, cval=reading.cval)
            out = self._temporary(shape, source.dtype)
            self._filter(source, out, step, reading.moved(field.start).offset, replace(missing, holes="fill"))
            return [out]
        if isinstance(field, Chords):
            self._chords(field, reading.moved(field.start), out := self._temporary(shape, field.dtype))
            return [out]
        if isinstance(field, Commonest):
            self._commonest(field, reading.moved(field.start), out := self._temporary(shape, field.dtype))
            return [out]
        if isinstance(field, Classes):
            return self._lists(field, reading.moved(field.start), shape)
        for done, line in enumerate(field.lines, 1):
            span = shape[1:]
            for later in field.lines[done:]:
                span = later.span(span)
            outs = [self._temporary((shape[0], *span), line.results[0].dtype)]
            self._stencil(line, reading, [], outs)
            reading = Reading.of_temporaries(outs)
        return reading.arrays

    def _lists(self, field: Classes, reading: Reading, shape: Shape) -> Sequence[Any]:
        span = Region.whole(shape).grow((0,) * 4, (0, *(side - 1 for side in field.window.shape))).shape
        keys, rows = self._temporary(span, field.keys.results[0].dtype), field.room + 1
        self._stencil(field.keys, reading, [], [keys])
        lists = [self._temporary((*shape[:2], shape[2] * rows, shape[3]), dtype) for dtype in field.dtypes]
        self._classes(field, Reading.of_temporaries([keys]), lists[0], lists[1] if field.has_values else None)
        return [each[:, :, ::rows] for each in lists]

    def _sweep(self, sweep: Sweep, reading: Reading, shape: Shape, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        (planes, depth, height, width), (_, rows, columns) = shape, sweep.box.shape
        reading = reading.moved(sweep.box.start)
        *along_z, along_y, along_x = sweep.scans
        for scan in along_z:
            flat = (planes, depth, height + rows - 1, width + columns - 1)
            layers = [self._temporary(flat, each.dtype) for each in scan.results]
            z, y, x = reading.offset
            upright = Reading([reading.arrays[0].swapaxes(1, 2)], (y, z, x), reading.mode, reading.cval)
            self._scan(scan, upright, [], [each.swapaxes(1, 2) for each in layers])
            reading = Reading.of_temporaries(layers)
        self._scan_box(along_y, along_x, reading, inputs, outs)

    def _scan_box(self, down: Scan, across: Scan, reading: Reading, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        planes, depth, height, width = outs[0].shape
        turned = [
            self._temporary((planes, depth, width + across.side - 1, height), each.dtype) for each in down.results
        ]
        self._scan(down, reading, [], turned)
        self._scan(across, Reading.of_temporaries(turned), inputs, outs)

    @abstractmethod
    def _piece_pixels(self, stages: Stages) -> int: ...

    @abstractmethod
    def _temporary(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """An array for one kernel to write and another to read."""

    @abstractmethod
    def _stencil(self, stencil: Stencil, reading: Reading, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        """The reading's offset is that of the stencil's box."""

    @abstractmethod
    def _scan(self, scan: Scan, reading: Reading, inputs: Sequence[Any], outs: Sequence[Any]) -> None: ...

    @abstractmethod
    def _chords(self, chords: Chords, reading: Reading, out: Any) -> None: ...

    @abstractmethod
    def _commonest(self, field: Commonest, reading: Reading, out: Any) -> None: ...

    @abstractmethod
    def _classes(self, field: Classes, reading: Reading, counts: Any, values: Any) -> None:
        """The reading is of the field's keys."""

    @abstractmethod
    def _filter(self, source: Any, out: Any, step: RankFilter, offset: Shape, missing: MissingPolicy) -> None:
        """Fill `out` with the results of the windows whose first begins at `offset` in `source`."""


@lru_cache(maxsize=256)
def piece_shape(shape: Shape, window: Shape, pixels: int) -> Shape:
    """Of at most `pixels`, unless the halo would then outweigh the piece."""
    factor = 1 if window[0] > 1 else 3
    sides, least = list(shape), [1, *(max(1, factor * (side - 1)) for side in window)]
    while math.prod(sides) > pixels:
        axes = [axis for axis in range(4) if sides[axis] >= 2 * least[axis]]
        if not axes:
            break
        # Cuts between planes cost no halo, and long rows stream best.
        axis = max(axes, key=lambda axis: (axis < 2 and least[axis] == 1, sides[axis] / (2 if axis == 3 else 1)))
        sides[axis] = ceil_div(sides[axis], 2)
    return tuple(sides)


def piece_bytes(stages: Stages, shape: Shape, window: Shape, pixels: int) -> int:
    """What the arrays between the stages of one piece take, with a padded copy of its source."""
    piece = Region.whole(piece_shape(shape, _halo_to_spare(stages, window), pixels))
    held = piece.grow((0,) * 4, (0, *(side - 1 for side in window)))
    return (
        held.size * (stages.bytes_between + 2 * stages.kernels[-1].inputs[0].itemsize) + piece.size * stages.list_bytes
    )


def _halo_to_spare(stages: Stages, window: Shape) -> Shape:
    """Lists take so much memory that their pieces must be small, whatever the halo costs."""
    return (1, 1, 1) if stages.list_bytes else window

"""What every back end offers, and the running of a pass, which they share."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.keys import bits_type
from tilepipe.backends.programs.runner import ProgramRunner, Reading
from tilepipe.backends.programs.stages import Stencil
from tilepipe.backends.timeline import timed
from tilepipe.backends.window_calls import called
from tilepipe.errors import RunError
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.edges import MODES, Memory, axis_modes, extend_into
from tilepipe.geometry.regions import Region, Shape
from tilepipe.graph.ops import Arithmetic
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Pass, pixels_after
from tilepipe.ops.program import Program, ProgramFilter


class Backend(ProgramRunner):
    """Arrays have the axes (plane, z, y, x), native byte order and adjacent pixels along x."""

    @abstractmethod
    def filter_block(self, block: NDArray[Any], current: Pass, missing: MissingPolicy, out: Any = None) -> NDArray[Any]:
        """Filter a block in host memory, of any strides. Without `out`, the thread's next call may reuse the result."""

    def host_block(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Room from which `upload` takes a whole block with no further copy. A download may overwrite it."""
        return empty_block(shape, dtype)

    def working(self) -> AbstractContextManager[Any]:
        """For a thread's work on one tile, from `upload` to `download`."""
        return timed("kernel")

    def upload(self, block: NDArray[Any]) -> Any:
        """The first of a tile's blocks."""
        return block

    def download(self, array: Any) -> NDArray[Any]:
        """The last of a tile's results, which the thread's next tile may overwrite."""
        return np.asarray(array)

    def from_host(self, array: Any) -> Any:
        return array

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    @property
    def memory(self) -> Memory:
        return _OwnMemory(self)

    def planes_of(self, array: Any, axes: WindowAxes) -> Any:
        """As the kernels take it."""
        # As bits, since this may copy.
        planes = axes.to_planes(array.view(bits_type(array.dtype))).view(array.dtype)
        if planes.strides[-1] != planes.itemsize:
            self.memory.copy(planes, planes := self._empty(planes.shape, planes.dtype))
        return planes

    def run_pass(
        self, source: Any, current: Pass, missing: MissingPolicy, out: Any = None, verdicts: Any = None
    ) -> Any:
        """Filter an array in the back end's own memory. `out` must not overlap it. `verdicts` are those of a cast."""
        if source.dtype == bool and (missing.nodata or _averages(current)):
            # Any byte but 0 is true, and Pillow writes 255. The rank kernels order those rightly, but match and
            # average them as they are.
            source = np.not_equal(source.view(np.uint8), 0, out=self._empty(source.shape, source.dtype))
        if current.step.mode not in MODES:
            source, current = self._with_one_mode(source, current)
        step, shape = current.step, (len(source), *current.shape)
        result = self._empty(shape, pixels_after(step, source.dtype, missing)[0]) if out is None else out
        if isinstance(step, ProgramFilter):
            outs = self._results(step.program, result, verdicts)
            counted = step if verdicts is None else replace(step, program=step.counting or step.program)
            if step.calls is None:
                self._run_program(source, outs, counted, current.offset, missing)
            else:
                centers = source[Region.at((0, *np.add(current.offset, step.window.before).tolist()), shape).slices]
                self._run_pointwise(counted.program, [centers, called(source, current, missing)], outs)
            for beside, region in itertools.product(outs[1:], current.blanked):
                self._fill(beside[:, *region.slices], 0)
            _require_no_missing(step.name, step.program, outs)
        else:
            self._filter(source, result, step, current.offset, missing)
        for region in current.blanked:
            self._fill(result[:, *region.slices], step.blank)
        return result

    def run_arithmetic(self, op: Arithmetic, inputs: Sequence[Any], verdicts: Any = None) -> Any:
        """The inputs have one shape, though they may be repeated along any axis but x."""
        outs = self._results(op.program, self._empty(inputs[0].shape, op.pixels.dtype), verdicts)
        self._run_pointwise(op.program if verdicts is None else op.counting or op.program, inputs, outs)
        _require_no_missing("the expression", op.program, outs)
        return outs[0]

    def tally(self, keys: Any, present: Any, lows: Any, shift: int, counts: Any) -> None:
        """Counts each column of `keys` into its row of `counts`: the present ones, by (key - low) >> shift."""
        bins = (keys - lows) >> keys.dtype.type(shift)
        is_counted = (keys >= lows) & (bins <= counts.shape[1] - 1)
        rows = self.from_host(np.arange(0, counts.size, counts.shape[1]))
        places = (bins.astype(np.int64) + rows)[is_counted if present is None else is_counted & present]
        if places.size:
            counts += np.bincount(places, minlength=counts.size).reshape(counts.shape).astype(counts.dtype)

    def _run_pointwise(self, program: Program, inputs: Sequence[Any], outs: Sequence[Any]) -> None:
        stencil = pointwise_stencil(program, tuple(each.dtype for each in inputs))
        self._stencil(stencil, Reading.of_temporaries(inputs[:1]), inputs, outs)

    def _results(self, program: Program, out: Any, verdicts: Any) -> list[Any]:
        is_missing = [self._empty(out.shape, np.dtype(bool)) for _ in program.results[1:]]
        return [out, *is_missing, *([] if verdicts is None else [verdicts])]

    def _with_one_mode(self, source: Any, current: Pass) -> tuple[Any, Pass]:
        """A kernel extends all axes alike. Where the windows leave `source` in different ways, it is padded first."""
        step, modes = current.step, ("nearest", *axis_modes(current.step.mode))
        needed = Region.at((0, *current.offset), (len(source), *current.shape))
        needed = needed.grow((0,) * 4, (0, *(side - 1 for side in step.window.shape)))
        axes = zip(modes, needed.start, needed.stop, source.shape, strict=True)
        used = {mode for mode, start, stop, length in axes if start < 0 or stop > length}
        if len(used) > 1:
            memory, whole, cval = self.memory, source, source.dtype.type(step.cval)
            source, current = self._empty(needed.shape, source.dtype), replace(current, offset=(0, 0, 0))
            extend_into(
                source, lambda part, out: memory.copy(whole[part.slices], out), whole.shape, needed, modes, cval, memory
            )
        return source, replace(current, step=replace(step, mode=used.pop() if len(used) == 1 else "nearest"))

    @abstractmethod
    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any: ...

    @abstractmethod
    def _fill(self, array: Any, value: float) -> None: ...


@dataclass(frozen=True)
class _OwnMemory(Memory):
    backend: Backend

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return self.backend._empty(shape, dtype)

    def copy(self, source: Any, target: Any) -> None:
        # As bits, since CuPy's own kernels flush denormals.
        target.view(bits_type(target.dtype))[...] = source.view(bits_type(source.dtype))

    def fill(self, target: Any, value: np.generic) -> None:
        self.backend._fill(target, value.item())


def _averages(current: Pass) -> bool:
    return not isinstance(current.step, ProgramFilter) and current.step.even == "mean"


def _require_no_missing(name: str, program: Program, outs: Sequence[Any]) -> None:
    """For a type with no value for a missing result. Only the pixels can tell whether there will be one."""
    if len(program.results) > 1 and outs[1].any():
        raise RunError(
            f"{name} gives a missing or NaN result for some pixels, which {outs[0].dtype} cannot mark; "
            "ask for float32 (--dtype, or output= in Python), or name a value with --out-nodata"
        )


@lru_cache(maxsize=256)
def pointwise_stencil(program: Program, inputs: tuple[np.dtype[Any], ...]) -> Stencil:
    return Stencil(inputs[0], (), (1, 1, 1), Region.whole((1, 1, 1)), inputs, program.results)

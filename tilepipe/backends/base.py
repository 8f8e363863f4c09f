"""What every back end offers, and the running of a chain of passes, which they share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.keys import bits_type
from tilepipe.backends.programs.runner import ProgramRunner
from tilepipe.errors import RunError
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.edges import MODES, Memory, axis_modes, extend_into
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Pass, pixels_after
from tilepipe.ops.program import ProgramFilter


class Backend(ProgramRunner):
    """Arrays have the axes (plane, z, y, x), native byte order and adjacent pixels along x."""

    @abstractmethod
    def filter_block(
        self, block: NDArray[Any], passes: Sequence[Pass], missing: MissingPolicy, out: Any = None
    ) -> NDArray[Any]:
        """Filter a block in host memory, of any strides. Without `out`, the thread's next call may reuse the result."""

    def host_block(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Room from which `filter_block` takes a whole block with no further copy. Its result may overwrite it."""
        return empty_block(shape, dtype)

    def run_passes(self, source: Any, passes: Sequence[Pass], missing: MissingPolicy, out: Any = None) -> Any:
        """Filter an array in the back end's own memory. `out` must not overlap `source`."""
        if source.dtype == bool and (missing.nodata or any(map(_averages, passes))):
            # Any byte but 0 is true, and Pillow writes 255. The rank kernels order those rightly, but match and
            # average them as they are.
            source = np.not_equal(source.view(np.uint8), 0, out=self._empty(source.shape, source.dtype))
        for done, current in enumerate(passes, 1):
            if current.step.mode not in MODES:
                source, current = self._with_one_mode(source, current)
            step, shape = current.step, (len(source), *current.shape)
            dtype, missing_after = pixels_after([step], source.dtype, missing)
            result = out if out is not None and done == len(passes) else self._empty(shape, dtype)
            if not isinstance(step, ProgramFilter):
                self._filter(source, result, step, current.offset, missing)
            elif len(step.program.results) == 1:
                self._run_program(source, [result], step, current.offset, missing)
            else:
                self._run_without_sentinel(source, result, step, current, missing)
            for region in current.blanked:
                self._fill(result[:, *region.slices], step.blank)
            source, missing = result, missing_after
        return source

    def _with_one_mode(self, source: Any, current: Pass) -> tuple[Any, Pass]:
        """A kernel extends all axes alike. Where the windows leave `source` in different ways, it is padded first."""
        step, modes = current.step, ("nearest", *axis_modes(current.step.mode))
        needed = Region.at((0, *current.offset), (len(source), *current.shape))
        needed = needed.grow((0,) * 4, (0, *(side - 1 for side in step.window.shape)))
        axes = zip(modes, needed.start, needed.stop, source.shape, strict=True)
        used = {mode for mode, start, stop, length in axes if start < 0 or stop > length}
        if len(used) > 1:
            memory, whole, cval = _OwnMemory(self), source, source.dtype.type(step.cval)
            source, current = self._empty(needed.shape, source.dtype), replace(current, offset=(0, 0, 0))
            extend_into(
                source, lambda part, out: memory.copy(whole[part.slices], out), whole.shape, needed, modes, cval, memory
            )
        return source, replace(current, step=replace(step, mode=used.pop() if len(used) == 1 else "nearest"))

    def _run_without_sentinel(
        self, source: Any, out: Any, step: ProgramFilter, current: Pass, missing: MissingPolicy
    ) -> None:
        """For a type with no value for a missing result. Only the pixels can tell whether there will be one."""
        is_missing = self._empty(out.shape, np.dtype(bool))
        self._run_program(source, [out, is_missing], step, current.offset, missing)
        for region in current.blanked:
            self._fill(is_missing[:, *region.slices], False)
        if is_missing.any():
            raise RunError(
                f"{step.name} gives a missing or NaN result for some pixels, which {step.dtype} cannot mark; "
                "ask for float32 (--dtype, or output= in Python), or name a value with --out-nodata"
            )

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

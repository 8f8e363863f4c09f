"""What every back end offers, and the running of a chain of passes, which they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilepipe.filters.chain import Pass
from tilepipe.filters.missing import MissingPolicy
from tilepipe.filters.rank import RankFilter
from tilepipe.geometry.regions import Shape


class Backend(ABC):
    """Arrays have the axes (plane, z, y, x), native byte order and adjacent pixels along x."""

    name: ClassVar[str]

    @abstractmethod
    def filter_block(self, block: NDArray[Any], passes: Sequence[Pass], missing: MissingPolicy) -> NDArray[Any]:
        """Filter a block in host memory, of any strides. The thread's next call may reuse the result's memory."""

    def run_passes(self, source: Any, passes: Sequence[Pass], missing: MissingPolicy, out: Any = None) -> Any:
        """Filter an array in the back end's own memory. `out` must not overlap `source`."""
        for done, current in enumerate(passes, 1):
            step, shape = current.step, (len(source), *current.shape)
            result = out if out is not None and done == len(passes) else self._empty(shape, source.dtype)
            self._filter(source, result, step, current.offset, missing)
            for region in current.blanked:
                self._fill(result[:, *region.slices], step.cval)
            source = result
        return source

    @abstractmethod
    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any: ...

    @abstractmethod
    def _fill(self, array: Any, value: float) -> None: ...

    @abstractmethod
    def _filter(self, source: Any, out: Any, step: RankFilter, offset: Shape, missing: MissingPolicy) -> None:
        """Fill `out` with the results of the windows whose first begins at `offset` in `source`."""

"""Steps that compute a graph from each window: the built-in filters other than ranks, and users' functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.expressions.graph import DType, Node, pack, unpack
from tilepipe.geometry.edges import axis_modes, uses_cval
from tilepipe.geometry.pixels import json_number
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window
from tilepipe.ops.twins import Twin
from tilepipe.values import Number


@dataclass(frozen=True)
class Program:
    """What to compute from a window of `shape`. It reaches workers as a graph, so they need none of the user's code.

    `seen` makes of a pixel, input 0, the value that the graph's pixel leaves have. In `results`, input 0 is the
    window's own pixel. A second result, if any, is true where the first is missing and its type cannot say so.
    """

    shape: Shape
    source_type: DType
    seen: Node
    results: tuple[Node, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self.shape, self.source_type, self._packed)

    @cached_property
    def _packed(self) -> bytes:
        return pack([self.seen, *self.results])


@lru_cache(maxsize=32)
def _unpacked(shape: Shape, source_type: DType, packed: bytes) -> Program:
    seen, *results = unpack(packed)
    return Program(shape, source_type, seen, tuple(results))


@dataclass(frozen=True, eq=False)
class Original:
    """The function that was traced, and the places in the window's box of its values and of its center."""

    function: Callable[[NDArray[Any], Any], Any]
    positions: NDArray[Any]
    center: int
    takes_spacing: bool

    def __call__(self, box: NDArray[Any]) -> Any:
        """Its result for the pixels of a window's whole box."""
        return self.function(box.ravel()[self.positions.ravel()].reshape(self.positions.shape), box.flat[self.center])


@dataclass(frozen=True)
class ProgramFilter:
    """One step. `cval` lies beyond the source's edge; `blank` and `nodata` are values of the result's type."""

    name: str
    window: Window
    program: Program
    mode: str
    cval: Number
    blank: Number
    nodata: Number | None
    parameters: Mapping[str, Any] = field(compare=False)
    twin: Twin | None = field(default=None, compare=False)  # CUDA code has none
    original: Original | None = field(default=None, compare=False)
    masked_type: DType | None = None  # of the result: see MissingPolicy
    counting: Program | None = None  # for a cast to integers: the same, with `cast_verdict` as a last result

    def __getstate__(self) -> dict[str, Any]:
        """Users' functions stay with the client."""
        return {**vars(self), "twin": None, "original": None}

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.program.results[0].dtype

    @property
    def needs_cuda(self) -> bool:
        return self.parameters.get("language") == "cuda"

    @property
    def takes_spacing(self) -> bool:
        return self.original is not None and self.original.takes_spacing

    def to_json(self) -> dict[str, Any]:
        return {
            "filter": self.name,
            **self.parameters,
            **self.window.to_json(),
            "mode": self.mode,
            "cval": json_number(self._given_cval),
            "dtype": self._true_type.name,
        }

    def __str__(self) -> str:
        cval = f" (cval {self._given_cval})" if uses_cval(self.mode) else ""
        return f"{self.name}, {self.window}, mode {self.mode}{cval}, giving {self._true_type}"

    @property
    def _true_type(self) -> DType:
        return self.dtype if self.masked_type is None else self.masked_type

    @property
    def _given_cval(self) -> Number:
        return self.blank if "interior" in axis_modes(self.mode) else self.cval

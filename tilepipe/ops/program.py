"""Steps that compute a graph from each window: the built-in filters other than ranks, and users' functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RunError
from tilepipe.expressions.graph import DType, Node, pack, unpack
from tilepipe.expressions.operations import FLOAT64, outside_input
from tilepipe.geometry.edges import axis_modes, uses_cval
from tilepipe.geometry.pixels import json_number
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window
from tilepipe.ops.twins import Twin
from tilepipe.values import Number

if TYPE_CHECKING:
    from tilepipe.ops.calls import WindowCalls

# The tiers after tracing, as a record names them. The first gives way to the second where Numba fails.
COMPILED, INTERPRETED = "numba", "python"
CALLS_RESULT = outside_input(1, FLOAT64)


class Pin(NamedTuple):
    """The first tier that a function may take, and why it is no earlier one."""

    tier: str
    reason: str


# Each with the identity of its function's code.
Pins = tuple[tuple[str, Pin], ...]


class UnfitKernelError(RunError):
    """The function of this `identity` must take a later tier."""

    identity: str
    tier: str

    def pin_in(self, pinned: dict[str, Pin]) -> None:
        """Raises if that was tried before."""
        if self.identity in pinned and pinned[self.identity].tier in (self.tier, INTERPRETED):
            raise RunError(f"{self}; see 'Where it differs from NumPy' in docs/custom-windows.md") from None
        pinned[self.identity] = Pin(self.tier, str(self))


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
    """A user's function, and the places in the window's box of its values and of its center."""

    function: Callable[[NDArray[Any], Any], Any]
    positions: NDArray[Any]
    center: int
    takes_spacing: bool
    identity: Callable[[], str]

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
    calls: "WindowCalls | None" = None  # which give the program its `CALLS_RESULT`

    def __getstate__(self) -> dict[str, Any]:
        """A function that is traced stays with the client."""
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

    def unfit(self, reason: str) -> UnfitKernelError:
        assert self.original is not None
        error = UnfitKernelError(reason)
        error.identity, error.tier = self.original.identity(), COMPILED if self.calls is None else INTERPRETED
        return error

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

"""What the codecs ask of the memory and the processor that run them: a GPU's, or in tests the host's."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilepipe.geometry.regions import Shape

MOST_AXES = 8  # as in team.cuh

# In the runner's memory. It can be sliced, reshaped, transposed and viewed as NumPy's can.
Array = Any


class Kernel(NamedTuple):
    file: str
    name: str
    team: int = 32
    macros: tuple[tuple[str, object], ...] = ()

    @property
    def definitions(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in (("TEAM", self.team), *self.macros)]


class Runner(ABC):
    """One thread's work is done in order, and `download` waits for it."""

    def working(self) -> contextlib.AbstractContextManager[object]:
        """Around a task. What that has made is whole at the end, so that other threads may use it."""
        return contextlib.nullcontext()

    def wait(self) -> None:  # noqa: B027
        """For this thread's work."""

    @abstractmethod
    def empty(self, shape: Shape | int, dtype: DTypeLike = np.uint8) -> Array:
        """It begins at a multiple of 16 bytes."""

    @abstractmethod
    def host_bytes(self, size: int) -> NDArray[np.uint8]:
        """The thread's buffer for large copies, which are faster from and to there. The next call takes it back."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array: ...

    @abstractmethod
    def download(self, array: Array, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Both are contiguous."""

    @abstractmethod
    def launch(self, kernel: Kernel, teams: int, *arguments: Array | int | Shape) -> None:
        """An array arrives as the address of its first item, an integer as `i64`, and a tuple as `Axes`."""


def padded(values: Shape, fill: int) -> Shape:
    """For `Axes`."""
    return (fill,) * (MOST_AXES - len(values)) + tuple(values)


@cache
def codec_sources() -> Mapping[str, str]:
    return {
        path.name: path.read_text("utf-8") for path in sorted(files(__package__).joinpath("kernels").iterdir(), key=str)
    }

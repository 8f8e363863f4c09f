"""An image in storage, of which any region can be read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.geometry.pixels import Number
from tilepipe.geometry.regions import Region, Shape


@dataclass(frozen=True)
class Source(ABC):
    """Small and picklable: each process that reads opens the file for itself."""

    path: Path
    shape: Shape
    dtype: np.dtype[Any]  # in native byte order, as `read` returns it
    axis_names: tuple[str | None, ...]
    grain: Shape  # the blocks that are stored, or at least best read, as one
    storage: str  # for people
    nodata: Number | None
    unread_missing: str | None  # a way of marking missing pixels that the file has and that is not read
    choice: dict[str, int | str]  # which of the file's images this is
    notes: tuple[str, ...]

    @abstractmethod
    def read(self, region: Region) -> NDArray[Any]:
        """The pixels of `region`, which lies inside the image. Several threads may call this at once."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the stored image does, and does not depend on its path."""

    @property
    def decoded_grain_bytes(self) -> int:
        """The memory that reading even one pixel takes."""
        return Region.whole(self.grain).size * self.dtype.itemsize

"""An image in storage, of which any region can be read."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError, TilepipeError, first_line
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.stored_chunks import Encoding, StoredChunks
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.regions import Region, Shape
from tilepipe.storage.urls import Location
from tilepipe.values import Number

# A header that claims more is damaged.
MOST_PIXELS = 10**15
_SPARE_PIXELS = 2**24


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """Small and picklable: each process that reads opens the file for itself."""

    path: Location
    shape: Shape
    dtype: np.dtype[Any]  # in native byte order, as `read` returns it
    axis_names: tuple[str | None, ...]
    chunk_shape: Shape  # of what is stored, or at least best read, as one
    storage: str  # for people
    nodata: Number | None
    choice: dict[str, int | str]  # which of the file's images this is
    levels: tuple[Shape, ...]  # the shapes of its pyramid
    decoded_chunk_shape: Shape | None = None  # as it decodes, where a chunk may be larger than the image
    encoding: Encoding | None = None  # if `stored_chunks` can hand them out
    is_raw: bool = False  # reading a pixel decodes no others
    holds_all_chunks: bool = False  # a read decodes all of its chunks at once, and not one after another
    has_mask: bool = False
    has_near_nodata: bool = False  # `read_mask` finds the floats that are so close to `nodata` that they count as it
    gap: str | None = None  # where planes seem to be missing along the first axis
    unread_missing: str | None = None  # how the file tells its missing pixels, if that is not read
    # Rises for a kind of file when a release takes it to mean something else, which outdates the outputs made of it.
    reading: int = 1
    metadata: Metadata = field(default_factory=Metadata)
    notes: tuple[str, ...] = ()

    @abstractmethod
    def read(self, region: Region) -> NDArray[Any]:
        """The pixels of `region`, which lies inside the image. Several threads may call this at once."""

    def stored_chunks(self, region: Region) -> StoredChunks:
        """For a source that has an `encoding`."""
        raise NotImplementedError

    def check_unchanged(self) -> None:  # noqa: B027
        """After reading `stored_chunks`."""

    @property
    def parts(self) -> tuple[Location, ...]:
        """The files and folders that the image is made of, which no output may touch."""
        return (self.path.resolve(),)

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        """True where a mask, or a rule on the region's own `pixels`, hides one. It broadcasts to their shape."""
        return np.zeros((), bool)

    @abstractmethod
    def fingerprint(self) -> str:
        """Of sizes, times and headers, but not of the path. Outputs store it, so its recipe must never change."""

    @abstractmethod
    def pixel_files(self) -> list[Location]:
        """The files that hold the pixels and their mask, in an order that a copy of them has too."""

    def sidecar_content(self) -> bytes:
        """What other files say of the image, without what programs add there on merely looking at it."""
        return b""

    @property
    def decoded_chunk_bytes(self) -> int:
        """The memory that reading even one pixel takes."""
        return 0 if self.is_raw else math.prod(self.decoded_chunk_shape or self.chunk_shape) * self.dtype.itemsize

    def description(self, **changes: Any) -> dict[str, Any]:
        """The fields that all sources have, for one that is made of this."""
        return {**{each.name: getattr(self, each.name) for each in fields(Source)}, **changes}


@dataclass(frozen=True, kw_only=True)
class InPlaceSource(Source):
    """One that can decode into memory that it is given, which saves a copy."""

    @abstractmethod
    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        """`out` may be a part of a larger array."""

    def read(self, region: Region) -> NDArray[Any]:
        self.read_into(region, pixels := empty_block(region.shape, self.dtype))
        return pixels


def require_level(path: Location, level: int, count: int) -> None:
    if not 0 <= level < count:
        raise RequestError(f"{path} has no level {level}; use --level 0 to {count - 1}")


def most_decoded_at_once(pixels: int) -> int:
    """For a region of so many, even by a source that `holds_all_chunks`."""
    return 2 * pixels + _SPARE_PIXELS


@contextlib.contextmanager
def noting_failure(what: str, notes: list[str]) -> Iterator[None]:
    """Files get their metadata wrong in endless ways, and the pixels are still worth having."""
    try:
        yield
    except TilepipeError:
        raise
    except Exception as error:
        notes.append(f"the input's {what} cannot be read ({first_line(error)}), so the output will not carry it")

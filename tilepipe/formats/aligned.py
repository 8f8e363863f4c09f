"""A source under other axes: in another order, with more of length 1, or with some held at one place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tilepipe.formats.derived import DerivedSource
from tilepipe.formats.source import Source
from tilepipe.geometry.regions import Region, Shape


@dataclass(frozen=True, kw_only=True)
class AlignedSource(DerivedSource):
    places: Shape  # of each of the base's axes among these
    start: Shape  # in the base

    def read(self, region: Region) -> NDArray[Any]:
        own = Region.at([region.start[axis] for axis in self.places], [region.shape[axis] for axis in self.places])
        order = sorted(range(len(self.places)), key=self.places.__getitem__)
        return self.base.read(own.shifted(self.start)).transpose(order).reshape(region.shape)


def aligned(source: Source, places: Sequence[int], ndim: int, held: Mapping[int, int] | None = None) -> Source:
    """Of a source whose mask has been filled. `held` has one index for some of its own axes."""
    held = held or {}
    if not held and tuple(places) == tuple(range(ndim)):
        return source

    def spread(values: Sequence[Any], absent: Any) -> tuple[Any, ...]:
        own = {place: each for axis, (place, each) in enumerate(zip(places, values, strict=True)) if axis not in held}
        return tuple(own.get(axis, absent) for axis in range(ndim))

    described = source.description(
        shape=spread(source.shape, 1),
        axis_names=spread(source.axis_names, None),
        chunk_shape=spread(source.chunk_shape, 1),
        decoded_chunk_shape=source.decoded_chunk_shape or source.chunk_shape,
        encoding=None,
    )
    start = tuple(held.get(axis, 0) for axis in range(len(places)))
    return AlignedSource(**described, base=source, places=tuple(places), start=start)

"""Boxes of pixels, and the grids that cut an image into them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def format_list(items: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join([*items[:most], *["..."] * (len(items) > most)])


def format_bytes(size: float) -> str:
    units = ("B", "kB", "MB", "GB", "TB", "PB")
    power = min(len(units) - 1, int(math.log10(max(1.0, size * 1.0005))) // 3)
    return f"{size / 1000**power:.3g} {units[power]}"


@dataclass(frozen=True)
class Region:
    """The half-open box from `start` to `stop`. It may reach past the image."""

    start: Shape
    stop: Shape

    @classmethod
    def at(cls, start: Sequence[int], shape: Sequence[int]) -> "Region":
        return cls(tuple(start), tuple(first + length for first, length in zip(start, shape, strict=True)))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> Shape:
        return tuple(max(0, stop - start) for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"[{', '.join(f'{start}:{stop}' for start, stop in zip(self.start, self.stop, strict=True))}]"

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def grow(self, before: Sequence[int], after: Sequence[int]) -> "Region":
        return Region(
            tuple(start - extra for start, extra in zip(self.start, before, strict=True)),
            tuple(stop + extra for stop, extra in zip(self.stop, after, strict=True)),
        )

    def intersect(self, other: "Region") -> "Region":
        start = tuple(map(max, self.start, other.start))
        return Region(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def around(self, other: "Region") -> "Region":
        """The least box that holds both."""
        return Region(tuple(map(min, self.start, other.start)), tuple(map(max, self.stop, other.stop)))

    def relative_to(self, origin: Sequence[int]) -> "Region":
        return Region.at([start - zero for start, zero in zip(self.start, origin, strict=True)], self.shape)

    def shifted(self, by: Sequence[int]) -> "Region":
        return Region.at([start + shift for start, shift in zip(self.start, by, strict=True)], self.shape)

    def along(self, axis: int, start: int, stop: int) -> "Region":
        """With other ends on one axis."""
        return Region(
            (*self.start[:axis], start, *self.start[axis + 1 :]), (*self.stop[:axis], stop, *self.stop[axis + 1 :])
        )

    def without(self, hole: "Region") -> list["Region"]:
        """Disjoint boxes that cover this region except for `hole`."""
        hole = self.intersect(hole)
        if not hole.size:
            return [self]
        pieces, rest = [], self
        for axis, (start, stop) in enumerate(zip(hole.start, hole.stop, strict=True)):
            pieces += [rest.along(axis, self.start[axis], start), rest.along(axis, stop, self.stop[axis])]
            rest = rest.along(axis, start, stop)
        return [piece for piece in pieces if piece.size]


@dataclass(frozen=True)
class Grid:
    """An array of `shape` cut into tiles of `tile_shape`; the last tile of an axis may be shorter."""

    shape: Shape
    tile_shape: Shape

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.tile_shape))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __iter__(self) -> Iterator[Region]:
        return map(self.region, itertools.product(*map(range, self.counts)))

    def region(self, index: Sequence[int]) -> Region:
        start = [position * length for position, length in zip(index, self.tile_shape, strict=True)]
        return Region.at(start, self.tile_shape).intersect(Region.whole(self.shape))

    def number(self, index: Sequence[int]) -> int:
        """The tile's place in row-major order."""
        number = 0
        for position, count in zip(index, self.counts, strict=True):
            number = number * count + position
        return number

    def number_at(self, position: Sequence[int]) -> int:
        return self.number([each // side for each, side in zip(position, self.tile_shape, strict=True)])

    def numbered(self, number: int) -> Region:
        index = []
        for count in reversed(self.counts):
            number, position = divmod(number, count)
            index.append(position)
        return self.region(index[::-1])

    def touched_by(self, region: Region) -> Iterator[Shape]:
        spans = zip(region.start, region.stop, self.tile_shape, strict=True)
        return itertools.product(*(range(start // side, ceil_div(stop, side)) for start, stop, side in spans))

"""From `--region` and `--bbox` to the part of the input whose result is wanted."""

import math
from collections.abc import Iterator, Sequence

from tilepipe.errors import RequestError
from tilepipe.formats.metadata import Affine, Georeference
from tilepipe.geometry.axis_names import Names, axis_named, role_of
from tilepipe.geometry.regions import Region, Shape, format_shape
from tilepipe.options import JobOptions
from tilepipe.values import spans_in

Point = tuple[float, float]

# Of a pixel. A box that is meant to end on a pixel's edge misses it by rounding, and must not take in the next.
_SLACK = 1e-6


def choose_region(
    options: JobOptions, shape: Shape, names: Names, georeference: Georeference | None
) -> tuple[Region, list[str]]:
    """With notes."""
    region, notes = Region.whole(shape), []
    cut = {} if options.region is None else _spans_by_axis(str(options.region), shape, names)
    if options.bbox is not None:
        y, x = (list(map(role_of, names)).index(role) for role in "yx")
        if cut.keys() & {y, x}:
            raise RequestError("--bbox chooses the rows and columns; beside it, --region may name only other axes")
        box = tuple(map(float, options.bbox))
        touched, is_clipped = _touched(box, georeference, shape[y], shape[x])
        cut |= zip((y, x), zip(touched.start, touched.stop, strict=True), strict=True)
        if is_clipped:
            notes.append(f"the bbox reaches past the image, so the output has only the part {touched} that they share")
    for axis, (start, stop) in cut.items():
        region = region.along(axis, start, stop)
    return region, notes


def _spans_by_axis(text: str, shape: Shape, names: Names) -> dict[int, tuple[int, int]]:
    spans, found = spans_in(text), {}
    image = f"{format_shape(shape)} ({', '.join(names)})"
    for place, span in enumerate(spans, -len(spans)):
        if (axis := axis_named(span.axis or "zyx"[place], names)) is None:
            lack = f"has no one axis {span.axis}" if span.axis else "has no z for the first of three spans"
            raise RequestError(f"region {text} does not suit the image of {image}, which {lack}; name its axes")
        if axis in found:
            raise RequestError(f"region {text} names the axis {names[axis]} twice")
        start, stop = span.start, shape[axis] if span.stop is None else span.stop
        if start >= shape[axis] or stop > shape[axis]:
            raise RequestError(
                f"region {text} reaches outside the image of {image}; {names[axis]} must lie within 0:{shape[axis]}"
            )
        if start >= stop:
            raise RequestError(
                f"region {text} holds no pixel of the image of {image}; each start must be below its stop"
            )
        found[axis] = start, stop
    return found


def _touched(box: Sequence[float], georeference: Georeference | None, height: int, width: int) -> tuple[Region, bool]:
    """The least rectangle of rows and columns that holds all the pixels under `box`; and whether that reaches past."""
    if georeference is None or (transform := georeference.transform) is None:
        is_placed = georeference is not None and (georeference.control_points or georeference.rpcs)
        has = "has only control points or RPCs" if is_placed else "has none, or its coordinates are not evenly spaced"
        raise RequestError(f"--bbox needs a transform from pixels to the map, and the input {has}; use --region")
    a, b, c, d, e, f = transform
    if not 0 < abs(a * e - b * d) < math.inf:
        raise RequestError(f"--bbox needs a transform that can be inverted, and the input's is {_listed(transform)}")
    west, south, east, north = box
    corners = [(c + a * column + b * row, f + d * column + e * row) for row in (0, height) for column in (0, width)]
    xs, ys = zip(*corners, strict=True)
    bounds = min(xs), min(ys), max(xs), max(ys)
    whole = _outline(transform, west, south, east, north)
    # Cut on the map first, so that a box far larger than the image costs no digits.
    near = max(west, bounds[0]), max(south, bounds[1]), min(east, bounds[2]), min(north, bounds[3])
    outline = _outline(transform, *near) if near[0] < near[2] and near[1] < near[3] else []
    for axis, length in enumerate((height, width)):
        outline = list(_clipped(list(_clipped(outline, axis, _SLACK, 1)), axis, length - _SLACK, -1))
    if not outline:
        raise RequestError(
            f"bbox {_listed(box)} lies outside the image, which spans {_listed(bounds)}; "
            "give it as WEST,SOUTH,EAST,NORTH in the input's own CRS"
        )
    start = [math.floor(min(along) + _SLACK) for along in zip(*outline, strict=True)]
    stop = [math.ceil(max(along) - _SLACK) for along in zip(*outline, strict=True)]
    touched = Region(tuple(start), tuple(max(first + 1, last) for first, last in zip(start, stop, strict=True)))
    fits = all(-_SLACK <= row <= height + _SLACK and -_SLACK <= column <= width + _SLACK for row, column in whole)
    return touched.intersect(Region.whole((height, width))), not fits


def _outline(transform: Affine, west: float, south: float, east: float, north: float) -> list[Point]:
    """The box's corners in turn, as rows and columns."""
    a, b, c, d, e, f = transform
    area, corners = a * e - b * d, ((west, south), (east, south), (east, north), (west, north))
    return [((a * (y - f) - d * (x - c)) / area, (e * (x - c) - b * (y - f)) / area) for x, y in corners]


def _clipped(outline: list[Point], axis: int, edge: float, side: int) -> Iterator[Point]:
    """The part of a convex outline that lies on one `side` of an edge, after Sutherland and Hodgman."""
    for one, other in zip(outline, outline[1:] + outline[:1], strict=True):
        here, there = side * (one[axis] - edge), side * (other[axis] - edge)
        if here >= 0:
            yield one
        if here * there < 0:
            share = here / (here - there)
            yield one[0] + share * (other[0] - one[0]), one[1] + share * (other[1] - one[1])


def _listed(numbers: Sequence[float]) -> str:
    return ",".join(f"{number:.12g}" for number in numbers)

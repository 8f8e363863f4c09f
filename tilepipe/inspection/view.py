"""The part of an image that a preview shows."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.formats.metadata import GEOSPATIAL
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.regions import Region, Shape, format_shape
from tilepipe.inspection.image import Opened

_LEAST_SIDE, _MOST_SIDE = 256, 4096
_MOST_BLENDED = 6


class View(NamedTuple):
    """`start` and `stop` are along y and x, as shares of the image, so that they hold for each of its levels."""

    start: tuple[float, ...]
    stop: tuple[float, ...]
    shape: Shape  # of the picture
    planes: dict[int, range]  # for each other axis


def choose_view(image: Opened, region: str | None, planes: Sequence[str], side: int) -> View:
    if not 1 <= side <= _MOST_SIDE:
        raise RequestError(f"size {side} is out of range; use 1 to {_MOST_SIDE}")
    lengths = tuple(image.source.shape[image.axis_of(role)] for role in "yx")
    part = Region.whole(lengths) if region is None else _parse_region(region, lengths)
    longest = max(part.shape)
    # A small part is enlarged by a whole factor.
    zoom = side / longest if longest > side else min(side // longest, math.ceil(_LEAST_SIDE / longest))
    start, stop = (tuple(np.divide(end, lengths)) for end in (part.start, part.stop))
    return View(start, stop, tuple(max(1, round(length * zoom)) for length in part.shape), _planes(image, planes))


def channels_of(image: Opened, view: View) -> list[int]:
    """The numbers of the channels that are shown, counting through the channel axes."""
    numbers = [0]
    for axis, shown in view.planes.items():
        if role_of(image.names[axis]) == "c":
            numbers = [number * image.source.shape[axis] + index for number in numbers for index in shown]
    return numbers


def _parse_region(text: str, lengths: Shape) -> Region:
    if not (found := re.fullmatch(r"(\d*):(\d*),(\d*):(\d*)", text.replace(" ", ""), re.ASCII)):
        raise RequestError(f"region {text!r} must be rows and then columns, as in 0:500,1000:1800")
    top, bottom, left, right = found.groups()
    asked = Region((int(top or 0), int(left or 0)), (int(bottom or lengths[0]), int(right or lengths[1])))
    if not (part := asked.intersect(Region.whole(lengths))).size:
        raise RequestError(f"region {text} holds no pixel of the image, which is {format_shape(lengths)}")
    return part


def _planes(image: Opened, asked: Sequence[str]) -> dict[int, range]:
    shape, roles = image.source.shape, list(map(role_of, image.names))
    others = [axis for axis, role in enumerate(roles) if role not in ("y", "x")]
    firsts = {axis: shape[axis] // 2 if roles[axis] in ("z", None) else 0 for axis in others}
    planes = {axis: range(first, first + 1) for axis, first in firsts.items()}
    if channel_axes := [axis for axis in others if roles[axis] == "c"]:
        last, metadata = channel_axes[-1], image.metadata
        most = 3 if metadata.is_rgb else 1 if metadata.domain == GEOSPATIAL else _MOST_BLENDED
        planes[last] = range(min(shape[last], most))
    for text in (part for each in asked for part in each.split(",")):
        name, _, index = (part.strip() for part in text.partition("="))
        matching = [axis for axis in others if image.names[axis] == name]
        matching = matching or [axis for axis in others if roles[axis] is not None and roles[axis] == role_of(name)]
        if not matching or not index.isdecimal() or int(index) >= shape[matching[0]]:
            known = ", ".join(f"{image.names[axis]}=0 to {shape[axis] - 1}" for axis in others) or "only y and x"
            raise RequestError(f"plane {text!r} is not in the image, which has {known}")
        planes[matching[0]] = range(int(index), int(index) + 1)
    return planes

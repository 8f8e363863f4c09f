"""What lies beyond the edge of an image.

reflect    c b a | a b c d | d c b
mirror     d c b | a b c d | c b a
nearest    a a a | a b c d | d d d
wrap       b c d | a b c d | a b c
constant   k k k | a b c d | k k k
interior   as constant, and the result is k wherever the window leaves the image

A step whose axes differ has a mode such as "y=nearest,x=wrap". No kernel sees that: `axis_modes` takes it apart.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe import values
from tilepipe.errors import RequestError, require_choice
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.buffers import empty_block
from tilepipe.geometry.regions import Region, Shape

# The CUDA kernels know a mode by its place in this tuple.
MODES = ("reflect", "mirror", "nearest", "wrap", "constant", "interior")
CONSTANT_MODES = ("constant", "interior")
_SCIPY_SYNONYMS = {"grid-mirror": "reflect", "grid-wrap": "wrap", "grid-constant": "constant"}

Modes = str | Sequence[str]  # one for all of an array's axes, or one for each
Reader = Callable[[Region], NDArray[Any]]
Filler = Callable[[Region, NDArray[Any]], None]


def parse_mode(mode: object, *, has_z: bool = True) -> str:
    """In the one spelling that records have. Unless the window `has_z`, a mode for z means nothing."""
    if "=" not in (text := values.mode("mode", mode)):
        return one_mode(text)
    found: dict[str, str] = {}
    for part in text.split(","):
        name, equals, word = map(str.strip, part.partition("="))
        if not equals or (role := role_of(name)) not in ("z", "y", "x") or role in found:
            raise RequestError(f"mode {text!r} must name each of z, y and x at most once, as in x=wrap,y=nearest")
        found[role] = one_mode(word)
    return joined_mode([found.get(role, "reflect") for role in ("zyx" if has_z else "yx")])


def one_mode(mode: object) -> str:
    return require_choice("mode", _SCIPY_SYNONYMS.get(mode, mode) if isinstance(mode, str) else mode, MODES)


def joined_mode(modes: Sequence[str]) -> str:
    """Of those for y and x, or for z, y and x."""
    return modes[0] if len(set(modes)) == 1 else ",".join(map("{}={}".format, "zyx"[-len(modes) :], modes))


@cache
def axis_modes(mode: str) -> tuple[str, ...]:
    """Along z, y and x."""
    modes = tuple(part.rpartition("=")[2] for part in mode.split(","))
    return modes[:1] * (3 - len(modes)) + modes


def uses_cval(mode: str) -> bool:
    return any(each in CONSTANT_MODES for each in axis_modes(mode))


def source_indices(start: int, stop: int, length: int, mode: str) -> NDArray[np.int64]:
    """The pixel of an axis that stands at each position from `start` to `stop`; -1 for the constant."""
    positions = np.arange(start, stop, dtype=np.int64)
    if mode in CONSTANT_MODES:
        return np.where((positions >= 0) & (positions < length), positions, -1)
    if mode == "nearest" or length == 1:
        return positions.clip(0, length - 1)
    if mode == "wrap":
        return positions % length
    period = {"reflect": 2 * length, "mirror": 2 * length - 2}[mode]
    positions %= period
    return np.where(positions < length, positions, period - positions - (mode == "reflect"))


def read_extended(read: Reader, shape: Shape, region: Region, mode: Modes, cval: np.generic) -> NDArray[Any]:
    """Read `region` of an image that `mode` extends without end, asking `read` only for pixels that it needs."""
    if region.intersect(Region.whole(shape)) == region:
        return read(region)

    def read_into(part: Region, out: NDArray[Any]) -> None:
        out[...] = read(part)

    extend_into(block := empty_block(region.shape, cval.dtype), read_into, shape, region, mode, cval)
    return block


class Memory:
    """Where a block's pixels are."""

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return empty_block(shape, dtype)

    def copy(self, source: Any, target: Any) -> None:
        target[...] = source

    def fill(self, target: Any, value: np.generic) -> None:
        target.fill(value)


HOST = Memory()


def extend_into(
    block: Any, read_into: Filler, shape: Shape, region: Region, mode: Modes, cval: np.generic, memory: Memory = HOST
) -> Any:
    """Likewise into `block`. The pixels inside the image are read straight into their place, where they can be."""
    inside = region.intersect(Region.whole(shape))
    modes = [mode] * len(shape) if isinstance(mode, str) else mode
    if inside != region and any(each in CONSTANT_MODES for each in modes):
        memory.fill(block, cval)
    spans = map(_spans, region.start, region.stop, shape, modes)
    for per_axis in itertools.product(*spans):
        starts, stops, copies = zip(*per_axis, strict=True)
        part = Region(starts, stops)
        place = part.relative_to(region.start).slices if part == inside else None
        pixels = memory.empty(part.shape, block.dtype) if place is None else block[place]
        read_into(part, pixels)
        for copy in itertools.product(*copies):
            targets, picks = zip(*copy, strict=True)
            if targets == place:
                continue
            piece = pixels[tuple(pick if isinstance(pick, slice) else slice(None) for pick in picks)]
            for axis, pick in enumerate(picks):
                if not isinstance(pick, slice):
                    piece = piece[(slice(None),) * axis + (pick,)]
            memory.copy(piece, block[targets])
    return block


_Copy = tuple[slice, slice | NDArray[np.int64]]


def _spans(start: int, stop: int, length: int, mode: str) -> list[tuple[int, int, list[_Copy]]]:
    """Stretches of an axis to read, each with where its pixels go. Stretches that touch are read as one."""
    parts: list[tuple[int, int, slice, NDArray[np.int64] | None]] = []
    for first, last in (start, min(stop, 0)), (max(start, 0), min(stop, length)), (max(start, length), stop):
        if first >= last:
            continue
        target = slice(first - start, last - start)
        if 0 <= first < length:
            parts.append((first, last, target, None))
        elif mode not in CONSTANT_MODES:
            indices = source_indices(first, last, length, mode)
            parts.append((int(indices.min()), int(indices.max()) + 1, target, indices))
    spans: list[tuple[int, int, list[_Copy]]] = []
    for low, high, target, picked in sorted(parts, key=lambda part: part[0]):
        origin, end, copies = spans.pop() if spans and low <= spans[-1][1] else (low, high, [])
        copies.append((target, slice(low - origin, high - origin) if picked is None else _as_slice(picked - origin)))
        spans.append((origin, max(end, high), copies))
    return spans


def _as_slice(indices: NDArray[np.int64]) -> slice | NDArray[np.int64]:
    """If they are one run, as for any halo shorter than the axis. One index for all is left to broadcasting."""
    first, last, steps = int(indices[0]), int(indices[-1]), set(np.diff(indices).tolist())
    if steps <= {0} or steps == {1}:
        return slice(first, last + 1)
    return slice(first, last - 1 if last else None, -1) if steps == {-1} else indices

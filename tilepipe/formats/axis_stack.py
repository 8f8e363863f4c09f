"""The files of a pattern such as 'A01_z{z}_w{c}.tif', stacked along the axes that it names."""

import functools
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import InputError, RequestError
from tilepipe.formats.file_patterns import FilePattern
from tilepipe.formats.members import (
    Choice,
    JoinedSource,
    Opening,
    require_alike,
    require_same_bands,
    require_same_coordinates,
    require_same_units,
    scales_of,
    shared_items,
)
from tilepipe.formats.metadata import Channel, Georeference, Metadata, Scaling, make_scalings
from tilepipe.formats.source import InPlaceSource
from tilepipe.formats.stored_chunks import UNUSUAL, Encoding, StoredChunks
from tilepipe.formats.tiff.file_order import natural_key, order_of
from tilepipe.formats.tiff.picks import changed
from tilepipe.formats.tiff.stack import LEAST_FILE_PIXELS
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.regions import Grid, Region, Shape, format_list, format_shape
from tilepipe.storage.urls import Location, for_each

_WHOLE = "the files of a stack"
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class AxisStack(JoinedSource):
    """Its first axes count through the files, in row-major order."""

    depth: int  # how many those are
    file_encoding: Encoding | None

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        self._for_files(region, lambda place, file, within: file.read_into(within, out[place]))

    def read_mask(self, region: Region, pixels: NDArray[Any]) -> NDArray[np.bool_]:
        is_hidden = np.zeros(region.shape, bool)

        def read(place: Shape, file: InPlaceSource, within: Region) -> None:
            if (file.has_mask or file.has_near_nodata) and (hidden := file.read_mask(within, pixels[place])).any():
                is_hidden[place] = hidden

        self._for_files(region, read)
        return is_hidden

    def stored_chunks(self, region: Region) -> StoredChunks:
        assert self.encoding is not None
        count = math.prod(self.encoding.touched_by(region).shape[self.depth :])
        unusual = StoredChunks([""], np.zeros(count, np.int64), *np.full((3, count), UNUSUAL))
        return StoredChunks.joined(
            self._for_files(
                region,
                lambda _, file, within: file.stored_chunks(within) if file.encoding == self.file_encoding else unusual,
            )
        )

    def _for_files(self, region: Region, action: Callable[[Shape, InPlaceSource, Region], _Result]) -> list[_Result]:
        """It gets each with its place in the region, and the part of it that is wanted."""
        files = Grid(self.shape[: self.depth], (1,) * self.depth)
        within = Region(region.start[self.depth :], region.stop[self.depth :])

        def act(place: Shape) -> _Result:
            with self.members.opened(files.number(np.add(place, region.start[: self.depth]).tolist())) as file:
                if (file.shape, file.dtype) != (self.shape[self.depth :], self.dtype):
                    raise changed(file.path)
                return action(place, file, within)

        return for_each(self.path, act, np.ndindex(region.shape[: self.depth]))


def open_axis_stack(path: Location, pattern: FilePattern, choice: Choice) -> AxisStack:
    axes, (values, names) = pattern.axes, _arranged(path, pattern)
    opening, counts = Opening(path, pattern, names, choice), tuple(map(len, values))
    roles = list(map(role_of, axes))
    c = roles.index("c") if "c" in roles else None
    firsts: dict[int, InPlaceSource] = {}  # of each channel
    with_units: dict[int, InPlaceSource] = {}  # likewise, of the files that state any
    common: dict[int, Metadata] = {}  # with the attributes that each channel's files share
    has_mask, unread = False, None
    for place, file in zip(np.ndindex(counts), opening, strict=True):
        of_channel = firsts.setdefault(channel := 0 if c is None else place[c], file)
        _check_alike(firsts[0], of_channel, file)
        if any(file.metadata.units):
            require_same_units(with_units.setdefault(channel, file), file, _WHOLE)
        common[channel] = _with_shared(common.get(channel, file.metadata), file.metadata)
        has_mask, unread = (
            has_mask or file.has_mask,
            unread or (file.unread_missing and f"{file.unread_missing} in {file.path.name}"),
        )
    first = firsts[0]
    for name in filter(None, first.axis_names):
        if name != "s" and role_of(name) in roles:
            raise RequestError(
                f"{first.path} has an axis {name} of its own, so {path} cannot stack its files along that"
            )
    spacings = {axis + len(axes): spacing for axis, spacing in first.metadata.spacings.items()}
    if "z" in roles and first.metadata.plane_step is not None:
        spacings[roles.index("z")] = first.metadata.plane_step
    metadata = replace(functools.reduce(_with_shared, common.values()), spacings=spacings, name=None)
    metadata = metadata if c is None else _with_channels(metadata, values[c], first, list(common.values()))
    encoding, ones = first.encoding, (1,) * len(axes)
    is_small = math.prod(first.shape) < LEAST_FILE_PIXELS
    listed = "; ".join(f"{axis} = {_shown(each)}" for axis, each in zip(axes, values, strict=True))
    described = first.description(
        path=path,
        shape=counts + first.shape,
        axis_names=axes + first.axis_names,
        chunk_shape=ones + first.chunk_shape,
        encoding=encoding and encoding._replace(chunk_shape=ones + encoding.chunk_shape, has_small_files=is_small),
        storage=f"{len(names):,} files, each {first.storage}",
        levels=tuple(counts + shape for shape in first.levels),
        has_mask=has_mask,
        unread_missing=unread,
        metadata=metadata,
        notes=(f"taking {len(names):,} files as a stack with {listed}", *first.notes),
    )
    return AxisStack(**described, members=opening.members(), depth=len(axes), file_encoding=encoding)


def _arranged(path: Location, pattern: FilePattern) -> tuple[list[list[str]], list[str]]:
    """The values along each axis, and the files' names in row-major order."""
    found: dict[tuple[str, ...], str] = {}
    for name in sorted(pattern.image_names()):
        if (rival := found.setdefault(pattern.values_in(name), name)) != name:
            raise RequestError(
                f"{rival} and {name} are the same plane of {path}; spell out what tells them apart, "
                "or filter each image by itself with this pattern in `tilepipe run`"
            )
    if not found:
        raise InputError(f"{path} does not exist, and as a pattern matches no file; check the path")
    values = []
    for axis, texts in zip(pattern.axes, zip(*found, strict=True), strict=True):
        # If all names have it, it is no minus sign, which would turn the stack over.
        hyphen = "-" * all(pattern.is_hyphenated(name, axis) for name in found.values())
        values.append([hyphen + each for each in _ordered(path, axis, {text.removeprefix(hyphen) for text in texts})])
    if lacking := math.prod(map(len, values)) - len(found):
        first = next(each for each in itertools.product(*values) if each not in found)
        others = f", and so are {lacking - 1:,} more of {path}" if lacking > 1 else ""
        raise InputError(f"the plane {pattern.with_values(first)} is missing{others}")
    return values, [found[each] for each in itertools.product(*values)]


def _ordered(path: Location, axis: str, values: set[str]) -> list[str]:
    """With the first value that a counter skips. Channels may be numbered at will, as by their wavelengths."""
    if role_of(axis) == "c" or len(values) == 1 or not any(map(re.compile(r"\d").search, values)):
        return sorted(values, key=lambda value: (natural_key(f"{value.casefold()}."), value))
    by_name = {f"{axis}={value}.": value for value in values}
    try:
        order = order_of(path, list(by_name))
    except RequestError as error:
        raise RequestError(
            f"{{{axis}}} in {path} has no sure order: it is {format_list(sorted(values), 8)}; "
            "rename the files with a padded counter such as 007, or with dates as YYYY-MM-DD"
        ) from error
    ordered = [by_name[name] for name in order.names]
    if order.gap is None:
        return ordered
    digits = [re.findall(r"(?:^-)?\d+", value) for value in ordered]
    which = next(place for place, column in enumerate(zip(*digits, strict=False)) if len(set(map(int, column))) > 1)
    steps = np.diff([int(each[which]) for each in digits]).tolist()
    before = next((place for place, step in enumerate(steps) if step != min(steps)), 0)
    counter = list(re.finditer(r"(?:^-)?\d+", ordered[before]))[which]
    skipped = str(int(counter[0]) + min(steps)).zfill(len(counter[0]) if counter[0][0] == "0" else 0)
    return [*ordered, ordered[before][: counter.start()] + skipped + ordered[before][counter.end() :]]


def _check_alike(first: InPlaceSource, of_channel: InPlaceSource, other: InPlaceSource) -> None:
    """Each channel may have its own scale."""
    for what, (wanted, found) in {
        "shape": (format_shape(each.shape) for each in (first, other)),
        "axes": (", ".join(role_of(name or "") or name or "?" for name in each.axis_names) for each in (first, other)),
        "type": (first.dtype, other.dtype),
        "nodata value": (str(each.nodata).lower() for each in (first, other)),
        "transform": ((each.metadata.georeference or Georeference()).transform for each in (first, other)),
    }.items():
        require_alike(first, other, what, (wanted, found), _WHOLE)
    require_alike(of_channel, other, "scale and offset", (scales_of(of_channel), scales_of(other)), _WHOLE)
    if (other.metadata.georeference, other.metadata.palette) != (
        first.metadata.georeference,
        of_channel.metadata.palette,
    ):
        raise InputError(f"{other.path} and {first.path} differ in georeference or colour map; {_WHOLE} must be alike")
    require_same_bands(first, other, _WHOLE)
    require_same_coordinates(first, other, _WHOLE)
    for axis, size in first.metadata.spacings.items():
        its = other.metadata.spacings.get(axis, size)
        if first.axis_names[axis] != "t" and (its.unit != size.unit or abs(its.step / size.step - 1) > 0.01):
            shown = (f"{each.step!r} {each.unit or ''}".strip() for each in (size, its))
            require_alike(first, other, "pixel size", (next(shown), next(shown)), _WHOLE)


def _with_shared(metadata: Metadata, other: Metadata) -> Metadata:
    attributes = shared_items(metadata.attributes, other.attributes)
    of_group = shared_items(metadata.group_attributes, other.group_attributes)
    return replace(metadata, attributes=attributes, group_attributes=of_group)


def _with_channels(metadata: Metadata, values: list[str], first: InPlaceSource, files: list[Metadata]) -> Metadata:
    """`files` has that of each channel. A file's own samples, as of an RGB picture, count as channels too."""
    samples = first.shape[first.axis_names.index("s")] if "s" in first.axis_names else 1
    has_names = not all(map(_NUMBER.fullmatch, values))
    channels: list[Channel] = []
    scalings: list[Scaling] = []
    bands: list[dict[str, Any]] = []
    for value, its in zip(values, files, strict=True):
        unit = {"units": its.attributes["units"]} if "units" in its.attributes.keys() - metadata.attributes else {}
        bands += [items | unit for items in (its.band_items if len(its.band_items) == samples else [{}] * samples)]
        for number, channel in enumerate(its.channels if len(its.channels) == samples else [Channel()] * samples):
            name = value if samples == 1 else f"{value} {channel.name or number + 1}"
            channels.append(channel._replace(name=name) if has_names else channel)
        scalings += its.scalings if len(its.scalings) > 1 else (its.scalings or (Scaling(),)) * samples
    # Microscopes give each channel's files the colour map that shows it.
    is_alike = len(files) == 1 or (samples == 1 and len({(each.colors, each.palette) for each in files}) == 1)
    shared = {key: value for key, value in metadata.attributes.items() if key != "band_metadata"}
    tables = tuple(table for each in files for table in each.class_tables or [""] * samples)
    return replace(
        metadata,
        channels=tuple(channels) if any(map(any, channels)) else (),
        scalings=make_scalings(*zip(*scalings, strict=True)),
        colors=metadata.colors if is_alike else None,
        palette=metadata.palette if is_alike else (),
        class_tables=tables if any(tables) else (),
        attributes=shared | ({"band_metadata": bands} if any(bands) else {}),
    )


def _shown(values: list[str]) -> str:
    return ", ".join(values) if len(values) <= 6 else f"{values[0]} to {values[-1]}"

"""Brings a job's images under one set of axes, and refuses those that do not lie on one grid."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilepipe import values
from tilepipe.errors import RequestError
from tilepipe.formats import result_metadata
from tilepipe.formats.aligned import aligned
from tilepipe.formats.crs import is_same_crs
from tilepipe.formats.masks import with_mask_filled
from tilepipe.formats.metadata import Metadata, Spacing
from tilepipe.formats.pixel_size import axis_lengths, ground_steps, pixel_sizes
from tilepipe.formats.source import Source
from tilepipe.formats.unscaling import unscaled
from tilepipe.geometry.axis_names import Names, axis_named, name_axes, role_of
from tilepipe.geometry.regions import Shape, format_shape
from tilepipe.geometry.units import METERS, SECONDS, unit_name
from tilepipe.graph.graph import INPUT
from tilepipe.graph.ops import Pixels
from tilepipe.graph.scene import Image, Scene
from tilepipe.options import JobOptions

# Of a pixel: how far two grids may lie apart, anywhere in the image.
_SLACK = 0.01


class Images(NamedTuple):
    """Along the scene's axes: the input's, after any that only other images have."""

    scene: Scene
    sources: Mapping[str, Source]
    shape: Shape  # that holds them all
    metadata: Metadata  # the input's
    work: dict[str, Any]  # what a record says of them
    notes: tuple[str, ...]


class _Named(NamedTuple):
    source: Source
    pixels: Pixels
    names: Names
    metadata: Metadata


def gather_images(input: Source, others: Mapping[str, Source], options: JobOptions, axes: Names | None) -> Images:
    """`axes` are the input's, if an earlier run has settled them."""
    source, missing = with_mask_filled(input, options.nodata, options.holes)
    names, guesses = (axes, ()) if axes else name_axes(source.shape, source.axis_names, options.axes)
    if len(names) != len(source.shape):
        raise RequestError(f"{source.path} has {len(source.shape)} axes, not {len(names)}")
    metadata, contradicted = result_metadata.named(source.metadata, source.shape, source.axis_names, names)
    work: dict[str, Any] = {"missing": missing.to_json(), "axes": list(names)}
    if options.spacing is not None:
        metadata, work["spacing"] = _respaced(metadata, options.spacing, names), options.spacing
    if options.unscale:
        work |= {"unscale": True} if metadata.scalings else {}
        source, missing, metadata = unscaled(source, missing, metadata, names)
    named = {INPUT: _Named(source, Pixels(source.dtype, replace(missing, holes="keep")), names, metadata)}
    notes = [*source.notes, *guesses, *contradicted]
    for name, other in others.items():
        named[name], its_notes = _other(other, named[INPUT], options)
        notes += [f"of {name}: {note}" for note in its_notes]
        told = {"missing": named[name].pixels.missing.to_json(), "axes": list(named[name].names)}
        work.setdefault("with", {})[name] = told
    names = _all_axes(named)
    places = {name: _places(each.names, names) for name, each in named.items()}
    sources = {name: aligned(each.source, places[name], len(names)) for name, each in named.items()}
    shape = tuple(map(max, zip(*(each.shape for each in sources.values()), strict=True)))
    for name in others:
        _check_grid(name, named, sources, names)
    metadata = replace(metadata, spacings={places[INPUT][axis]: each for axis, each in metadata.spacings.items()})
    images = {
        name: Image(
            sources[name].shape,
            each.pixels,
            tuple(axis for axis in range(len(names)) if axis not in places[name]),
            each.metadata.scalings,
            tuple(channel.name for channel in each.metadata.channels),
        )
        for name, each in named.items()
    }
    lengths, zyx = axis_lengths(metadata, shape, names), [axis_named(role, names) for role in "zyx"]
    spacing = {axis: step for axis, (step, unit) in lengths.items() if unit in SECONDS}
    sizes = {
        axis: size for axis, size in zip(zyx, pixel_sizes(metadata, shape, names), strict=True) if axis is not None
    }
    scene = Scene(names, images, options.holes, lengths, spacing | sizes, partial(ground_steps, metadata, shape, names))
    return Images(scene, sources, shape, metadata, work, tuple(notes))


def _other(source: Source, input: _Named, options: JobOptions) -> tuple[_Named, list[str]]:
    """One of the input's shape that says no more of its axes than the input does has the input's."""
    source, missing = with_mask_filled(source, "auto", "keep")
    is_alike = source.shape == input.source.shape and source.axis_names == input.source.axis_names
    names, guesses = (input.names, ()) if is_alike else name_axes(source.shape, source.axis_names, None)
    metadata, _ = result_metadata.named(source.metadata, source.shape, source.axis_names, names)
    notes = [note.partition("; --")[0] for note in (*source.notes, *guesses)]
    return _Named(source, Pixels(source.dtype, missing), names, metadata), notes


def _match(name: str, own: Names, names: Names) -> int | None:
    """By its name, or else by a role that each image has just once."""
    if name in names:
        return names.index(name)
    role, roles = role_of(name), list(map(role_of, names))
    is_clear = role is not None and roles.count(role) == list(map(role_of, own)).count(role) == 1
    return roles.index(role) if is_clear else None


def _all_axes(named: Mapping[str, _Named]) -> Names:
    names = named[INPUT].names
    for image, each in named.items():
        extra = [
            name
            for name, length in zip(each.names, each.source.shape, strict=True)
            if _match(name, each.names, names) is None
        ]
        # An axis with no name may well be one of the others.
        unmatched = [name for name in names if _match(name, names, each.names) is None]
        if extra and unmatched and any(role_of(name) is None for name in (*extra, *unmatched)):
            raise RequestError(
                f"cannot match the axes {', '.join(each.names)} of {image} with the input's {', '.join(names)}; "
                "store both with the names of their axes"
            )
        names = (*extra, *names)
    return names


def _places(own: Names, names: Names) -> list[int]:
    places = [_match(name, own, names) for name in own]
    if None in places:
        raise RequestError(f"cannot match the axes {', '.join(own)} with {', '.join(names)}")
    return [place for place in places if place is not None]


def _check_grid(name: str, named: Mapping[str, _Named], sources: Mapping[str, Source], names: Names) -> None:
    source = sources[name]
    for other, its in sources.items():
        for axis, own, length in zip(names, source.shape, its.shape, strict=True):
            if own != length and 1 not in (own, length):
                raise RequestError(
                    f"{name} ({source.path}) is {own} long along {axis}, but {other} is {length}: "
                    f"{format_shape(source.shape)} against {format_shape(its.shape)} ({', '.join(names)})"
                )
        own_order, order = ([str(each.name) for each in named[key].metadata.channels] for key in (name, other))
        if own_order != order and sorted(own_order) == sorted(order) and "None" not in order:
            raise RequestError(
                f"{name} ({source.path}) has the channels {', '.join(own_order)}, but {other} has {', '.join(order)}; "
                "store them in one order"
            )
        ours, theirs = named[name].metadata.georeference, named[other].metadata.georeference
        if ours is None or theirs is None or other == name:
            continue
        if ours.wkt and theirs.wkt and ours.wkt != theirs.wkt and not is_same_crs(ours.wkt, theirs.wkt):
            one, two = (each.code or (each.wkt or "").split('"')[1] for each in (ours, theirs))
            raise RequestError(
                f"{name} ({source.path}) has the CRS {one}, but {other} has {two}; warp it to that first"
            )
        if ours.transform and theirs.transform:
            rows, columns = (source.shape[list(map(role_of, names)).index(role)] for role in "yx")
            corners = [[0, columns, 0, columns], [0, 0, rows, rows], [1, 1, 1, 1]]
            gap = np.abs(np.subtract(ours.transform, theirs.transform).reshape(2, 3) @ corners).max()
            a, b, _, d, e, _ = theirs.transform
            if not gap <= _SLACK * min(math.hypot(a, d), math.hypot(b, e)):
                one, two = (
                    ", ".join(f"{number:.12g}" for number in each) for each in (ours.transform, theirs.transform)
                )
                raise RequestError(
                    f"{name} ({source.path}) lies on the grid ({one}), but {other} on ({two}); warp it to that first"
                )


def _respaced(metadata: Metadata, given: str, names: Names) -> Metadata:
    extents, spacings = values.extents_in("spacing", given), dict(metadata.spacings)
    extents = extents * 2 if len(extents) == 1 and extents[0].axis is None else extents
    for place, extent in enumerate(extents, -len(extents)):
        axis, unit = axis_named(name := extent.axis or "zyx"[place], names), unit_name(extent.unit)
        if axis is None or (role := role_of(names[axis])) == "c":
            raise RequestError(f"spacing names {name}, which is no axis of space or time among {', '.join(names)}")
        if unit is not None and unit not in (SECONDS if role == "t" else METERS if role else METERS | SECONDS):
            raise RequestError(
                f"spacing {extent} has no unit of {'time' if role == 't' else 'length'}, such as um or s"
            )
        if role in ("y", "x") and metadata.georeference is not None and metadata.georeference.transform is not None:
            raise RequestError(f"spacing {extent} would contradict the transform that places the input on the map")
        before, sizes = spacings.get(axis, Spacing(1.0)), SECONDS if unit in SECONDS else METERS
        # A place in other units is still that place.
        origin = before.origin * sizes[before.unit] / sizes[unit] if before.unit in sizes and unit in sizes else 0.0
        spacings[axis] = Spacing(math.copysign(extent.number, before.step), unit, origin)
    return replace(metadata, spacings=spacings)

"""Applies an input's scale and offset as it is read, so that the filters see real values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.expressions.conversions import real_type
from tilepipe.formats.attributes import Kept, array_attributes
from tilepipe.formats.derived import DerivedSource
from tilepipe.formats.metadata import Metadata, Scaling, make_window
from tilepipe.formats.source import InPlaceSource, Source
from tilepipe.geometry.axis_names import Names, channel_axes
from tilepipe.geometry.regions import Grid, Region, Shape
from tilepipe.ops.missing import MissingPolicy
from tilepipe.values import Number

# The arithmetic is in float64, on so many pixels at a time, which stay in the cache.
_CACHED_PIXELS = 2**16
# Of GDAL's items for a netCDF variable, which it lists as text.
_OF_STORED_VALUES = ("scale_factor", "add_offset", "_FillValue", "missing_value")


@dataclass(frozen=True, kw_only=True)
class UnscaledSource(InPlaceSource, DerivedSource):
    """Missing pixels are NaN. `scalings` counts through `band_axes`."""

    stored_nodata: Number | None
    scalings: tuple[Scaling, ...]
    band_axes: Shape

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        stored = self.base.read(region)
        scales, offsets = (self._spread(numbers, region) for numbers in zip(*self.scalings, strict=True))
        sides, room = [], _CACHED_PIXELS
        for length in reversed(region.shape):
            sides.append(max(1, min(length, room)))
            room //= length
        with np.errstate(over="ignore", invalid="ignore"):
            for part in (each.slices for each in Grid(region.shape, tuple(reversed(sides)))):
                values = np.multiply(stored[part], scales[part], dtype=np.float64)
                values += offsets[part]
                if self.stored_nodata is not None:
                    values[stored[part] == self.stored_nodata] = np.nan
                out[part] = values

    def _spread(self, numbers: tuple[float, ...], region: Region) -> NDArray[np.float64]:
        """Each pixel's own, as a view."""
        axes, others = self.band_axes, len(self.shape) - len(self.band_axes)
        table = np.reshape(numbers, [self.shape[axis] for axis in axes] + [1] * others)
        table = np.moveaxis(table[tuple(region.slices[axis] for axis in axes)], range(len(axes)), axes)
        return np.broadcast_to(table, region.shape)


def unscaled(
    source: Source, missing: MissingPolicy, metadata: Metadata, names: Names
) -> tuple[Source, MissingPolicy, Metadata]:
    """Of a source whose mask has been filled, and whose `metadata` has been fitted to the axes' final `names`."""
    if not (scalings := metadata.scalings):
        note = "the input has no scale or offset, so --unscale changes nothing"
        return replace(source, notes=(*source.notes, note)), missing, metadata
    axes = channel_axes(names) or channel_axes(source.axis_names) if len(scalings) > 1 else ()
    if len(scalings) != (count := math.prod(source.shape[axis] for axis in axes)):
        raise RequestError(
            f"{source.path} has {len(scalings)} scales for {count} bands, so --unscale cannot tell which is whose; "
            "name the bands' axis c with --axes"
        )
    dtype = real_type(missing.true_type(source.dtype), scalings)
    nodata = None if missing.nodata is None else math.nan
    notes = *source.notes, f"the input's scale and offset are applied first, giving {dtype}"
    described = source.description(
        dtype=dtype, nodata=nodata, encoding=None, has_mask=False, has_near_nodata=False, notes=notes
    )
    real = UnscaledSource(**described, base=source, stored_nodata=missing.nodata, scalings=scalings, band_axes=axes)
    return real, MissingPolicy(nodata, missing.holes), of_real_values(metadata, dtype)


def of_real_values(metadata: Metadata, dtype: np.dtype[Any]) -> Metadata:
    channels = list(metadata.channels)
    for number, channel in enumerate(channels):
        scale, offset = metadata.scalings[number % len(metadata.scalings)]
        window = channel.window and make_window(*sorted(end * scale + offset for end in channel.window))
        channels[number] = channel._replace(window=window)
    kept = Kept(range=False, classes=False, intensities=True, units=True, is_difference=False, types={dtype.name})
    return replace(
        metadata,
        scalings=(),
        channels=tuple(channels),
        colors=None if metadata.colors == "palette" else metadata.colors,
        palette=(),
        labels=None,
        class_tables=(),
        attributes=_without_packing(array_attributes(metadata.attributes, kept)),
    )


def _without_packing(attributes: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in attributes.items() if key.rpartition("#")[2] not in _OF_STORED_VALUES}
    if isinstance(items := kept.get("gdal_metadata"), dict):
        kept["gdal_metadata"] = _without_packing(items)
    if isinstance(bands := kept.get("band_metadata"), list):
        kept["band_metadata"] = [_without_packing(band) if isinstance(band, dict) else band for band in bands]
    return kept

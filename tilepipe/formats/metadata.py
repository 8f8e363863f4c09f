"""What an image's pixels mean: their size, channels, colours and georeference. Every format is read into this."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tilepipe.geometry.regions import Shape
from tilepipe.storage.urls import Location

# An array's attribute for what its layout has no place for. It has its own version.
IMAGE_ATTRIBUTE = "tilepipe_image"
IMAGE_FORMAT = 1

# CF's.
RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
CLASS_ATTRIBUTES = ("flag_values", "flag_masks", "flag_meanings")

# GDAL's names for the first bands, by `Metadata.colors`.
_RGB = "Red", "Green", "Blue"
COLOR_ROLES = {"rgb": _RGB, "rgba": (*_RGB, "Alpha"), "gray-alpha": ("Gray", "Alpha")}

MICROSCOPY, GEOSPATIAL = "microscopy", "geospatial"
Affine = tuple[float, float, float, float, float, float]


class Spacing(NamedTuple):
    """The middle of pixel i lies at `origin + i * step`."""

    step: float
    unit: str | None = None
    origin: float = 0.0

    def coarser(self, factor: float) -> "Spacing":
        return Spacing(self.step * factor, self.unit, self.origin + self.step * (factor - 1) / 2)


class Channel(NamedTuple):
    name: str | None = None
    color: str | None = None  # RRGGBB
    window: tuple[float, float] | None = None  # the values to show as black and as brightest


class Scaling(NamedTuple):
    """A stored value v stands for `v * scale + offset`."""

    scale: float = 1.0
    offset: float = 0.0


class ControlPoint(NamedTuple):
    row: float
    column: float
    x: float
    y: float
    z: float


class Georeference(NamedTuple):
    """`transform` is in Affine's order, from the column and row of a pixel's corner to x and y."""

    wkt: str | None = None
    code: str | None = None
    transform: Affine | None = None
    control_points: tuple[ControlPoint, ...] = ()
    rpcs: Mapping[str, Any] | None = None
    grid_mapping: Mapping[str, Any] | None = None  # CF's other attributes

    @property
    def is_rotated(self) -> bool:
        return self.transform is not None and bool(self.transform[1] or self.transform[3])

    def coarser(self, rows: float, columns: float) -> "Georeference":
        transform, rpcs = self.transform, self.rpcs
        if transform is not None:
            a, b, c, d, e, f = transform
            transform = a * columns, b * rows, c, d * columns, e * rows, f
        for axis, factor in ("line", rows), ("samp", columns):
            if rpcs is not None and factor != 1:
                offset, scale = (rpcs[f"{axis}_off"] + 0.5) / factor - 0.5, rpcs[f"{axis}_scale"] / factor
                rpcs = {**rpcs, f"{axis}_off": offset, f"{axis}_scale": scale}
        points = (point._replace(row=point.row / rows, column=point.column / columns) for point in self.control_points)
        return self._replace(transform=transform, rpcs=rpcs, control_points=tuple(points))


class Coordinate(NamedTuple):
    """One of xarray's coordinate arrays, which is copied from where it is stored."""

    name: str
    dimensions: tuple[str, ...]
    path: Location
    attributes: Mapping[str, Any]
    values: tuple[float, ...] = ()  # along its one dimension, if `path` is no Zarr array
    factor: float = 1  # turns its values into the unit of the CRS
    part: tuple[slice, ...] = ()  # of the stored array, if not all of it


class OmeOrigin(NamedTuple):
    """Where an image is in its input's OME-XML."""

    text: str
    image: int
    channels: tuple[int, ...] | None = None  # of a region: the numbers of its Channel elements


@dataclass(frozen=True)
class Metadata:
    """`spacings` is by axis. `channels` counts through the channel axes, and so does `scalings` unless it has one."""

    domain: str | None = None
    name: str | None = None
    spacings: Mapping[int, Spacing] = field(default_factory=dict)
    channels: tuple[Channel, ...] = ()
    colors: str | None = None  # "rgb", "rgba", "gray-alpha", "palette" or "min-is-white"
    palette: tuple[tuple[int, int, int], ...] = ()  # 16 bits each, as in TIFF
    scalings: tuple[Scaling, ...] = ()
    georeference: Georeference | None = None
    coordinates: tuple[Coordinate, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    group_attributes: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, Any] | None = None  # for an image of classes or objects: OME's `image-label`, or empty
    class_tables: tuple[str, ...] = ()  # each band's CategoryNames and GDALRasterAttributeTable, as GDAL's XML
    band_roles: tuple[str, ...] = ()  # rasterio's names of colours, where `colors` does not imply them
    ome_xml: OmeOrigin | None = None
    plane_step: Spacing | None = None  # what a lone plane says of the stack that it belongs to

    def __reduce__(self) -> tuple[Any, ...]:
        """It stays with the client: it can be large, and workers have no use for it."""
        return Metadata, ()

    def __deepcopy__(self, memo: object) -> "Metadata":
        return self

    def __copy__(self) -> "Metadata":
        return self

    @property
    def is_rgb(self) -> bool:
        return self.colors in ("rgb", "rgba")

    @property
    def has_alpha(self) -> bool:
        return self.colors in ("rgba", "gray-alpha")

    @property
    def band_items(self) -> list[dict[str, Any]]:
        """The attribute `band_metadata`, unless another program has used that name for something else."""
        bands = self.attributes.get("band_metadata")
        return bands if isinstance(bands, list) and all(isinstance(band, dict) for band in bands) else []

    @property
    def units(self) -> tuple[str, ...]:
        """Of the values: one for all channels, or one for each. "" is for none."""
        stated = [self.attributes.get("units", band.get("units")) for band in self.band_items or [{}]]
        units = tuple(unit if isinstance(unit, str) else "" for unit in stated)
        return units if len(set(units)) > 1 else units[:1]

    @property
    def eight_bit_palette(self) -> list[tuple[int, ...]]:
        # Some writers fill the 16-bit entries with 8-bit colours.
        shift = 8 if max(map(max, self.palette), default=0) > 255 else 0
        return [tuple(value >> shift for value in color) for color in self.palette]

    def coarser(self, factors: Sequence[float], y: int, x: int) -> "Metadata":
        """For a lower level of a pyramid, whose pixels are larger by a factor for each axis."""
        spacings = {axis: spacing.coarser(factors[axis]) for axis, spacing in self.spacings.items()}
        georeference = self.georeference and self.georeference.coarser(factors[y], factors[x])
        return replace(self, spacings=spacings, georeference=georeference)

    def to_json(self, shape: Shape) -> dict[str, Any]:
        """Of all but the scalings, coordinates and attributes, for which every layout has its own place."""
        georeference = self.georeference
        described = {
            "domain": self.domain,
            "name": self.name,
            "spacings": [{"axis": axis, **spacing._asdict()} for axis, spacing in sorted(self.spacings.items())],
            "channels": [channel._asdict() for channel in self.channels],
            "colors": self.colors,
            "palette": self.palette,
            "georeference": georeference and {key: value for key, value in georeference._asdict().items() if value},
        }
        labels = {} if self.labels is None else {"labels": self.labels}
        return {
            "format": IMAGE_FORMAT,
            "shape": shape,
            **{key: value for key, value in described.items() if value},
        } | labels

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Metadata":
        georeference = Georeference(**stored["georeference"]) if "georeference" in stored else None
        if georeference is not None:
            points = tuple(ControlPoint(*point) for point in georeference.control_points)
            georeference = georeference._replace(control_points=points)
        return cls(
            domain=stored.get("domain"),
            name=stored.get("name"),
            spacings={
                each["axis"]: Spacing(each["step"], each["unit"], each["origin"]) for each in stored.get("spacings", ())
            },
            channels=tuple(Channel(**each) for each in stored.get("channels", ())),
            colors=stored.get("colors"),
            palette=tuple(map(tuple, stored.get("palette", ()))),
            georeference=georeference,
            labels=stored.get("labels"),
        )


def make_spacing(step: Any, unit: str | None, origin: Any = 0.0) -> Spacing | None:
    """None for a step that is absent or cannot be one, as writers leave 0 for unknown."""
    if step is None or not 0 < abs(float(step)) < math.inf or not math.isfinite(float(origin)):
        return None
    return Spacing(float(step), unit, float(origin))


def with_spacings(metadata: Metadata, spacings: Mapping[str, Spacing | None], axes: str) -> Metadata:
    """`spacings` and `axes` name axes by tifffile's capital letters."""
    by_axis = {axes.index(axis): spacing for axis, spacing in spacings.items() if spacing and axis in axes}
    return replace(metadata, spacings=by_axis, plane_step=None if "Z" in axes else spacings.get("Z"))


def make_window(start: Any, end: Any) -> tuple[float, float] | None:
    is_whole = start is not None and end is not None and -math.inf < float(start) < float(end) < math.inf
    return (float(start), float(end)) if is_whole else None


def make_scalings(scales: Sequence[Any], offsets: Sequence[Any]) -> tuple[Scaling, ...]:
    scalings = tuple(Scaling(float(scale), float(offset)) for scale, offset in zip(scales, offsets, strict=True))
    if not all(math.isfinite(number) for scaling in scalings for number in scaling):
        raise ValueError("a scale or offset is not finite")
    if len(set(scalings)) > 1:
        return scalings
    return () if scalings[0] == Scaling() else scalings[:1]

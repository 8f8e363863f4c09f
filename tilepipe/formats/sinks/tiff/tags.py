"""TIFF's own tags: how the pixels are stored, and how they are shown."""

import json
import math
from fractions import Fraction

import numpy as np

from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.metadata import Metadata, Spacing
from tilepipe.formats.sinks.tiff.join import Tag
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.units import METERS

DESCRIPTION, SOFTWARE = 270, 305
ORIENTATION_ATTRIBUTE = "tiff_orientation"
_SUBFILE_TYPE, _WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _ORIENTATION = 254, 256, 257, 258, 259, 262, 274
_SAMPLES, _X_RESOLUTION, _Y_RESOLUTION, _PLANAR, _RESOLUTION_UNIT, _PREDICTOR = 277, 282, 283, 284, 296, 317
_COLOR_MAP, _TILE_WIDTH, _TILE_HEIGHT, _EXTRA_SAMPLES, _SAMPLE_FORMAT, _GDAL_NODATA = 320, 322, 323, 338, 339, 42113

_CODECS = {"none": 1, "lzw": 5, "deflate": 8, "zstd": 50000}
_FORMATS = {"b": 1, "u": 1, "i": 2, "f": 3}
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _MASK = range(5)
_IS_REDUCED, _IS_MASK, _ALPHA, _RATIONAL, _CENTIMETER = 1, 4, 2, 5, 3


def sample_count(layout: Layout) -> int:
    """In a COG all planes are samples, or bands."""
    shape, (y, x) = layout.levels[0].shape, layout.arrangement.yx
    return math.prod(shape[x + 1 :]) * (math.prod(shape[:y]) if layout.name == "geo" else 1)


def has_color_map(layout: Layout, metadata: Metadata) -> bool:
    return bool(metadata.palette) and sample_count(layout) == 1 and layout.levels[0].dtype in ("?", "u1", "u2")


def image_tags(layout: Layout, level: int, metadata: Metadata) -> dict[int, Tag]:
    array, samples = layout.levels[level], sample_count(layout)
    are_channels = layout.arrangement.samples or (layout.name == "geo" and len(array.shape) == 3)
    photometric, extra = _MIN_IS_BLACK, [0] * (samples - 1)
    if (metadata.is_rgb or metadata.band_roles[:3] == ("red", "green", "blue")) and are_channels and samples >= 3:
        photometric, extra = _RGB, extra[2:]
    elif metadata.colors == "min-is-white" and layout.name != "ome":
        photometric = _MIN_IS_WHITE
    if metadata.has_alpha and are_channels and extra:
        extra[0] = _ALPHA
    tags = _storage_tags(array, samples, is_planar=not layout.arrangement.samples)
    tags |= {_SUBFILE_TYPE: Tag.of(_IS_REDUCED, "u4")} if level else {}
    tags |= {_PHOTOMETRIC: Tag.of(photometric)} | ({_EXTRA_SAMPLES: Tag.of(extra)} if extra else {})
    if has_color_map(layout, metadata):
        colors = np.zeros((256**array.dtype.itemsize, 3), np.uint16)
        given = np.array(metadata.palette[: len(colors)])
        colors[: len(given)] = given if given.max() > 255 else given * 257
        tags |= {_PHOTOMETRIC: Tag.of(_PALETTE), _COLOR_MAP: Tag.of(colors.T)}
    if (orientation := metadata.attributes.get(ORIENTATION_ATTRIBUTE)) in range(2, 9):
        tags[_ORIENTATION] = Tag.of(orientation)
    if layout.nodata is not None:
        tags[_GDAL_NODATA] = Tag.text(repr(array.dtype.type(layout.nodata).item() + 0).encode())
    sizes = [_micrometers(metadata.spacings.get(axis)) for axis in layout.arrangement.yx]
    if all(1e-5 < size * 2**level < 1e13 for size in sizes):  # as far as a rational reaches
        down, across = (_rational(1e4 / size / 2**level) for size in sizes)
        tags |= {_Y_RESOLUTION: down, _X_RESOLUTION: across, _RESOLUTION_UNIT: Tag.of(_CENTIMETER)}
    return tags


def mask_tags(layout: Layout, level: int, bands: int) -> dict[int, Tag]:
    kind = {_SUBFILE_TYPE: Tag.of(_IS_MASK | _IS_REDUCED * bool(level), "u4"), _PHOTOMETRIC: Tag.of(_MASK)}
    extra = {_EXTRA_SAMPLES: Tag.of([0] * (bands - 1))} if bands > 1 else {}
    return _storage_tags(layout.mask_of(level), bands, is_planar=True) | kind | extra


def shape_description(layout: Layout, metadata: Metadata) -> bytes | None:
    """As tifffile writes and reads it, with ImageJ's keys for the spacings. A lone picture needs none."""
    array, (y, x) = layout.levels[0], layout.arrangement.yx
    roles = [role_of(name) or "q" for name in array.axis_names[: x + 1]]
    spacings = {roles[axis]: each for axis, each in metadata.spacings.items() if axis <= x}
    described = dict[str, object]()
    if all(_micrometers(spacings.get(role)) for role in "yx"):
        described |= {"unit": "um"} | {
            f"{each}origin": 0 - spacings[each].origin / spacings[each].step for each in "yx"
        }
        if "z" in roles:
            described["spacing"] = _micrometers(spacings.get("z"))
        if (time := spacings.get("t")) and time.unit:
            described |= {"finterval": time.step, "tunit": time.unit}
    if not y and not described:
        return None
    axes = "".join(roles).upper() + "S" * len(layout.arrangement.samples)
    return json.dumps({"shape": array.shape, "axes": axes, **described}).encode()


def _storage_tags(array: StoredArray, samples: int, *, is_planar: bool) -> dict[int, Tag]:
    y, x = array.x_axis - 1, array.x_axis
    sides = {_HEIGHT: array.shape[y], _WIDTH: array.shape[x], _TILE_HEIGHT: array.chunk[y], _TILE_WIDTH: array.chunk[x]}
    shorts = {
        _BITS: [1 if array.is_packed else 8 * array.dtype.itemsize] * samples,
        _SAMPLE_FORMAT: [_FORMATS[array.dtype.kind]] * samples,
        _SAMPLES: samples,
        _PLANAR: 2 if is_planar and samples > 1 else 1,
        _COMPRESSION: _CODECS[array.codec.name],
        **({_PREDICTOR: 2} if array.is_differenced else {}),
    }
    return {code: Tag.of(each, "u4") for code, each in sides.items()} | {
        code: Tag.of(each) for code, each in shorts.items()
    }


def _micrometers(spacing: Spacing | None) -> float:
    """0 where that is not known."""
    return 0 if spacing is None else abs(spacing.step) * (METERS.get(spacing.unit or "", 0) / METERS["micrometer"])


def _rational(value: float) -> Tag:
    fraction = Fraction(value).limit_denominator(int((2**32 - 1) / max(1, math.ceil(value))))
    return Tag(_RATIONAL, 1, Tag.of([fraction.numerator, fraction.denominator], "u4").data)

"""A family of files that tifffile writes, each read as tifffile reads it."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.gdal_oracle import read_in_pieces
from tests.helpers import TYPES, noise
from tests.oracle import assert_same_bits
from tilepipe.formats.inputs import open_source

FLAVORS = ["shaped", "named", "plain", "imagej", "ome"]


def write(path, flavor, draw):
    """Returns the size of a pixel in micrometers and the nodata value, or None for either."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    samples = pick("", "", "interleaved", "" if flavor == "imagej" else "planar")
    types = {"imagej": ["u1"] if samples else ["u1", "u2", "i2", "f4"], "ome": ["u1", "i1", "u2", "i4", "f4", "f8"]}
    dtype = pick(*types.get(flavor, TYPES[bool(samples) :]))
    axes = pick("", "T", "Z", "C", "TZ", "ZC", "TZC") + {"": "YX", "interleaved": "YXS", "planar": "SYX"}[samples]
    size, nodata = pick(None, 0.25), pick(None, None, 1) if dtype != "bool" else None
    options = {"photometric": "rgb" if samples else "minisblack", "extratags": [(42113, "s", 0, "1")] * bool(nodata)}
    options |= {"planarconfig": "separate"} if samples == "planar" else {}
    options |= pick({}, {"rowsperstrip": 5}, {"tile": (16, 16)}) | {"compression": pick(None, None, "zlib", "zstd")}
    options["predictor"] = bool(options["compression"] and dtype not in ("bool", "u8", "i8") and pick(0, 1))
    described = {"axes": axes} if flavor != "shaped" else {}
    if size and flavor == "ome":
        described |= {"PhysicalSizeX": size, "PhysicalSizeY": size}
    elif size and flavor == "imagej":
        options["resolution"], described["unit"] = (1 / size,) * 2, "um"
    elif size:
        options |= {"resolution": (1e4 / size,) * 2, "resolutionunit": "centimeter"}
    images, levels = (1, 0) if flavor == "imagej" else (pick(1, 1, 2), pick(0, 0, 1, 2))
    kind = {"imagej": flavor == "imagej", "ome": flavor == "ome", "bigtiff": flavor != "imagej" and pick(False, True)}
    with tifffile.TiffWriter(path, byteorder=pick("<", ">"), **kind) as writer:
        for number in range(images):
            sides = {"S": 3, "Y": pick(20, 32), "X": 36 + 4 * number}
            image = noise([sides.get(axis, pick(1, 2, 3)) for axis in axes], dtype)
            image.flat[::7] = 1
            writer.write(image, subifds=levels, metadata=None if flavor == "plain" else described, **options)
            for level in range(1, 1 + levels):
                smaller = image[tuple(slice(None, None, 2**level if axis in "YX" else 1) for axis in axes)]
                writer.write(smaller, subfiletype=1, **options, **{"metadata": None} if flavor == "plain" else {})
    return size, nodata


@pytest.mark.parametrize("flavor", FLAVORS)
@settings(max_examples=2 * settings().max_examples)
@given(data=st.data())
def test_pixels_holes_axes_and_pixel_size(tmp_path, flavor, data):
    size, nodata = write(path := tmp_path / "in.tif", flavor, data.draw)
    with tifffile.TiffFile(path) as file:
        for number, series in enumerate(file.series):
            for level, expected in enumerate(series.levels):
                source = open_source(path, series=number, level=level)
                pixels, is_missing = read_in_pieces(source)
                assert_same_bits(pixels, expected.asarray())
                np.testing.assert_array_equal(is_missing, pixels == nodata)
                assert source.levels[: len(series.levels)] == tuple(each.shape for each in series.levels)
                assert source.axis_names == tuple(axis.lower() if axis in "TCZYXS" else None for axis in expected.axes)
                steps = {series.axes[axis]: each[:2] for axis, each in source.metadata.spacings.items()}
                if "Y" in series.axes:
                    step = size and (pytest.approx(size * 2**level), "micrometer")
                    assert (steps.get("Y"), steps.get("X")) == (step, step)
                assert (source.metadata.georeference, source.notes) == (None, ())

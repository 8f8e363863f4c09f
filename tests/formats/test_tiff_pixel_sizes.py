"""The pixel sizes that instruments state, and the resolutions that are none."""

import struct

import numpy as np
import pytest
import tifffile

from tests.formats.tiff_files import ome_xml, write_micromanager
from tests.helpers import noise
from tilepipe.formats.inputs import open_source

IN_MICROMETERS_OR_SECONDS = {"micrometer": 1, "nanometer": 1e-3, "centimeter": 1e4, "second": 1, "millisecond": 1e-3}
IMAGEJ = "ImageJ=1.49h\nframes=3\nhyperstack=true\nunit=um\n"


def steps_of(path):
    source = open_source(path)
    assert not source.notes
    return {
        source.axis_names[axis]: spacing.step * IN_MICROMETERS_OR_SECONDS[spacing.unit]
        for axis, spacing in source.metadata.spacings.items()
    }


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (
            {
                "descriptions": [
                    ome_xml((3, 8, 9), "TYX", 'PhysicalSizeX="5.2" PhysicalSizeY="5.3" TimeIncrement="5"'),
                    IMAGEJ,
                ]
            },
            {"t": 5, "y": 5.3, "x": 5.2},
        ),
        ({"descriptions": [IMAGEJ], "dots_per_centimeter": 2000}, {"y": 5, "x": 5}),
        ({"plane": {"PixelSizeUm": 0.65}, "summary": {"Interval_ms": 250}}, {"t": 0.25, "y": 0.65, "x": 0.65}),
        ({"summary": {"PixelSize_um": 0.65, "Interval_ms": 9, "CustomIntervals_ms": [1, 5]}}, {"y": 0.65, "x": 0.65}),
        ({"plane": {"PixelSizeUm": 0}, "descriptions": [IMAGEJ], "dots_per_centimeter": 1}, {}),
    ],
    ids=["ome", "imagej", "plane", "summary", "not calibrated"],
)
def test_micromanager(tmp_path, options, steps):
    path = write_micromanager(tmp_path / "run_MMStack.ome.tif", noise((3, 8, 9)), **options)
    assert steps_of(path) == pytest.approx(steps)


def record(fields, **values):
    made = np.zeros((), np.dtype(fields))
    for name, value in values.items():
        made[name] = value
    return made.tobytes()


def tvips_header():
    header = record(tifffile.TIFF.TVIPS_HEADER_V2, Magic=0xAAAAAAAA, PixelSizeX=2, PixelSizeY=3)
    return record(tifffile.TIFF.TVIPS_HEADER_V1, Version=2) + header


def eer_text():
    items = (f'<item name="sensorPixelSize.{side}" unit="m">{size}e-9</item>' for side, size in SIDES.items())
    return f"<metadata>{''.join(items)}</metadata>".encode()


def metaseries_text():
    values = {"state": ("bool", "on"), "x": ("float", 2), "y": ("float", 3), "units": ("string", "nm")}
    props = (f'<prop id="spatial-calibration-{k}" type="{kind}" value="{v}"/>' for k, (kind, v) in values.items())
    return f"<MetaData><PlaneInfo>{''.join(props)}</PlaneInfo></MetaData>"


def tagged(code, content):
    return {"extratags": [(code, 7, len(content), content)]}


SIDES = {"width": 2, "height": 3}
# By maker: the tags, and the pixel's height and width in nanometers.
INSTRUMENTS = {
    "fei": (tagged(34682, b"[Scan]\r\nPixelWidth=2e-009\r\nPixelHeight=3e-009\r\n"), (3, 2)),
    "fei ion beam": (tagged(34680, b"[IScan]\r\nPixelWidth=2e-009\r\n"), (2, 2)),
    "zeiss": (tagged(34118, b"0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 2.5 nm\r\n"), (2.5, 2.5)),
    "older zeiss": (tagged(34118, b"0\r\n0\r\n0\r\n4.0e-009\r\nAP_PIXEL_SIZE\r\nPixel Size = 4 nm\r\n"), (2, 2)),
    "gatan": (
        {"extratags": [(65003, "s", 0, "nm"), (65004, "s", 0, "nm"), (65009, "d", 1, 2), (65010, "d", 1, 3)]},
        (3, 2),
    ),
    "tvips": (tagged(37706, tvips_header()), (3, 2)),
    "eer": ({"bigtiff": True, **tagged(65001, eer_text())}, (3, 2)),
    "metaseries": ({"software": "MetaSeries", "description": metaseries_text()}, (3, 2)),
}


@pytest.mark.parametrize("maker", INSTRUMENTS)
def test_an_instruments_tags_overrule_the_resolution(write_tiff, maker):
    options, (height, width) = INSTRUMENTS[maker]
    path = write_tiff(noise((2, 2048), "u1"), metadata=None, resolution=(110.5, 110.5), **options)
    assert steps_of(path) == pytest.approx({"y": height / 1000, "x": width / 1000})


def with_pointed_to(path, content, pointer=b"HERE"):
    """Appends `content`, and puts its offset wherever the file has `pointer`."""
    data = path.read_bytes()
    path.write_bytes(data.replace(pointer, struct.pack("<I", len(data))) + content)
    return path


@pytest.mark.parametrize(("calibration", "steps"), [((-9, 2, 3), {"y": 0.003, "x": 0.002}), ((0, 1, 1), {})])
def test_olympus_sis(write_tiff, calibration, steps):
    header = struct.pack("<4s54xHhh4s", b"SIS0", 1, 1, 1, b"HERE")
    path = write_tiff(np.ones((8, 9), "u1"), metadata=None, **tagged(33560, header))
    assert steps_of(with_pointed_to(path, struct.pack("<10xhdd84x", *calibration))) == pytest.approx(steps)


@pytest.mark.parametrize(
    ("dots", "unit", "size"),
    [
        *((dots, "inch", None) for dots in (1, 72, 96, 150, 300, 299.999, 600, 1200, 4800)),
        *((dots, "centimeter", None) for dots in (28.35, 37.8, 118, 118.11)),
        (300, "none", None),
        (254, "inch", 100),
        (50_800, "inch", 0.5),
        (312.5, "inch", 81.28),
        (20_000, "centimeter", 0.5),
    ],
)
@pytest.mark.parametrize("description", [None, "ImageJ=1.53\n"])
def test_a_print_resolution_is_no_pixel_size(write_tiff, dots, unit, size, description):
    if unit == "none" and description:
        description += "unit=um\n"
        size = 1 / dots
    options = {"resolution": (dots, dots), "resolutionunit": unit, "description": description}
    spacings = open_source(write_tiff(noise((8, 9)), metadata=None, **options)).metadata.spacings
    found = [each.step * {"inch": 25_400, **IN_MICROMETERS_OR_SECONDS}[each.unit] for each in spacings.values()]
    assert found == pytest.approx([size] * 2 if size else [])

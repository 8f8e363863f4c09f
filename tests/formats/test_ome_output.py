"""Microscopy input, and what viewers find in its output."""

import numpy as np
import pytest
import tifffile
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import assert_valid_ome, main_array
from tests.helpers import median, noise
from tilepipe import RequestError


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_a_five_dimensional_ome_tiff_twice(write_tiff, filter_to, zarr_format):
    image = noise((2, 3, 2, 20, 30))
    sizes = {"PhysicalSizeX": 0.325, "PhysicalSizeY": 650, "PhysicalSizeYUnit": "nm", "PhysicalSizeZ": 2}
    channels = {"Name": ["DAPI", "α-tubulin"], "Color": [65535, -16776961]}  # noqa: RUF001
    described = {"axes": "TZCYX", **sizes, "TimeIncrement": 1.5, "TimeIncrementUnit": "min", "Channel": channels}
    once = filter_to(
        write_tiff(image, "in.OME.TIFF", ome=True, metadata=described), name="once.zarr", zarr_format=zarr_format
    )
    expected = image.transpose(0, 2, 1, 3, 4)
    for out in once, filter_to(once, zarr_format=5 - zarr_format):
        (level,), channels = assert_valid_ome(out)
        expected = oracle.rank_filter(expected, (1, 1, 1, 3, 3))
        oracle.assert_same_bits(main_array(out)[...], expected)
        assert level.scale == {"t": 1.5, "c": 1, "z": 2, "y": 650, "x": 0.325}
        assert [level.axes_units[name] for name in "tzyx"] == ["minute", "micrometer", "nanometer", "micrometer"]
        assert [(each["label"], each["color"]) for each in channels] == [("DAPI", "0000FF"), ("α-tubulin", "FF0000")]  # noqa: RUF001
        assert all(0 <= each["window"]["start"] < each["window"]["end"] <= 65535 for each in channels)
    assert tilepipe.process(once, out, median(3), backend="cpu", zarr_format=5 - zarr_format)["status"] == "up to date"


@pytest.mark.parametrize("truncate", [False, True])
def test_an_imagej_hyperstack(write_tiff, filter_to, truncate):
    image, ramp = noise((2, 3, 2, 20, 30)), np.arange(256, dtype="u1")
    described = {"axes": "TZCYX", "unit": "micron", "spacing": 0.7, "finterval": 30, "Labels": ["GFP", "RFP"] * 6}
    described |= {
        "LUTs": [np.outer(color, ramp).astype("u1") for color in ([0, 1, 0], [1, 0, 1])],
        "Ranges": (1, 9, 2, 8),
    }
    out = filter_to(write_tiff(image, imagej=True, truncate=truncate, resolution=(4, 5), metadata=described))
    (level,), channels = assert_valid_ome(out)
    oracle.assert_same_bits(main_array(out)[...], oracle.rank_filter(image, (1, 1, 1, 3, 3)).swapaxes(1, 2))
    assert level.scale == {"t": 30, "c": 1, "z": 0.7, "y": 0.2, "x": 0.25}
    assert [level.axes_units[name] for name in "tx"] == ["second", "micrometer"]
    found = [(each["label"], each["color"], each["window"]["end"]) for each in channels]
    assert found == [("GFP", "00FF00", 9), ("RFP", "FF00FF", 8)]


def test_a_slide_and_its_levels(tmp_path, filter_to):
    image = noise((130, 170, 3), "u1")
    description = "Aperio Image Library v12.0.15\r\n170x130 (32x32) J2K/KDU Q=70|AppMag = 20|MPP = 0.4990"
    with tifffile.TiffWriter(tmp_path / "slide.svs") as writer:
        writer.write(image, tile=(32, 32), compression=33005, description=description, metadata=None)
        writer.write(image[::10, ::10], description=description, metadata=None)
        writer.write(image[:128:4, :168:4], tile=(32, 32), description=description.split("|")[0], metadata=None)
        writer.write(image[:9, :9], subfiletype=1, description="Aperio Image Library\r\nlabel 9x9", metadata=None)
    for level, pixels in enumerate([image, image[:128:4, :168:4]]):
        out = filter_to(tmp_path / "slide.svs", level=level)
        (finest,), channels = assert_valid_ome(out)
        oracle.assert_same_bits(main_array(out)[...], np.moveaxis(oracle.rank_filter(pixels, (3, 3, 1)), -1, 0))
        assert (finest.dims, finest.scale["x"]) == (tuple("cyx"), 0.499 * 4**level)
        assert finest.translation["y"] == pytest.approx(0.499 * 1.5 * level)
        assert [each["color"] for each in channels] == ["FF0000", "00FF00", "0000FF"]


def test_the_second_series_of_a_pyramidal_ome_tiff(tmp_path, filter_to):
    image = noise((2, 64, 96))
    with tifffile.TiffWriter(tmp_path / "in.tif", ome=True) as writer:
        writer.write(noise((8, 8)), metadata={"PhysicalSizeX": 9})
        writer.write(image, subifds=1, tile=(16, 16), metadata={"axes": "CYX", "PhysicalSizeX": 0.5, "Name": "well"})
        writer.write(image[:, ::2, ::2], subfiletype=1, tile=(16, 16))
    out = filter_to(tmp_path / "in.tif", series=1, level=1)
    (level,), _ = assert_valid_ome(out)
    assert (level.scale["x"], level.name) == (1, "well")
    oracle.assert_same_bits(main_array(out)[...], oracle.rank_filter(image[:, ::2, ::2], (1, 3, 3)))


@pytest.mark.parametrize("planar", [False, True])
def test_channels_of_several_samples_share_one_axis(write_tiff, filter_to, planar):
    image = noise((2, 3, 20, 30), "u1")
    stored, axes = (image, "CSYX") if planar else (np.moveaxis(image, 1, -1), "CYXS")
    out = filter_to(write_tiff(stored, ome=True, photometric="rgb", metadata={"axes": axes}))
    assert len(assert_valid_ome(out)[1]) == 6
    oracle.assert_same_bits(main_array(out)[...], oracle.rank_filter(image, (1, 1, 3, 3)).reshape(6, 20, 30))


def test_resolution_tags_outlast_a_bare_array(write_tiff, filter_to):
    bare = filter_to(
        write_tiff(noise((5, 20, 30)), resolution=(20000, 40000), resolutionunit="centimeter"), name="bare.zarr"
    )
    assert zarr.open_array(bare).shape == (5, 20, 30)
    (level,), _ = assert_valid_ome(filter_to(bare, layout="ome"))
    assert (level.scale, level.axes_units["x"]) == ({"z": 1, "y": 0.25, "x": 0.5}, "micrometer")
    (level,), _ = assert_valid_ome(
        filter_to(write_tiff(noise((9, 9)), resolution=(72, 72), resolutionunit="inch"), layout="ome")
    )
    assert level.scale == {"y": 1, "x": 1}


def test_an_axis_with_a_new_role_loses_its_unit(write_tiff, filter_to):
    path = write_tiff(noise((5, 20, 30)), imagej=True, metadata={"axes": "ZYX", "unit": "um", "spacing": 3})
    (level,), _ = assert_valid_ome(filter_to(path, axes="tyx"))
    assert (level.scale["t"], level.axes_units.get("t")) == (1, None)


@pytest.mark.parametrize("version", ["0.4", "0.6"])
def test_ome_zarr_transformations_are_composed(tmp_path, filter_to, version):
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
    steps = [{"type": "scale", "scale": [2, 3]}, {"type": "translation", "translation": [10, 20]}]
    if version == "0.4":
        pyramid = {"axes": axes, "datasets": [{"path": "s0", "coordinateTransformations": steps[:1]}]}
        pyramid["coordinateTransformations"] = [{"type": "scale", "scale": [1, 1]}, steps[1]]
        attributes = {"multiscales": [pyramid]}
    else:
        sequence = {"type": "sequence", "transformations": steps, "input": {"path": "s0"}, "output": {"name": "own"}}
        systems = [{"name": "other", "axes": [{"name": "a"}]}, {"name": "own", "axes": axes}]
        pyramid = {"coordinateSystems": systems, "datasets": [{"path": "s0", "coordinateTransformations": [sequence]}]}
        attributes = {"ome": {"version": version, "multiscales": [pyramid]}}
    group = zarr.create_group(tmp_path / "in.zarr", zarr_format=2 if version == "0.4" else 3, attributes=attributes)
    group.create_array("s0", data=noise((20, 30)))
    for source in tmp_path / "in.zarr", tmp_path / "in.zarr" / "s0":
        (level,), _ = assert_valid_ome(filter_to(source))
        assert (level.scale, level.translation) == ({"y": 2, "x": 3}, {"y": 10, "x": 20})


def test_axes_that_do_not_fit_are_refused(tmp_path, filter_to):
    zarr.create_array(tmp_path / "in.zarr", data=noise((2, 2, 2, 2, 9, 9)))
    with pytest.raises(RequestError, match="--layout array"):
        filter_to(tmp_path / "in.zarr", layout="ome")

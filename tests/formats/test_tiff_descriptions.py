"""Which pixels a TIFF holds, where its description and its pages disagree."""

import json

import numpy as np
import pytest
import rasterio.shutil
import tifffile

from tests.formats.gdal_oracle import as_bands, assert_read_like_gdal
from tests.formats.readers import gdal_open
from tests.formats.tiff_files import (
    frame_bytes,
    gdal_pages,
    lay_out,
    ome_xml,
    whole,
    write_micromanager,
    write_old_scanimage,
    write_scanimage,
)
from tests.helpers import noise
from tests.oracle import assert_same_bits
from tilepipe import InputError
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.regions import Region

WRITERS = {"tifffile": {}, "imagej": {"imagej": True}, "ome": {"ome": True}}
each_writer = pytest.mark.parametrize("writer", WRITERS)


def assert_holds(path, image, axes=None, **options):
    source = open_source(path, **options)
    assert_same_bits(whole(source), image)
    assert axes is None or "".join(name or "?" for name in source.axis_names) == axes
    return source


@each_writer
@pytest.mark.parametrize("factors", [(2, 4), (5,)])
@pytest.mark.parametrize("shape", [(64, 80), (64, 80, 3)], ids=str)
def test_overviews_that_gdal_added(write_tiff, writer, factors, shape):
    path = write_tiff(noise(shape, "u1"), **WRITERS[writer])
    with gdal_open(path, "r+") as image:
        image.build_overviews(factors)
    for level in range(1 + len(factors)):
        assert len(assert_read_like_gdal(path, level, side=None).levels) == 1 + len(factors)


@each_writer
def test_a_mask_that_gdal_added(write_tiff, writer):
    with gdal_open(path := write_tiff(noise((30, 40)), **WRITERS[writer]), "r+") as image:
        image.write_mask(noise((30, 40), "?"))
    assert assert_read_like_gdal(path).has_mask


@each_writer
@pytest.mark.parametrize("shape", [(40, 50), (3, 40, 50)], ids=str)
@pytest.mark.parametrize("copy", ["GTiff", "COG", "COG with overviews", "raw COG"])
def test_a_copy_of_the_first_plane_keeps_the_description(write_tiff, tmp_path, writer, shape, copy):
    path = write_tiff(noise(shape), photometric="minisblack", **WRITERS[writer])
    options = {"COG with overviews": {"overview_count": 2}, "raw COG": {"compress": "none"}}.get(copy, {})
    rasterio.shutil.copy(path, tmp_path / "copy.tif", driver="COG" if "COG" in copy else copy, **options)
    assert tifffile.tiffcomment(tmp_path / "copy.tif") == tifffile.tiffcomment(path)
    for level in range(1 + options.get("overview_count", 0)):
        assert_read_like_gdal(tmp_path / "copy.tif", level, side=None)


@each_writer
@pytest.mark.parametrize("crop", [(20, 30), (20, 50), (50, 40), (80, 50)], ids=str)
@pytest.mark.parametrize("planes", [(), (5,)], ids=str)
def test_a_crop_keeps_the_description(write_tiff, writer, crop, planes):
    description = tifffile.tiffcomment(write_tiff(noise((*planes, 40, 50)), "whole.tif", **WRITERS[writer]))
    image = noise((*planes, *crop))
    assert_holds(write_tiff(image, description=description.encode(), metadata=None), image)


@each_writer
@pytest.mark.parametrize("planes", [(), (5,)], ids=str)
def test_pages_that_a_description_leaves_out_are_read(write_tiff, writer, planes):
    description = tifffile.tiffcomment(write_tiff(noise((*planes, 8, 9)), "first.tif", **WRITERS[writer]))
    assert_holds(write_tiff(noise((7, 8, 9)), description=description.encode(), metadata=None), noise((7, 8, 9)))


@pytest.mark.parametrize(
    ("description", "axes"),
    [
        (ome_xml((2, 5, 8, 9), "TZYX"), "tzyx"),
        ("ImageJ=1.53\nimages=10\nslices=5\nframes=2\n", "tzyx"),
        (ome_xml((5, 2, 8, 9), "TZYX"), "??yx"),
        (ome_xml((2, 5, 80, 90), "TZYX"), "??yx"),
        ("ImageJ=1.53\nimages=12\nslices=12\n", "??yx"),
    ],
    ids=["ome", "imagej", "other axes", "other planes", "more planes"],
)
def test_a_second_description_counts_where_it_agrees_with_tifffiles(write_tiff, description, axes):
    assert_holds(write_tiff(noise((2, 5, 8, 9)), description=description), noise((2, 5, 8, 9)), axes)


@pytest.mark.parametrize("is_ome_first", [True, False])
def test_ome_xml_counts_before_imagejs_description(tmp_path, is_ome_first):
    image, texts = noise((6, 8, 9)), [ome_xml((2, 3, 8, 9), "TZYX"), "ImageJ=1.53\nimages=6\nslices=6\n"]
    tags = [(270, text) for text in (texts if is_ome_first else texts[::-1])]
    (tmp_path / "in.tif").write_bytes(lay_out(image, [tags, *[[]] * 5])[0])
    assert_holds(tmp_path / "in.tif", image.reshape(2, 3, 8, 9), "tzyx")


@pytest.mark.parametrize("has_namesake", [False, True])
def test_a_renamed_ome_tiff_is_read_itself(write_tiff, has_namesake):
    options = {"description": ome_xml((2, 8, 9), file_name="old.ome.tif"), "metadata": None}
    if has_namesake:
        write_tiff(noise((2, 8, 9), seed=1), "old.ome.tif", **options)
    assert_holds(write_tiff(noise((2, 8, 9)), "new.ome.tif", **options), noise((2, 8, 9)), "tyx")


def test_a_renamed_micromanager_stack(tmp_path):
    frames = noise((3, 8, 9))
    description = ome_xml(frames.shape, file_name="run_MMStack.ome.tif")
    assert_holds(write_micromanager(tmp_path / "cells.tif", frames, [description]), frames, "tyx")


@pytest.mark.parametrize(
    "description",
    [
        ome_xml((4, 2, 8, 9), "TCYX"),
        "ImageJ=1.53\nimages=8\nchannels=2\nframes=4\nhyperstack=true\n",
        json.dumps({"shape": [4, 2, 8, 9], "axes": "TCYX"}),
    ],
    ids=["ome", "imagej", "tifffile"],
)
def test_an_acquisition_that_stopped_early(write_tiff, description):
    planes = noise((7, 8, 9))
    path = write_tiff(planes[:6], "whole frames.tif", description=description, metadata=None)
    assert "6 of the 8 planes" in assert_holds(path, planes[:6].reshape(3, 2, 8, 9), "tcyx").notes[0]
    path = write_tiff(planes, description=description, metadata=None)
    notes = assert_holds(path, planes, "tyx").notes
    assert "7 of the 8 planes" in notes[0] and "--series 1" in notes[1]
    assert_holds(path, planes[:6].reshape(3, 2, 8, 9), "tcyx", series=1)


def test_micromanager_stopped_early(tmp_path):
    frames = noise((3, 8, 9))
    path = write_micromanager(tmp_path / "run_MMStack.ome.tif", frames, summary={"Frames": 10})
    assert "3 of the 10 planes" in assert_holds(path, frames, "tyx").notes[0]


def test_micromanager_positions_in_files_beside_one_another(tmp_path):
    frames = noise((2, 3, 8, 9))
    for position in 0, 1:
        path = tmp_path / f"run_MMStack_Pos{position}.ome.tif"
        write_micromanager(path, frames[position], summary={"Positions": 2}, position=position)
    assert_holds(path, frames.swapaxes(0, 1), "t?yx")
    write_micromanager(tmp_path / "run_MMStack_Pos1 again.ome.tif", frames[0], summary={"Positions": 2}, position=1)
    assert "another file beside it" in assert_holds(path, frames[1]).notes[0]


def test_the_planes_of_an_uncompressed_level_are_not_taken_from_the_full_size(tmp_path):
    image = noise((5, 16, 20))
    with tifffile.TiffWriter(tmp_path / "in.tif") as writer:
        writer.write(image, subifds=1)
        writer.write(image[:, ::2, ::2], subfiletype=1)
    assert assert_holds(tmp_path / "in.tif", image[:, ::2, ::2], level=1).reading == 2
    assert assert_holds(tmp_path / "in.tif", image).reading == 1


@pytest.mark.parametrize("writer", ["tifffile", "imagej"])
def test_a_cut_stack_with_one_directory_is_refused_unless_asked_for(write_tiff, writer):
    path = write_tiff(noise((5, 8, 9)), truncate=True, **WRITERS[writer])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"3 of its 5 planes.*--series 0"):
        open_source(path)
    assert_holds(path, noise((5, 8, 9))[0], series=0)


@pytest.mark.parametrize(
    ("numbers", "options"),
    [
        (range(1, 15), {}),
        (range(1, 9), {}),
        (range(1, 9), {"is_closed": False}),
        (range(1, 9), {"tail": bytes(3000)}),
        ([*[10**40] * 6, *range(30)], {}),
    ],
    ids=["misplaced", "even", "not closed", "too many", "too few"],
)
def test_old_scanimage_frames_are_not_extrapolated(tmp_path, numbers, options):
    frames = noise((len(numbers), 8, 9))
    path = write_old_scanimage(tmp_path / "in.tif", frames, numbers, **options)
    assert_same_bits(gdal_pages(path, len(frames)), frames)
    assert_holds(path, frames)


def test_old_scanimage_goes_on_past_where_its_offsets_overflow(tmp_path):
    frame, count = np.zeros((4096, 4096), "u2"), 66
    head = frame_bytes(8, frame, tags := [(270, "state.acq.frame=1\r")])[: -frame.nbytes]
    with (path := tmp_path / "in.tif").open("wb") as file:
        file.write(b"II*\0\x08\0\0\0")
        for number in range(count):
            # The file is sparse, and from the third on its directories point to the wrong place.
            file.seek(at := 8 + number * (len(head) + frame.nbytes))
            file.write((frame_bytes(at, frame, tags)[: len(head)] if number == 1 else head) + bytes([number]))
        file.truncate(at + len(head) + frame.nbytes)
    source = open_source(path)
    assert source.shape == (count, 4096, 4096)
    assert source.read(Region((0, 0, 0), (count, 1, 1))).ravel().tolist() == list(range(count))


@pytest.mark.parametrize(
    ("count", "per_slice", "shape", "axes"),
    [(12, 3, (2, 3, 2), "ztcyx"), (12, "Inf", (6, 2), "tcyx"), (4, 3, (2, 2), "tcyx"), (9, 3, (9,), "tyx")],
)
def test_scanimage_axes(tmp_path, count, per_slice, shape, axes):
    frames = noise((count, 8, 9))
    assert_holds(write_scanimage(tmp_path / "in.tif", frames, 2, per_slice), frames.reshape(*shape, 8, 9), axes)


@pytest.mark.parametrize("slices", [1, 4])
def test_imagej_counts_three_images_for_a_page_of_48_bit_rgb(write_tiff, slices):
    image = noise((slices, 8, 9, 3)).squeeze()
    description = f"ImageJ=1.53\nimages={3 * slices}\nchannels=3\nslices={slices}\nmode=composite\n"
    path = write_tiff(image, photometric="rgb", description=description, metadata=None)
    assert not assert_holds(path, image, "zyxs"[-image.ndim :]).notes


@pytest.mark.parametrize(("encoding", "power"), [(2, 2), (128, 1)])
def test_a_gel_is_read_as_linear_values(write_tiff, encoding, power):
    stored = noise((8, 9))
    path = write_tiff(stored, "in.gel", metadata=None, extratags=[(33445, "I", 1, encoding), (33446, "2I", 1, (1, 40))])
    with tifffile.TiffFile(path) as file:
        linear = file.series[0].asarray()
    np.testing.assert_allclose(linear, stored.astype(float) ** power / 40, 1e-6)
    assert_holds(path, linear)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_carried_and_as_in_gdal_not_applied(write_tiff, orientation):
    path = write_tiff(noise((8, 9)), metadata=None, extratags=[(274, "H", 1, orientation)])
    source = assert_read_like_gdal(path)
    assert_same_bits(as_bands(source, whole(source))[0], tifffile.imread(path))
    assert source.metadata.attributes.get("tiff_orientation", 1) == orientation


def test_imagejs_calibration_curve_is_carried_and_not_applied(write_tiff):
    description = "ImageJ=1.53\ncf=4\nc0=2.0\nc1=0.5\nvunit=OD\n"
    source = assert_holds(write_tiff(noise((8, 9)), description=description, metadata=None), noise((8, 9)))
    assert source.metadata.attributes["imagej_calibration"] == {"function": 4, "coefficients": [2, 0.5], "unit": "OD"}

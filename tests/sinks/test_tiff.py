"""Plain TIFFs, and what is particular to an output that is one file."""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests.formats.readers import gdal_open
from tests.helpers import TYPES, median, noise
from tilepipe import InputError, RequestError, RunError
from tilepipe.formats.inputs import open_source
from tilepipe.formats.sinks.tiff import join

IMAGE = noise((100, 300))
EXPECTED = ndimage.median_filter(IMAGE, 3)


@given(
    dtype=st.sampled_from(TYPES),
    axes=st.sampled_from(["yx", "xy", "zyx", "yxc", "tcyx", "zyxc", "yzx"]),
    lengths=st.fixed_dictionaries({axis: st.integers(1, 70 if axis in "yx" else 4) for axis in "tczyx"}),
    codec=st.sampled_from(["zstd", "deflate:6", "lzw", "none"]),
    chunk=st.sampled_from([None, 16, (48, 32)]),
)
def test_tifffile_reads_any_array(tmp_path_factory, placement, dtype, axes, lengths, codec, chunk):
    folder, image = tmp_path_factory.mktemp("tiff"), noise([lengths[axis] for axis in axes], dtype)
    zarr.create_array(folder / "in.zarr", data=image, dimension_names=list(axes))
    tilepipe.process(
        folder / "in.zarr", out := folder / "out.tif", median(1), codec=codec, chunk=chunk, tile=32, **placement
    )
    with tifffile.TiffFile(out) as file:
        (series,) = file.series
        assert series.keyframe.is_tiled and not file.is_bigtiff
        order = [axes.index(letter) for letter in series.axes.lower().replace("s", "c")]
        np.testing.assert_array_equal(
            series.asarray(), image.transpose(order).view(dtype.replace("bool", "u1")), strict=True
        )
    assert tilepipe.verify(out, samples=0)["status"] == "intact"


def test_how_to_show_it_is_carried(write_tiff, filter_to):
    tags = {"photometric": "miniswhite", "resolution": (12345.5, 20000), "resolutionunit": "centimeter"}
    out = filter_to(write_tiff(IMAGE, extratags=[(274, "H", 1, 6)], **tags))
    with tifffile.TiffFile(out) as file:
        page = file.pages.first
        assert (page.photometric, page.tags.valueof("Orientation"), page.resolutionunit) == (0, 6, 3)
        assert page.resolution == pytest.approx((12345.5, 20000))
    assert open_source(out).metadata.spacings[0].step == pytest.approx(0.5)


@pytest.mark.parametrize("layout", ["geo", "ome", "array"])
def test_a_bigtiff_is_written_where_one_is_needed(layout, write_tiff, filter_to, monkeypatch):
    monkeypatch.setattr(join, "MOST_CLASSIC_BYTES", 10_000)
    out = filter_to(write_tiff(IMAGE), layout=layout, pyramid=layout != "array")
    with tifffile.TiffFile(out) as file, gdal_open(out) as image:
        assert file.is_bigtiff and len(file.series[0].levels) == 1 + (layout != "array")
        np.testing.assert_array_equal(image.read(1), EXPECTED)
    assert tilepipe.verify(out, samples=0)["status"] == "intact"


def test_another_programs_tiff_is_replaced_only_under_overwrite(write_tiff, filter_to):
    source, out = write_tiff(IMAGE), write_tiff(IMAGE[:9], "out.tif")
    with pytest.raises(RequestError, match="a TIFF that tilepipe did not write; add --overwrite"):
        filter_to(source, overwrite=False, update=True)
    np.testing.assert_array_equal(tifffile.imread(filter_to(source)), EXPECTED)
    out.write_bytes(b"")
    np.testing.assert_array_equal(tifffile.imread(filter_to(source, overwrite=False)), EXPECTED)


def test_too_little_room_for_the_join_loses_no_tile(write_tiff, tmp_path, monkeypatch):
    source, out = write_tiff(IMAGE), tmp_path / "out.tif"
    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"joining the tiles takes .* 9 kB free; make room"),
    ):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=9000))
        tilepipe.process(source, out, median(3), backend="cpu")
    assert not out.exists()
    assert tilepipe.process(source, out, median(3), backend="cpu")["tiles_computed"] == 0
    np.testing.assert_array_equal(tifffile.imread(out), EXPECTED)


@pytest.mark.parametrize("layout", ["geo", "ome"])
@pytest.mark.parametrize("damage", ["cut short", "a tag"])
def test_a_repair_gives_the_same_file_again(layout, damage, write_tiff, filter_to):
    out = filter_to(write_tiff(IMAGE), layout=layout, pyramid=True)
    whole = out.read_bytes()
    out.write_bytes(whole[:-3000] if damage == "cut short" else whole.replace(b"tilepipe 0", b"tilepipe 9", 1))
    assert tilepipe.verify(out)["status"] == "damaged"
    assert tilepipe.verify(out, repair=True)["status"] == "repaired"
    np.testing.assert_array_equal(tifffile.imread(out), EXPECTED)
    assert sorted(each.name for each in out.parent.iterdir()) == ["in.tif", "out.tif"]


def test_another_programs_tiff_cannot_be_verified(write_tiff):
    with pytest.raises(InputError, match="no output of tilepipe"):
        tilepipe.verify(write_tiff(IMAGE))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("out.tif", {"chunk": 100}, "multiples of 16"),
        ("out.tif", {"codec": "lz4"}, "a TIFF cannot have the codec blosc-lz4; use one of: zstd, deflate"),
        ("out.tif", {"zarr_format": 2}, "the output is a TIFF"),
        ("out.zarr", {"codec": "lzw"}, "a Zarr store cannot have the codec lzw"),
        ("in.tif", {}, "the input itself"),
    ],
)
def test_options_of_the_other_kind_are_refused(name, options, words, write_tiff, filter_to):
    with pytest.raises(RequestError, match=words):
        filter_to(write_tiff(IMAGE), name, **options)


@pytest.mark.parametrize("layout", ["geo", "ome"])
def test_the_join_is_the_same_in_any_number_of_stretches(small_tiff, tmp_path, monkeypatch, layout):
    def joined(folder):
        path = Path(folder) / "out.tif"
        tilepipe.process(small_tiff, path, median(3), layout=layout, chunk=16, tile=32, pyramid=True, backend="cpu")
        with tifffile.TiffFile(path) as file:
            start = min(min(level.keyframe.dataoffsets) for level in file.series[0].levels)
        return path.read_bytes()[start:]

    whole = joined(tmp_path / "one")
    monkeypatch.setattr("tilepipe.formats.sinks.tiff.join._STRETCH_BYTES", 700)
    monkeypatch.setattr("tilepipe.formats.sinks.tiff.join._STRETCHES_AT_ONCE", 9)
    assert joined(tmp_path / "many") == whole
    if Path("/dev/shm").is_dir():  # where the file is mapped
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            assert joined(folder) == whole

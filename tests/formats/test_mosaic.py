"""Tiles as one image, against GDAL's merge of them."""

import os
import pickle
import shutil

import numpy as np
import psutil
import pytest
import rasterio
import rasterio.merge
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests import oracle
from tests.formats.gdal_files import LOSSLESS, convert, read_whole, write_tile
from tests.formats.gdal_oracle import as_bands, read_in_pieces
from tests.formats.readers import gdal_open, main_array
from tests.helpers import median, noise, read_zarr, run_cli
from tilepipe.errors import InputError, RequestError
from tilepipe.formats import members
from tilepipe.formats.identity import InputIdentity
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.regions import Region

PIXELS = noise((40, 60))


@pytest.fixture
def tiles(tmp_path):
    for row in 0, 20:
        for column in 0, 20, 40:
            write_tile(
                tmp_path / f"tiles/{row}_{column}.tif", PIXELS[row : row + 20, column : column + 20], row, column
            )
    return tmp_path / "tiles"


def merged(paths, **options):
    """A masked array, and its transform."""
    return rasterio.merge.merge(paths, method="last", masked=True, **options)


@st.composite
def mosaics(draw):
    """For each tile: its box, and how it is stored."""
    box = st.tuples(st.integers(-12, 12), st.integers(-12, 12), st.integers(1, 20), st.integers(1, 20))
    storage = st.sampled_from(
        [{}, {"interleave": "band"}, {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate"}]
    )
    missing = st.sampled_from([None, 1, 2, "mask"])
    missing = draw(st.one_of(st.just(missing), missing.map(st.just)))
    listed = draw(st.lists(st.tuples(box, storage, missing), min_size=1, max_size=11))
    return draw(st.sampled_from(["u1", "f4"])), draw(st.integers(1, 2)), listed


@pytest.mark.slow
@given(mosaics(), st.sampled_from(["reflect", "wrap"]))
def test_a_filter_of_tiles_equals_that_of_their_merge(placement, tmp_path_factory, mosaic, mode):
    folder, (dtype, bands, listed), paths = tmp_path_factory.mktemp("mosaic"), mosaic, []
    for seed, ((row, column, *shape), storage, missing) in enumerate(listed):
        pixels = (noise((bands, *shape), "u1", seed) % 9).astype(dtype)
        hiding = {"mask": noise(shape, "?", seed)} if missing == "mask" else {"nodata": missing}
        paths.append(write_tile(folder / f"tiles/{seed}.tif", pixels, row, column, **storage, **hiding))
    expected, transform = merged(paths, nodata=99)
    source = open_source(folder / "tiles", mosaic=True)
    pixels, is_missing = (as_bands(source, each) for each in read_in_pieces(source, 13))
    np.testing.assert_array_equal(np.where(is_missing, 99, pixels), expected.filled(99))
    assert source.metadata.georeference.transform == transform[:6]
    tilepipe.process(folder / "tiles", folder / "out.zarr", median(3, mode=mode), mosaic=True, tile=24, **placement)
    result, is_missing = read_in_pieces(open_source(folder / "out.zarr"))
    filtered = oracle.rank_filter(expected.filled(99), (1, 3, 3), mode=mode, nodata=99)
    np.testing.assert_array_equal(np.where(is_missing, 99, result).reshape(filtered.shape), filtered)


@pytest.mark.parametrize(
    ("name", "driver", "options"),
    [("jp2", "JP2OpenJPEG", LOSSLESS), ("asc", "AAIGrid", {}), ("png", "PNG", {}), ("nc", "netCDF", {})],
)
def test_tiles_in_other_formats(tmp_path, name, driver, options):
    pixels = noise((1, 20, 45), "u1")
    for column in 0, 15, 30:
        place = {"transform": rasterio.Affine(2, 0, 5e5 + 2 * column, 0, -2, 4e6)}
        convert(tmp_path / f"{column}.{name}", driver, pixels[..., column : column + 15], options, **place)
    source = pickle.loads(pickle.dumps(open_source(tmp_path, mosaic=True)))
    np.testing.assert_array_equal(read_whole(source), pixels[0])
    assert not [each for each in psutil.Process().open_files() if each.path.startswith(str(tmp_path))]


def test_a_turned_grid_and_points_for_pixels(tmp_path):
    grid = rasterio.Affine(2, 0.5, 5e5, 0.25, -2, 4e6)
    for column in 40, 0, 20:
        shifted = rasterio.Affine(2, 0.5, 5e5 + 2 * column, 0.25, -2, 4e6 + column / 4)
        write_tile(tmp_path / f"turned/{-column % 60}.tif", PIXELS[:, column : column + 20], 0, 0, transform=shifted)
        with gdal_open(write_tile(tmp_path / f"points/{column}.tif", PIXELS[:, :20], 0, column), "r+") as image:
            image.update_tags(AREA_OR_POINT="Point")
    source = open_source(tmp_path / "turned", mosaic=True)
    np.testing.assert_array_equal(read_whole(source), PIXELS)
    assert source.metadata.georeference.transform == grid[:6]
    source, (expected, transform) = open_source(tmp_path / "points", mosaic=True), merged(list(tmp_path.glob("p*/*")))
    assert (source.shape, source.metadata.georeference.transform) == (expected.shape[1:], transform[:6])


def test_a_nodata_option_decides_overlaps_and_leaves_gaps_missing(tmp_path, filtered):
    write_tile(tmp_path / "tiles/2.tif", np.uint8([[5, 5, 5]]), 0, 0, nodata=9)
    write_tile(tmp_path / "tiles/10.tif", np.uint8([[0, 9, 7]]), 0, 1, nodata=9)
    write_tile(tmp_path / "tiles/11.tif", np.uint8([[3]]), 0, 5, nodata=9)
    for nodata, expected in ("auto", [5, 0, 5, 7, 9, 3]), (0, [5, 5, 9, 7, 0, 3]), ("none", [5, 0, 9, 7, 9, 3]):
        assert filtered(tmp_path / "tiles", median(1), mosaic=True, nodata=nodata).tolist() == [expected]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"crs": "EPSG:32634"}, "CRS EPSG:32634, but .*0_0.tif has EPSG:32633"),
        ({"crs": None}, "CRS none, but"),
        ({"transform": rasterio.Affine(2.1, 0, 5e5, 0, -2, 4e6)}, "size 2.1 x -2.0, but .*0_0.tif has 2.0 x -2.0"),
        ({"transform": rasterio.Affine(2, 0, 5e5, 0, 2, 4e6)}, "size 2.0 x 2.0"),
        ({"transform": rasterio.Affine(2, 0, 5e5 + 0.5, 0, -2, 4e6)}, r"500000.5.*0.25 pixels off .*0_0.tif.*500000.0"),
        ({"transform": None}, "no transform"),
        ({"pixels": PIXELS.astype("i2")}, "type int16, but .*0_0.tif has uint16"),
        ({"pixels": np.stack([PIXELS] * 2)}, "band count 2, but .*0_0.tif has 1"),
        ({"described": {"scales": [0.1]}}, r"x 0.1 \+ 0.0, but .*0_0.tif has x 1.0"),
    ],
)
def test_a_tile_that_does_not_fit_is_named(tiles, change, cause):
    write_tile(tiles / "odd.tif", row=0, column=0, **{"pixels": PIXELS[:20, :20]} | change)
    with pytest.raises(InputError, match=f"odd.tif .*{cause}"):
        open_source(tiles, mosaic=True)


def test_the_bands_of_tiles_have_one_order_and_keep_their_units(tmp_path):
    colors = [rasterio.enums.ColorInterp[each] for each in ("red", "green", "blue")]

    def write(number, **changed):
        described = {"units": ("K", "m", "s"), "colorinterp": colors} | changed
        path = write_tile(tmp_path / f"{number}.tif", noise((3, 4, 4)), 0, 4 * number, described=described)
        with gdal_open(path, "r+") as image:
            image.update_tags(1, tile=number)

    write(0)
    write(1)
    assert open_source(tmp_path, mosaic=True).metadata.attributes["band_metadata"] == [
        {"units": each} for each in "Kms"
    ]
    for cause, change in {
        "unit K, ft": {"units": ("K", "ft", "s")},
        "bands blue": {"colorinterp": colors[::-1]},
    }.items():
        write(2, **change)
        with pytest.raises(InputError, match=f"2.tif has the {cause}"):
            open_source(tmp_path, mosaic=True)


def test_a_tile_that_looks_like_its_neighbours_is_still_checked(tiles):
    (sidecar := tiles / "20_40.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:32634</SRS></PAMDataset>")
    with pytest.raises(InputError, match=r"20_40.tif has the CRS"):
        open_source(tiles, mosaic=True)
    sidecar.unlink()
    os.truncate(tiles / "20_40.tif", 900)
    with pytest.raises(InputError, match=r"20_40.tif"):
        open_source(tiles, mosaic=True)


def test_which_files_are_tiles(tiles, tmp_path):
    convert(tiles / "quick look.png", "PNG", noise((1, 4, 4)))
    write_tile(tiles / ".hidden.tif", PIXELS, 99, 99)
    (tiles / "0_40.tif").rename(tiles / "0_40.TIF")
    write_tile(tiles / "east/deep/0_60.tif", PIXELS, 0, 60)
    for entry, width in ("", 60), ("*", 60), ("*_[02]*.tif", 40), ("**/*.tif", 120), ("e*/*/*.tif", 60):
        assert open_source(tiles / entry, mosaic=True).shape == (40, width)
    with pytest.raises(InputError, match="--mosaic takes the tiles"):
        open_source(tiles)
    convert(tiles / "other.img", "HFA", PIXELS[None])
    for entry, cause in ("", "pick one kind"), ("0_0.tif", "is one file"), ("*.jp2", "no tiles"), ("x", "not exist"):
        with pytest.raises((InputError, RequestError), match=cause):
            open_source(tiles / entry, mosaic=True)


def test_many_tiles_cost_only_where_they_are_read(tmp_path, monkeypatch):
    with tifffile.TiffFile(write_tile(tmp_path / "0.tif", PIXELS[:8, :8], 0, 0)) as file:
        at, content = file.pages[0].tags[33922].valueoffset + 24, (tmp_path / "0.tif").read_bytes()
    for number in range(900):
        place = np.float64([5e5 + 16 * (number % 30), 4e6 - 16 * (number // 30)]).tobytes()
        (tmp_path / f"{number}.tif").write_bytes(content[:at] + place + content[at + 16 :])
    calls, open_file, opened = [], members.open_file, members.Members.opened
    monkeypatch.setattr(members, "open_file", lambda path, *more: calls.append(path.name) or open_file(path, *more))
    monkeypatch.setattr(members.Members, "opened", lambda self, number: calls.append(number) or opened(self, number))
    source = open_source(tmp_path, mosaic=True)
    assert (source.shape, source.has_mask) == ((240, 240), False)
    assert len(pickle.dumps(source)) < 8000
    np.testing.assert_array_equal(source.read(Region((84, 160), (92, 168))), np.roll(PIXELS[:8, :8], 4, 0))
    assert calls == ["0.tif", 320, 350]


def test_the_identity_covers_every_tile(tiles, tmp_path):
    record = (identity := InputIdentity(open_source(tiles, mosaic=True))).to_json()
    assert InputIdentity(open_source(shutil.copytree(tiles, tmp_path / "copy"), mosaic=True)).is_same(record)
    (tmp_path / "copy/20_0.tif.aux.xml").write_text(
        '<PAMDataset><Metadata><MDI key="a">b</MDI></Metadata></PAMDataset>'
    )
    assert not InputIdentity(open_source(tmp_path / "copy", mosaic=True)).is_same(record)
    write_tile(tiles / "new.tif", PIXELS, 0, 60)
    assert identity.has_changed()


def test_reruns_updates_and_checks(tiles, tmp_path, placement):
    def run(**options):
        return tilepipe.process(tiles / "*.tif", out, median(3), mosaic=True, tile=16, **placement, **options)["status"]

    out = tiles / "out.zarr"
    assert (run(), run()) == ("finished", "up to date")
    np.testing.assert_array_equal(main_array(out), ndimage.median_filter(PIXELS, 3))
    np.testing.assert_array_equal(tilepipe.open(tiles, mosaic=True).compute(scheduler="threads"), PIXELS)
    write_tile(tiles / "new.tif", PIXELS, 0, 60)
    with pytest.raises(RequestError, match="has changed since"):
        run()
    assert run(update=True) == "finished"
    np.testing.assert_array_equal(main_array(out), ndimage.median_filter(np.tile(PIXELS, 2), 3))
    assert tilepipe.verify(out, samples=5)["status"] == "verified"


def test_an_output_cannot_become_a_tile(tiles):
    with pytest.raises(RequestError, match="lies inside the input"):
        tilepipe.process(tiles, tiles / "out.zarr", median(3), mosaic=True)
    for pattern, name in ("*.tif", "out.TIF"), ("*", "out.tiff"), ("**/*.tif", "new/out.tif"):
        with pytest.raises(RequestError, match="the next run would take it for input"):
            tilepipe.process(tiles / pattern, tiles / name, median(3), mosaic=True)


@pytest.mark.slow
def test_from_the_command_line(tiles, tmp_path):
    out = tmp_path / "out.zarr"
    options = "--size", 3, "--mosaic", "--layout", "array", "--backend", "cpu", "--workers", 1, "--tile", 16
    assert run_cli("median", tiles, out, *options).returncode == 0
    np.testing.assert_array_equal(read_zarr(out), ndimage.median_filter(PIXELS, 3))
    assert "mosaic of 6 tiles" in run_cli("info", tiles, "--mosaic").stdout
    assert "before (left) and after" in run_cli("preview", out, tmp_path / "out.png").stderr


def test_in_a_pipeline_each_entry_is_one_image(tiles, tmp_path, placement):
    shutil.copytree(tiles, tmp_path / "more/north.old")
    (pipeline := tmp_path / "p.yaml").write_text(
        "version: 1\nmosaic: true\nsettle: 0.01\ninputs: [tiles, more/north.old/0_*.tif, none/*.tif]\n"
        "output: out/{stem}.zarr\nsteps: [{filter: median, size: 3}]"
    )
    with (tmp_path / "more/north.old/0_0.tif").open("ab"):
        assert tilepipe.run_pipeline(pipeline, **placement)["counts"] == {"finished": 1, "deferred": 1}
    assert tilepipe.run_pipeline(pipeline, **placement)["counts"] == {"up to date": 1, "finished": 1}
    for name, pixels in ("tiles", PIXELS), ("north.old", PIXELS[:20]):
        np.testing.assert_array_equal(main_array(tmp_path / f"out/{name}.zarr"), ndimage.median_filter(pixels, 3))

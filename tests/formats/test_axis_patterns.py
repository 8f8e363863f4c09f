"""Files that are stacked along the axes that a pattern names."""

import itertools
import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import tilepipe
from tests.formats.gdal_files import read_whole, write_netcdf
from tests.formats.gdal_oracle import read_in_pieces
from tests.formats.readers import assert_valid_ome, gdal_open, main_array, write_geotiff
from tests.helpers import median, noise, write_settled
from tilepipe.errors import InputError, RequestError
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.regions import Region
from tilepipe.pipeline.outputs import Template
from tilepipe.pipeline.patterns import find_inputs


def write_planes(folder, name, *values, seed=0, **options):
    """`name` has a pair of braces for each list of `values`."""
    pixels = noise((*map(len, values), 20, 24), seed=seed)
    for place in np.ndindex(pixels.shape[:-2]):
        write_settled(
            folder / name.format(*(each[at] for each, at in zip(values, place, strict=True))), pixels[place], **options
        )
    return pixels


@pytest.mark.slow
def test_a_job_along_z_with_named_channels(tmp_path, placement):
    described = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um", "spacing": 3}}
    pixels = write_planes(tmp_path, "A01_z{}_w{}.tif", range(8, 12), ["DAPI", "GFP"], **described)
    write_planes(tmp_path, "A02_z{}_w{}.tif", [1], ["DAPI"])
    arguments = tmp_path / "A01_z{z}_w{c}.tif", (out := tmp_path / "out.ome.zarr"), median([3, 3, 3])
    assert [tilepipe.process(*arguments, tile=16, **placement)["status"] for _ in "12"] == ["finished", "up to date"]
    levels, channels = assert_valid_ome(out)
    assert (levels[0].scale["z"], levels[0].scale["x"], [each["label"] for each in channels]) == (
        3,
        0.5,
        ["DAPI", "GFP"],
    )
    np.testing.assert_array_equal(main_array(out), ndimage.median_filter(pixels.swapaxes(0, 1), (1, 3, 3, 3)))
    assert tilepipe.verify(out, samples=5)["status"] == "verified"
    write_planes(tmp_path, "A01_z{}_w{}.tif", [12], ["DAPI", "GFP"], **described)
    with pytest.raises(RequestError, match="has changed since"):
        tilepipe.process(*arguments)


@pytest.mark.parametrize(
    ("name", "pattern", "values"),
    [
        ("z{}.tif", "z{z}.tif", [[-2, -1, 0, 1]]),
        ("z_{}.tif", "*{z}.tif", [[-7, -6, -5]]),
        ("slice-{:03}.tif", "*{z}.tif", [[5, 6, 7]]),
        ("frame-{}.tif", "frame{t}.tif", [[1, 2, 3]]),
        ("sst_{}.tif", "*{t}.tif", [["2020-01-02", "2020-01-03", "2020-02-01"]]),
        ("sst_{}_v2.tif", "sst_{t}_*.tif", [["2020_12_31T23-00", "2021_01_01T01-00", "2021_01_01T02-00"]]),
        ("at {} um.TIF", "at {z} um.tif", [["0.5", "1.25", "10"]]),
        ("t{0}/img_t{0}_{1}.tif", "t{t}/img_t{t}_{z}.tif", [[9, 10], ["a", "b"]]),
        ("scan_{}_{}.tif", "scan_{time}_{band}.tif", [["2020-12-30", "2021-01-02", "2021-02-01"], [405, 488, 1040]]),
        ("img{0}_{1}_{0}x{1}.tif", "*{z}_{c}_*.tif", [[9, 10, 11], [1, 2, 4]]),
    ],
)
def test_the_order_is_natural(tmp_path, name, pattern, values):
    pixels = write_planes(tmp_path, name, *values)
    source = open_source(tmp_path / pattern)
    np.testing.assert_array_equal(read_in_pieces(pickle.loads(pickle.dumps(source)), 16)[0], pixels)
    assert source.metadata.channels == ()


@pytest.mark.parametrize(
    ("gone", "cause"),
    [("z02_wb", r"z02_wb.tif is missing$"), ("z04_wa", "z04_wa.tif"), ("z03_w?", "z03_wa.tif is missing, and so")],
)
def test_a_missing_plane_is_named(tmp_path, gone, cause):
    write_planes(tmp_path, "z{:02}_w{}.tif", range(5), "ab")
    for path in tmp_path.glob(f"{gone}.tif"):
        path.unlink()
    with pytest.raises(InputError, match=cause):
        open_source(tmp_path / "z{z}_w{c}.tif")


def test_what_is_no_stack_is_refused(tmp_path):
    write_planes(tmp_path, "{}_z{}.tif", "ab", [1, 2])
    write_planes(tmp_path, "max_z{}.tif", [1, 2, "max"])
    write_planes(tmp_path, "twice_z{}.tif", [1, "01"])
    write_planes(tmp_path, "odd{}.tif", [1])
    tifffile.imwrite(tmp_path / "odd2.tif", noise((5, 5)))
    tifffile.imwrite(tmp_path / "deep1.tif", noise((5, 5, 5)), imagej=True, metadata={"axes": "ZYX"})
    for pattern, cause in {
        "[ab]_z{z}.tif": "a_z1.tif and b_z1.tif are the same plane",
        "max_z{z}.tif": "no sure order: it is 1, 2, max",
        "twice_z{z}.tif": "no sure order",
        "odd{z}.tif": "odd2.tif has the shape 5 x 5, but .*odd1.tif has 20 x 24",
        "deep{z}.tif": "an axis z of its own",
        "{well}_z{z}.tif": r"has \{well\}, \{z\}; use",
        "{well}.tif": "in braces, a pattern takes",
        "none{z}.tif": "matches no file",
    }.items():
        with pytest.raises((InputError, RequestError), match=cause):
            open_source(tmp_path / pattern)
    with pytest.raises(RequestError, match="would take it for input"):
        tilepipe.process(tmp_path / "a_z{z}.tif", tmp_path / "a_z3.tif", median(3))


def test_a_file_of_that_very_name_is_just_that_file(tmp_path):
    write_planes(tmp_path / "{t}", "z{}.tif", [1, 2, "{z}"])
    write_planes(tmp_path / "{t}", "c{}.tif", [1, 2])
    assert open_source(tmp_path / "{t}/z{z}.tif").shape == (20, 24)
    assert open_source(tmp_path / "{t}/c{c}.tif").shape == (2, 20, 24)
    assert [each.path.name for each in find_inputs("{t}/z{z}.tif", tmp_path)] == ["z{z}.tif"]


def test_each_band_keeps_its_mask_and_scale(tmp_path):
    pixels, masks = noise((2, 20, 24)), noise((2, 20, 24), "?")
    for band, scale in enumerate([0.5, 2]):
        write_geotiff(tmp_path / f"B{band}A.tif", pixels[band][None], mask=masks[band], described={"scales": [scale]})
    source = open_source(tmp_path / "B{c}.tif")
    np.testing.assert_array_equal(read_in_pieces(source, 16), (pixels, ~masks))
    assert (source.metadata.scalings, source.metadata.georeference.code) == (((0.5, 0), (2, 0)), "EPSG:32633")


def test_each_band_keeps_its_unit_and_what_its_files_share(tmp_path, placement):
    for day, (band, unit) in itertools.product("12", {"a": "K", "b": "m"}.items()):
        path = write_geotiff(tmp_path / f"{day}{band}.tif", noise((1, 8, 9)), described={"units": [unit]})
        with gdal_open(path, "r+") as image:
            image.update_tags(day=day, sensor="s")
            image.update_tags(1, day=day, filter=band)
    attributes = open_source(pattern := tmp_path / "{t}{c}.tif").metadata.attributes
    assert (attributes["sensor"], "day" in attributes) == ("s", False)
    assert attributes["band_metadata"] == [{"units": "K", "filter": "a"}, {"units": "m", "filter": "b"}]
    tilepipe.process(pattern, out := tmp_path / "out/out.tif", median(1), **placement)
    with gdal_open(out) as image:
        assert image.units == ("K", "m", "K", "m")
    with pytest.raises(InputError, match=r"1b.tif has the unit m, but .*1a.tif has K"):
        open_source(tmp_path / "1{z}.tif")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"lon": [0, 1, 2], "lat": [0, 1, 5]}, "axes x, y, but"),
        ({"lat": [5, 1, 0], "lon": [0, 1, 2]}, "coordinate lat"),
    ],
)
def test_arrays_on_other_axes_are_no_stack(tmp_path, other, cause):
    for number, coordinates in enumerate([{"lat": [0, 1, 5], "lon": [0, 1, 2]}, other]):
        write_netcdf(tmp_path / f"{number}.nc", {"a": noise((3, 3), "i2")}, coordinates)
    with pytest.raises(InputError, match=cause):
        open_source(tmp_path / "{t}.nc")


def test_pictures_are_stacked_too(tmp_path):
    for number, frame in enumerate(frames := noise((3, 8, 9, 3), "u1")):
        Image.fromarray(frame).save(tmp_path / f"frame{number}.png")
    source = open_source(tmp_path / "frame{t}.png")
    np.testing.assert_array_equal(read_whole(source), frames)
    assert (source.axis_names, source.metadata.colors) == (("t", "y", "x", "s"), "rgb")


def test_stored_chunks_come_in_row_major_order(tmp_path):
    write_planes(tmp_path, "{}_{}.tif", range(3), range(3), compression="zlib", tile=(16, 16))
    chunks = open_source(tmp_path / "{t}_{z}.tif").stored_chunks(Region((1, 0, 0, 0), (3, 2, 20, 16)))
    names = [f"{tmp_path}/{t}_{z}.tif" for t in (1, 2) for z in (0, 1) for _ in range(2)]
    assert [chunks.paths[file] for file in chunks.files] == names


@pytest.mark.parametrize(
    ("entry", "outputs"),
    [
        ("raw/day 1/A01_z{z}_w{c}.tif", ["./day 1/A01"]),
        ("raw/*/*_z{z}_w{c}.tif", ["day 1/day 1/A01", "day 1/day 1/A[2]", "day 2/day 2/A01"]),
        ("raw/**/A01_z{z}_w*.tif", [f"day {day}/day {day}/A01_w{w}" for day in "12" for w in "ab"]),
        ("raw/day {t}/A01_z{z}_w{c}.tif", ["day/day/A01"]),
        ("raw/*/only/z{z}.tif", ["day 2/only/only/only"]),
    ],
)
def test_a_pipeline_has_an_image_for_each_match_of_the_wildcards(tmp_path, entry, outputs):
    for name in "day 1/A01_z{}_w{}", "day 1/A[2]_z{}_w{}", "day 2/A01_z{}_w{}", "day 2/only/z{}":
        write_planes(tmp_path / "raw", f"{name}.tif", [1, 2], "ab")
    found, template = find_inputs(entry, tmp_path), Template("{folders}/{parent}/{stem}.zarr", tmp_path)
    assert [template.path_for(each) for each in found] == [tmp_path / f"{each}.zarr" for each in outputs]
    assert all(open_source(each.path).shape[0] == 2 for each in found)


def test_a_pipeline_reports_the_well_that_lacks_a_plane(tmp_path, placement):
    pixels = write_planes(tmp_path, "{}_z{}.tif", ["A01", "A02"], range(4))
    (tmp_path / "A02_z1.tif").unlink()
    (pipeline := tmp_path / "p.yaml").write_text(
        "version: 1\nsettle: 0.01\ninputs: '*_z{z}.tif'\noutput: '{stem}.zarr'\nsteps: [{filter: median, size: 3}]"
    )
    first, second = tilepipe.run_pipeline(pipeline, **placement)["files"]
    assert (first["status"], second["error"]) == ("finished", f"the plane {tmp_path}/A02_z1.tif is missing")
    np.testing.assert_array_equal(main_array(tmp_path / "A01.zarr"), ndimage.median_filter(pixels[0], (1, 3, 3)))

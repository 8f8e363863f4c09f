"""Several images, several outputs, and channels."""

import collections
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import tilepipe
from tests.formats.readers import assert_valid_ome, main_array, write_geotiff
from tests.helpers import InterruptionError, files_in, median, noise, read_zarr, stop_after, write_settled
from tests.sinks.plates import write_plate
from tilepipe import RequestError
from tilepipe.formats.tiff.source import TiffSource
from tilepipe.inspection.preview import draw_preview

STACK, FLAT = noise((3, 2, 40, 50)), noise((40, 50), seed=1) | 1
STEPS = [
    {"name": "even", "calc": "input / flat"},
    {"name": "smooth", "filter": "median", "size": 3},
    {"name": "top", "filter": "max", "along": "z"},
    {"name": "green", "calc": "channel(even - smooth, 'GFP')"},
]
EVEN = STACK.astype("f4") / FLAT
SMOOTH = ndimage.median_filter(EVEN, (1, 1, 3, 3))
EXPECTED = {"smooth": SMOOTH.swapaxes(0, 1), "top": SMOOTH.max(0), "green": (EVEN - SMOOTH)[:, 1]}


@pytest.fixture
def job(tmp_path, placement):
    described = {"axes": "ZCYX", "Channel": {"Name": ["DAPI", "GFP"]}, "PhysicalSizeZ": 2, "PhysicalSizeX": 0.5}
    write_settled(tmp_path / "in.ome.tif", STACK, metadata=described, tile=(16, 16), compression="zlib")
    write_settled(tmp_path / "flat.tif", FLAT)

    def run(names=EXPECTED, **options):
        outputs = {name: tmp_path / f"{name}.zarr" for name in names}
        options = {"with_": {"flat": tmp_path / "flat.tif"}, "tile": 16, **placement, **options}
        return tilepipe.process(tmp_path / "in.ome.tif", outputs, STEPS, **options)

    return run


def assert_all_right(folder):
    for name, expected in EXPECTED.items():
        np.testing.assert_array_equal(main_array(folder / f"{name}.zarr")[...], expected)


def test_three_outputs_read_the_input_once_and_keep_their_own_metadata(job, tmp_path, monkeypatch):
    read, own = collections.Counter(), TiffSource.read_into
    monkeypatch.setattr(
        TiffSource,
        "read_into",
        lambda self, region, out: read.update({self.path.name: region.size}) or own(self, region, out),
    )
    report = job(batch=4)
    assert (read["in.ome.tif"], report["outputs"].keys()) == (STACK.size, EXPECTED.keys())
    assert_all_right(tmp_path)
    (top, *_), channels = assert_valid_ome(tmp_path / "top.zarr")
    assert (list(top.dims), top.scale["x"], [each["label"] for each in channels]) == (list("cyx"), 0.5, ["DAPI", "GFP"])
    (green, *_), channels = assert_valid_ome(tmp_path / "green.zarr")
    assert (list(green.dims), green.scale["z"], [each["label"] for each in channels]) == (list("zyx"), 2, ["GFP"])
    for name in EXPECTED:
        assert tilepipe.verify(tmp_path / f"{name}.zarr", samples=5, backend="cpu")["status"] == "verified"
        assert "before (left)" in draw_preview(tmp_path / f"{name}.zarr", tmp_path / "shown.png")
    assert job()["status"] == "up to date"


def test_outputs_are_finished_together_or_resumed_together(job, tmp_path):
    with pytest.raises(InterruptionError):
        job(progress=stop_after(0.4))
    assert {tilepipe.verify(tmp_path / f"{name}.zarr")["status"] for name in EXPECTED} == {"unfinished"}
    shutil.rmtree(tmp_path / "top.zarr")
    with pytest.raises(InterruptionError):
        job(progress=stop_after(0.6), tile=32)
    report = job(tile=None)
    assert (report["tiles"], report["tiles_kept"] > 0) == (12, True)
    assert_all_right(tmp_path)


def test_outputs_that_were_begun_on_other_tiles_go_on_apart(job, tmp_path):
    for name, tile in ("smooth", 16), ("top", 20), ("green", 32):
        with pytest.raises(InterruptionError):
            job([name], progress=stop_after(0.9 if name == "top" else 0.3), tile=tile)
    assert job()["tiles_kept"] >= 2
    assert_all_right(tmp_path)


def test_every_image_is_part_of_the_job(job, tmp_path):
    job()
    write_settled(tmp_path / "flat.tif", FLAT[::-1])
    before = files_in(tmp_path / "top.zarr")
    with pytest.raises(RequestError, match=r"another flat.*--update"):
        job()
    assert "another flat" in tilepipe.verify(tmp_path / "top.zarr")["unchecked"]
    assert files_in(tmp_path / "top.zarr") == before
    assert job(update=True)["status"] == "finished"
    assert not np.array_equal(main_array(tmp_path / "top.zarr")[...], EXPECTED["top"])


def test_verify_is_told_where_an_image_has_moved(job, tmp_path):
    job(["top"])
    moved = (tmp_path / "flat.tif").rename(tmp_path / "moved.tif")
    assert "--with NAME=PATH" in tilepipe.verify(tmp_path / "top.zarr")["unchecked"]
    assert tilepipe.verify(tmp_path / "top.zarr", with_={"flat": moved}, samples=4)["status"] == "verified"


@pytest.mark.slow
def test_on_a_cluster_into_tiffs_and_zarr(job, tmp_path, placement):
    outputs = {"smooth": tmp_path / "smooth.ome.tif", "top": tmp_path / "top.ome.tif", "green": tmp_path / "green.zarr"}
    steps = [*STEPS, {"name": "level", "calc": "mean(top, along=('y', 'x'))"}]
    outputs["level"] = tmp_path / "level.ome.tif"
    tilepipe.process(
        tmp_path / "in.ome.tif",
        outputs,
        steps,
        with_={"flat": tmp_path / "flat.tif"},
        workers=1,
        chunk=16,
        tile=32,
        **placement,
    )
    for name in "smooth", "top":
        np.testing.assert_array_equal(tifffile.imread(outputs[name]), EXPECTED[name])
    np.testing.assert_allclose(tifffile.imread(outputs["level"]).ravel(), EXPECTED["top"].mean((1, 2)), 1e-6)


def test_an_output_is_never_one_of_the_images(job, tmp_path):
    images = {"with_": {"flat": tmp_path / "flat.tif"}, "overwrite": True}
    with pytest.raises(RequestError, match="input itself"):
        tilepipe.process(tmp_path / "in.ome.tif", tmp_path / "flat.tif", STEPS, **images)
    with pytest.raises(RequestError, match="input itself"):
        tilepipe.process(tmp_path / "in.ome.tif", tmp_path / "flat.tif", {"calc": "input * 2"}, **images)
    with pytest.raises(RequestError, match="each other's way"):
        tilepipe.process(tmp_path / "in.ome.tif", dict.fromkeys(["top", "even"], tmp_path / "a.zarr"), STEPS, **images)
    with pytest.raises(RequestError, match="did you mean 'top'"):
        job(["tpo"])


def test_images_are_matched_by_the_names_of_their_axes(calculated, store):
    gains, series = np.array([2, 3], "u1").reshape(1, 1, 2), noise((4, 40, 50), "u1")
    others = {"gain": store(gains, ["y", "x", "band"], "gain.zarr"), "series": store(series, "tyx", "series.zarr")}
    found = calculated("input * gain + series", store(STACK[0], "cyx"), with_=others, tile=16)
    np.testing.assert_array_equal(found, STACK[0] * gains.reshape(2, 1, 1).astype(float) + series[:, None])
    assert calculated.source.axis_names == tuple("tcyx")
    with pytest.raises(RequestError, match="is 49 long along x, but input is 50"):
        calculated("input - b", store(FLAT), with_={"b": store(FLAT[:, 1:], name="b.zarr")})


@pytest.mark.parametrize("difference", ["crs", "transform"])
def test_another_crs_or_grid_is_refused_with_both(difference, calculated, tmp_path):
    moved = pytest.importorskip("rasterio").Affine(0.3, 0, 500000.2, 0, -0.7, 4000000.9)
    other = write_geotiff(
        tmp_path / "b.tif", FLAT[None], **{difference: "EPSG:32634" if difference == "crs" else moved}
    )
    with pytest.raises(RequestError, match="32634.*32633" if difference == "crs" else "500000.2.*500000.1"):
        calculated("input - b", write_geotiff(tmp_path / "a.tif", FLAT[None]), with_={"b": other})


def test_the_same_channels_in_another_order_are_refused(calculated, tmp_path):
    a, b = (
        write_geotiff(tmp_path / f"{names[0]}.tif", STACK[0], described={"descriptions": names})
        for names in (("red", "nir"), ("nir", "red"))
    )
    with pytest.raises(RequestError, match="nir, red, but input has red, nir"):
        calculated("input - b", a, with_={"b": b})


def test_a_second_image_in_strips_is_copied_and_not_decoded_again_and_again(calculated, store, write_tiff):
    source, strips = store(FLAT, chunks=(8, 8)), write_tiff(STACK[0, 0], rowsperstrip=40, compression="zlib")
    found = calculated("input - median(b, size=3, mode='wrap')", source, with_={"b": strips}, tile=8)
    np.testing.assert_array_equal(found, FLAT.astype(float) - ndimage.median_filter(STACK[0, 0], 3, mode="wrap"))
    assert any("in.tif's chunks" in note for note in calculated.report["notes"])


def test_bands_between_those_that_are_picked_are_not_read(calculated, store):
    bands = noise((8, 20, 30))
    source = store(bands, "cyx", chunks=(1, 20, 30))
    (source / "c" / "3" / "0" / "0").write_bytes(b"damaged")
    np.testing.assert_array_equal(calculated("band(input, 8) - channel(input, 1)", source), bands[7] - 1.0 * bands[1])


def test_channels_that_are_not_named_pass_through(job, calculated, tmp_path):
    source, expected = tmp_path / "in.ome.tif", STACK.astype(float)
    expected[:, 1] = ndimage.uniform_filter(expected[:, 1], (1, 3, 3))
    np.testing.assert_allclose(calculated({"filter": "mean", "size": 3, "channels": "gfp"}, source), expected, 1e-6)
    np.testing.assert_array_equal(calculated({"calc": "0 * input", "channels": [0]}, source)[:, 1], STACK[:, 1])
    for channels, message in ("GPF", "did you mean 'GFP'"), ([2], "0 to 1"):
        with pytest.raises(RequestError, match=message):
            calculated(median(3, channels=channels), source)


def test_a_stack_with_no_channel_axis_is_told_of(calculated, store):
    calculated("band(input, 1)", store(STACK[0], "zyx"))
    assert "band 1 is all of it" in calculated.report["notes"][0]


PIPELINE = """
version: 1
inputs: raw/*/*.tif
with: {flat: "raw/{parent}/flat.tif"}
settle: 0
steps:
  - {name: even, calc: "input / flat"}
  - {name: smooth, filter: median, size: {y: 3, x: 3}}
  - {name: low, filter: min, size: 3, from: even}
outputs:
  smooth: smooth/{parent}.zarr
  low: low/{parent}.zarr
"""


def test_a_pipeline(tmp_path, placement):
    for day, flat in ("may", FLAT), ("june", FLAT[::-1]):
        write_settled(tmp_path / "raw" / day / "cells.tif", STACK[0, 0])
        write_settled(tmp_path / "raw" / day / "flat.tif", flat)
    (path := tmp_path / "p.yaml").write_text(PIPELINE)
    assert tilepipe.run_pipeline(path, **placement)["counts"] == {"finished": 2}
    np.testing.assert_array_equal(read_zarr(tmp_path / "smooth" / "may.zarr"), SMOOTH[0, 0])
    expected = ndimage.minimum_filter(STACK[0, 0].astype("f4") / FLAT[::-1], 3)
    np.testing.assert_array_equal(read_zarr(tmp_path / "low" / "june.zarr"), expected)
    assert tilepipe.run_pipeline(path, **placement)["counts"] == {"up to date": 2}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("input / flat", "input / flot", "line 7: column 9 .* 'flat'"),
        ("from: even", "from: low", "line 9: from 'low'"),
        ("name: low", "name: even", "line 9: .* taken"),
        ("  low:", "  lw:", "line 12: .* 'low'"),
        ("calc:", "size: 3, calc:", "line 7: a calc step has no key 'size'"),
        ("settle: 0", "output: a.zarr", "line 5: give either"),
        ("{parent}/flat", "{prent}/flat", "line 4: flat has no field"),
    ],
)
def test_a_mistake_in_a_pipeline_has_its_line(old, new, message, tmp_path):
    (path := tmp_path / "p.yaml").write_text(PIPELINE.replace(old, new))
    with pytest.raises(RequestError, match=message):
        tilepipe.run_pipeline(path)


def test_each_field_of_a_plate(tmp_path):
    write_plate(plate := tmp_path / "plate.ome.zarr")
    outputs = {name: tmp_path / f"{name}.ome.zarr" for name in "ab"}
    steps = [{"name": "a", "calc": "input + 1"}, {"name": "b", "calc": "max(a, along='c')"}]
    report = tilepipe.process(plate, outputs, steps, backend="cpu")
    assert report["status"] == "finished"
    for path in (each.parent.relative_to(outputs["b"]) for each in outputs["b"].glob("*/*/*/0/zarr.json")):
        expected = zarr.open_array(plate / path)[...].astype("f4") + 1
        np.testing.assert_array_equal(read_zarr(outputs["a"] / path), expected)
    assert tilepipe.verify(outputs["b"], samples=2)["status"] == "verified"

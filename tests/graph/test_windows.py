"""Windows along named axes, in units, and as rings."""

import numpy as np
import pytest
from scipy import ndimage

import tilepipe
from tests.formats.readers import write_geotiff
from tests.graph import plain
from tests.helpers import median, noise
from tilepipe import RequestError
from tilepipe.checkpoint.record import finished_record

STACK = noise((9, 4, 10, 12))


@pytest.mark.parametrize("size", ["t=5", "t=3,z=3", "x=3,t=3,z=2", "t=3,z=3,y=3", "y=3,t=3"])
def test_sides_by_name(size, calculated, store):
    sides = {part[0]: int(part[2:]) for part in size.split(",")}
    expected = ndimage.median_filter(STACK, [sides.get(axis, 1) for axis in "tzyx"])
    source = store(STACK, "tzyx", chunks=(1, 1, 5, 6))
    np.testing.assert_array_equal(calculated(median(size), source, tile=5), expected)


def test_named_sides_are_the_same_job_as_listed_ones(store, tmp_path):
    job = store(STACK, "tzyx"), tmp_path / "out.zarr"
    tilepipe.process(*job, median((3, 3, 3)), backend="cpu")
    assert tilepipe.process(*job, median({"x": 3, "z": 3, "y": 3}), backend="cpu")["status"] == "up to date"


def test_origin_mode_and_sigma_by_name(calculated, store):
    found = calculated(median("t=5", origin={"t": 2}, mode="t=wrap"), store(STACK, "tzyx", chunks=(2, 4, 10, 12)))
    np.testing.assert_array_equal(found, ndimage.median_filter(STACK, (5, 1, 1, 1), origin=(2, 0, 0, 0), mode="wrap"))
    found = calculated({"filter": "gaussian", "sigma": "t=3s,x=1"}, store(STACK, "tzyx"), spacing="t=2000ms")
    np.testing.assert_allclose(found, ndimage.gaussian_filter(STACK.astype(float), (1.5, 0, 0, 1)), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["median", "min", "mean"])
def test_the_longest_window(name, calculated, store, backend):
    image = noise((17000, 2, 3))
    for axis in range(1, 3):
        sides, turned = np.where(np.arange(3) == axis, 16385, 1), image.astype("u1").swapaxes(0, axis)
        found = tilepipe.window_filter(turned, name, sides.tolist(), backend=backend).swapaxes(0, axis)
        np.testing.assert_allclose(found[8200], getattr(np, name)(image[8 : 8 + 16385].astype("u1"), 0), 1e-6)
    found = calculated({"filter": name, "size": "t=16385"}, store(image, "tyx", chunks=(1000, 2, 3)), samples=2)
    padded = np.pad(image, [(8192, 8192), (0, 0), (0, 0)], "symmetric")
    for frame in range(0, 17000, 997):
        np.testing.assert_allclose(found[frame], getattr(np, name)(padded[frame : frame + 16385], 0), 1e-6)


@pytest.mark.parametrize(
    ("size", "sides"),
    [("2.5um", [1, 5, 11]), ("1000nm", [1, 3, 5]), ("z=6um,x=0.1um", [3, 1, 1]), ("3,1um,3", [3, 3, 3])],
)
def test_a_length_becomes_the_nearest_odd_side(size, sides, write_tiff, tmp_path):
    sizes = {"PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.24, "axes": "ZYX"}
    source = write_tiff(STACK[0], "in.ome.tif", metadata=sizes, photometric="minisblack")
    report = tilepipe.process(source, tmp_path / "out.zarr", median(size), backend="cpu", dry_run=True)
    assert " x ".join(map(str, sides[sides[0] == 1 :])) + " box" in report["plan"]


def test_metres_on_a_map_in_feet(tmp_path):
    transform = pytest.importorskip("rasterio").Affine(10, 0, 1e6, 0, -10, 2e5)
    source = write_geotiff(tmp_path / "in.tif", STACK[0, :1], crs="EPSG:2263", transform=transform)
    assert "9 x 9 box" in tilepipe.process(source, tmp_path / "out.zarr", median("30m"), dry_run=True)["plan"]
    with pytest.raises(RequestError, match="contradict"):
        tilepipe.process(source, tmp_path / "out.zarr", median(3), spacing="5m")


def test_a_spacing_is_carried_and_is_part_of_the_job(calculated, store):
    source = store(STACK, "tzyx")
    calculated(median("2um"), source, spacing={"y": "0.65um", "x": "0.65um", "t": "1min"})
    assert finished_record(calculated.path)["steps"][0]["size"] == [1, 3, 3]
    assert {axis: each[:2] for axis, each in calculated.source.metadata.spacings.items()} == {
        0: (1, "minute"),
        2: (0.65, "micrometer"),
        3: (0.65, "micrometer"),
    }
    with pytest.raises(RequestError, match="--update"):
        calculated(median("2um"), source, spacing="0.7um", overwrite=False)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (median("25um"), "--spacing y=1um"),
        (median("25furlongs"), "unknown unit"),
        (median("t=2um"), "seconds"),
        (median("q=3"), "axis 'q'"),
        (median("t=3,time=3"), "named once"),
        (median("t=3,5"), "name each"),
        (median("t=2.5"), "whole number"),
        (median("t=3,z=3,y=3,x=3"), "three axes"),
        (median("t=16386"), "16385"),
        (median("t=1027,x=3"), "1025"),
        (median(3, mode="t=wrap"), "does not lie along"),
        (median(5, inner=2), "even number"),
        (median(5, inner=5), "no pixel"),
        ({"calc": "median(max(input, along='t'), size='t=3')"}, "no axis t"),
    ],
    ids=str,
)
def test_refusals(step, message, calculated, store):
    with pytest.raises(RequestError, match=message):
        calculated(step, store(STACK, "tzyx"), spacing="t=1s")


@pytest.mark.parametrize("kind", ["box", "disk"])
def test_a_ring(kind, calculated, store):
    offsets = np.indices((7, 7)) - 3
    distance = abs(offsets).max(0) if kind == "box" else np.hypot(*offsets)
    expected = ndimage.median_filter(STACK[0, 0], footprint=(distance > 1) & (distance <= 3))
    np.testing.assert_array_equal(calculated(median(7, footprint=kind, inner=3), store(STACK[0, 0])), expected)


def test_with_holes_only_the_present_pixels_keep_their_bits_and_type(calculated, store):
    image, floats = plain.holed((20, 30), "i8")
    found = calculated({"filter": "mean", "size": 3}, store(image, nodata=-1), holes="only", tile=8)
    np.testing.assert_array_equal(found, np.rint(plain.windowed("mean", floats, (3, 3), holes="only")))
    assert calculated.source.dtype == "i8"

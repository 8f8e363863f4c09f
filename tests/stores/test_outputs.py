"""Outputs in a bucket. They are fetched by another client, and read by zarr-python, tifffile and GDAL."""

import json
import re
import threading
from urllib.parse import unquote

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import tilepipe
from benchmarks import faults
from benchmarks.faults import pixels_at
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import InterruptionError, files_in, median, noise, stop_after
from tests.sinks.plates import CELLS, FIELDS, write_plate
from tilepipe import OutputBusyError, RequestError, RunError
from tilepipe.checkpoint import journal_lines
from tilepipe.errors import StoreError
from tilepipe.inspection.info import describe
from tilepipe.options import ImageOptions
from tilepipe.storage import outages
from tilepipe.storage.paths import locate

IMAGE = noise((100, 120))
OLD, EXPECTED = ndimage.median_filter(IMAGE, 5), ndimage.median_filter(IMAGE, 3)
both_kinds = pytest.mark.parametrize("name", ["out.zarr", "out.tif"])


def run(source, bucket, name, steps=None, **options):
    options = {"backend": "cpu", "tile": 64, "chunk": 32, **options}
    return tilepipe.process(source, f"{bucket.url}/{name}", steps or median(3), **options)


def interrupt(source, bucket, name, steps=None, **options):
    with pytest.raises(InterruptionError):
        run(source, bucket, name, steps, progress=stop_after(0.01), **{"tile": 16, "chunk": 16} | options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.zarr", {}),
        ("out.tif", {"pyramid": True}),
        ("out.ome.zarr", {"pyramid": True, "layout": "ome"}),
        ("v3.zarr", {"zarr_format": 3, "pyramid": True}),
        ("out.ome.tif", {"layout": "ome", "codec": "lzw"}),
    ],
)
def test_an_output_has_the_bytes_that_it_has_on_a_disk(bucket, tmp_path, name, options):
    mask = None if "ome" in name else noise(IMAGE.shape, "u1") > 20
    source = write_geotiff(tmp_path / "in.tif", IMAGE[None], mask=mask)
    run(source, bucket, f"bucket/{name}", **options)
    tilepipe.process(source, tmp_path / "bucket" / name, median(3), backend="cpu", tile=64, chunk=32, **options)
    assert {key.removeprefix("bucket/"): bucket.get(key) for key in bucket.names()} == files_in(tmp_path / "bucket")


@both_kinds
def test_a_run_is_resumed_found_done_and_replaced(any_bucket, small_tiff, tmp_path, name):
    source, url = any_bucket.upload(small_tiff), f"{any_bucket.url}/{name}"
    interrupt(source, any_bucket, name)
    assert (any_bucket.names("out"), tilepipe.verify(url)["status"]) == ([], "unfinished")
    done = describe(locate(url), ImageOptions())["tiles_done"]
    with pytest.raises(RequestError, match="unfinished output of another job"):
        run(source, any_bucket, name, median(5), chunk=16)
    assert 0 < run(source, any_bucket, name, chunk=16)["tiles_kept"] == done
    np.testing.assert_array_equal(pixels_at(any_bucket, name, tmp_path), EXPECTED)
    assert run(source, any_bucket, name, chunk=16)["status"] == "up to date"
    with pytest.raises(RequestError, match="add --overwrite or --update"):
        run(source, any_bucket, name, median(5))
    run(source, any_bucket, name, median(5), update=True)
    np.testing.assert_array_equal(pixels_at(any_bucket, name, tmp_path), OLD)
    assert (tilepipe.verify(url)["status"], any_bucket.names(".")) == ("verified", [])
    assert len(any_bucket.names("out")) == (6 if name == "out.zarr" else 1)


def test_what_is_staged_lies_in_the_bucket_too(bucket, write_tiff, tmp_path):
    source = bucket.upload(write_tiff(IMAGE, compression="zlib", rowsperstrip=100))
    report = run(source, bucket, "out.zarr", {"calc": "median(input, size=3) - mean(input, along=('y', 'x'))"}, tile=32)
    assert report["status"] == "finished"
    assert any("staged" in each.path for each in bucket.proxy.requests)
    np.testing.assert_allclose(pixels_at(bucket, "out.zarr", tmp_path), EXPECTED - IMAGE.mean(), atol=0.01)
    assert not [key for key in bucket.names() if "staged" in key]


def test_a_journal_of_many_segments_is_merged(bucket, small_tiff, tmp_path, monkeypatch):
    monkeypatch.setattr(journal_lines, "_MOST_SEGMENTS", 1)
    done = []
    for _ in range(3):
        with pytest.raises(InterruptionError):
            more = lambda pixels, total, seen=[]: seen.append(pixels) or (pixels > seen[0] and stop_after(0)(1, 1))  # noqa: E731
            run(small_tiff, bucket, "out.zarr", tile=8, chunk=8, progress=more)
        done.append(describe(locate(f"{bucket.url}/out.zarr"), ImageOptions())["tiles_done"])
    assert done[0] < done[1] < done[2]
    assert sum("journal" in key for key in bucket.names()) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("out.zarr", "geo"), ("out.zarr", "ome"), ("out.tif", "array")])
def test_a_replacement_that_fails_at_any_write_loses_nothing(bucket, small_tiff, tmp_path, monkeypatch, name, layout):
    """The server stops taking writes after so many. Every other rerun goes on from where the last one failed."""
    monkeypatch.setattr(outages, "OUTAGE_SECONDS", 0)
    options, states = {"layout": layout, "overwrite": True, "tile": 128, "chunk": 64}, set()
    for allowed in range(1, 99):
        bucket.proxy.watch = lambda request: None
        run(small_tiff, bucket, name, median(5), **options)
        writes, names = iter(range(allowed)), bucket.names()
        # A copy or a long upload is tried again by the library, which a refusal spares.
        bucket.proxy.watch = lambda request, writes=writes: (
            request.method != "GET" and next(writes, None) is None and "403"
        )
        try:
            run(small_tiff, bucket, name, **options)
            break
        except StoreError:
            found = pixels_at(bucket, name, tmp_path)
        states.add(state := "none" if found is None else "old" if np.array_equal(found, OLD) else "new")
        assert state != "new" or np.array_equal(found, EXPECTED)
        bucket.proxy.watch = lambda request: None
        report = run(small_tiff, bucket, name, **options | {"overwrite": state == "old"})
        assert report["tiles_computed"] == 0 or state == "old"
        np.testing.assert_array_equal(pixels_at(bucket, name, tmp_path), EXPECTED)
        assert bucket.names() == names
    assert states == ({"old", "new"} if name == "out.tif" else {"old", "none", "new"})


@pytest.mark.slow
@both_kinds
def test_a_worker_that_outlives_its_run_cannot_spoil_a_finished_output(bucket, small_tiff, tmp_path, name):
    """Whatever the workers of two earlier jobs wrote is written again, with other bytes, once a third has finished."""
    interrupt(small_tiff, bucket, name, median(5))
    interrupt(small_tiff, bucket, name, overwrite=True)
    late = {
        unquote(each.path).split("/", 2)[2]
        for each in bucket.proxy.requests
        if "/c/" in each.path or "/0/" in each.path
    }
    run(small_tiff, bucket, name, chunk=16)
    finished = bucket.contents(name)
    assert late
    for key in late:
        bucket.put(key, b"late")
    assert bucket.contents(name) == finished
    assert (run(small_tiff, bucket, name, chunk=16)["status"], bucket.names(".")) == ("up to date", [])


@pytest.mark.parametrize(("name", "moment"), [("out.zarr", "copy"), ("out.zarr", "tile"), ("out.tif", "tile")])
def test_a_tile_that_is_rewritten_before_the_end_never_reaches_an_output(bucket, small_tiff, tmp_path, name, moment):
    def spoil():
        key = next(key for key in bucket.names(".") if re.search(r"/\d/\d$", key))
        bucket.put(key, bytes(len(bucket.get(key))))

    once = [spoil]
    if moment == "copy":
        bucket.proxy.watch = lambda request: ("x-amz-copy-source" in request.headers and once and once.pop()()) or None
    with pytest.raises(RunError, match="by a worker of an earlier run"):
        run(small_tiff, bucket, name, progress=lambda done, total: moment == "tile" and done == total and spoil())
    assert pixels_at(bucket, name, tmp_path) is None
    assert run(small_tiff, bucket, name)["tiles_computed"] == 1
    np.testing.assert_array_equal(pixels_at(bucket, name, tmp_path), EXPECTED)


@pytest.mark.slow
@both_kinds
def test_a_run_that_has_lost_its_lease_leaves_all_to_the_next(bucket, small_tiff, brief_leases, name):
    def take_over(done, total):
        if done and not taken:
            taken.append(json.dumps({"nonce": "another's"}).encode())
            bucket.put(f".{name}.tilepipe-lease", taken[0])
            threading.Event().wait(0.6)

    taken = []
    with pytest.raises(OutputBusyError, match="has taken over"):
        run(small_tiff, bucket, name, progress=take_over)
    assert (bucket.names("out"), bucket.get(f".{name}.tilepipe-lease")) == ([], taken[0])
    assert run(small_tiff, bucket, name)["status"] == "finished"  # once that has lapsed


def test_what_is_not_ours_is_never_replaced(bucket, small_tiff):
    (
        bucket.put("notes.zarr/notes.txt", b"mine"),
        bucket.put("notes.tif", b"mine"),
        bucket.upload(small_tiff, "other.tif"),
    )
    for name in "added.zarr", "masked.tif":
        run(small_tiff, bucket, name)
    bucket.put("added.zarr/c/notes.txt", b"mine"), bucket.put("masked.tif.msk", b"mine")
    before = {key: bucket.get(key) for key in bucket.names()}
    for name in "notes.zarr", "notes.tif", "added.zarr", "masked.tif":
        with pytest.raises(RequestError, match=r"never replaced|move that away"):
            run(small_tiff, bucket, name, median(5), overwrite=True)
    with pytest.raises(RequestError, match="did not write"):
        run(small_tiff, bucket, "other.tif")
    with pytest.raises(RequestError, match="inside the input"):
        run(f"{bucket.url}/added.zarr", bucket, "added.zarr/more.zarr")
    with pytest.raises(RequestError, match=r"move that away|never replaced"):
        run(small_tiff, bucket, "late.zarr", progress=lambda *_: bucket.put("late.zarr/notes.txt", b"mine"))
    assert before.items() <= {key: bucket.get(key) for key in bucket.names()}.items()
    assert bucket.names("late") == ["late.zarr/notes.txt"]


def test_a_file_that_comes_during_the_copy_is_kept(bucket, small_tiff, tmp_path):
    bucket.proxy.watch = lambda request: (
        "x-amz-copy-source" in request.headers and bucket.put("out.zarr/mine.txt", b"x")
    )
    for _ in range(2):
        with pytest.raises(RequestError, match=r"mine\.txt is no part of a Zarr store"):
            run(small_tiff, bucket, "out.zarr")
        bucket.proxy.watch = lambda request: None
    assert tilepipe.verify(f"{bucket.url}/out.zarr")["status"] == "unfinished"
    bucket.delete("out.zarr/mine.txt")
    assert run(small_tiff, bucket, "out.zarr")["tiles_computed"] == 0
    np.testing.assert_array_equal(pixels_at(bucket, "out.zarr", tmp_path), EXPECTED)


def test_a_folders_marker_is_no_file(bucket, small_tiff, tmp_path):
    bucket.put("results/", b""), bucket.put("results/out.zarr/", b"")
    run(small_tiff, bucket, "results/out.zarr")
    np.testing.assert_array_equal(tilepipe.open(f"{bucket.url}/results/out.zarr").compute(), EXPECTED)


@pytest.mark.slow
def test_an_empty_shard_is_damage_and_does_not_outlive_a_replacement(bucket, small_tiff, write_tiff):
    out = f"{bucket.url}/out.zarr"
    run(small_tiff, bucket, "out.zarr")
    bucket.put("out.zarr/c/0/0", b""), bucket.put("out.zarr/mine", b"")
    assert tilepipe.verify(out, repair=True)["status"] == "repaired"
    np.testing.assert_array_equal(tilepipe.open(out).compute(), EXPECTED)
    bucket.put("out.zarr/c/0/0", b"")
    run(write_tiff(0 * EXPECTED), bucket, "out.zarr", overwrite=True)
    assert not tilepipe.open(out).compute().any() and "out.zarr/mine" in bucket.names()


def test_a_tiffs_sidecar_comes_and_goes_with_it(bucket, tmp_path):
    source = write_geotiff(tmp_path / "in.tif", (IMAGE[None] % 2).astype("u1"))
    classes = "<CategoryNames><Category>land</Category><Category>sea</Category></CategoryNames>"
    (tmp_path / "in.tif.aux.xml").write_text(
        f"<PAMDataset><PAMRasterBand band='1'>{classes}</PAMRasterBand></PAMDataset>"
    )
    run(source, bucket, "out.tif")
    assert b"sea" in bucket.get("out.tif.aux.xml")
    bucket.put("out.tif.ovr", b"of the old pixels")
    run(source, bucket, "out.tif", {"filter": "mean", "size": 3}, update=True)
    assert bucket.names() == ["out.tif"]
    with gdal_open(bucket.download("out.tif", tmp_path)) as result:
        assert result.crs == "EPSG:32633"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "lost"),
    [("out.zarr", "geo", "x/0"), ("out.zarr", "ome", "1/zarr.json"), ("out.tif", "geo", None)],
)
def test_damage_is_found_and_repaired(bucket, tmp_path, name, layout, lost):
    url = f"{bucket.url}/{name}"
    run(bucket.upload(write_geotiff(tmp_path / "in.tif", IMAGE[None])), bucket, name, layout=layout, pyramid=True)
    whole = bucket.contents(name)
    key = next(key for key in whole if key == name or key.endswith(("data/1/1", "0/c/1/1")))
    bucket.put(key, whole[key][:-300] + bytes(200) + whole[key][-100:])
    if lost:
        bucket.delete(f"{name}/{lost}")
    assert tilepipe.verify(url)["status"] == "damaged"
    assert tilepipe.verify(url, repair=True, backend="cpu")["status"] == "repaired"
    assert (bucket.contents(name), bucket.names(".")) == (whole, [])


@pytest.mark.slow
def test_a_plate_with_labels(bucket, tmp_path):
    source = bucket.upload(write_plate(tmp_path / "plate.zarr"))
    for size, options in (5, {}), (3, {"update": True}):
        for name in "out.zarr", "out.ome.tif":
            assert run(source, bucket, name, median(size), **options)["status"] == "finished"
    plate = zarr.open_group(bucket.download("out.zarr", tmp_path), mode="r")
    with tifffile.TiffFile(bucket.download("out.ome.tif", tmp_path)) as file:
        for (name, pixels), series in zip(FIELDS.items(), file.series, strict=True):
            for found in plate[f"{name}/0"][...], series.asarray():
                np.testing.assert_array_equal(found, ndimage.median_filter(pixels, (1, 3, 3)))
    np.testing.assert_array_equal(plate["B/3/0/labels/cells/0"][...], CELLS)
    for name in "out.zarr", "out.ome.tif":
        assert run(source, bucket, name)["status"] == "up to date"
        assert tilepipe.verify(f"{bucket.url}/{name}", samples=0)["status"] == "intact"
    assert not [key for key in bucket.names() if ".tilepipe-" in key or "unfinished" in key]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.zarr", "out.tif"])
def test_a_third_of_the_requests_may_fail(any_bucket, small_tiff, tmp_path, name):
    source, any_bucket.proxy.failing = any_bucket.upload(small_tiff), 0.3
    run(source, any_bucket, name, layout="ome", pyramid=True)
    np.testing.assert_array_equal(pixels_at(any_bucket, name, tmp_path), EXPECTED)
    assert (len(any_bucket.proxy.faults), any_bucket.names(".")) == (4, [])


@pytest.mark.slow
def test_killed_runs_end_as_undisturbed_ones_do(bucket, tmp_path):
    kills = list(faults.run_kills(bucket, tmp_path, 3, 0, delay=0, failing=0.05, side=300))
    assert {each.state for each in kills} - {"finished"}


@pytest.mark.slow
def test_of_two_runs_that_start_at_once_one_finishes(bucket, tmp_path):
    assert [sorted(each) for each in faults.run_races(bucket, tmp_path, 1, delay=0.02, failing=0.05)] == [[0, 75]]

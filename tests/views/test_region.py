"""A region is the crop of the whole result, and costs only its own size."""

import re

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests import oracle
from tests.helpers import InterruptionError, files_in, median, noise, read_zarr, stop_after
from tilepipe import RequestError
from tilepipe.cli.main import cli
from tilepipe.formats.zarr.source import ZarrSource
from tilepipe.pipeline.file import load_pipeline

UNWRAPPED = [mode for mode in oracle.MODES if mode != "wrap"]
# The windows of a chain, of few kinds, since each is a kernel.
WINDOWS = st.lists(st.sampled_from([{"size": 3}, {"size": 5}, {"size": 3, "origin": (1, -1)}]), min_size=1, max_size=3)


def spans(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(lambda ends: slice(*sorted(ends)))


def double_center(window):
    return 2 * window[1, 1]


@pytest.fixture
def reads(monkeypatch):
    """The regions that are read of any Zarr input."""
    regions, read = [], ZarrSource.read
    monkeypatch.setattr(ZarrSource, "read", lambda self, region: regions.append(region) or read(self, region))
    return regions


@given(st.data())
def test_a_region_equals_the_crop_of_the_whole_result(filtered, write_tiff, data):
    expected = noise(data.draw(st.tuples(st.integers(1, 40), st.integers(1, 40))))
    source = write_tiff(expected, tile=(16, 16), compression="zlib")
    modes = st.sampled_from(data.draw(st.sampled_from([UNWRAPPED, UNWRAPPED, ["wrap"]])))
    steps = [window | {"mode": data.draw(modes), "cval": 40000} for window in data.draw(WINDOWS)]
    for step in steps:
        expected = oracle.rank_filter(expected, **step)
    region = data.draw(st.tuples(*map(spans, expected.shape)))
    cuts = {"tile": data.draw(st.sampled_from([None, 7, 16])), "batch": data.draw(st.sampled_from([None, 1, 2]))}
    result = filtered(source, [median(**step) for step in steps], region=region, **cuts)
    oracle.assert_same_bits(result, expected[region])


@pytest.mark.parametrize(
    "region",
    [
        "t=1,z=2:5,c=1:,x=:9",
        " time = 1:2, depth=2:5, band=1:3, lon=0:9",
        {"t": 1, "z": range(2, 5), "c": slice(1, None), "x": (0, 9)},
    ],
)
def test_axes_by_name(filtered, write_tiff, region, tmp_path):
    image = noise((2, 6, 3, 20, 24))
    source = write_tiff(image, imagej=True, metadata={"axes": "TZCYX"})
    expected = oracle.rank_filter(image, (1, 3, 1, 3, 3))[1:2, 2:5, 1:, :, :9]
    oracle.assert_same_bits(filtered(source, median((3, 3, 3)), region=region, tile=(2, 8, 8)), expected)
    assert tilepipe.verify(tmp_path / "out.zarr", samples=20)["status"] == "verified"


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ("0:101,0:5", r"0:101,0:5 reaches outside the image of 100 x 120 \(y, x\); y must lie within 0:100"),
        ("x=120:", "x=120: reaches outside the image of 100 x 120"),
        ("5:5,0:9", "5:5,0:9 holds no pixel of the image of 100 x 120"),
        ("z=0:1", "has no one axis z"),
        ("0:1,0:1,0:1", "has no z for the first of three"),
        ("y=0:1,row=0:2", "names the axis y twice"),
        ("0:5", "rows and then columns"),
        ("5,6", "rows and then columns"),
        ("y=0:5,0:5", "rows and then columns"),
        (np.s_[-5:, :], "counted from 0"),
        (np.s_[::2, :], "has a step"),
        ({}, "rows and then columns"),
    ],
)
def test_a_bad_region_is_refused(filtered, small_tiff, region, message):
    with pytest.raises(RequestError, match=message):
        filtered(small_tiff, median(3), region=region)


@pytest.mark.parametrize("step", [median(5), {"filter": double_center, "size": 3}], ids=["median", "function"])
def test_a_region_of_a_vast_image_reads_only_its_chunks(placement, tmp_path, reads, step):
    image = zarr.create_array(tmp_path / "vast.zarr", shape=(10**6, 10**6), chunks=(256, 256), dtype="u2")
    image[512_000:512_768, 256_000:256_768] = patch = noise((768, 768))
    told, out, region = [], tmp_path / "out.zarr", np.s_[512_256:512_400, 256_300:256_600]
    report = tilepipe.process(
        tmp_path / "vast.zarr", out, step, region=region, progress=lambda *counts: told.append(counts), **placement
    )
    expected = oracle.rank_filter(patch, 5) if step["filter"] == "median" else 2.0 * patch
    np.testing.assert_array_equal(read_zarr(out), expected[256:400, 300:600])
    touched = {(y // 256, x // 256) for each in reads for y in each_end(each, 0) for x in each_end(each, 1)}
    assert touched == {(y, x) for y in (2000, 2001) for x in (1001, 1002)}
    assert (report["pixels"], report["tiles"], told[-1]) == (144 * 300, 1, (144 * 300,) * 2)
    assert "worker" not in re.search("workers +(.*)", report["plan"])[1]
    assert re.search(r"disk +[\d.]+ kB", report["plan"])


def each_end(region, axis):
    return region.start[axis], region.stop[axis] - 1


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("region", [np.s_[70:150, 5:140], np.s_[0:70, 330:400]])
def test_only_the_chunks_under_a_region_are_rechunked(placement, tmp_path, reads, mode, region):
    image, out = noise((400, 400)), tmp_path / "out.zarr"
    zarr.create_array(tmp_path / "in.zarr", data=image, chunks=(64, 64))
    report = tilepipe.process(tmp_path / "in.zarr", out, median(5, mode=mode), region=region, tile=16, **placement)
    assert "first copied into small chunks" in report["plan"]
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(image, 5, mode=mode)[region])
    assert sum(each.size for each in reads) < image.size / 7


def test_a_region_is_part_of_the_job(small_tiff, tmp_path, placement):
    def run(**options):
        return tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), **placement, **options)["status"]

    assert [run(), run(region=":,0:120")] == ["finished", "up to date"]
    assert "region" not in zarr.open(tmp_path / "out.zarr").attrs["tilepipe"]
    with pytest.raises(RequestError, match="--overwrite or --update"):
        run(region="0:50,10:60")
    assert [run(region="0:50,10:60", update=True), run(region={"x": (10, 60), "y": ":50"})] == [
        "finished",
        "up to date",
    ]
    assert zarr.open(tmp_path / "out.zarr").attrs["tilepipe"]["region"] == [[0, 50], [10, 60]]
    for other in {"region": "1:51,10:60"}, {}:
        with pytest.raises(RequestError, match="already holds"):
            run(**other)


def test_a_region_is_resumed_described_and_repaired(write_tiff, tmp_path, placement, capsys):
    image, out = noise((100, 120)), tmp_path / "out.zarr"
    job, options = (write_tiff(image), out, median(3)), {"region": "13:90,21:", "tile": 32, "pyramid": True}
    assert "[13:90, 21:120]: 77 x 99" in tilepipe.process(*job, dry_run=True, **options, **placement)["plan"]
    with pytest.raises(InterruptionError):
        tilepipe.process(*job, progress=stop_after(0.1), **options, **placement)
    assert tilepipe.process(*job, **options, **placement)["tiles_kept"]
    oracle.assert_same_bits(read_zarr(out / "0"), oracle.rank_filter(image, 3)[13:90, 21:])
    assert read_zarr(out / "1").shape == (39, 50)
    cli(["info", str(out)], standalone_mode=False)
    assert re.search("region +y=13:90,x=21:120", capsys.readouterr().out)
    whole = files_in(out / "0/c")
    (out / "0/c/1/2").unlink()
    assert tilepipe.verify(out, repair=True, samples=20, **placement)["status"] == "repaired"
    assert files_in(out / "0/c") == whole


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("region: 2:30,5:40", {"region": "2:30,5:40"}),
        ("region: [2:30, 5:40]", {"region": "2:30,5:40"}),
        ("region: {z: 0:10, t: 5, x: [3, 9]}", {"region": "z=0:10,t=5:6,x=3:9"}),
        ("bbox: [-10, 35, 5, 45.5]", {"bbox": (-10, 35, 5, 45.5)}),
    ],
)
def test_the_keys_of_a_pipeline(tmp_path, text, settings):
    (tmp_path / "p.yaml").write_text(f"version: 1\nsteps: [{{filter: median, size: 3}}]\n{text}\n")
    assert load_pipeline(tmp_path / "p.yaml").settings == settings

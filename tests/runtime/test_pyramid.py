"""The levels of a pyramid that are written with their tile, and those that are made afterwards."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open
from tests.helpers import InterruptionError, files_in, median, noise, run_cli, stop_after
from tilepipe.checkpoint.folders import level_path
from tilepipe.checkpoint.journal import JOURNAL, Journal, TileRecord
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.layouts.pyramid import halved

IMAGE = noise((261, 2051))  # which has five levels


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def run(write_tiff, out):
    source = write_tiff(IMAGE, tile=(64, 64))
    return lambda **options: tilepipe.process(source, out, median(1), **{"backend": "cpu", "pyramid": True} | options)


@pytest.fixture
def read_back(monkeypatch):
    """The level of each tile that is made of stored ones."""
    levels, own = [], Layout.write_lower_tile
    monkeypatch.setattr(Layout, "write_lower_tile", lambda *given: levels.append(given[3]) or own(*given))
    return levels


def levels_of(out, layout="ome", count=5):
    return [zarr.open_array(out / level_path(layout, level), mode="r") for level in range(count)]


def assert_halves(levels, image=IMAGE, nodata=None):
    for level in levels:
        oracle.assert_same_bits(level[...], image)
        image = halved(image, (0, 1), nodata, is_categorical=False)


@pytest.mark.parametrize(
    ("options", "widths", "later"),
    [
        ({"tile": 1024}, [512, 512, 256, 128, 129], {4}),
        ({"tile": 1024, "layout": "geo"}, [512, 512, 256, 128, 129], {4}),
        ({"tile": 1536}, [512, 256, 128, 257, 129], {3, 4}),
        ({"tile": (128, 512), "chunk": 32, "nodata": 7}, [32] * 5, {3, 4}),
        ({"tile": 1024, "chunk": 512}, [512, 512, 512, 257, 129], {2, 3, 4}),
        ({"tile": 4096, "zarr_format": 2}, [411, 411, 411, 257, 129], set()),
        ({"tile": 333}, [333, 333, 333, 257, 129], {1, 2, 3, 4}),
    ],
    ids=str,
)
def test_levels_come_from_the_tile_at_hand_as_far_as_it_divides(run, out, read_back, placement, options, widths, later):
    run(**options, **placement)
    levels = levels_of(out, options.get("layout", "ome"))
    assert_halves(levels, nodata=options.get("nodata"))
    assert [level.chunks[1] for level in levels] == widths
    assert placement != {"backend": "cpu"} or set(read_back) == later
    assert tilepipe.verify(out, samples=0)["status"] == "intact"


def test_gdal_reads_each_level(run, out):
    run(tile=1024, layout="geo")
    for number, level in enumerate(levels_of(out, "geo")):
        with gdal_open(out / str(number or "")) as image:
            np.testing.assert_array_equal(image.read(1), level[...])


def test_masked_colours_get_the_same_levels_either_way(tmp_path):
    with tifffile.TiffWriter(tmp_path / "in.tif") as writer:
        writer.write(noise((70, 601, 3), "u1"), photometric="rgb", metadata=None)
        writer.write(noise((70, 601), "u1", 1) > 160, subfiletype=4, photometric="mask", metadata=None)
    for tile in 64, 67:
        options = {"tile": tile, "chunk": 16 if tile == 64 else None, "layout": "ome", "pyramid": True}
        tilepipe.process(tmp_path / "in.tif", tmp_path / f"{tile}.zarr", median(3), backend="cpu", **options)
    for name in "1", "1/mask", "2", "2/mask":
        oracle.assert_same_bits(*(zarr.open_array(tmp_path / f"{tile}.zarr" / name)[...] for tile in (64, 67)))


def test_a_run_resumes_on_its_grids_from_any_line_of_its_journal(run, out, tmp_path, read_back):
    run(tile=1024)
    whole = files_in(out)
    shutil.rmtree(out)
    with pytest.raises(InterruptionError):
        run(tile=1024, progress=stop_after(1))
    stopped = out.rename(tmp_path / "stopped")
    for count in range(1, 13):  # three tiles, in four levels
        shutil.copytree(stopped, out)
        journal = next(out.glob(f"*/{JOURNAL}"))
        journal.write_text("\n".join(journal.read_text().split("\n")[: count + 1]))
        read_back.clear()
        assert run(tile=100)["tiles_kept"] == -(-count // 4)
        assert (files_in(out), len(read_back)) == (whole, -count % 4 + 1)
        shutil.rmtree(out)


def test_a_run_that_was_begun_without_levels_at_hand_keeps_its_grids(run, out):
    with pytest.raises(InterruptionError):
        run(tile=1024, progress=stop_after(0.1))
    marker = json.loads((path := out / "tilepipe-unfinished.json").read_text())
    path.write_text(json.dumps({key: value for key, value in marker.items() if key != "lower"}))
    journal = next(out.glob(f"*/{JOURNAL}"))
    journal.write_text("\n".join(line for line in journal.read_text().split("\n") if line.startswith("0 ")))
    assert run()["tiles_kept"]
    assert_halves(levels := levels_of(out))
    assert levels[1].shards[1] == 1024


def test_a_changed_tile_outdates_its_own_levels_and_all_that_are_made_later(tmp_path):
    journal = Journal(tmp_path, "job", 2)
    for number in 0, 1:
        journal.add(TileRecord(0, number, "a", "s", tuple(TileRecord(level, number, "a", "s") for level in (1, 2))))
    journal.add(TileRecord(3, 0, "a", "s"))
    journal.add(TileRecord(0, 0, "a", "touched"))
    assert [len(journal.levels[level]) for level in range(4)] == [2, 2, 2, 1]
    journal.add(TileRecord(0, 1, "b", "s"))
    for each in journal, Journal(tmp_path, "job", 2):
        assert [list(each.levels[level]) for level in range(4)] == [[0, 1], [0], [0], []]


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"layout": "geo", "zarr_format": 3, "nodata": 7}], ids=str)
def test_each_level_is_repaired_on_its_own_grid(run, out, options):
    run(tile=1024, **options)
    whole = files_in(out)
    for name in whole:
        if name.endswith("/0/0") or name in ("2/zarr.json", "2/.zarray", "2/data/zarr.json"):
            (out / name).write_bytes(b"torn")
    assert tilepipe.verify(out, repair=True, samples=0, backend="cpu")["status"] == "repaired"
    assert files_in(out) == whole


def test_the_timeline_and_the_progress_cover_every_phase(write_tiff, out, tmp_path):
    source, trace, calls = write_tiff(noise((300, 3001)), compression="zlib", rowsperstrip=3), tmp_path / "t.json", []

    def note(done, total):
        events = json.loads(trace.read_text())["traceEvents"] if trace.exists() else [{"name": "start"}]
        calls.append((events[-1]["name"], done, total))

    options = {"backend": "cpu", "tile": 300, "layout": "geo", "zarr_format": 3, "pyramid": True}
    tilepipe.process(source, out, median(3), trace=trace, progress=note, **options)
    assert {call for call in calls if 0 < call[1] < 900300 or call[0] in ("read", "write")} ^ set(calls) == {
        *((name, 0, 900300) for name in ("start", "rechunk")),
        *((name, 900300, 900300) for name in ("survey", "copy-draft", "downsample")),
    }


def test_the_command_says_only_once_that_all_tiles_are_done(write_tiff, out):
    result = run_cli("median", write_tiff(IMAGE), out, "--size", 1, "--backend", "cpu", "--pyramid", "--tile", 333)
    assert (result.returncode, result.stderr.count("100%")) == (0, 1), result.stderr

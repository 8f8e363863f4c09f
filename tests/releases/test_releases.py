"""What earlier releases stored, as scripts/pin_release.py wrote it with their own code."""

import json
import shutil
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import zarr

import tilepipe
from tests.formats.readers import gdal_open, main_array
from tests.helpers import files_in, median, run_cli
from tilepipe import RequestError
from tilepipe.checkpoint.record import finished_record
from tilepipe.inspection.info import describe
from tilepipe.inspection.preview import draw_preview
from tilepipe.options import ImageOptions
from tilepipe.planner import layout_choice

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
STATES = "finished", "half done", "half replaced", "misread"


@cache
def jobs_in(archive):
    with tarfile.open(archive) as pinned:
        return json.load(pinned.extractfile("./jobs.json"))


def each(state):
    cases = [(archive, name) for archive in ARCHIVES for name in jobs_in(archive)[state]]
    ids = [f"{archive.name[:7]} {name}" for archive, name in cases]
    return pytest.mark.parametrize(
        "stored", [(archive, state, name) for archive, name in cases], ids=ids, indirect=True
    )


def unpack(archive, folder, only=None):
    """As if the release had run in `folder`; with `only`, as if it had written just that output."""
    jobs = jobs_in(archive)
    others = {name for state in STATES for name in jobs[state] if only and name != only}
    with tarfile.open(archive) as pinned:
        wanted = (member for member in pinned if others.isdisjoint(member.name.split("/")))
        pinned.extractall(folder, wanted, filter="data")
    for path in folder.rglob("*"):
        if path.name.endswith((".json", ".zattrs", ".zmetadata")) and jobs["place"] in (text := path.read_text()):
            path.write_text(text.replace(jobs["place"], str(folder)))
    return jobs


class Stored:
    def __init__(self, path, source, steps, options):
        self.path, self.source, self.steps, self.options = path, source, steps, options

    def run(self, **more):
        return tilepipe.process(self.source, self.path, self.steps, **{"backend": "cpu"} | self.options | more)

    def verify(self, samples=10, **options):
        """Checksums find the damage that these tests do, so most looks need few windows. None is the default count."""
        return tilepipe.verify(self.path, functions="own.py", samples=samples, **options)

    def made_today(self):
        path = self.path.with_name("today.zarr")
        tilepipe.process(self.source, path, self.steps, backend="cpu", **self.options)
        return path


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    archive, state, name = request.param
    monkeypatch.chdir(tmp_path)
    return Stored(tmp_path / name, *unpack(archive, tmp_path, name)[state][name])


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name[:7])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(request.param, tmp_path)
    return tmp_path


def first_chunk(path):
    array = main_array(path)
    chunk = Path(array.store.root) / array.metadata.encode_chunk_key((0,) * array.ndim)
    chunk.parent.mkdir(parents=True, exist_ok=True)  # one of only the fill value is not stored
    return chunk


def present_pixels(path):
    array = main_array(path)
    if (mask := Path(array.store.root) / "mask").exists():
        return np.where(zarr.open_array(mask, mode="r")[...], array[...], np.nan)
    return np.where(array[...] == array.attrs.get("nodata"), np.nan, array[...])


@each("finished")
def test_a_finished_output_opens_verifies_is_up_to_date_and_can_be_repaired(stored):
    whole = files_in(stored.path)
    np.testing.assert_array_equal(tilepipe.open(stored.path).compute(), main_array(stored.path)[...])
    assert describe(stored.path, ImageOptions())["state"] == "finished"
    assert draw_preview(stored.path, stored.path.with_name("view.png")).startswith("before (left) and after")
    assert stored.verify(samples=None)["status"] == "verified"
    assert [stored.run(update=update)["status"] for update in (False, True)] == ["up to date"] * 2
    assert files_in(stored.path) == whole
    first_chunk(stored.path).write_bytes(b"torn")
    assert stored.verify()["status"] == "damaged"
    assert stored.verify(repair=True, backend="cpu")["status"] == "repaired"
    if stored.options.get("codec") == "gzip":  # for which another encoder gives other bytes
        whole[str(first_chunk(stored.path).relative_to(stored.path))] = first_chunk(stored.path).read_bytes()
    assert files_in(stored.path) == whole
    # The root's metadata and the manifest are what a repair needs.
    for name in whole:
        if "/" in name and name.endswith(("zarr.json", ".zarray", ".zattrs", ".zmetadata", "x/0", ".aux.xml")):
            (stored.path / name).unlink()
    assert stored.verify(repair=True, backend="cpu")["problems"] == []
    assert files_in(stored.path).keys() == whole.keys()


@each("finished")
def test_a_finished_output_is_an_input_and_can_be_overwritten(stored):
    before = present_pixels(stored.path)
    tilepipe.process(stored.path, again := stored.path.with_name("again.zarr"), median(1), backend="cpu")
    np.testing.assert_array_equal(present_pixels(again), before)
    assert stored.run(overwrite=True)["status"] == "finished"
    np.testing.assert_array_equal(present_pixels(stored.path), before)


@each("half done")
def test_a_half_done_run_resumes(stored, placement):
    done = describe(stored.path, ImageOptions())["tiles_done"]
    assert (stored.verify()["status"], done > 0) == ("unfinished", True)
    assert stored.run(**placement)["tiles_kept"] == done
    assert stored.verify()["status"] == "verified"
    assert stored.run()["status"] == "up to date"
    np.testing.assert_array_equal(present_pixels(stored.path), present_pixels(stored.made_today()))


@each("half replaced")
def test_a_half_done_replacement_resumes(stored):
    assert stored.verify()["status"] == "verified"
    assert stored.run()["tiles_kept"] > 0
    assert not list(stored.path.parent.glob(".*.tilepipe-*"))
    np.testing.assert_array_equal(present_pixels(stored.path), present_pixels(stored.made_today()))


@pytest.mark.slow
@each("misread")
def test_the_output_of_a_misread_input_verifies_as_it_was_and_is_out_of_date(stored):
    whole = files_in(stored.path)
    assert stored.verify(samples=None)["status"] in ("verified", "intact")
    with pytest.raises(RequestError, match=r"as another version of tilepipe read it; add --overwrite or --update"):
        stored.run()
    first_chunk(stored.path).write_bytes(b"torn")
    try:
        stored.verify(samples=None, repair=True, backend="cpu")
    except RequestError as error:
        assert "--update" in str(error)
    else:
        assert files_in(stored.path) == whole, "the repair mixed two readings"
    assert stored.run(update=True)["status"] == "finished"
    assert (stored.verify()["status"], stored.run()["status"]) == ("verified", "up to date")
    np.testing.assert_array_equal(present_pixels(stored.path), present_pixels(stored.made_today()))


def test_overwriting_shows_gdal_the_holes_of_an_old_output(folder):
    tilepipe.process("masked.tif", "geo-mask.zarr", median(3), backend="cpu", pyramid=True, overwrite=True)
    with gdal_open("masked.tif") as given, gdal_open("geo-mask.zarr") as written:
        np.testing.assert_array_equal(written.read_masks(), given.read_masks())


@pytest.mark.slow
def test_pipelines_find_their_outputs_done_and_reports_keep_their_keys(folder):
    def keys(report):
        return {*report, *(f"files/{key}" for file in report.get("files", ()) for key in file)}

    for name, line, status in (
        ("run.json", "run pipeline.yaml", "up to date"),
        ("median.json", "median plain.tif command.zarr --size 3 --backend cpu", "up to date"),
        ("verify.json", "verify command.zarr", "verified"),
    ):
        before = json.loads((folder / name).read_text())
        assert run_cli(*line.split(), "--report", name).returncode == 0
        after = json.loads((folder / name).read_text())
        assert (after["status"], keys(before) - keys(after)) == (status, set())


@pytest.mark.slow
def test_a_rerun_takes_the_defaults_that_the_first_run_had(folder, monkeypatch):
    def run(name, **options):
        return tilepipe.process("cells.ome.tif", name, median(3), backend="cpu", **options)

    def stop(done, total):
        if done:
            raise KeyboardInterrupt

    run("new.zarr")
    run("asked.zarr", codec="gzip")
    with pytest.raises(KeyboardInterrupt):
        run("begun.zarr", tile=16, progress=stop)
    monkeypatch.setattr(layout_choice, "DEFAULT_CODEC", "zstd")
    monkeypatch.setattr(layout_choice, "_LARGE_SIDE", 8)
    assert [run(name)["status"] for name in ("defaults.zarr", "new.zarr")] == ["up to date"] * 2
    assert run("begun.zarr")["tiles_kept"] and run("half.zarr", pyramid=True)["tiles_kept"]
    for name in "defaults.zarr", "new.zarr", "begun.zarr", "half.zarr":
        assert tilepipe.verify(name)["status"] == "verified"
    for name, options in ("asked.zarr", {}), ("defaults.zarr", {"codec": "zstd"}):
        with pytest.raises(RequestError, match="other steps or storage options"):
            run(name, **options)
    run("new.zarr", overwrite=True)
    assert finished_record(folder / "new.zarr")["storage"]["codec"] == "zstd"


def test_the_name_of_a_new_output_makes_it_ome_but_an_old_one_keeps_its_layout(folder):
    for name, layout in ("named.ome.zarr", "array"), ("new.OME.zarr", "ome"):
        for size in 3, 1:
            tilepipe.process("plain.tif", name, median(size), backend="cpu", update=True)
            assert finished_record(folder / name)["layout"] == layout


@pytest.mark.parametrize("file", ["zarr.json", "tilepipe-manifest.json", "tilepipe-unfinished.json"])
def test_a_newer_format_is_refused(folder, file):
    path = folder / ("half-named.ome.zarr" if "unfinished" in file else "array-v3.zarr")
    (path / file).write_text((path / file).read_text().replace('"format": 1', '"format": 99'))
    before = files_in(path)
    calls = [
        lambda: tilepipe.verify(path, repair=True),
        lambda: tilepipe.process("plain.tif", path, median(1), backend="cpu", overwrite=True),
        *[lambda: describe(path, ImageOptions())] * ("manifest" not in file),
    ]
    for call in calls:
        with pytest.raises(RequestError, match="newer tilepipe, in format 99"):
            call()
    assert files_in(path) == before


@pytest.mark.parametrize("mend", ["repair", "rerun"])
def test_what_a_killed_repair_left_is_removed(folder, mend):
    path = folder / "array-v3.zarr"
    whole = files_in(path)
    shutil.copytree(path / "c", path / "tilepipe-run-0123" / "c")
    if mend == "repair":
        assert tilepipe.verify(path, repair=True)["status"] == "verified"
    else:
        report = tilepipe.process("plain.tif", path, median(3), layout="array", zarr_format=3, backend="cpu")
        assert report["status"] == "up to date"
    assert files_in(path) == whole

"""What holds for every kind of output."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import tilepipe
from tests.formats.readers import main_array
from tests.helpers import InterruptionError, files_in, median, noise, run_cli, stop_after, write_settled
from tilepipe import InputError, OutputBusyError, RequestError
from tilepipe.formats.sinks.choice import sink_for
from tilepipe.formats.sinks.sink import held
from tilepipe.inspection.info import describe
from tilepipe.options import ImageOptions

IMAGE = noise((150, 270))
KINDS = {
    "cog": ("out.tif", {"layout": "geo", "pyramid": True}),
    "ome-zarr": ("out.ome.zarr", {"pyramid": True}),
    "ome-tiff": ("out.ome.tif", {"pyramid": True}),
    "zarr": ("out.zarr", {}),
    "tiff": ("out.TIFF", {}),
}


class Case:
    def __init__(self, folder, kind, placement):
        self.source, self.path = folder / "in.tif", folder / "results" / KINDS[kind][0]
        self.options = {"tile": 64, "chunk": 32, **KINDS[kind][1], **placement}
        write_settled(self.source, IMAGE)

    def run(self, size=3, **options):
        return tilepipe.process(self.source, self.path, median(size), **self.options | options)

    def interrupt(self, size=3, **options):
        with pytest.raises(InterruptionError):
            self.run(size, progress=stop_after(0.4), streams=2, **options)  # more would take all tiles at once

    def assert_holds(self, size, image=IMAGE):
        pixels = tifffile.imread(self.path) if self.path.is_file() else main_array(self.path)[...]
        np.testing.assert_array_equal(pixels, ndimage.median_filter(image, size))
        assert list(self.path.parent.iterdir()) == [self.path]

    def damage(self):
        if self.path.is_file():
            with tifffile.TiffFile(self.path) as file:
                path, place = self.path, file.pages.first.dataoffsets[0] + 40
        else:
            path, place = next(self.path.glob("0/c/0/0" if (self.path / "0").exists() else "c/0/0")), 40
        with path.open("r+b") as file:
            file.seek(place)
            file.write(b"damage")


@pytest.fixture(params=KINDS)
def case(request, tmp_path, placement):
    return Case(tmp_path, request.param, placement)


def test_a_finished_output_is_left_alone(case):
    assert case.run(dry_run=True)["status"] == "planned" and not case.path.parent.exists()
    assert case.run()["status"] == "finished"
    before = files_in(case.path.parent)
    assert case.run()["status"] == case.run(update=True)["status"] == "up to date"
    with pytest.raises(RequestError, match=r"other steps.*--overwrite or --update"):
        case.run(5)
    assert files_in(case.path.parent) == before
    case.assert_holds(3)
    assert describe(case.path, ImageOptions())["record"]["steps"][0]["size"] == [1, 3, 3]
    np.testing.assert_array_equal(tilepipe.open(case.path), ndimage.median_filter(IMAGE, 3))


def test_an_unfinished_output_does_not_open_and_resumes(case):
    case.interrupt()
    with pytest.raises(InputError, match="unfinished"):
        tilepipe.open(case.path)
    assert 0 < describe(case.path, ImageOptions())["tiles_done"] < 15
    assert tilepipe.verify(case.path)["status"] == "unfinished"
    with pytest.raises(RequestError, match="unfinished output of another job"):
        case.run(5)
    report = case.run(tile=128)
    assert report["tiles_kept"] > 0 and report["tiles_kept"] + report["tiles_computed"] == 15
    case.assert_holds(3)


def test_the_old_result_stays_until_its_replacement_is_whole(case):
    case.run()
    case.interrupt(5, update=True)
    assert tilepipe.verify(case.path, samples=10)["status"] == "verified"
    assert case.run(5, update=True)["tiles_kept"] > 0
    case.assert_holds(5)
    assert case.run(5, overwrite=True)["tiles_computed"] == 15


def test_update_follows_the_input_and_takes_no_others_output(case):
    case.run()
    write_settled(case.source, IMAGE[::-1])
    with pytest.raises(RequestError, match="has changed since"):
        case.run()
    case.run(update=True)
    case.assert_holds(3, IMAGE[::-1])
    write_settled(other := case.source.with_name("other.tif"), IMAGE)
    with pytest.raises(RequestError, match="another input"):
        tilepipe.process(other, case.path, median(3), update=True, **case.options)


def test_damage_is_found_and_repaired(case):
    case.run()
    case.damage()
    report = tilepipe.verify(case.path, samples=0)
    assert report["status"] == "damaged" and [each[:21] for each in report["problems"]] == ["the tile [0:64, 0:64]"]
    assert tilepipe.verify(case.path, repair=True, samples=10)["status"] == "repaired"
    case.assert_holds(3)
    assert case.run()["status"] == "up to date"


def test_two_runs_never_mix(case):
    with held(case.path), pytest.raises(OutputBusyError):
        case.run()


def test_what_is_no_output_is_never_replaced(case):
    case.path.parent.mkdir()
    case.path.write_text("notes")
    with pytest.raises(RequestError, match="never replaced"):
        case.run(overwrite=True)
    assert case.path.read_text() == "notes"


def test_a_renamed_output_stays_what_it_is(case):
    case.run()
    moved = case.path.rename(case.path.with_name("result"))
    assert tilepipe.verify(moved, samples=10)["status"] == "verified"


def test_a_batch_does_not_take_its_outputs_for_inputs(case):
    suffix, storage = "".join(case.path.suffixes), {key: case.options.get(key) for key in ("layout", "pyramid")}
    (file := case.source.with_name("batch.yaml")).write_text(
        f"version: 1\ninputs: '*.tif*'\noutput: '{{stem}}_clean{suffix}'\nsteps: [{{filter: median, size: 3}}]"
    )
    for status in "finished", "up to date":
        report = tilepipe.run_pipeline(file, backend=case.options["backend"], **storage)
        assert [each["status"] for each in report["files"]] == [status]


def test_every_state_on_the_way_is_whole_or_does_not_open(case, monkeypatch, tmp_path):
    """The folder is copied whenever a name changes or a file is synced, from the last tile of a replacement on."""
    case.run(5)
    states, folder, original = {}, case.path.parent, sink_for(case.path).finish

    def watched(original):
        def call(*arguments, **options):
            if (state := repr(files_in(folder))) not in states:
                states[state] = shutil.copytree(folder, tmp_path / f"state{len(states)}")
            return original(*arguments, **options)

        return call

    def finish(self, *arguments):
        with monkeypatch.context() as patch:
            for name in "fsync", "replace", "rename", "rmdir":
                patch.setattr(os, name, watched(getattr(os, name)))
            original(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sink_for(case.path), "finish", finish)
        case.run(update=True, tile=256)
    assert len(states) > 4
    for state in states.values():
        shutil.rmtree(folder)
        Path(state).rename(folder)
        if case.path.exists():
            assert tilepipe.verify(case.path, samples=0)["status"] == "intact"
        case.run(update=True)
        case.assert_holds(3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cog", "ome-tiff"])
def test_a_cluster_writes_it_and_the_commands_show_it(kind, tmp_path, placement):
    case = Case(tmp_path, kind, placement)
    case.run(workers=1)
    case.assert_holds(3)
    assert "finished by tilepipe" in run_cli("info", case.path).stdout
    shown = run_cli("preview", case.path, tmp_path / "look.png")
    assert not shown.returncode and "not shown" not in shown.stderr

"""Two inputs that differ are never taken for one, and one that is copied stays itself."""

import os
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests import oracle
from tests.helpers import InterruptionError, median, noise, read_zarr, stop_after
from tilepipe import RequestError
from tilepipe.formats import identity
from tilepipe.formats.identity import InputIdentity
from tilepipe.formats.inputs import open_source

SHAPE = 600, 200


def dated(top):
    for path in top, *top.rglob("*"):
        os.utime(path, (1_700_000_000,) * 2)
    return top


def write(kind, path, speck=None):
    """All have the same size, time and start."""
    image = np.zeros(SHAPE, "u2")
    image[-1, -1] = 1
    if speck is not None:
        image[speck : speck + 3, 100:103] = 9
    if kind == "tiff":
        tifffile.imwrite(path, image)
    elif kind == "folder":
        path.mkdir(exist_ok=True)
        for number in range(2):
            tifffile.imwrite(path / f"z{number}.tif", image * number)
    else:
        zarr.create_array(path, data=image + 1, chunks=(300, 200), compressors=None, overwrite=True)
    return dated(path)


def copy(source, target):
    return (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)


def identity_of(path):
    return InputIdentity(open_source(path))


@pytest.fixture(params=["whole", "sampled"])
def digest(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(identity, "WHOLE_BYTES", 0)
        monkeypatch.setattr(identity, "_PIECE_BYTES", 4)
    return request.param


@pytest.fixture
def run(tmp_path):
    return lambda source, **options: tilepipe.process(
        source, tmp_path / "out.zarr", median(3), backend="cpu", **options
    )


@pytest.mark.parametrize("kind", ["tiff", "folder", "zarr"])
def test_a_lookalike_is_another_input_and_a_copy_is_not(tmp_path, digest, kind):
    first, second = write(kind, tmp_path / "a"), write(kind, tmp_path / "b", 400)
    recorded = identity_of(first).to_json()
    assert identity_of(second).fingerprint == recorded["fingerprint"]
    assert not identity_of(second).succeeds(recorded)
    assert identity_of(copy(first, tmp_path / "copy")).is_same(recorded)
    for path in first, *first.rglob("*"):
        path.chmod(0o700)
    assert identity_of(first).is_same(recorded)
    assert identity_of(first.rename(tmp_path / "moved")).is_same(recorded)


def test_a_file_that_is_edited_under_its_old_time_has_changed(tmp_path, digest):
    recorded = identity_of(write("tiff", tmp_path / "a")).to_json()
    edited = identity_of(write("tiff", tmp_path / "a", 400))
    assert (edited.is_same(recorded), edited.succeeds(recorded)) == (False, True)


@given(st.integers(170, 590))
def test_the_pieces_of_a_large_file_lie_all_over_it(tmp_path_factory, row):
    path = write("tiff", tmp_path_factory.mktemp("pieces") / "a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity, "WHOLE_BYTES", 0)
        patch.setattr(identity, "_PIECE_BYTES", 64)
        before = identity_of(path).digest
        tifffile.memmap(path)[row : row + 10] = 5
        assert identity_of(path).digest != before


def test_a_lookalike_neither_finds_a_job_done_nor_resumes_it(tmp_path, run):
    first, second = write("tiff", tmp_path / "a.tif", 200), write("tiff", tmp_path / "b.tif", 400)
    with pytest.raises(InterruptionError):
        run(first, tile=100, progress=stop_after(0.6))
    for options in {}, {"update": True}:
        with pytest.raises(RequestError, match=r"another input, .*a\.tif; add --overwrite to"):
            run(second, **options)
    assert run(second, tile=100, overwrite=True)["tiles_kept"] == 0
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), oracle.rank_filter(tifffile.imread(second), 3))
    assert run(second)["status"] == "up to date"
    with pytest.raises(RequestError, match="another input"):
        run(first)
    with pytest.raises(tilepipe.InputError, match="not the input"):
        tilepipe.verify(tmp_path / "out.zarr", input=first)


def test_a_rerun_does_not_read_an_untouched_input_again(tmp_path, run, monkeypatch):
    run(source := write("tiff", tmp_path / "a.tif"))
    monkeypatch.delattr(InputIdentity, "digest")
    assert run(source)["status"] == "up to date"


def test_an_edit_during_a_run_fails_it_and_a_backup_does_not(tmp_path, run):
    source = write("tiff", tmp_path / "a.tif")
    with pytest.raises(tilepipe.InputError, match="changed"):
        run(source, progress=lambda done, total: done == total and write("tiff", source, 400))
    assert run(source, progress=lambda done, total: dated(source))["status"] == "finished"


@pytest.mark.parametrize("option", ["series", "array", "level"])
def test_update_does_not_take_another_image_of_the_file(tmp_path, run, option):
    def write_both(seed):
        first, second = noise((32, 32), seed=seed), noise((16, 16), seed=seed)
        if option == "array":
            group = zarr.create_group(source, overwrite=True)
            group["red"], group["green"] = first, second
            return
        with tifffile.TiffWriter(source) as file:
            file.write(first, **{"subifds": 1} if option == "level" else {})
            file.write(second, subfiletype=int(option == "level"))

    source, (one, other) = tmp_path / "in", ("red", "green") if option == "array" else (1, 0)
    write_both(0)
    run(source, **{option: one})
    for seed in 0, 1:
        with pytest.raises(RequestError, match=f"another image of .*--{option} {one}.*; add --overwrite to"):
            run(source, update=True, **{option: other})
        write_both(seed + 1)
    assert run(source, update=True, **{option: one})["status"] == "finished"


@pytest.mark.slow
def test_a_comment_in_a_functions_file_is_no_other_job(tmp_path, small_tiff):
    def run(comment, factor, **options):
        (file := tmp_path / "own.py").write_text(f"# {comment}\ndef top(window):\n    return {factor} * window.max()\n")
        step = {"filter": f"{file}:top", "size": 3}
        return tilepipe.process(small_tiff, tmp_path / "out.zarr", step, backend="cpu", tile=32, **options)

    with pytest.raises(InterruptionError):
        run("a", 2, progress=stop_after(0))
    assert run("b", 2)["tiles_kept"]
    assert run("c", 2)["status"] == "up to date"
    assert tilepipe.verify(tmp_path / "out.zarr", functions=tmp_path / "own.py")["status"] == "verified"
    with pytest.raises(RequestError, match="other steps"):
        run("c", 3)

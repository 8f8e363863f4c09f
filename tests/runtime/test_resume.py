"""Running the same job again, after each way in which a run can end."""

import errno
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests import oracle
from tests.formats.readers import main_array
from tests.helpers import InterruptionError, files_in, median, noise, read_zarr, stop_after
from tilepipe import InputError, RequestError, RunError
from tilepipe.checkpoint.journal import JOURNAL, Journal, TileRecord

IMAGE = noise((100, 120))
EXPECTED = oracle.rank_filter(IMAGE, 3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results" / "out.zarr"


@pytest.fixture
def run(small_tiff, out):
    def run(size=3, **options):
        return tilepipe.process(small_tiff, out, median(size), **{"backend": "cpu", "tile": 16} | options)

    return run


@pytest.fixture
def interrupted(run, out):
    """Stops a run at a share of its pixels, and gives its folder."""

    def interrupted(share=0.5, **options):
        with pytest.raises(InterruptionError):
            run(progress=stop_after(share), **options)
        return next(out.parent.glob("*/tilepipe-run-*"))

    return interrupted


def recorded(folder):
    return (folder / JOURNAL).read_bytes().count(b"\n0 ")


def test_a_rerun_keeps_every_recorded_tile_and_the_grid(run, interrupted, out, placement):
    folder = interrupted(0.2, batch=2, **placement)
    stored, count, calls = {path.stat().st_ino for path in folder.glob("c/*/*")}, recorded(folder), []
    assert f"56 of 16 x 16; {count} are done" in run(dry_run=True, tile=64)["plan"]
    report = run(tile=64, progress=lambda *counts: calls.append(counts))
    assert (report["tiles_kept"], report["tiles_computed"]) == (count, 56 - count)
    assert 10 <= count < 56
    assert len(stored & {path.stat().st_ino for path in out.glob("c/*/*")}) >= count
    assert (calls[0][0] >= 2400, calls[-1]) == (True, (12000, 12000))
    oracle.assert_same_bits(read_zarr(out), EXPECTED)


def test_a_run_begun_on_the_cpu_ends_on_any_back_end(run, interrupted, out, placement):
    interrupted()
    assert run(**placement)["tiles_kept"] >= 24
    oracle.assert_same_bits(read_zarr(out), EXPECTED)


def test_an_interrupted_overwrite_resumes_too(run, interrupted, out):
    run(5)
    interrupted(overwrite=True)
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(IMAGE, 5))
    assert run(overwrite=True)["tiles_kept"] >= 24
    oracle.assert_same_bits(read_zarr(out), EXPECTED)


def test_a_copy_on_another_machine_resumes_by_checksums(interrupted, out, small_tiff, tmp_path):
    count = recorded(interrupted())
    shutil.copytree(out, tmp_path / "elsewhere.zarr", copy_function=shutil.copyfile)
    moved = shutil.copy2(small_tiff, tmp_path / "moved.tif")
    report = tilepipe.process(moved, tmp_path / "elsewhere.zarr", median(3), backend="cpu")
    assert report["tiles_kept"] == count
    oracle.assert_same_bits(read_zarr(tmp_path / "elsewhere.zarr"), EXPECTED)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2, "chunk": 8, "codec": "none"}, {"pyramid": True}], ids=str)
def test_truncated_missing_and_altered_files_are_redone(run, interrupted, out, options):
    folder = interrupted(1, **options)
    files = sorted(path for path in folder.rglob("[0-9]*") if path.is_file() and "staged" not in path.parts)
    first, middle, last = files[0], files[len(files) // 2], files[-1]  # the last lies at the image's edge
    first.unlink()
    time.sleep(0.02)
    middle.write_bytes(bytes(middle.stat().st_size))
    os.truncate(last, last.stat().st_size // 2)
    assert run(**options)["tiles_computed"] == 3
    oracle.assert_same_bits(main_array(out)[...], EXPECTED)
    assert tilepipe.verify(out, samples=0)["status"] == "intact"


def test_a_torn_shard_that_was_never_recorded_is_no_obstacle(run, interrupted, out):
    folder = interrupted(0.1, batch=1)
    (folder / "c" / "6").mkdir(exist_ok=True)
    for name in "7", "7.__lock", "junk":
        (folder / "c" / "6" / name).write_bytes(b"torn")
    run()
    oracle.assert_same_bits(read_zarr(out), EXPECTED)
    assert len(list(out.glob("c/*/*"))) == 56


@pytest.mark.parametrize(
    ("tear", "most_lost"),
    [
        (lambda text: text[:-7], 1),
        (lambda text: text[:200] + bytes(100) + text[300:], 4),
        (lambda text: text.replace(b"\n0 1 ", b"\n0 55 ") + b"\n\xff\xfe 0", 1),
        (lambda text: b"", 56),
    ],
    ids=["cut", "zeroed", "altered", "empty"],
)
def test_a_torn_journal_costs_only_its_torn_lines(run, interrupted, out, tear, most_lost):
    folder = interrupted()
    count = recorded(folder)
    (folder / JOURNAL).write_bytes(tear((folder / JOURNAL).read_bytes()))
    assert count - most_lost <= run()["tiles_kept"] < count
    oracle.assert_same_bits(read_zarr(out), EXPECTED)


@given(st.integers(0, 400), st.binary(max_size=30), st.integers(0, 60))
def test_no_damage_to_a_journal_makes_it_claim_more(tmp_path, place, junk, length):
    (tmp_path / JOURNAL).unlink(missing_ok=True)
    journal, records = Journal(tmp_path, "job"), [TileRecord(0, each, f"{each:016x}", "0" * 16) for each in range(8)]
    for record in records[:-1]:
        journal.add(record)
    text = (tmp_path / JOURNAL).read_bytes()
    (tmp_path / JOURNAL).write_bytes(text[:place] + junk + text[place + length :])
    Journal(tmp_path, "job").add(records[-1])
    found = set(Journal(tmp_path, "job").levels[0].values())
    assert {records[-1]} <= found <= set(records)
    assert len(found) >= 5
    assert not Journal(tmp_path, "other job").levels[0]


def test_a_damaged_marker_starts_over_and_a_newer_one_is_refused(run, interrupted, out):
    interrupted()
    (out / "tilepipe-unfinished.json").write_text('{"format": 99}')
    with pytest.raises(RequestError, match="newer tilepipe"):
        run()
    (out / "tilepipe-unfinished.json").write_text('{"form')
    assert run(tile=50)["tiles_kept"] == 0
    oracle.assert_same_bits(read_zarr(out), EXPECTED)


def test_a_replaced_input_is_refused_and_nothing_is_lost(run, interrupted, out, small_tiff, write_tiff):
    count, original = recorded(interrupted()), shutil.copy2(small_tiff, out.parent.parent / "original.tif")
    before = files_in(out)
    write_tiff(noise((100, 120), seed=1), tile=(32, 32), compression="zlib")
    with pytest.raises(RequestError, match=r"in\.tif has changed since; add --overwrite"):
        run()
    assert files_in(out) == before
    shutil.copy2(original, small_tiff)
    assert run()["tiles_kept"] == count


def test_tiles_of_an_input_that_changed_under_them_are_dropped(run, out, write_tiff):
    other = noise((100, 120), seed=1)
    with pytest.raises(InputError, match="changed while it was read"):
        run(progress=lambda done, total: 2000 < done < 2300 and write_tiff(other))
    assert not out.exists()
    run()
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(other, 3))


def test_update_replaces_only_what_another_job_made(run, out, tmp_path, small_tiff):
    run(5)
    assert [run(update=True)["status"] for _ in range(2)] == ["finished", "up to date"]
    oracle.assert_same_bits(read_zarr(out), EXPECTED)
    zarr.create_array(tmp_path / "theirs.zarr", data=IMAGE)
    with pytest.raises(RequestError, match="--overwrite"):
        tilepipe.process(small_tiff, tmp_path / "theirs.zarr", median(3), backend="cpu", update=True)


def test_a_staged_input_is_not_decoded_again(write_tiff, out, monkeypatch):
    image = noise((300, 3001))
    path, options = write_tiff(image, compression="zlib", rowsperstrip=3), {"backend": "cpu", "tile": 100}
    with pytest.raises(InterruptionError):
        tilepipe.process(path, out, median(3), progress=stop_after(0.1), **options)
    monkeypatch.setattr(os, "pread", lambda *arguments: pytest.fail("a strip was read"))
    assert tilepipe.process(path, out, median(3), **options)["tiles_computed"] > 0
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(image, 3))


@pytest.mark.parametrize(
    "options",
    [{"layout": "ome", "pyramid": True}, {"layout": "geo"}, {"zarr_format": 2}, {"overwrite": True}],
    ids=str,
)
def test_a_kill_between_any_two_changes_to_the_folders(run, out, tmp_path, monkeypatch, options):
    """The state before each change is copied, and each copy is then run again."""
    options, states = {"tile": 64} | options, []
    old = run(5) and files_in(out) if "overwrite" in options else None

    def copying(change):
        def copy_first(*arguments, **keywords):
            states.append(shutil.copytree(out.parent, tmp_path / f"state-{len(states)}"))
            return change(*arguments, **keywords)

        return copy_first

    with monkeypatch.context() as patch:
        for owner, name in (Path, "rename"), (Path, "replace"), (Path, "unlink"), (shutil, "rmtree"):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        run(**options)
    expected, distinct = files_in(out), {repr(files_in(state)): state for state in states}
    assert len(distinct) > 5
    for state in distinct.values():
        shutil.rmtree(out.parent)
        state.rename(out.parent)
        is_whole = files_in(out) == old or expected.items() <= files_in(out).items()
        if not is_whole:
            with pytest.raises(FileNotFoundError):
                zarr.open(out, mode="r")
            assert old is None or files_in(out.with_name(".out.zarr.tilepipe-old")) == old
        has_tiles = any(out.parent.glob(f"*/*/{JOURNAL}"))
        report = run(**options)
        assert files_in(out.parent) == {f"out.zarr/{name}": content for name, content in expected.items()}
        assert not has_tiles or report["tiles_computed"] == 0


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("tilepipe.storage.retries.PAUSE_SECONDS", (0, 0, 0, 0))


def failing(own, failures, error):
    def call(*arguments):
        if failures:
            failures.pop()
            raise error
        return own(*arguments)

    return call


def test_passing_errors_are_retried(run, out, monkeypatch, no_pauses):
    reads, writes, syncs = [1] * 4, [1] * 4, [1] * 2
    monkeypatch.setattr(os, "preadv", failing(os.preadv, reads, OSError(errno.EIO, "Input/output error")))
    monkeypatch.setattr(os, "writev", failing(os.writev, writes, OSError(errno.ESTALE, "Stale file handle")))
    monkeypatch.setattr(os, "fsync", failing(os.fsync, syncs, OSError(errno.ETIMEDOUT, "Timed out")))
    run()
    assert reads == writes == syncs == []
    oracle.assert_same_bits(read_zarr(out), EXPECTED)


@pytest.mark.parametrize(("number", "tries"), [(errno.EIO, 5), (errno.ENOSPC, 1)])
def test_lasting_errors_are_retried_only_so_often(run, monkeypatch, no_pauses, number, tries):
    failures = [1] * 100
    monkeypatch.setattr(os, "writev", failing(os.writev, failures, OSError(number, "Failed")))
    with pytest.raises(RunError, match=os.strerror(number)) as caught:
        run(tile=200)
    assert (100 - len(failures), caught.value.report["status"]) == (tries, "failed")


def test_a_tile_of_fill_values_needs_no_file_to_count(write_tiff, out):
    path, options = write_tiff(np.zeros((100, 120), "u2")), {"backend": "cpu", "tile": 16}
    with pytest.raises(InterruptionError):
        tilepipe.process(path, out, median(3), progress=stop_after(0.5), **options)
    assert tilepipe.process(path, out, median(3), **options)["tiles_kept"] >= 24
    assert not read_zarr(out).any()


def test_half_of_an_old_result_never_comes_back(run, out, monkeypatch):
    def half(path):
        next(path.glob("c/*/*")).unlink()
        raise KeyboardInterrupt

    run(5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        own = shutil.rmtree
        patch.setattr(shutil, "rmtree", lambda path, **how: half(path) if path.name[0] == "." else own(path, **how))
        run(5, overwrite=True)
    out.rename(out.parent.parent / "archived.zarr")
    assert run(5, overwrite=True)["tiles_computed"] == 56
    assert list(out.parent.iterdir()) == [out]


def test_a_file_that_is_added_during_an_overwrite_is_spared(run, out):
    run(5)
    with pytest.raises(RequestError, match=r"notes\.txt is no part"):
        run(overwrite=True, progress=lambda *counts: (out / "notes.txt").write_text("mine"))
    (out / "notes.txt").unlink()
    assert run(overwrite=True)["tiles_computed"] == 0
    oracle.assert_same_bits(read_zarr(out), EXPECTED)


def test_update_spares_the_result_of_another_file(run, out, write_tiff):
    run()
    with pytest.raises(RequestError, match=r"another input, .*in\.tif"):
        tilepipe.process(write_tiff(IMAGE[::2], "other.tif"), out, median(3), backend="cpu", update=True)

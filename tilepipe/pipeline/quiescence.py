"""Tells whether an input is still being written."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilepipe.backends.cache import cache_directory, digest
from tilepipe.checkpoint.run_folder import is_unfinished
from tilepipe.errors import InputChangedError
from tilepipe.formats.file_patterns import FilePattern
from tilepipe.storage.atomic_files import read_json, write_json
from tilepipe.storage.paths import is_zarr
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url

# A file that will have settled this soon is waited for.
_LONGEST_WAIT = 2.0
_SURVEY_SECONDS = 1.0
# 1980-01-04. Robocopy dates a file to the first days of that year while it copies it.
_EARLIEST_DATE = 315_792_000


class _Stamp(NamedTuple):
    name: str
    size: int
    modified: float  # which a writer may set to anything
    changed: float  # the inode's, by the clock of the machine that has the disk


class Settling:
    """An input has settled once no process of this machine has it open for writing and it has rested for `seconds`."""

    def __init__(self, seconds: float, inputs: Sequence[Location] = ()) -> None:
        self._seconds, self._surveyed, self._open = seconds, 0.0, set[str]()
        self._unseen = list(inputs)

    def check(self, path: Location, *others: Location) -> None:
        """`others` are the input's parts that lie elsewhere."""
        if (objection := self._objection(path, *others)) is not None:
            raise InputChangedError(f"{path} {objection}")

    def _objection(self, *paths: Location) -> str | None:
        """What cannot be read is no matter for this."""
        with contextlib.suppress(OSError):
            if any(map(is_unfinished, paths)):
                return "is an output that is not finished yet"
            before = _stamps(paths)
            if before and self._open_for_writing().intersection(each.name for each in before):
                return "is open for writing in some program"
            if not before or not self._seconds:
                return None
            if (age := _age(paths[0], before)) < 0:
                age = _time_seen(paths, before)
                self._see_the_rest()
            if self._seconds - age > _LONGEST_WAIT:
                return f"changed {age:.0f} s ago, and must have rested for {self._seconds:g} s"
            if age < self._seconds:
                time.sleep(self._seconds - age)
                with snapshot(is_fresh=True):
                    if before != _stamps(paths):
                        return "is still changing"
        return None

    def _see_the_rest(self) -> None:
        """So that one wait serves all the inputs of a server whose clock is ahead."""
        while self._unseen:
            path = self._unseen.pop()
            with contextlib.suppress(OSError):
                if (stamps := _stamps([path])) and _age(path, stamps) < 0:
                    _time_seen([path], stamps)

    def _open_for_writing(self) -> set[str]:
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._open = {name for process in Path("/proc").glob("[0-9]*") for name in _written_by(process)}
            self._surveyed = time.monotonic()
        return self._open


def _age(path: Location, stamps: list[_Stamp]) -> float:
    """Negative if the disk's clock is ahead of ours.

    To date a file back is the last thing that `cp -p` or rsync does to it, so one file alone is then whole. Of several,
    more may be on their way, and a store that lacks chunks looks sound.
    """
    now = time.time()
    dates = [each.modified for each in stamps if _EARLIEST_DATE < each.modified <= now]
    if len(stamps) > 1 or path.is_dir() or not dates:
        dates += [each.changed for each in stamps]
    return now - max(dates)


def _time_seen(paths: Sequence[Location], stamps: list[_Stamp]) -> float:
    """For how long the files have been seen just so, by this run or by earlier ones."""
    note, state = cache_directory("settling") / f"{digest(*paths)}.json", digest(stamps)
    with contextlib.suppress(OSError):
        seen = read_json(note)
        if seen.get("state") == state and (age := time.time() - float(seen["since"])) >= 0:
            return age
        write_json(note, {"state": state, "since": time.time()})
    return 0.0


def _stamps(paths: Sequence[Location]) -> list[_Stamp]:
    """A file that has gone since it was listed counts as having changed just now."""
    stamps = [each for path in paths if isinstance(path, Url) for each in _stamps_in_bucket(path)]
    files = list(dict.fromkeys(name for path in paths if isinstance(path, Path) for name in _files_of(path)))
    for name in files:
        try:
            status = os.stat(name)  # noqa: PTH116
            stamps.append(_Stamp(name, status.st_size, status.st_mtime, status.st_ctime))
        except FileNotFoundError:
            if len(files) == 1:
                raise
            stamps.append(_Stamp(name, 0, time.time(), time.time()))
    return stamps


def _stamps_in_bucket(path: Url) -> list[_Stamp]:
    """One object appears whole, so only an image of many can be on its way."""
    if path.bucket.is_web or path.is_file():
        return []
    pattern = FilePattern.of(path)
    assert isinstance(pattern.folder, Url)
    found = {name: (pattern.folder / name).stat() for name in pattern.names()} if pattern.text else path.tree()
    return [
        _Stamp(f"{pattern.folder}/{name}", each.st_size, each.st_mtime, each.st_mtime) for name, each in found.items()
    ]


def _files_of(path: Path) -> list[str]:
    from tilepipe.formats.tiff.gdal import sidecars

    if (pattern := FilePattern.of(path)).text:
        return sorted(str((pattern.folder / name).resolve()) for name in pattern.names() if ".json" not in name)
    if not (real := path.resolve()).is_dir():
        return [str(each.resolve()) for each in (real, *sidecars(real), *(() if path == real else sidecars(path)))]
    if not is_zarr(real):
        # This very run's report may lie among the planes.
        return sorted(str(each.resolve()) for each in real.iterdir() if each.is_file() and ".json" not in each.name)
    return sorted(f"{folder}/{name}" for folder, _, names in os.walk(real) for name in names)


def _written_by(process: Path) -> Iterator[str]:
    """Linux shows a descriptor's mode in the permissions of its link. Other users' processes are closed to us."""
    with contextlib.suppress(OSError), os.scandir(process / "fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    yield os.readlink(descriptor)  # noqa: PTH115

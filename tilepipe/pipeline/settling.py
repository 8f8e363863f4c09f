"""Tells whether an input is still being written."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from tilepipe.errors import InputChangedError
from tilepipe.io.opening import is_zarr
from tilepipe.io.output import is_unfinished

DEFAULT_SECONDS = 2.0
# A file that will have settled this soon is waited for.
_LONGEST_WAIT = 2.0
_SURVEY_SECONDS = 1.0


class Settling:
    """An input has settled once no process of this machine has it open for writing and it has rested for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._surveyed, self._open = seconds, 0.0, set[str]()

    def check(self, path: Path) -> None:
        if (objection := self._objection(path)) is not None:
            raise InputChangedError(f"{path} {objection}")

    def _objection(self, path: Path) -> str | None:
        """What cannot be read is no matter for this."""
        with contextlib.suppress(OSError):
            if is_unfinished(path):
                return "is an output that is not finished yet"
            files = _files_of(path)
            if self._open_for_writing().intersection(files):
                return "is open for writing in some program"
            before = _stamps(files)
            # The clock of a file server may be ahead of ours.
            age = min((abs(time.time() - modified / 1e9) for _, modified in before), default=self._seconds)
            if self._seconds - age > _LONGEST_WAIT:
                return f"changed {age:.0f} s ago, and must have rested for {self._seconds:g} s"
            if age < self._seconds:
                time.sleep(self._seconds - age)
                if before != _stamps(_files_of(path)):
                    return "is still changing"
        return None

    def _open_for_writing(self) -> set[str]:
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._open = {name for process in Path("/proc").glob("[0-9]*") for name in _written_by(process)}
            self._surveyed = time.monotonic()
        return self._open


def _files_of(path: Path) -> list[str]:
    if not (path := path.resolve()).is_dir():
        return [str(path)]
    if not is_zarr(path):
        return sorted(str(each) for each in path.iterdir() if each.is_file())
    return sorted(f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)


def _stamps(files: list[str]) -> list[tuple[int, int]]:
    """A file that has gone since it was listed counts as having changed just now."""
    stamps = []
    for name in files:
        try:
            status = os.stat(name)  # noqa: PTH116
            stamps.append((status.st_size, status.st_mtime_ns))
        except FileNotFoundError:
            if len(files) == 1:
                raise
            stamps.append((0, time.time_ns()))
    return stamps


def _written_by(process: Path) -> Iterator[str]:
    """Linux shows a descriptor's mode in the permissions of its link. Other users' processes are closed to us."""
    with contextlib.suppress(OSError), os.scandir(process / "fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    yield os.readlink(descriptor)  # noqa: PTH115

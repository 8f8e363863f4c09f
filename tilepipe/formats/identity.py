"""Whether an input is the one that an output was made of.

Sizes and times tell most files apart, and survive `cp -p`. Where they agree, a digest of the content decides. The
inodes' change times, which no program can set, spare a rerun that digest.
"""

import filecmp
import itertools
import os
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import xxhash

from tilepipe.checkpoint.record import Record, choice_in, image_options
from tilepipe.errors import TilepipeError
from tilepipe.formats.inputs import open_source
from tilepipe.formats.source import Source
from tilepipe.storage.failures import reading_input
from tilepipe.storage.retries import retried
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.store import Status
from tilepipe.storage.urls import ZARR_METADATA, Location, Url

# Outputs store the digest, so these never change. Up to the limits it covers every byte, and beyond them the pieces.
WHOLE_BYTES, _WHOLE_FILES = 2**27, 1024
_PIECES, _PIECE_BYTES = 128, 2**16
_START_BYTES = 2**20  # which come with a web server's first reply


class InputIdentity:
    @snapshot()
    def __init__(self, source: Source, *, is_picked: bool = False) -> None:
        """`is_picked` says that the user chose the image among those of its file."""
        self.source, self._is_picked = source, is_picked
        with reading_input(self.source.path):
            self.fingerprint = retried(source.fingerprint)
            self._files, self._sidecars = retried(source.pixel_files), retried(source.sidecar_content)
            found = retried(lambda: list[os.stat_result | Status](path.stat() for path in self._files))
        self._sizes, statuses = (
            [each.st_size for each in found],
            [each for each in found if not isinstance(each, Status)],
        )
        # Not the device's number, which differs between the clients of a file server.
        self._inodes = _hash(
            [(each.st_ino, each.st_mode, each.st_uid, each.st_gid, each.st_nlink) for each in statuses]
        )
        self._stamp = _hash([self._sidecars, *((each.st_ino, each.st_ctime_ns) for each in statuses)])
        self._verdicts: dict[str, bool] = {}
        self._is_remote = isinstance(path := source.path, Url)
        if isinstance(path, Url):
            # A bucket's ETags stand for the content, if all could be listed. A web server makes its own of sizes
            # and times, and may choose the file by a query, which is not recorded.
            tags = [each.tag for each in found if isinstance(each, Status)]
            if path.bucket.is_web:
                tags += map(_hash_of_start, self._files)
            is_weak = path.bucket.is_web or all(each.name in (*ZARR_METADATA, ".zattrs") for each in self._files)
            self._stamp = self.digest = _hash([self._sidecars, tags, is_weak and str(path)])

    def to_json(self) -> dict[str, Any]:
        source = self.source
        stored = {"fingerprint": self.fingerprint, "digest": self.digest, "inodes": self._inodes, "stamp": self._stamp}
        return {"path": str(source.path), **source.choice, "reading": source.reading, **stored}

    @cached_property
    def digest(self) -> str:
        def compute() -> str:
            digest = xxhash.xxh3_128(self._sidecars)
            for path, start, length in self._pieces():
                with path.open("rb", buffering=0) as file:
                    file.seek(start)
                    while length and (piece := file.read(min(length, 2**20))):
                        digest.update(piece)
                        length -= len(piece)
            return digest.hexdigest()

        with reading_input(self.source.path):
            return retried(compute)

    @snapshot(is_fresh=True)
    def has_changed(self) -> bool:
        """Since this was made. A backup or a new owner changes the inodes too, and must not cost a run its tiles."""
        with reading_input(self.source.path):
            if retried(self.source.fingerprint) != self.fingerprint:
                return True
        now = InputIdentity(self.source)
        return now._stamp != self._stamp and now.digest != self.digest

    def is_same(self, recorded: Record) -> bool:
        return self.is_read_alike(recorded) and self.is_same_image(recorded) and self.has_same_files(recorded)

    def is_read_alike(self, recorded: Record) -> bool:
        return bool(recorded.get("reading", 1) == self.source.reading)

    def is_same_image(self, recorded: Record) -> bool:
        return choice_in(recorded) == self.source.choice

    def has_same_files(self, recorded: Record) -> bool:
        if (key := repr(recorded)) not in self._verdicts:
            self._verdicts[key] = self._has_same_files(recorded)
        return self._verdicts[key]

    def succeeds(self, recorded: Record) -> bool:
        """Whether this is that image, as it was or in a later version."""
        if self.has_same_files(recorded) and self.is_read_alike(recorded):
            return self.is_same_image(recorded)
        # A new version of a file may keep its one image under another number or name.
        is_same_file = recorded.get("path") == str(self.source.path) or self.has_same_files(recorded)
        return is_same_file and (self.is_same_image(recorded) or not (self._is_picked or recorded.get("level")))

    def difference(self, recorded: Record) -> str | None:
        """In words."""
        path, is_in_place = self.source.path, recorded.get("path") == str(self.source.path)
        if (is_in_place or self.has_same_files(recorded)) and not self.succeeds(recorded):
            picked = ", ".join(
                f"--{key}" + f" {value}" * (value is not True) for key, value in image_options(recorded).items()
            )
            return f"another input: another image of {path}" + f" ({picked})" * bool(picked)
        if not self.has_same_files(recorded):
            return (
                f"another input: {path} has changed since" if is_in_place else f"another input, {recorded.get('path')}"
            )
        return None if self.is_read_alike(recorded) else f"{path} as another version of tilepipe read it"

    @property
    def _is_whole(self) -> bool:
        return self._is_remote or (sum(self._sizes) <= WHOLE_BYTES and len(self._files) <= _WHOLE_FILES)

    def _pieces(self) -> Iterator[tuple[Location, int, int]]:
        if self._is_whole:
            yield from zip(self._files, itertools.repeat(0), self._sizes)
            return
        starts = list(itertools.accumulate(self._sizes, initial=0))
        total = starts.pop()
        for number in range(_PIECES + 1):
            # Each at another place within its share, so that they do not all fall on the same margin of a stack.
            share = (number + number * 0.618034 % 1) / _PIECES
            at = max(0, min(int(share * total), total - _PIECE_BYTES))
            file = bisect_right(starts, at) - 1
            yield self._files[file], at - starts[file], _PIECE_BYTES

    def _has_same_files(self, recorded: Record) -> bool:
        if recorded.get("fingerprint") != self.fingerprint:
            return False
        if recorded.get("stamp") == self._stamp:
            return True
        if "digest" in recorded and (recorded["digest"] != self.digest or self._is_whole):
            return bool(recorded["digest"] == self.digest)
        if recorded.get("path") == str(self.source.path):
            # Where only the change time is new, the file was written to and its modification time was put back.
            return recorded.get("inodes") != self._inodes
        return self._equals_original(recorded)

    def _equals_original(self, recorded: Record) -> bool:
        """Only the whole files tell a copy from a lookalike. One whose original is gone is taken to have moved."""
        try:
            original = InputIdentity(open_source(recorded.get("path", ""), **image_options(recorded)))
        except TilepipeError:
            return True
        if original.fingerprint != self.fingerprint or len(original._files) != len(self._files):
            return True
        with reading_input(self.source.path):
            filecmp.clear_cache()  # it goes by sizes and times
            pairs = zip(map(str, original._files), map(str, self._files), strict=True)
            return all(filecmp.cmp(*pair, shallow=False) for pair in pairs)


def _hash_of_start(path: Location) -> str:
    with path.open("rb") as file:
        return xxhash.xxh3_64_hexdigest(file.read(_START_BYTES))


def _hash(values: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())

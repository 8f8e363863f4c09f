"""Hands GDAL a TIFF at a URL. GDAL makes no request itself, so it sees the pinned version and needs no keys."""

import io
import posixpath
from collections.abc import Sequence
from typing import Any

from rasterio.abc import FileContainer

from tilepipe.storage.ranges import Fetched, Pinned, RemoteFile
from tilepipe.storage.urls import Location, Url


class Opener(FileContainer):  # type: ignore[misc]
    """With a `directory`, the header seems to point to that one. GDAL swallows errors, so leaving raises them."""

    def __init__(self, file: Url | Fetched, directory: int | None, sidecars: Sequence[Location]) -> None:
        self._fetched = Fetched(file.pinned(), ()) if isinstance(file, Url) else file
        self._sidecars = {each.name: each.read_bytes() for each in sidecars}
        self._directory, self._errors = directory, list[BaseException]()
        # rasterio tells its openers apart by the name.
        self.name = f"{id(self)}/{posixpath.basename(self._fetched.pinned.key)}"

    def __enter__(self) -> "Opener":
        return self

    def __exit__(self, *_: object) -> None:
        if self._errors:
            raise self._errors[0]

    def open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        if "r" not in mode or "+" in mode or not self.isfile(path):
            raise FileNotFoundError(path)
        if path != self.name:
            return io.BytesIO(self._sidecars[posixpath.basename(path)])
        return _File(self._fetched, self._directory, self._errors)

    def isfile(self, path: str) -> bool:
        return path == self.name or posixpath.basename(path) in self._sidecars

    def size(self, path: str) -> int:
        return self._fetched.pinned.size if path == self.name else len(self._sidecars.get(posixpath.basename(path), ""))

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        return []

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


class _File(RemoteFile):
    def __init__(self, fetched: Fetched, directory: int | None, errors: list[BaseException]) -> None:
        super().__init__(fetched.pinned, "")
        self._fetched, self._directory, self._errors = fetched, directory, errors

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self.tell()
        try:
            if (held := self._fetched.held(start, len(target))) is not None:
                target[:] = held
                return self.seek(start + len(held)) - start
            count = 0 if self._errors else super().readinto(target)
            if self._directory is not None and start < 16:
                header = _pointing_to(self._directory, self.pinned)[start : start + count]
                target[: len(header)] = header
        except BaseException as error:
            self._errors.append(error)
            return 0
        return count


def _pointing_to(directory: int, pinned: Pinned) -> bytes:
    start = RemoteFile(pinned, "").read(8) or b""
    width = 8 if b"+" in start[2:4] else 4
    return start[:width] + directory.to_bytes(width, "little" if start[:2] == b"II" else "big")

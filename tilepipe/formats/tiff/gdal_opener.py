"""Hands GDAL the pixels of a TIFF at a URL. It makes no request itself, so it sees the pinned version."""

import io
from typing import Any

from tilepipe.storage.ranges import Fetched, RemoteFile


class Opener:
    """The header seems to point to `directory`. GDAL swallows errors, so leaving the context raises them."""

    def __init__(self, fetched: Fetched, directory: int) -> None:
        self._fetched, self._errors = fetched, list[BaseException]()
        start = RemoteFile(fetched.pinned, "").read(8) or b""
        width = 8 if b"+" in start[2:4] else 4
        self._header = start[:width] + directory.to_bytes(width, "little" if start[:2] == b"II" else "big")
        self.name = f"{id(self)}.tif"  # by which rasterio tells its openers apart

    def __enter__(self) -> "Opener":
        return self

    def __exit__(self, *_: object) -> None:
        if self._errors:
            raise self._errors[0]

    def __call__(self, path: str, mode: str = "rb") -> io.RawIOBase:
        if path != self.name:
            raise FileNotFoundError(path)
        return _File(self._fetched, self._header, self._errors)


class _File(RemoteFile):
    def __init__(self, fetched: Fetched, header: bytes, errors: list[BaseException]) -> None:
        super().__init__(fetched.pinned, "")
        self._fetched, self._header, self._errors = fetched, header, errors

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self.tell()
        if (held := self._fetched.held(start, len(target))) is not None:
            target[:] = held
            return self.seek(start + len(held)) - start
        try:
            count = 0 if self._errors else super().readinto(target)
        except BaseException as error:
            self._errors.append(error)
            return 0
        header = self._header[start : start + count]
        target[: len(header)] = header
        return count

"""Hands GDAL the pixels of a TIFF at a URL. It makes no request itself, so it sees the pinned version."""

import io

from tilepipe.storage.ranges import Fetched, RemoteFile


class Opener:
    """The header seems to point to `directory`. GDAL swallows errors, so leaving the context raises them."""

    def __init__(self, fetched: Fetched, directory: int) -> None:
        self._fetched, self._errors = fetched, list[BaseException]()
        start = RemoteFile(fetched.pinned, "").read(8)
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

    def read(self, size: int | None = -1) -> bytes:
        start = self.tell()
        if size is not None and (held := self._fetched.held(start, size)) is not None:
            self.seek(start + size)
            return bytes(held)
        try:
            content = b"" if self._errors else super().read(size)
        except BaseException as error:
            self._errors.append(error)
            return b""
        header = self._header[start : start + len(content)]
        return header + content[len(header) :]

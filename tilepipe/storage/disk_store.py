"""A folder as a store, for what machines tell each other through a shared file system."""

import os
from collections.abc import Sequence
from pathlib import Path

import xxhash

from tilepipe.storage.retries import retried
from tilepipe.storage.store import Condition, ConflictError, Status, Store


class DiskStore(Store):
    """For small objects. A file system cannot compare and swap, so two who replace one version may both succeed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str, start: int = 0, stop: int | None = None) -> tuple[memoryview, Status]:
        # A network file system caches sizes and times, but asks its server when a file is opened.
        content = retried((self._folder / key).read_bytes)
        return memoryview(content)[start:stop], _status(content)

    def put(self, key: str, content: bytes, condition: Condition = None) -> Status:
        """In place, so that a killed process leaves no other name behind."""
        flags = os.O_CREAT if condition is None else os.O_CREAT | os.O_EXCL if condition == "absent" else 0
        try:
            descriptor = retried(lambda: os.open(self._folder / key, os.O_RDWR | flags, 0o666))
        except FileExistsError:
            raise ConflictError from None
        except FileNotFoundError:
            if isinstance(condition, Status):
                raise ConflictError from None
            raise
        with os.fdopen(descriptor, "r+b") as file:
            if isinstance(condition, Status) and _status(file.read()).tag != condition.tag:
                raise ConflictError
            file.seek(0)
            file.write(content)
            file.truncate()
        return _status(content)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)


def _status(content: bytes) -> Status:
    return Status(len(content), 0.0, xxhash.xxh3_64_hexdigest(content))

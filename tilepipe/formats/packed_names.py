"""Thousands of files' names in a few kilobytes, since every task carries its source."""

import os
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path


def packed(names: Iterable[str | Path]) -> bytes:
    return zlib.compress(b"".join(os.fsencode(name) + b"\0" for name in names))


@lru_cache(maxsize=16)
def unpacked(names: bytes) -> list[str]:
    return os.fsdecode(zlib.decompress(names)).split("\0")[:-1]

"""Keeps compiled kernels between runs, each in one file that is named for all that went into it.

There is no index, and a file appears whole or not at all, so processes and machines can share the folder without locks.
"""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_directory(backend: str) -> Path:
    chosen = os.environ.get("TILEPIPE_CACHE_DIR")
    # Path.expanduser raises for a user with no home, which containers often have.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return (Path(chosen) if chosen else Path(home) / "tilepipe") / backend


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read_entry(path: Path) -> bytes | None:
    """None unless the file holds just what was written under this name. A power cut can leave anything there."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == _checksum(path, content) else None


def write_entry(path: Path, content: bytes) -> None:
    """Where the folder is full or not writable, each process compiles for itself."""
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(_checksum(path, content) + content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()

"""Keeps compiled kernels between runs, each in one file that is named for all that went into it.

There is no index, and a file appears whole or not at all, so processes and machines can share the folder without locks.
Entries are code that gets run, so none counts that another user could have written.
"""

import contextlib
import hashlib
import logging
import os
import stat
import uuid
from functools import cache
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def cache_directory(backend: str) -> Path:
    chosen = os.environ.get("TILEPIPE_CACHE_DIR")
    # Path.expanduser raises for a user with no home, which containers often have.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return (Path(chosen) if chosen else Path(home) / "tilepipe") / backend


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read_entry(path: Path) -> bytes | None:
    """None unless the file holds just what was written under this name; the caller then compiles, and writes it."""
    with contextlib.suppress(OSError):
        if _is_private(path.parent.stat()):
            with path.open("rb") as file:
                # The folder may have been swapped since.
                stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
            # A power cut can leave anything there.
            if stored[:_CHECKSUM_BYTES] == _checksum(path, content := stored[_CHECKSUM_BYTES:]):
                return content
    _say_compiling(None if _make_ready(path.parent) else path.parent)
    return None


def write_entry(path: Path, content: bytes) -> None:
    """Where the folder is full, not writable or not private, each process compiles for itself."""
    if not _make_ready(path.parent):
        return
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    with contextlib.suppress(OSError):
        try:
            partial.touch(0o644, exist_ok=False)
            partial.write_bytes(_checksum(path, content) + content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def announce_if_empty(backend: str) -> None:
    """For workers in other processes, whose log the user does not see."""
    if not any((folder := cache_directory(backend)).glob("*")):
        _say_compiling(None if _make_ready(folder) else folder)


def _make_ready(folder: Path) -> bool:
    """Whether entries can be kept there. A folder of ours that a loose umask left open to others is closed."""
    try:
        folder.mkdir(0o755, parents=True, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and status.st_mode & _OTHERS_WRITE:
            folder.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS_WRITE)
        return _is_private(folder.stat()) and os.access(folder, os.W_OK)
    except OSError:
        return False


def _is_private(status: os.stat_result) -> bool:
    """Root's counts, so that a container's image can come with a warm cache."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & _OTHERS_WRITE


@cache
def _say_compiling(unusable: Path | None) -> None:
    log = logging.getLogger("tilepipe.compiling")
    if unusable is None:
        log.info("compiling kernels for this filter; later runs will not need to")
    else:
        log.info("compiling kernels, as every run will until you, and you alone, can write to %s", unusable)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()

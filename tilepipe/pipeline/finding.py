"""From the paths and patterns of a pipeline to its inputs."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilepipe.errors import InputError, first_line
from tilepipe.io.opening import is_zarr, local_path
from tilepipe.io.unfinished import MARKER

_WILDCARD = re.compile(r"[*?\[]")


class Found(NamedTuple):
    path: Path
    # The folders between a pattern's fixed start and the input; None for an input that was named outright.
    between: Path | None


def find_inputs(entry: str, folder: Path) -> list[Found]:
    """Each match is an image of its own. `entry` is relative to `folder`, whose name is no pattern."""
    local_path(entry)  # refuses a URL
    given = Path(os.path.expanduser(entry))  # noqa: PTH111  # Path's own raises on odd names
    start, parts = folder, list(given.parts)
    while parts and (not _WILDCARD.search(parts[0]) or os.path.lexists(start / parts[0])):
        start = _spelled(start, parts.pop(0))
    if not parts:
        return [Found(start, None)]
    try:
        paths = sorted(set(_matches(start, parts)), key=_natural_order)
    except OSError as error:
        raise InputError(f"cannot search {error.filename or start} for {entry}: {first_line(error)}") from error
    return [Found(path, path.parent.relative_to(start)) for path in paths]


def _matches(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """As in a shell, but the suffix may be in any case, and no search enters a Zarr store."""
    part, rest = parts[0], parts[1:]
    if part == "**":
        yield from _matches(folder, rest or ["*"])
    pattern = _comparable(part)
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if part.startswith(".") or not entry.name.startswith(".")]
    for entry in entries:
        path = folder / entry.name
        if part == "**":
            if entry.is_dir(follow_symlinks=False) and not _is_store(path):
                yield from _matches(path, parts)
        elif fnmatch.fnmatchcase(_comparable(entry.name), pattern):
            if not rest:
                yield path
            elif entry.is_dir():
                yield from _matches(path, rest)


def _is_store(path: Path) -> bool:
    return is_zarr(path) or (path / MARKER).exists()


def _comparable(name: str) -> str:
    return re.sub(r"\.[A-Za-z*?]+$", lambda suffix: suffix[0].lower(), unicodedata.normalize("NFC", name))


def _spelled(folder: Path, name: str) -> Path:
    """A name that came from a Mac may have its accents as characters of their own."""
    spellings = (folder / each for each in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))))
    return next(filter(os.path.lexists, spellings), folder / name)


def _natural_order(path: Path) -> list[tuple[int, str]]:
    return [(len(piece) if place % 2 else 0, piece) for place, piece in enumerate(re.split(r"(\d+)", str(path)))]

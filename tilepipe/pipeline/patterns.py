"""From the paths and patterns of a pipeline to its inputs."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilepipe.checkpoint.run_folder import CHECKPOINT
from tilepipe.errors import InputError, first_line
from tilepipe.storage.paths import is_zarr, local_path

_WILDCARD = re.compile(r"[*?\[]")


class Found(NamedTuple):
    path: Path
    between: Path  # the folders between a pattern's fixed start and the input
    is_match: bool  # or else it was named outright


def find_inputs(entry: str, folder: Path) -> list[Found]:
    """Each match is an image of its own. `entry` is relative to `folder`, whose name is no pattern."""
    start, parts = _split(entry, folder)
    if not parts:
        return [Found(start, Path(), is_match=False)]
    try:
        paths = sorted(set(_matches(start, parts)), key=_natural_order)
    except OSError as error:
        raise InputError(f"cannot search {error.filename or start} for {entry}: {first_line(error)}") from error
    return [Found(path, path.parent.relative_to(start), is_match=True) for path in paths]


def placed_under(found: Found, entries: Sequence[str], folder: Path) -> Found:
    """With the folders that it would have as a match of `entries`, so that one file can be run by itself."""
    parent = local_path(found.path.parent)
    for start, parts in (_split(entry, folder) for entry in entries):
        if parts and parent.is_relative_to(local_path(start)):
            return found._replace(between=parent.relative_to(local_path(start)))
    return found


def _split(entry: str, folder: Path) -> tuple[Path, list[str]]:
    """Into its fixed start and the parts of its pattern."""
    local_path(entry)  # refuses a URL
    start, parts = folder, list(Path(os.path.expanduser(entry)).parts)  # noqa: PTH111  # Path's own raises on odd names
    while parts and (not _WILDCARD.search(parts[0]) or os.path.lexists(start / parts[0])):
        start = _spelled(start, parts.pop(0))
    return start, parts


def _matches(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """As in a shell, but the suffix may be in any case, and no search enters a Zarr store."""
    part, rest = parts[0], parts[1:]
    if part == "**":
        yield from _matches(folder, rest or ["*"])
    pattern = _comparable(part)
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if part.startswith(".") or not entry.name.startswith(".")]
    for entry in (entry for entry in entries if entry.name != "lost+found"):
        path = folder / entry.name
        try:
            if part == "**":
                if entry.is_dir(follow_symlinks=False) and not _is_store(path):
                    yield from _matches(path, parts)
            elif fnmatch.fnmatchcase(_comparable(entry.name), pattern):
                if not rest:
                    yield path
                elif entry.is_dir():
                    yield from _matches(path, rest)
        except FileNotFoundError:
            continue
        except OSError:
            yield path  # it will fail as an input, which is reported while the rest go on


def _is_store(path: Path) -> bool:
    return is_zarr(path) or (path / CHECKPOINT).exists()


def _comparable(name: str) -> str:
    return re.sub(r"\.[A-Za-z*?]+$", lambda suffix: suffix[0].lower(), unicodedata.normalize("NFC", name))


def _spelled(folder: Path, name: str) -> Path:
    """A name that came from a Mac may have its accents as characters of their own."""
    spellings = (folder / each for each in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))))
    return next(filter(os.path.lexists, spellings), folder / name)


def _natural_order(path: Path) -> list[tuple[int, str]]:
    return [(len(piece) if place % 2 else 0, piece) for place, piece in enumerate(re.split(r"(\d+)", str(path)))]

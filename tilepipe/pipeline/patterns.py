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
from tilepipe.formats.file_patterns import FilePattern, root_of
from tilepipe.storage.paths import is_inside, is_there, is_zarr, locate, normalized, relative, scan
from tilepipe.storage.urls import Location, Url

_WILDCARD = re.compile(r"[*?\[]")
# Such as "_ch{c}". At the start of a name, more than two letters are no label.
_LABELLED_AXIS = re.compile(r"([-_. ]?(?<=[-_. \d}])[A-Za-z]*|^[A-Za-z]{1,2})?[-=]?\{\w+\}")
_ESCAPED = re.compile(r"\[([*?\[{])\]")


class Found(NamedTuple):
    path: Location
    between: Path  # the folders between a pattern's fixed start and the input
    is_match: bool  # or else it was named outright
    alias: Location | None = None  # for an image of many files, the one file that it is named as


def find_inputs(entry: str, folder: Path, *, is_mosaic: bool = False) -> list[Found]:
    """Each match is an image of its own, but for a mosaic. `entry` is relative to `folder`, which is no pattern."""
    start, parts = _split(entry, folder)
    pattern = FilePattern.of(whole := start / "/".join(parts))
    try:
        if is_mosaic:
            tiles = _absolute(pattern.folder)
            is_empty = pattern.text and not pattern.names()
            return [] if is_empty else [Found(whole, Path(), is_match=False, alias=tiles.parent / f"{tiles.name}.tif")]
        if pattern.axes:
            return [_of_axes(path, pattern.folder) for path in sorted(pattern.images(), key=_natural_order)]
        if not parts:
            return [Found(start, Path(), is_match=False)]
        paths = sorted(set(_matches(start, parts)), key=_natural_order)
    except OSError as error:
        raise InputError(f"cannot search {error.filename or start} for {entry}: {first_line(error)}") from error
    return [Found(path, relative(path.parent, start), is_match=True) for path in paths]


def _of_axes(path: Location, start: Location) -> Found:
    """It is named as its files are without their axes, or as their folder if that leaves nothing."""
    *folders, name = (_ESCAPED.sub(r"\1", _LABELLED_AXIS.sub("", part)) for part in relative(path, start).parts)
    between = Path(*(each.strip("-_. ") for each in folders))
    stem, dot, suffix = name.rpartition(".") if "." in name else (name, "", "")
    stem = stem.removesuffix(".ome").strip("-_. ")
    folder = _absolute(start / between)
    return Found(path, between, is_match=False, alias=folder / f"{stem or folder.name}{dot}{suffix}")


def placed_under(found: Found, entries: Sequence[str], folder: Path) -> Found:
    """With the folders that it would have as a match of `entries`, so that one file can be run by itself."""
    parent = locate(found.path.parent)
    for start, parts in (_split(entry, folder) for entry in entries):
        if parts and is_inside(parent, locate(start)):
            return found._replace(between=relative(parent, locate(start)))
    return found


def _absolute(path: Location) -> Location:
    return normalized(path.absolute()) if isinstance(path, Path) else path


def _split(entry: str, folder: Path) -> tuple[Location, list[str]]:
    """Into its fixed start and the parts of its pattern."""
    if isinstance(location := locate(entry), Url):
        start, parts = root_of(location)
    else:
        start, parts = folder, list(Path(os.path.expanduser(entry)).parts)  # noqa: PTH111  # Path's own raises on odd names
    while parts and (not _WILDCARD.search(parts[0]) or is_there(start / parts[0])):
        start = _spelled(start, parts.pop(0))
    return start, parts


def _matches(folder: Location, parts: Sequence[str]) -> Iterator[Location]:
    """As in a shell, but the suffix may be in any case, and no search enters a Zarr store."""
    part, rest = parts[0], parts[1:]
    if part == "**":
        yield from _matches(folder, rest or ["*"])
    pattern = _comparable(part)
    entries = [entry for entry in scan(folder) if part.startswith(".") or not entry.name.startswith(".")]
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


def _is_store(path: Location) -> bool:
    return is_zarr(path) or (path / CHECKPOINT).exists()


def _comparable(name: str) -> str:
    return re.sub(r"\.[A-Za-z*?]+$", lambda suffix: suffix[0].lower(), unicodedata.normalize("NFC", name))


def _spelled(folder: Location, name: str) -> Location:
    """A name that came from a Mac may have its accents as characters of their own."""
    spellings = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
    return next(filter(is_there, (folder / each for each in spellings if len(spellings) > 1)), folder / name)


def _natural_order(path: Location) -> list[tuple[int, str]]:
    return [(len(piece) if place % 2 else 0, piece) for place, piece in enumerate(re.split(r"(\d+)", str(path)))]

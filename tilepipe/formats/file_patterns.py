"""Paths with wildcards, or with names of axes in braces, that stand for the files of one image."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tilepipe.errors import RequestError
from tilepipe.geometry.axis_names import role_of
from tilepipe.storage.paths import is_inside, is_there, is_zarr, relative, scan
from tilepipe.storage.urls import Location, Url

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
_OTHER_SUFFIXES = (
    ".jp2",
    ".j2k",
    ".img",
    ".asc",
    ".bil",
    ".bip",
    ".bsq",
    ".dat",
    ".nc",
    ".nc4",
    ".h5",
    ".hdf5",
    ".he5",
)
# Beside other tiles, these are views of them.
_VIEW_SUFFIXES = (".png", ".jpg", ".jpeg", ".vrt")
_IMAGE_SUFFIXES = (*TIFF_SUFFIXES, *_OTHER_SUFFIXES, *_VIEW_SUFFIXES)

_FIELD = re.compile(r"\{(\w+)\}")
_TOKEN = re.compile(r"((?<![^/])\*\*/|\*+|\?|\[!?[^/][^\]/]*\]|\{\w+\})")
_SUFFIX = re.compile(r"\.[A-Za-z0-9]+$")
# A wildcard beside {t} would otherwise leave it only the day, or the year.
_DATE = r"(?:19|20)\d\d[-_.][01]\d[-_.][0-3]\d(?:[T_ -][0-2]\d(?:[-_.:]?[0-5]\d){1,2})?(?!\d)"
# What a field is first taken for, by its role. Failing that, it is any text.
_LIKELY = {"c": r"[^/_. -]+", "z": r"[-+]?\d+(?:\.\d+)?", "t": rf"{_DATE}|\d+(?:\.\d+)?"}


@dataclass(frozen=True)
class FilePattern:
    folder: Location  # its fixed start
    text: str  # the rest; empty for a path that is no pattern

    @classmethod
    def of(cls, path: Location) -> "FilePattern":
        """Whatever exists under its very name is no pattern."""
        folder, parts = root_of(path)
        while parts and (not _TOKEN.search(parts[0]) or is_there(folder / parts[0])):
            folder /= parts.pop(0)
        return cls(folder, "/".join(parts + ["*"] * (parts[-1:] == ["**"])))

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """Those in braces."""
        fields = tuple(dict.fromkeys(_FIELD.findall(self.text)))
        roles = [role for role in map(role_of, fields) if role in _LIKELY]
        if roles and len(set(roles)) < len(fields):
            listed = ", ".join(f"{{{field}}}" for field in fields)
            raise RequestError(
                f"{self.folder / self.text} has {listed}; use {{t}}, {{c}} and {{z}}, and * for the rest"
            )
        return fields if roles else ()

    def names(self) -> list[str]:
        """Of the files that match, from `folder` on. Hidden ones are left out."""
        return [name for name in _files_under(self.folder, self.text.split("/")) if self._match(name)]

    def image_names(self) -> list[str]:
        """Without sidecars and quick looks."""
        by_kind: dict[str, list[str]] = {}
        for name in self.names():
            suffix = name[name.rfind(".") :].lower()
            if suffix in _IMAGE_SUFFIXES or _SUFFIX.search(self.text):
                by_kind.setdefault(".tif" if suffix in TIFF_SUFFIXES else suffix, []).append(name)
        kinds = sorted(by_kind.keys() - _VIEW_SUFFIXES) or sorted(by_kind.keys() - {".vrt"}) or list(by_kind)
        if len(kinds) > 1:
            example = self.folder / f"{self.text.removesuffix('.*')}{kinds[0]}"
            raise RequestError(f"{self.folder} has {' and '.join(kinds)} files; pick one kind, as in '{example}'")
        return by_kind[kinds[0]] if kinds else []

    def would_take(self, path: Location) -> bool:
        """Whether a TIFF of that name would be among `image_names`."""
        is_under = path.suffix.lower() in TIFF_SUFFIXES and is_inside(path, self.folder)
        return is_under and self._match(str(relative(path, self.folder))) is not None

    def values_in(self, name: str) -> tuple[str, ...]:
        """Of the `axes`."""
        found = self._match(name)
        assert found is not None
        return tuple(found[axis] for axis in self.axes)

    def is_hyphenated(self, name: str, axis: str) -> bool:
        """Whether its value begins with a hyphen that is joined to a word, as in slice-001."""
        found = self._match(name)
        assert found is not None
        return found[axis].startswith("-") and name[: found.start(axis)][-1:].isalnum()

    def with_values(self, values: Sequence[str]) -> Location:
        return self.folder / _FIELD.sub(lambda field: values[self.axes.index(field[1])], self.text)

    def images(self) -> list[Location]:
        """A pattern of axes alone for each way in which the wildcards match."""
        pieces, images = _TOKEN.split(self.text), set()
        for found in filter(None, map(self._match, self.image_names())):
            matched = {int(key[1:]): text for key, text in found.groupdict().items() if key.startswith("_")}
            escaped = {place: re.sub(r"[*?\[{]", r"[\g<0>]", text) for place, text in matched.items()}
            images.add("".join(escaped.get(place, piece) for place, piece in enumerate(pieces)))
        return [self.folder / each for each in images]

    def _match(self, name: str) -> re.Match[str] | None:
        return self._expressions[0].fullmatch(name) or self._expressions[1].fullmatch(name)

    @cached_property
    def _expressions(self) -> list[re.Pattern[str]]:
        return [_expression(self.text, self.axes, likely) for likely in (_LIKELY, {})]


def root_of(path: Location) -> tuple[Location, list[str]]:
    """What can be no pattern, and the names that follow."""
    return (Url(path.bucket), list(path.parts[1:])) if isinstance(path, Url) else (Path(), list(path.parts))


def _expression(text: str, axes: Sequence[str], likely: dict[str, str]) -> re.Pattern[str]:
    """Each wildcard is a group that is named after its place among the pieces. The suffix may be in any case."""
    pieces, spelled = _TOKEN.split(text), []
    for place, piece in enumerate(pieces):
        if place % 2 and piece[0] == "{" and (axis := piece[1:-1]) in axes:
            values = likely.get(role_of(axis) or "", "[^/]+?")
            spelled.append(f"(?P={axis})" if piece in pieces[1:place:2] else f"(?P<{axis}>{values})")
        elif place % 2 and piece[0] != "{":
            wildcard = {"**/": "(?:[^/]+/)*", "?": "[^/]"}.get(piece) or "[^/]*?"
            spelled.append(f"(?P<_{place}>{fnmatch.translate(piece)[:-2] if piece[0] == '[' else wildcard})")
        elif place == len(pieces) - 1 and (suffix := _SUFFIX.search(piece)):
            spelled.append(f"{re.escape(piece[: suffix.start()])}(?i:{re.escape(suffix[0])})")
        else:
            spelled.append(re.escape(piece))
    return re.compile("".join(spelled))


def _files_under(folder: Location, parts: Sequence[str]) -> Iterator[str]:
    """In the folders that `parts` may lead to."""
    if isinstance(folder, Path) and not folder.is_dir():
        return
    entries = [entry for entry in scan(folder) if not entry.name.startswith(".") and entry.name != "lost+found"]
    is_deep, wanted = parts[0] == "**" and len(parts) > 1, _expression(_FIELD.sub("*", parts[0]), (), {})
    for entry in entries:
        if not entry.is_dir():
            yield entry.name
        elif len(parts) > 1 and wanted.fullmatch(entry.name) and not is_zarr(inner := folder / entry.name):
            if is_deep and entry.is_symlink():
                continue
            yield from (f"{entry.name}/{name}" for name in _files_under(inner, parts if is_deep else parts[1:]))


def check_outputs_are_no_members(inputs: Iterable[Location], outputs: Iterable[Location]) -> None:
    by_folder: dict[Location, list[FilePattern]] = {}
    for pattern in filter(lambda each: each.text, map(FilePattern.of, inputs)):
        by_folder.setdefault(pattern.folder, []).append(pattern)
    for output in outputs:
        for pattern in (each for folder in output.parents for each in by_folder.get(folder, ())):
            if pattern.would_take(output):
                raise RequestError(
                    f"the output {output} matches {pattern.folder / pattern.text}, so the next run would take it "
                    "for input; choose another folder"
                )

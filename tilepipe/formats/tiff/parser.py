"""Opens a TIFF with tifffile, and turns what it only logs about damage into errors."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tifffile

from tilepipe.errors import InputError, TilepipeError, first_line
from tilepipe.formats.tiff.complaints import complaints_about
from tilepipe.storage.ranges import Pinned
from tilepipe.storage.urls import Location, Url

# tifffile logs these and goes on with fewer pages or tags, or with zeros.
_DAMAGE = re.compile(
    r"invalid (page |value )?offset|invalid circular|corrupted|missing (data offset|required)|invalid TiffData"
    r"|OME series failed to read",
    re.IGNORECASE,
)


class MisfitError(Exception):
    """A description is of other pages than the file has."""


class DoubtError(MisfitError):
    """The file was cut short, or else its description is wrong."""


def damaged(path: Location | Pinned, cause: str) -> InputError:
    return InputError(f"{path} is truncated or damaged ({cause}); copy or export it again")


@contextlib.contextmanager
def parsed(path: Location, **options: Any) -> Iterator[Any]:
    """The open file. The options are tifffile's."""
    with diagnosed(path) as complaints, bare_file(path, **options) as file:
        if complaints:
            raise damaged(path, complaints[0])
        yield file


@contextlib.contextmanager
def bare_file(path: Location, **options: Any) -> Iterator[Any]:
    """For use within `diagnosed`."""
    # Otherwise tifffile looks at a few pages, and takes all the others to be like them, or as far apart.
    source = path.open("rb") if isinstance(path, Url) else path
    with tifffile.TiffFile(source, is_uniform=False, is_scanimage=False, **options) as file:
        file.is_scanimage = file.pages.first.is_scanimage  # type: ignore[attr-defined]
        yield file


@contextlib.contextmanager
def diagnosed(path: Location) -> Iterator[list[str]]:
    """Gives tifffile's complaints so far."""
    with complaints_about(_DAMAGE) as complaints:
        try:
            yield complaints
        except (TilepipeError, PermissionError, FileNotFoundError):
            raise
        except Exception as error:
            raise damaged(path, complaints[0] if complaints else first_line(error)) from error
    if complaints:
        raise damaged(path, complaints[0])

"""Opens a TIFF with tifffile, and turns what it only logs about damage into errors."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tifffile

from tilepipe.errors import InputError, TilepipeError, first_line
from tilepipe.io.tiff.complaints import complaints_about

# tifffile logs these and goes on with fewer pages or tags, or with zeros.
_DAMAGE = re.compile(
    r"invalid (page |value )?offset|invalid circular|corrupted|missing|failed to read|invalid TiffData|out of range",
    re.IGNORECASE,
)


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is truncated or damaged ({cause}); copy or export it again")


@contextlib.contextmanager
def parsed(path: Path, **options: Any) -> Iterator[Any]:
    """The open file. The options are tifffile's."""
    with complaints_about(_DAMAGE) as complaints:
        try:
            # Otherwise tifffile compares a few pages, and decodes all the others like the first.
            with tifffile.TiffFile(path, is_uniform=False, **options) as file:
                file.pages[-1]  # walks the whole chain of directories
                if complaints:
                    raise damaged(path, complaints[0])
                yield file
        except (TilepipeError, PermissionError, FileNotFoundError):
            raise
        except Exception as error:
            raise damaged(path, complaints[0] if complaints else first_line(error)) from error
    if complaints:
        raise damaged(path, complaints[0])

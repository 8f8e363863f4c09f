"""Files that are either whole or not there, also after a power cut."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tilepipe.geometry.pixels import json_number
from tilepipe.storage.retries import retried
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url

# A file's bytes, in pieces.
Content = Sequence[bytes | memoryview]

_MOST_PIECES = 1024  # in one `writev`, on Linux and macOS
# Each file waits for the disk, or for the server, so several are under way at once.
_FILES_AT_ONCE = 8


def read_json(path: Location) -> dict[str, Any]:
    """Empty for a file that is absent or holds no JSON object."""
    try:
        content = json.loads(retried(path.read_bytes) if isinstance(path, Path) else _if_there(path))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


@snapshot(lists=False)
def _if_there(url: Url) -> bytes:
    """A server that may not be listed refuses a name that it lacks."""
    return url.read_bytes() if url.is_file() else b""


def json_bytes(content: Mapping[str, Any], indent: int | None = 2) -> bytes:
    return json.dumps(without_nan(content), indent=indent, allow_nan=False).encode()


def write_json(path: Location, content: Mapping[str, Any], indent: int | None = 2) -> None:
    text = json_bytes(content, indent)
    if isinstance(path, Url):
        path.write_bytes(text)
        return
    part = path.with_name(f"{path.name}.part")

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with part.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
        sync(path.parent)

    retried(write)


def replace_files(top: Path, files: Mapping[str, Content]) -> None:
    """By their paths under `top`, which is never made anew. A file with no content is removed. Safe to repeat."""
    changed = set[Path]()

    def make(folder: Path) -> None:
        if folder != top and not folder.is_dir():
            make(folder.parent)
            folder.mkdir(exist_ok=True)
            changed.add(folder.parent)

    def put(names: Sequence[str]) -> None:
        for name in names:
            _replace(f"{top}/{name}", files[name])

    written = [name for name, content in files.items() if content]
    for parent in {name.rpartition("/")[0] for name in written}:
        make(top / parent)
        changed.add(top / parent)
    for name in files.keys() - written:
        with contextlib.suppress(FileNotFoundError):
            (top / name).unlink()
            changed.add((top / name).parent)
    if (lanes := min(len(written), _FILES_AT_ONCE)) > 1:
        with ThreadPoolExecutor(lanes, "tilepipe-write") as pool:
            list(pool.map(put, (written[lane::lanes] for lane in range(lanes))))
    else:
        put(written)
    for folder in changed:
        sync(folder)


def _replace(path: str, content: Content) -> None:
    """The temporary name is new each time, since a worker that is thought dead may be writing the same file."""
    part, pieces = f"{path}.{os.urandom(8).hex()}.partial", [memoryview(piece) for piece in content]
    descriptor = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        try:
            while pieces:
                count, whole = os.writev(descriptor, pieces[:_MOST_PIECES]), 0
                while whole < len(pieces) and count >= len(pieces[whole]):
                    count, whole = count - len(pieces[whole]), whole + 1
                del pieces[:whole]
                if count:
                    pieces[0] = pieces[0][count:]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.replace(part, path)  # noqa: PTH105 - a Path for each of many small files would cost more than the file
    except BaseException:
        with contextlib.suppress(OSError):
            Path(part).unlink()
        raise


def without_nan(content: Any) -> Any:
    """An input's attributes may hold the NaN that Python's JSON allows and no other does."""
    if isinstance(content, Mapping):
        return {key: without_nan(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(without_nan, content))
    return json_number(content) if isinstance(content, float) else content


def sync_tree(top: Path) -> None:
    for path in top, *top.rglob("*"):
        sync(path)


def remove_tree(folder: Location, *, ignore_errors: bool = False) -> None:
    if isinstance(folder, Url):
        with snapshot(is_fresh=True):
            folder.delete(folder.tree())
    else:
        shutil.rmtree(folder, ignore_errors=ignore_errors)


def move(file: Location, target: Location) -> None:
    """Over any that is there, on one disk or in one bucket."""
    if isinstance(file, Url) and isinstance(target, Url):
        file.copy_to(target)
        file.unlink()
    else:
        assert isinstance(file, Path) and isinstance(target, Path)
        file.replace(target)


def make_folder(folder: Location) -> None:
    """A bucket needs none."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)


def sync(path: Location) -> None:
    if isinstance(path, Url):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Reads an output back through its own metadata, as any program would, and compares it with its manifest."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tilepipe.checkpoint import tiff_tag
from tilepipe.checkpoint.manifest import Manifest, file_checksum, has_outline
from tilepipe.errors import InputError, StoreError, TilepipeError, first_line
from tilepipe.formats.layouts.encoding import checksum_of
from tilepipe.formats.sinks.tiff.levels import TiffLevel, open_tiff_level
from tilepipe.formats.sinks.tiff.sidecars import has_our_sidecar, sidecar_of
from tilepipe.formats.source import Source
from tilepipe.formats.zarr.source import open_array
from tilepipe.geometry.regions import Grid, Region, format_shape
from tilepipe.runtime.dispatch import as_graphs, dispatch
from tilepipe.runtime.workers import Workers
from tilepipe.storage.retries import retried
from tilepipe.storage.urls import Location

# As it is stored, decoded and gathered.
_COPIES_OF_A_TILE = 3

Stored = Source | TiffLevel


@dataclass
class Damage:
    """Each entry has the words that describe it."""

    files: dict[str, str] = field(default_factory=dict)
    tiles: dict[tuple[int, int], str] = field(default_factory=dict)  # by level and number
    unread_levels: set[int] = field(default_factory=set)

    @property
    def problems(self) -> list[str]:
        return [*self.files.values(), *(self.tiles[key] for key in sorted(self.tiles))]


def find_damage(output: Location, manifest: Manifest, workers: Workers, progress: Callable[[int, int], None]) -> Damage:
    damage = Damage(_tiff_problems(output, manifest) if output.is_file() else _store_problems(output, manifest))
    levels: dict[int, Sequence[Stored]] = {}
    for number, level in enumerate(manifest.content["levels"]):
        try:
            levels[number] = open_level(output, manifest, number)
        except StoreError:
            raise
        except TilepipeError as error:
            damage.unread_levels.add(number)
            if output.is_file():
                damage.files[f"level {number}"] = f"level {number} cannot be read: {error}"
            for name in manifest.content["files"]:
                if name.rpartition("/")[0] in level["arrays"] and name.endswith(("zarr.json", ".zarray")):
                    damage.files.setdefault(name, f"{name} does not describe the stored pixels ({error})")
    done, total = 0, sum(math.prod(manifest.grids[level].shape) for level in levels)

    def keep(result: tuple[int, int, str | None]) -> None:
        nonlocal done
        level, number, problem = result
        done += manifest.grids[level].numbered(number).size
        progress(done, total)
        if problem is not None:
            damage.tiles[level, number] = f"{describe_tile(manifest.grids[level], level, number)} {problem}"

    def tasks() -> Iterator[Callable[[], Any]]:
        for level, arrays in levels.items():
            for number, checksum in enumerate(manifest.content["levels"][level]["checksums"]):
                yield partial(_check_tile, arrays, level, number, manifest.grids[level].numbered(number), checksum)

    resources = workers.choices()[0]
    tile_bytes = _COPIES_OF_A_TILE * 8 * math.prod(manifest.grids[0].tile_shape)
    at_once = max(1, min(2 * resources.threads, resources.memory_limit // tile_bytes))
    progress(0, total)
    with workers.executor(resources) as executor:
        dispatch(executor, as_graphs("check", tasks()), at_once, output, keep)
    return damage


def open_level(output: Location, manifest: Manifest, number: int) -> Sequence[Stored]:
    """Its pixels, and their mask if it has one."""
    level = manifest.content["levels"][number]
    arrays: Sequence[Stored] = (
        open_tiff_level(output, manifest.series or 0, number, level)
        if output.is_file()
        else [open_array(output / name) for name in level["arrays"]]
    )
    if any(list(array.shape) != level["shape"] for array in arrays) or arrays[0].dtype.name != level["dtype"]:
        raise InputError(f"they are {format_shape(level['shape'])} {level['dtype']}")
    return arrays


def read_parts(arrays: Sequence[Stored], region: Region) -> list[NDArray[Any]]:
    return [retried(partial(array.read, region)) for array in arrays]


def describe_tile(grid: Grid, level: int, number: int) -> str:
    return f"the tile {grid.numbered(number)}" + f" of level {level}" * bool(level)


def _check_tile(
    arrays: Sequence[Stored], level: int, number: int, tile: Region, checksum: str
) -> tuple[int, int, str | None]:
    try:
        parts = read_parts(arrays, tile)
    except InputError as error:
        return level, number, f"cannot be read: {first_line(error.__cause__ or error)[:120]}"
    if checksum_of(parts) == checksum:
        return level, number, None
    is_blank = parts[0].tobytes() == parts[0].flat[:1].tobytes() * parts[0].size
    return level, number, "is missing: it reads as one value" if is_blank else "does not match its checksum"


def _store_problems(output: Location, manifest: Manifest) -> dict[str, str]:
    problems = {}
    for name, expected in manifest.content["files"].items():
        if name.endswith(("spatial_ref/0", "spatial_ref/c")) and not (output / name).exists():
            continue  # its one value is 0, which xarray does not store when it writes the array again
        if (problem := _file_problem(output / name, expected)) is not None:
            problems[name] = f"{name} {problem}"
    return problems


def _tiff_problems(output: Location, manifest: Manifest) -> dict[str, str]:
    """Of a file that has been edited, only the pixels are known."""
    problems = {}
    if not tiff_tag.is_edited(output) and not tiff_tag.has_whole_head(output):
        problems["directories"] = "its directories, with their tags, do not match their checksum"
    if manifest.content["files"] and manifest.series is None and not has_our_sidecar(output):
        problems["sidecar"] = f"{sidecar_of(output).name} is missing or damaged"
    return problems


def _file_problem(path: Location, expected: Any) -> str | None:
    """`expected` is a checksum, an outline, or None for any content."""
    try:
        is_empty = not retried(lambda: path.stat().st_size)
        if isinstance(expected, str):
            return None if retried(partial(file_checksum, path)) == expected else "does not match its checksum"
        is_whole = not is_empty if expected is None else has_outline(json.loads(retried(path.read_bytes)), expected)
        return None if is_whole else "is damaged"
    except (ValueError, RecursionError):
        return "is damaged"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read: {first_line(error)}"

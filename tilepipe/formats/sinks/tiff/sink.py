"""One TIFF file as an output.

Its tiles wait in a hidden folder beside it. They are joined there, and the whole file then takes its name.
"""

import contextlib
import shutil
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

from tilepipe.checkpoint import run_folder, tiff_tag
from tilepipe.checkpoint.collection import finished_collection
from tilepipe.checkpoint.journal import Journal
from tilepipe.checkpoint.manifest import manifest_content
from tilepipe.checkpoint.record import Record, finished_record
from tilepipe.checkpoint.run_folder import TileGrid
from tilepipe.checkpoint.store_entries import RUN_PREFIX
from tilepipe.errors import RequestError
from tilepipe.formats.ome_xml import ome_document, serialized
from tilepipe.formats.sinks.sink import Result, Sink, examining
from tilepipe.formats.sinks.tiff import sidecars
from tilepipe.formats.sinks.tiff.blueprint import blueprint_of
from tilepipe.formats.sinks.tiff.geotiff import geo_tags
from tilepipe.formats.sinks.tiff.join import LANES, Blueprint, Tag, join
from tilepipe.formats.sinks.tiff.merge import with_image
from tilepipe.formats.sinks.tiff.tags import DESCRIPTION, SOFTWARE, shape_description
from tilepipe.formats.tiff import pam
from tilepipe.storage.atomic_files import sync
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.paths import beside, is_tiff
from tilepipe.storage.urls import AnyLocation, Location
from tilepipe.version import __version__

# With no suffix, so that no pattern takes it for an input.
JOINED = "joined"
FOREIGN = "a TIFF that tilepipe did not write"


class TiffSink(Sink):
    is_tiff = True

    def is_done(self, *, asks_lock: bool = False) -> bool:
        path = self.path
        with examining(path):
            if is_free(self.path):
                self._check_unfinished(self._records(path)[1][0], asks_lock)
            elif not is_tiff(path):
                raise RequestError(f"{path} exists and is no TIFF file, so it is never replaced; choose another path")
            elif self.is_result(finished_record(path), "several images" if finished_collection(path) else FOREIGN):
                return True
            refuse_additions(self.path)
            return False

    @abstractmethod
    def rewrite(self, result: Result, shards: Location, series: int | None) -> None:
        """For a repair, with its `shards` inside `repair_folder`. What lies beside the output is still true of it."""


class DiskTiffSink(TiffSink):
    path: Path

    def has_leftovers(self) -> bool:
        with examining(self.path):
            is_hollow = self._building.is_dir() and not any(self._building.iterdir())
            return is_hollow or repair_folder(self.path).exists() or self._has_replacement()

    def finish(self, journal: Journal, result: Result) -> None:
        write_tiff(self._building / JOINED, result, journal.folder)
        self._place()

    def rewrite(self, result: Result, shards: Location, series: int | None) -> None:
        joined = repair_folder(self.path) / JOINED
        if series is not None:
            write_tiff(image := joined.with_name("image"), result, shards)
            join(with_image(self.path, series, image), joined)
        elif write_tiff(joined, result, shards) and not sidecars.has_our_sidecar(self.path):
            refuse_additions(self.path)
            sidecars.sidecar_of(joined).replace(sidecars.sidecar_of(self.path))
        joined.replace(self.path)
        sync(self.path.parent)

    @staticmethod
    def _records(path: Location) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
        new = beside(path, "new")
        return finished_record(path), [finished_record(new / JOINED) or run_folder.read_checkpoint(new)]

    @property
    def _building(self) -> Path:
        return beside(self.path, "new")

    def _has_replacement(self) -> bool:
        is_whole = (finished_record(self._building / JOINED) or {}).get("job") == self.job
        return is_whole and (self.overwrite or self.update or is_free(self.path))

    def _recover(self) -> bool:
        shutil.rmtree(repair_folder(self.path), ignore_errors=True)
        with contextlib.suppress(OSError):
            self._building.rmdir()
        if not self._has_replacement() or self.is_done():
            return False
        self._place()
        return True

    def _journal(self, record: Record, grid: TileGrid, tiles: int) -> Journal:
        for path in self._building / JOINED, sidecars.sidecar_of(self._building / JOINED):
            path.unlink(missing_ok=True)
        return run_folder.begin(self._building, record, grid, tiles)

    def _place(self) -> None:
        joined = self._building / JOINED
        # Freeing a large file takes a good part of the time that writing it did.
        shards = [each for each in self._building.glob(f"{RUN_PREFIX}*/**/[0-9]*") if each.is_file()]
        in_lanes(partial(Path.unlink, missing_ok=True), shards, LANES)
        run_folder.tidy(self._building)
        if self.is_done():  # asked again for its refusals, since the building may have taken hours
            shutil.rmtree(self._building)
            return
        is_needed = pam.SUFFIX in tiff_tag.read_tag(joined)["manifest"]["files"]
        sidecars.replace_sidecars(joined, self.path, is_needed=is_needed)
        joined.replace(self.path)
        sync(self.path.parent)
        shutil.rmtree(self._building, ignore_errors=True)


def refuse_additions(path: Location) -> None:
    if tiff_tag.is_edited(path):
        raise RequestError(f"{path} is not replaced, since another program has edited it; move it away")
    if (addition := sidecars.first_addition(path)) is not None:
        raise RequestError(f"{path} is not written, since GDAL would apply {addition} to it; move that away")


def is_free(path: Location) -> bool:
    """`mktemp` leaves an empty file."""
    return not path.exists() or (path.is_file() and not path.stat().st_size)


def repair_folder(path: AnyLocation) -> AnyLocation:
    return beside(path, "repair")


def write_tiff(path: Location, result: Result, shards: Location) -> bool:
    """Gives whether it has a sidecar."""
    blueprint, has_sidecar = prepare_tiff(path, result, shards)
    join(blueprint, path)
    return has_sidecar


def prepare_tiff(path: Location, result: Result, shards: Location) -> tuple[Blueprint, bool]:
    """Writes just the sidecar of `path`, if it needs one."""
    layout, metadata = result.layout, result.metadata
    tags, lost_crs = geo_tags(layout, metadata)
    has_sidecar = sidecars.write_sidecar(path, layout, metadata, lost_crs)
    manifest = manifest_content(result.record, result.levels, {pam.SUFFIX: None} if has_sidecar else {}, result.recipe)
    description = shape_description(layout, metadata) if layout.name == "array" else None
    if layout.name == "ome":
        array = layout.levels[0]
        description = serialized(ome_document(array.axis_names, array.shape, array.dtype, metadata))
    texts = {
        DESCRIPTION: description,
        SOFTWARE: f"tilepipe {__version__}".encode(),
        tiff_tag.TAG: tiff_tag.tag_value({"tilepipe": result.record, "manifest": manifest}),
    }
    first_tags = tags | {code: Tag.text(each) for code, each in texts.items() if each}
    return blueprint_of(layout, metadata, first_tags, shards), has_sidecar

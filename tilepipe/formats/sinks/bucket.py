"""Outputs in a bucket. Whatever their kind, they are built in a hidden folder beside them, and only there."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilepipe.checkpoint import run_folder
from tilepipe.checkpoint.folders import Documents
from tilepipe.checkpoint.journal import Journal
from tilepipe.checkpoint.manifest import manifest_document
from tilepipe.checkpoint.placing import place, rewritten
from tilepipe.checkpoint.record import Record, finished_record
from tilepipe.checkpoint.run_folder import CHECKPOINT, TileGrid, read_checkpoint
from tilepipe.formats.layouts.documents import describe_output
from tilepipe.formats.sinks.sink import Result, Sink
from tilepipe.formats.sinks.tiff import sidecars
from tilepipe.formats.sinks.tiff.join import join
from tilepipe.formats.sinks.tiff.merge import with_image
from tilepipe.formats.sinks.tiff.sink import JOINED, TiffSink, prepare_tiff, refuse_additions, repair_folder, write_tiff
from tilepipe.formats.sinks.zarr import ZarrSink
from tilepipe.storage.atomic_files import json_bytes, move, remove_tree, write_json
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.lease import check_lease
from tilepipe.storage.paths import beside
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.store import Status
from tilepipe.storage.urls import Location, Url


class _BucketSink(Sink):
    path: Url

    def has_leftovers(self) -> bool:
        return self._is_spent() or repair_folder(self.path).is_dir() or self._has_repair_inside()

    @staticmethod
    def _records(path: Location) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
        return finished_record(path), [read_checkpoint(beside(path, "new"))]

    @property
    def _building(self) -> Url:
        return beside(self.path, "new")

    def _recover(self) -> bool:
        is_spent, checkpoint = self._is_spent(), read_checkpoint(self._building)
        if self._has_repair_inside():
            run_folder.tidy(self.path)
        if repair_folder(self.path).is_dir():
            remove_tree(repair_folder(self.path))
        if is_spent:
            self._tidy(is_marked=(self.path / CHECKPOINT).is_file() and finished_record(self.path) is not None)
        return is_spent and checkpoint.get("job") == self.job

    def _journal(self, record: Record, grid: TileGrid, tiles: int) -> Journal:
        folder, earlier = self._building, read_checkpoint(self._building)
        if earlier.get("job") != self.job or run_folder.grid_in(earlier) != grid:
            checkpoint = {**record, **grid._asdict(), "tiles": tiles, "replaces": _version_of(self.path)}
            if folder.is_dir():
                remove_tree(folder)
            write_json(folder / CHECKPOINT, checkpoint, indent=None)
        return Journal(run_folder.run_in_bucket(folder, self.job, grid), self.job, len(grid.lower))

    def _is_spent(self) -> bool:
        """Whether the hidden folder is of a run that finished, or holds only what a late worker wrote."""
        if not self._building.is_dir():
            return False
        if not (checkpoint := read_checkpoint(self._building)):
            return True
        is_its = (finished_record(self.path) or {}).get("job") == checkpoint.get("job", "")
        return is_its and _version_of(self.path) != checkpoint.get("replaces")

    def _has_repair_inside(self) -> bool:
        return not self.is_tiff and finished_record(self.path) is not None and run_folder.has_runs(self.path)

    def _tidy(self, *, is_marked: bool) -> None:
        """The checkpoint goes last, for `_is_spent`."""
        check_lease(self.path)
        with snapshot(is_fresh=True):
            names = self._building.tree().keys() - {CHECKPOINT}
        hidden = [f"{self._building.name}/{name}" for name in names]
        self.path.parent.delete([*hidden, *[f"{self.path.name}/{CHECKPOINT}"] * is_marked])
        (self._building / CHECKPOINT).unlink()


class BucketZarrSink(_BucketSink, ZarrSink):
    def finish(self, journal: Journal, result: Result) -> None:
        folder, record = journal.folder, result.record
        assert isinstance(folder, Url)
        journal.flush()

        def describe(into: Path) -> Documents:
            documents = describe_output(result.layout, result.metadata, record, folder, into)
            return documents | manifest_document(record, result.levels, documents, into, result.recipe)

        described = upload_described(describe, folder)
        with snapshot(is_fresh=True):
            self._building.tree()  # which answers for the checkpoint too
            files = _tiles_in(folder, result) | described
            self.is_done()  # asked again for its refusals, since the building may have taken hours
        place(folder, files, self.path, record)
        self._tidy(is_marked=True)


class BucketTiffSink(_BucketSink, TiffSink):
    """The file is joined straight into its place, where it replaces the old one at once and only when whole."""

    def finish(self, journal: Journal, result: Result) -> None:
        folder, joined = journal.folder, self._building / JOINED
        assert isinstance(folder, Url)
        journal.flush()
        with snapshot(is_fresh=True):
            _tiles_in(folder, result)
            blueprint, has_sidecar = prepare_tiff(joined, result, folder)

        @snapshot(is_fresh=True)
        def at_the_end() -> None:
            self._building.tree()  # which answers for the checkpoint too
            _tiles_in(folder, result)
            self.is_done()  # for its refusals
            check_lease(self.path)
            sidecars.replace_sidecars(joined, self.path, is_needed=has_sidecar)

        join(blueprint, self.path, at_the_end)
        self._tidy(is_marked=False)

    @snapshot(is_fresh=True)
    def rewrite(self, result: Result, shards: Location, series: int | None) -> None:
        image = repair_folder(self.path) / JOINED
        if series is not None:
            write_tiff(image, result, shards)
            blueprint = with_image(self.path, series, image)
        else:
            blueprint, has_sidecar = prepare_tiff(image, result, shards)
            if has_sidecar and not sidecars.has_our_sidecar(self.path):
                refuse_additions(self.path)
                move(sidecars.sidecar_of(image), sidecars.sidecar_of(self.path))
        join(blueprint, self.path, lambda: check_lease(self.path))


def upload_described(describe: Callable[[Path], Documents], folder: Url) -> dict[str, Status]:
    """The documents, and the coordinate arrays that `describe` writes into a folder on this machine."""
    with tempfile.TemporaryDirectory(prefix="tilepipe-") as name:
        documents = describe(local := Path(name))
        contents: dict[str, bytes | Path] = {key: json_bytes(each) for key, each in documents.items()}
        contents |= {str(path.relative_to(local)): path for path in local.rglob("*") if path.is_file()}

        def upload(key: str) -> Status:
            return (folder / key).write_bytes(each.read_bytes() if isinstance(each := contents[key], Path) else each)

        return dict(zip(contents, in_lanes(upload, contents), strict=True))


def _tiles_in(folder: Url, result: Result) -> dict[str, Status]:
    """Their objects, each of which must still be the one that this run knows the checksum of."""
    found, files = folder.tree(), dict[str, Status]()
    for number, level in ((number, result.layout.level(number)) for number in range(len(result.layout.levels))):
        for place_in_level, tile in enumerate(level.tiles):
            if level.stamp(folder, tile) != result.tiles[number][place_in_level].stamp:
                raise rewritten(folder)
            files |= {key: found[key] for key in level.keys(tile) if key in found}
    return files


def _version_of(output: Url) -> list[object] | None:
    """Of the object that has its record."""
    found = next(filter(Url.is_file, (output, output / "zarr.json", output / ".zattrs")), None)
    return None if found is None else [(status := found.stat()).tag, int(status.st_mtime)]

"""An output of several images: an OME-Zarr plate or series, or one OME-TIFF.

Each image is built as an output of its own, in a hidden folder. When all are whole, they take the output's place.
"""

import contextlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from tilepipe.checkpoint import collection
from tilepipe.checkpoint.collection import finished_collection, member_records
from tilepipe.checkpoint.placing import place
from tilepipe.checkpoint.record import job_hash
from tilepipe.checkpoint.run_folder import CHECKPOINT
from tilepipe.errors import OutputBusyError, RequestError, StoreError
from tilepipe.formats import ome_xml
from tilepipe.formats.collections import Collection, Member
from tilepipe.formats.layouts.ome import ome_group
from tilepipe.formats.layouts.stored_array import group_documents
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.sinks import additions
from tilepipe.formats.sinks.choice import sink_for
from tilepipe.formats.sinks.sink import Sink, examining, held, writing
from tilepipe.formats.sinks.tiff import sidecars
from tilepipe.formats.sinks.tiff import sink as tiff
from tilepipe.formats.sinks.tiff.join import join
from tilepipe.formats.sinks.tiff.merge import merged
from tilepipe.formats.sinks.zarr import end_swap, swap_in
from tilepipe.geometry.regions import Shape
from tilepipe.storage.atomic_files import make_folder, move, read_json, remove_tree, sync, write_json
from tilepipe.storage.lease import check_lease
from tilepipe.storage.paths import beside, is_tiff, is_zarr
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url
from tilepipe.version import __version__

_IMAGES = "images"
_HIDDEN = re.compile(r"(^|/)\.[^/]+\.tilepipe-")  # what a late worker may have left beside an image
_log = logging.getLogger("tilepipe")


class Image(NamedTuple):
    """One of the results, along the output's axes."""

    sink: Sink
    names: tuple[str, ...]
    shape: Shape
    metadata: Metadata


@dataclass(frozen=True)
class Container(ABC):
    path: Location
    input: Location
    collection: Collection
    overwrite: bool
    update: bool

    @abstractmethod
    def place_of(self, member: Member) -> Location:
        """While it is built."""

    def is_done(self, images: Sequence[Image]) -> bool:
        """Refuses what may not be written over. Changes nothing."""
        with examining(self.path):
            if self._is_free():
                begun = read_json(self._folder / CHECKPOINT)
                if begun.get("job", job := _hash_of(images)) != job and not self._may_replace(begun):
                    raise self._refusal("is the unfinished output of another job", begun)
            elif (finished := finished_collection(self.path)) is None:
                if not self.overwrite:
                    raise RequestError(f"{self.path} already holds another image; add --overwrite to replace it")
            elif finished["images"] != [member.path for member in self.collection.members]:
                if not self._may_replace(finished):
                    raise self._refusal("already holds other images", finished)
            else:
                # An image that is lost is made again, like one that is out of date.
                records = (each or {"input": finished["input"]} for each in member_records(self.path).values())
                sinks = (
                    replace(each.sink, path=self.path, overwrite=self.overwrite, update=self.update) for each in images
                )
                if all([sink.is_result(record, "") for sink, record in zip(sinks, records, strict=True)]):  # noqa: C419
                    return True
            self._refuse_additions()
            return False

    def has_leftovers(self, images: Sequence[Image]) -> bool:
        """For an output that is done: whether a run died while it tidied up."""
        is_spent = self._folder.exists() and read_json(self._folder / CHECKPOINT).get("job") in (None, _hash_of(images))
        return is_spent or any(beside(self.path, purpose).exists() for purpose in ("old", "trash"))

    @contextlib.contextmanager
    def claim(self, images: Sequence[Image]) -> Iterator[bool]:
        """Holds the output. Gives whether its images are to be built, or else it is done."""
        with held(self.path):
            with writing(self.path), snapshot(is_fresh=True):
                if isinstance(self.path, Path):
                    end_swap(self.path)
                is_done, job = self.is_done(images), _hash_of(images)
                is_other = not is_done and read_json(self._folder / CHECKPOINT).get("job") != job
                if self._folder.exists() and (is_other or (is_done and self.has_leftovers(images))):
                    self._tidy()
                if not is_done:
                    write_json(self._folder / CHECKPOINT, {**self._described()[collection.ATTRIBUTE], "job": job})
                    make_folder(self._folder / _IMAGES)
            try:
                yield not is_done
            except BaseException:
                # With nothing stored, a corrected command should not need --overwrite.
                with contextlib.suppress(StoreError, OutputBusyError), snapshot(is_fresh=True):
                    if not is_done and not _has_files(self._folder / _IMAGES):
                        check_lease(self.path)
                        remove_tree(self._folder, ignore_errors=True)
                raise

    def finish(self, images: Sequence[Image]) -> None:
        with writing(self.path), snapshot(is_fresh=True):
            check_lease(self.path)
            self._assemble(images)
            sync(self.path.parent)
            self._tidy()

    def _tidy(self) -> None:
        if isinstance(self.path, Url) and finished_collection(self.path) and (self.path / CHECKPOINT).is_file():
            (self.path / CHECKPOINT).unlink()
        (self._folder / CHECKPOINT).unlink(missing_ok=True)
        remove_tree(self._folder)

    @abstractmethod
    def _is_free(self) -> bool:
        """Refuses what is of another kind."""

    @abstractmethod
    def _refuse_additions(self) -> None: ...

    @abstractmethod
    def _assemble(self, images: Sequence[Image]) -> None: ...

    @property
    def _folder(self) -> Location:
        return beside(self.path, "images")

    def _described(self) -> dict[str, Any]:
        made = {"format": collection.FORMAT_VERSION, "version": __version__, "input": {"path": str(self.input)}}
        return {collection.ATTRIBUTE: {**made, "images": [member.path for member in self.collection.members]}}

    def _document(self, images: Sequence[Image]) -> Element:
        documents = [
            ome_xml.ome_document(each.names, each.shape, np.dtype(each.sink.work["dtype"]), each.metadata)
            for each in images
        ]
        root = ome_xml.merged(documents, origin.text if (origin := images[0].metadata.ome_xml) else "")
        if self.collection.is_plate:
            ome_xml.add_plate(root, self.collection.groups, [member.path for member in self.collection.members])
        return root

    def _may_replace(self, made_by: dict[str, Any]) -> bool:
        return self.overwrite or (self.update and made_by.get("input") == {"path": str(self.input)})

    def _refusal(self, state: str, made_by: dict[str, Any]) -> RequestError:
        flags = "--overwrite" + " or --update" * replace(self, update=True)._may_replace(made_by)
        return RequestError(f"{self.path} {state}; add {flags} to replace it")


class ZarrContainer(Container):
    def place_of(self, member: Member) -> Location:
        return self._folder / _IMAGES / member.path

    def _is_free(self) -> bool:
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return True
        if isinstance(self.path, Url) and not is_zarr(self.path) and read_json(self.path / CHECKPOINT).get("images"):
            return True  # a run died while it placed them
        if not is_zarr(self.path):
            raise RequestError(f"{self.path} exists and is no Zarr store, so it is never replaced; choose another path")
        return False

    def _refuse_additions(self) -> None:
        if not self._is_free():
            additions.refuse_additions(self.path)

    def _assemble(self, images: Sequence[Image]) -> None:
        store, version = self._folder / _IMAGES, images[0].sink.work["storage"]["zarr_format"]
        groups = dict(self.collection.groups)
        if not groups:
            groups = {
                "": {"bioformats2raw.layout": 3},
                "OME": {"series": [each.path for each in self.collection.members]},
            }
            if all(each.sink.work["dtype"] in ome_xml.PIXEL_TYPES for each in images):
                make_folder(store / "OME")
                (store / "OME/METADATA.ome.xml").write_bytes(
                    ome_xml.serialized(ome_xml.without_pages(self._document(images)))
                )
                sync(store / "OME/METADATA.ome.xml")
                sync(store / "OME")
        for path in sorted(groups, reverse=True):
            attributes = ome_group(groups[path], version) | ({} if path else self._described())
            for name, document in reversed(group_documents(path, version, attributes).items()):
                write_json(store / name, document)
        if isinstance(store, Url) and isinstance(self.path, Url):
            self._refuse_additions()
            files = {name: each for name, each in store.tree().items() if not _HIDDEN.search(name)}
            place(store, files, self.path, read_json(self._folder / CHECKPOINT))
        elif self._is_free():
            move(store, self.path)
        else:
            assert isinstance(store, Path) and isinstance(self.path, Path)
            swap_in(store, self.path)


class TiffContainer(Container):
    def place_of(self, member: Member) -> Location:
        return self._folder / _IMAGES / f"{member.name}.ome.tif"

    def _is_free(self) -> bool:
        if not tiff.is_free(self.path) and not is_tiff(self.path):
            raise RequestError(f"{self.path} exists and is no TIFF file, so it is never replaced; choose another path")
        return tiff.is_free(self.path)

    def _refuse_additions(self) -> None:
        tiff.refuse_additions(self.path)

    def _assemble(self, images: Sequence[Image]) -> None:
        joined, files = self._folder / "joined", list(map(self.place_of, self.collection.members))
        blueprint = merged(files, ome_xml.serialized(self._document(images)), self._described())
        if any(sidecars.sidecar_of(each).exists() for each in files[1:]):
            _log.warning(
                "note: GDAL has a sidecar only for a file's first image, so the others lack their classes or CRS"
            )
        if is_needed := sidecars.sidecar_of(files[0]).exists():
            sidecars.sidecar_of(joined).write_bytes(sidecars.sidecar_of(files[0]).read_bytes())

        @snapshot(is_fresh=True)
        def at_the_end() -> None:
            self.is_done(images)  # for its refusals, since the building may have taken hours
            check_lease(self.path)
            sidecars.replace_sidecars(joined, self.path, is_needed=is_needed)

        if isinstance(self.path, Url):
            join(blueprint, self.path, at_the_end)
        else:
            join(blueprint, joined)
            at_the_end()
            move(joined, self.path)


def _has_files(folder: Location) -> bool:
    return folder.is_dir() if isinstance(folder, Url) else any(each.is_file() for each in folder.rglob("*"))


def container_for(path: Location) -> type[Container]:
    return TiffContainer if sink_for(path).is_tiff else ZarrContainer


def _hash_of(images: Sequence[Image]) -> str:
    return job_hash("", {}, {"images": [each.sink.job for each in images]})

"""An output of several images: an OME-Zarr plate or series, or one OME-TIFF.

Each image is built as an output of its own, in a hidden folder. When all are whole, they take the output's place.
"""

import contextlib
import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from tilepipe.checkpoint import collection
from tilepipe.checkpoint.collection import finished_collection, member_records
from tilepipe.checkpoint.record import job_hash
from tilepipe.checkpoint.run_folder import CHECKPOINT
from tilepipe.errors import RequestError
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
from tilepipe.formats.sinks.tiff.merge import merge
from tilepipe.formats.sinks.zarr import end_swap, swap_in
from tilepipe.geometry.regions import Shape
from tilepipe.storage.atomic_files import read_json, sync, sync_tree, write_json
from tilepipe.storage.paths import beside, is_tiff, is_zarr
from tilepipe.version import __version__

_IMAGES = "images"
_log = logging.getLogger("tilepipe")


class Image(NamedTuple):
    """One of the results, along the output's axes."""

    sink: Sink
    names: tuple[str, ...]
    shape: Shape
    metadata: Metadata


@dataclass(frozen=True)
class Container(ABC):
    path: Path
    input: Path
    collection: Collection
    overwrite: bool
    update: bool

    @abstractmethod
    def place_of(self, member: Member) -> Path:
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
            with writing(self.path):
                end_swap(self.path)
                is_done, job = self.is_done(images), _hash_of(images)
                is_other = not is_done and read_json(self._folder / CHECKPOINT).get("job") != job
                if self._folder.exists() and (is_other or (is_done and self.has_leftovers(images))):
                    (self._folder / CHECKPOINT).unlink(missing_ok=True)
                    shutil.rmtree(self._folder)
                if not is_done:
                    write_json(self._folder / CHECKPOINT, {**self._described()[collection.ATTRIBUTE], "job": job})
                    (self._folder / _IMAGES).mkdir(exist_ok=True)
            try:
                yield not is_done
            except BaseException:
                # With nothing stored, a corrected command should not need --overwrite.
                if not is_done and not any(each.is_file() for each in (self._folder / _IMAGES).rglob("*")):
                    shutil.rmtree(self._folder, ignore_errors=True)
                raise

    def finish(self, images: Sequence[Image]) -> None:
        with writing(self.path):
            self._assemble(images)
            sync(self.path.parent)
            (self._folder / CHECKPOINT).unlink()
            shutil.rmtree(self._folder)

    @abstractmethod
    def _is_free(self) -> bool:
        """Refuses what is of another kind."""

    @abstractmethod
    def _refuse_additions(self) -> None: ...

    @abstractmethod
    def _assemble(self, images: Sequence[Image]) -> None: ...

    @property
    def _folder(self) -> Path:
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
    def place_of(self, member: Member) -> Path:
        return self._folder / _IMAGES / member.path

    def _is_free(self) -> bool:
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return True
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
                (store / "OME").mkdir(exist_ok=True)
                (store / "OME/METADATA.ome.xml").write_bytes(
                    ome_xml.serialized(ome_xml.without_pages(self._document(images)))
                )
                sync_tree(store / "OME")
        for path in sorted(groups, reverse=True):
            attributes = ome_group(groups[path], version) | ({} if path else self._described())
            for name, document in reversed(group_documents(path, version, attributes).items()):
                write_json(store / name, document)
        if self._is_free():
            store.replace(self.path)
        else:
            swap_in(store, self.path)


class TiffContainer(Container):
    def place_of(self, member: Member) -> Path:
        return self._folder / _IMAGES / f"{member.name}.ome.tif"

    def _is_free(self) -> bool:
        if not tiff.is_free(self.path) and not is_tiff(self.path):
            raise RequestError(f"{self.path} exists and is no TIFF file, so it is never replaced; choose another path")
        return tiff.is_free(self.path)

    def _refuse_additions(self) -> None:
        tiff.refuse_additions(self.path)

    def _assemble(self, images: Sequence[Image]) -> None:
        joined, files = self._folder / "joined", list(map(self.place_of, self.collection.members))
        merge(files, ome_xml.serialized(self._document(images)), self._described(), joined)
        self.is_done(images)  # for its refusals, since the building may have taken hours
        if any(sidecars.sidecar_of(each).exists() for each in files[1:]):
            _log.warning(
                "note: GDAL has a sidecar only for a file's first image, so the others lack their classes or CRS"
            )
        if is_needed := sidecars.sidecar_of(files[0]).exists():
            shutil.copyfile(sidecars.sidecar_of(files[0]), sidecars.sidecar_of(joined))
        sidecars.replace_sidecars(joined, self.path, is_needed=is_needed)
        joined.replace(self.path)


def container_for(path: Path) -> type[Container]:
    return TiffContainer if sink_for(path) is tiff.TiffSink else ZarrContainer


def _hash_of(images: Sequence[Image]) -> str:
    return job_hash("", {}, {"images": [each.sink.job for each in images]})

"""The images of an input that holds several: a plate's fields, a file's series, and an image's labels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilepipe.errors import InputError
from tilepipe.formats.metadata import MICROSCOPY
from tilepipe.formats.source import Source
from tilepipe.options import ALL_SERIES, ImageOptions
from tilepipe.storage.failures import failing_as, reading_input
from tilepipe.storage.paths import is_inside, is_there, is_tiff, is_zarr, relative
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location

LABELS = "labels"
_ZIPS = (".zip", ".ozx")


class Member(NamedTuple):
    name: str  # as `{series}` gives it
    path: str  # in a Zarr container
    picks: Mapping[str, Any]  # the options that open it


class Collection(NamedTuple):
    members: list[Member]
    # OME-Zarr's attributes of a plate and its wells, by their paths. Empty for a plain series.
    groups: Mapping[str, Mapping[str, Any]] = {}

    @property
    def is_plate(self) -> bool:
        return bool(self.groups)


@snapshot()
def collection_in(path: Location, options: ImageOptions, *, wants_each: bool) -> Collection | None:
    """None for a job of one image. `wants_each` says that the output's name has a place for the series."""
    if options.array is not None or options.series not in (None, ALL_SERIES):
        name = str(options.series) if options.array is None else _flat(options.array)
        return Collection([Member(name, "0", {})]) if wants_each else None
    wants_all = wants_each or options.series == ALL_SERIES
    with reading_input(path):
        if (is_there(path) and path.is_dir() and is_zarr(path)) or (
            isinstance(path, Path) and path.suffix.lower() in _ZIPS
        ):
            return _in_store(path, wants_all)
        if wants_all and is_tiff(path):
            from tilepipe.formats.tiff.source import series_in

            return _series([(str(each or 0), {"series": each}) for each in series_in(path)])
    return _series([("0", {})]) if wants_all else None


def labels_of(source: Source) -> dict[str, str]:
    """The label images of an OME-Zarr image: what `--array` calls each, by its name."""
    path, array = source.path, source.choice.get("array")
    if not isinstance(array, str) or source.metadata.domain != MICROSCOPY:
        return {}
    from tilepipe.formats.zarr.image_choice import ome_image_of, store_root
    from tilepipe.formats.zarr.nodes import is_node, open_node
    from tilepipe.formats.zarr.ome import ome_attributes

    with failing_as(InputError, f"the labels in {path} cannot be read", Exception):
        root = store_root(path)
        image, _ = ome_image_of(root / array) or (None, 0)
        if image is None or not is_inside(image.folder, root) or not is_node(folder := image.folder / LABELS):
            return {}
        names = map(_inner_path, ome_attributes(open_node(folder)).get(LABELS, ()))
        return {name: str(relative(folder / name, root)) for name in names if is_node(folder / name)}


def _series(images: list[tuple[str, Mapping[str, Any]]]) -> Collection:
    members = (Member(name, str(number), {"series": None, **picks}) for number, (name, picks) in enumerate(images))
    return Collection(list(members))


def _in_store(path: Location, wants_all: bool) -> Collection | None:
    from tilepipe.formats.zarr.image_choice import image_names, store_root
    from tilepipe.formats.zarr.nodes import is_node, open_node
    from tilepipe.formats.zarr.ome import ome_attributes

    with failing_as(InputError, f"the Zarr metadata in {path} cannot be read", Exception):
        root = store_root(path)
        plate = ome_attributes(open_node(root)).get("plate") if is_node(root) else None
        if plate is None:
            names = image_names(root) if wants_all else []
            return _series([(_flat(name) or "0", {"array": name or None}) for name in names]) if names else None
        members, groups = list[Member](), {"": {"plate": plate}}
        for name in (_inner_path(each["path"]) for each in plate["wells"]):
            if not is_node(root / name):
                raise InputError(f"the plate {path} lists the well {name}, which is missing; copy it again")
            groups[name.partition("/")[0]], groups[name] = {}, {"well": ome_attributes(open_node(root / name))["well"]}
            fields = (f"{name}/{_inner_path(each['path'])}" for each in groups[name]["well"]["images"])
            members += [Member(_flat(each), each, {"series": None, "array": each}) for each in fields]
        if not members or len({each.name for each in members}) < len(members):
            raise InputError(f"the plate {path} lists {'a field twice' if members else 'no field'}")
        return Collection(members, groups)


def _inner_path(name: str) -> str:
    """These become paths in the output."""
    if any(not part or part.startswith(".") or "\0" in part for part in name.split("/")):
        raise ValueError(f"{name!r} is no path inside it")
    return name


def _flat(name: str) -> str:
    return name.strip("/").replace("/", "_")

"""What users have added to a Zarr output, with all its images and their labels. Replacing it would lose that."""

from tilepipe.checkpoint.collection import finished_collection
from tilepipe.checkpoint.manifest import read_manifest
from tilepipe.checkpoint.record import finished_record
from tilepipe.checkpoint.run_folder import is_unfinished
from tilepipe.checkpoint.store_entries import first_addition, first_addition_around
from tilepipe.errors import InputError, RequestError
from tilepipe.formats.collections import LABELS
from tilepipe.formats.layouts.encoding import checksum_of
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location, Url


def refuse_additions(store: Location) -> None:
    with snapshot():
        if isinstance(store, Url):
            store.tree()  # one listing then answers for every folder
        addition = _addition(store)
    if addition is not None:
        raise RequestError(f"{store} is not replaced, since {addition}; move that away, or the whole store")


def is_carried_label(store: Location) -> bool:
    return any(each.name == LABELS and LABELS in (finished_record(each.parent) or {}) for each in store.parents)


def _addition(store: Location) -> str | None:
    if (collection := finished_collection(store)) is not None:
        images = (store / name for name in collection["images"] if (store / name).exists())
        return first_addition_around(store, set(collection["images"])) or next(
            filter(None, map(_addition, images)), None
        )
    record = finished_record(store)
    if is_carried_label(store) and _is_edited(store):
        return f"{store} has been edited"
    if not (names := (record or {}).get(LABELS)):
        return first_addition(store, record)
    labels = [path for name in names if (path := store / LABELS / name).exists() and not is_unfinished(path)]
    return (
        first_addition(store, record, [store / LABELS])
        or first_addition_around(store / LABELS, names)
        or next(filter(None, map(_addition, labels)), None)
    )


def _is_edited(label: Location) -> bool:
    """Viewers paint into labels in place."""
    from tilepipe.formats.zarr.source import open_array

    if (record := finished_record(label)) is None or (manifest := read_manifest(label, record)) is None:
        return True
    level = manifest.content["levels"][0]
    try:
        array = open_array(label / level["arrays"][0])
        tiles = zip(manifest.grids[0], level["checksums"], strict=True)
        return any(checksum_of([array.read(tile)]) != checksum for tile, checksum in tiles)
    except (InputError, RequestError):
        return True

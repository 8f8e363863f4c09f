"""Makes a Zarr store in a bucket of one that is whole in a hidden folder.

A bucket cannot rename, so the server copies each object. Workers write only into the hidden folder, so one that
outlives its run never touches an output. From the first deletion until the root's metadata has come, a checkpoint in
the output says that it is unfinished, and the hidden folder still has all that a rerun needs.
"""

import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tilepipe.checkpoint.run_folder import CHECKPOINT
from tilepipe.checkpoint.store_entries import could_belong
from tilepipe.errors import RequestError, RunError
from tilepipe.storage.atomic_files import write_json
from tilepipe.storage.lanes import in_lanes
from tilepipe.storage.lease import check_lease
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.store import Status
from tilepipe.storage.urls import ZARR_METADATA, Url

_COPIES_AT_ONCE = 256
_PENDING_SECONDS = 240
# With any of these, a reader opens an array or a group.
_OPENING = (*ZARR_METADATA, ".zmetadata")


def place(folder: Url, files: Mapping[str, Status], output: Url, checkpoint: Mapping[str, Any]) -> None:
    """These `files` of `folder`, in just these versions, become all that `output` holds beside the checkpoint."""
    check_lease(output)
    old = _listed(output)
    old.pop(CHECKPOINT, None)
    _refuse_others(output, old)
    write_json(output / CHECKPOINT, checkpoint, indent=None)
    for stage in 2, 1, 0:
        check_lease(output)
        output.delete(name for name in old if _stage(name) == stage and (stage or name not in files))
    if old:  # An empty chunk passes for a folder's marker in listings, but would spoil the new array.
        empty = (
            key[len(output.key) + 1 :] for key, status in output.store.everything(output.key) if not status.st_size
        )
        check_lease(output)
        output.delete(name for name in empty if name not in files and could_belong(name))

    def copy(name: str) -> None:
        check_lease(output)
        try:
            (folder / name).copy_to(output / name)
        except FileNotFoundError:
            raise rewritten(folder) from None

    # Where an ETag is the content's hash, it shows what a killed run has copied.
    is_there = {name: name in old and old[name].tag == status.tag for name, status in files.items()}
    in_lanes(copy, (name for name in files if not _stage(name) and not is_there[name]), _COPIES_AT_ONCE)
    _check_copies(folder, {name: status for name, status in files.items() if not _stage(name)}, files, output)
    in_lanes(copy, (name for name in files if _stage(name) == 1), _COPIES_AT_ONCE)
    for name in sorted((name for name in files if _stage(name) == 2), key=ZARR_METADATA.__contains__):
        copy(name)


def rewritten(folder: Url) -> RunError:
    return RunError(f"the tiles in {folder.parent} were changed, as by a worker of an earlier run; run again to resume")


def _check_copies(folder: Url, copied: Mapping[str, Status], files: Mapping[str, Status], output: Url) -> None:
    sources, found = in_lanes(_listed, (folder, output))
    if any(name not in sources or sources[name].tag != status.tag for name, status in files.items()):
        raise rewritten(folder)
    # Azure may answer before a copy is whole.
    deadline = time.monotonic() + _PENDING_SECONDS
    while any(name not in found or found[name].st_size != status.st_size for name, status in copied.items()):
        if time.monotonic() > deadline:
            raise RunError(f"the server has not copied all of {output}; run again to resume")
        time.sleep(1)
        found = _listed(output)
    _refuse_others(output, found)
    for name in sorted(found.keys() - copied.keys() - {CHECKPOINT})[:1]:
        raise RunError(f"{output / name} is in the way of the output; run again to resume")


def _refuse_others(output: Url, names: Iterable[str]) -> None:
    """What came while the store had no metadata that would tell it for an addition."""
    if (name := next(itertools.filterfalse(could_belong, names), None)) is not None:
        raise RequestError(f"{output / name} is no part of a Zarr store; move that away, and run again to resume")


def _listed(folder: Url) -> dict[str, Status]:
    with snapshot(is_fresh=True):
        return folder.tree()


def _stage(name: str) -> int:
    """2 for what opens the root, 1 for what opens something inside it, and 0 for the rest."""
    return 2 if name in _OPENING else int(name.rpartition("/")[2] in _OPENING)

"""An output's `tilepipe` attribute, which says what made it. An unfinished output has the same in its checkpoint.

Format 2 added the input's `reading`, `digest`, `inodes` and `stamp`, and `fill`, `region`, `unscale`,
`out_nodata`, `spacing`, `with` and `images`; steps that are no chain; and the checkpoint's `lower`.
Format 1's checkpoint has only the job's hash, its input and the finest grid.
"""

import hashlib
import json
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from tilepipe.checkpoint.tiff_tag import read_tag
from tilepipe.errors import RequestError
from tilepipe.storage.atomic_files import read_json
from tilepipe.storage.urls import Location, Url

# Of the record, the checkpoint and the journal.
FORMAT_VERSION = 2
# What is computed, and how it is stored. A job has the last five only if it uses them.
WORK_KEYS = (
    "steps",
    "missing",
    "axes",
    "dtype",
    "layout",
    "storage",
    "region",
    "unscale",
    "out_nodata",
    "spacing",
    "with",
)

Record = Mapping[str, Any]


def finished_record(path: Location) -> dict[str, Any] | None:
    """What made the output at `path`, if tilepipe finished one there."""
    record = root_attributes(path).get("tilepipe")
    return deepcopy(record) if isinstance(record, dict) else None


def root_attributes(path: Location) -> dict[str, Any]:
    """Of a TIFF, what its private tag holds."""
    if isinstance(path, Url) and path.is_file():
        return read_tag(path)
    attributes = read_tag(path) or read_json(path / "zarr.json").get("attributes")
    if not attributes and any((path / name).is_file() for name in (".zarray", ".zgroup")):
        attributes = read_json(path / ".zattrs")
    return attributes if isinstance(attributes, dict) else {}


def refuse_newer(stored: Record, path: Location, known: int = FORMAT_VERSION) -> None:
    if isinstance(found := stored.get("format"), int) and found > known:
        raise RequestError(
            f"{path} was written by a newer tilepipe, in format {found}, and this one knows up to {known}; upgrade it"
        )


def is_whole(record: Record) -> bool:
    """Whether it has all its parts. People may edit attributes."""
    kinds = {"job": str, "input": dict, "steps": list, "missing": dict, "axes": list, "layout": str, "storage": dict}
    return (
        all(isinstance(record.get(key), kind) for key, kind in kinds.items())
        and all(isinstance(step, dict) for step in record["steps"])
        and record["storage"].keys() >= {"zarr_format", "codec", "levels"}
    )


def choice_in(made_from: Record) -> dict[str, Any]:
    """Which of its file's images a record's input is."""
    return {key: made_from[key] for key in ("series", "level", "array", "mosaic") if key in made_from}


def image_options(made_from: Record) -> dict[str, Any]:
    """Those that pick that image. A store's root array has an empty name, and needs none."""
    return {key: value for key, value in choice_in(made_from).items() if value not in (None, "")}


def job_hash(fingerprint: str | list[str], choice: Record, work: Record) -> str:
    return hashlib.sha256(json.dumps([fingerprint, choice, work], sort_keys=True).encode()).hexdigest()


def describes(stored: Record, work: Record) -> bool:
    """Whether a record or a checkpoint is of this work, whatever its input."""
    if is_whole(stored):
        ours = json.loads(json.dumps(work))
        return (
            all(stored.get(key) == ours.get(key) for key in WORK_KEYS if key != "steps")
            and len(stored["steps"]) == len(ours["steps"])
            and all(map(_is_same_step, stored["steps"], ours["steps"]))
        )
    # In format 1, CUDA functions had no trace.
    steps = [_without(step, "trace") if step.get("language") == "cuda" else step for step in work["steps"]]
    made_from = stored["input"]
    expected = job_hash(made_from.get("fingerprint"), choice_in(made_from), {**work, "steps": steps})
    return bool(stored.get("job") == expected)


def _is_same_step(stored: Record, ours: Record) -> bool:
    """A function is known by what it computes, and not by its file's comments, where both are recorded."""
    spare = "source" if "trace" in stored else "trace"
    return _without(stored, spare) == _without(ours, spare)


def _without(step: Record, spare: str) -> dict[str, Any]:
    return {key: value for key, value in step.items() if key != spare}

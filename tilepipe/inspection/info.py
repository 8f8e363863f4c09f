"""Describes an image, or the state of an output."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from tilepipe.checkpoint.run_folder import building_folder, is_unfinished, progress_in
from tilepipe.geometry.pixels import json_number
from tilepipe.geometry.regions import format_bytes, format_list, format_shape
from tilepipe.inspection.image import open_named, record_of
from tilepipe.options import ImageOptions
from tilepipe.storage.atomic_files import without_nan
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location

_FORMAT_VERSION = 1
_listed = partial(format_list, most=12)


@snapshot()
def describe(path: Location, options: ImageOptions) -> dict[str, Any]:
    """As JSON: docs/commands.md lists the keys."""
    if is_unfinished(path):
        earlier = progress_in(building_folder(path))
        tiles = {"tiles": earlier and earlier.tiles, "tiles_done": earlier.tiles_done if earlier else 0}
        return {"format": _FORMAT_VERSION, "path": str(path), "state": "unfinished", **tiles}
    source, names, metadata, notes = open_named(path, options)
    record, georeference = record_of(path, source), metadata.georeference
    described = {
        "format": _FORMAT_VERSION,
        "path": str(path),
        "state": None if record is None else "finished",
        "shape": source.shape,
        "axes": names,
        "dtype": source.dtype.name,
        "bytes": math.prod(source.shape) * source.dtype.itemsize,
        "storage": source.storage,
        "levels": source.levels,
        "nodata": json_number(source.nodata),
        "mask": source.has_mask,
        "spacing": {names[axis]: spacing._asdict() for axis, spacing in sorted(metadata.spacings.items())},
        "channels": [channel._asdict() for channel in metadata.channels],
        "colors": metadata.colors,
        "scaling": [scaling._asdict() for scaling in metadata.scalings],
        "crs": georeference and (georeference.code or georeference.wkt),
        "transform": georeference and georeference.transform,
        "control_points": len(georeference.control_points) if georeference else 0,
        "coordinates": [coordinate.name for coordinate in metadata.coordinates],
        "attributes": metadata.attributes,
        "record": record,
        "notes": [*notes, *([f"it has {source.unread_missing}, which is not read"] if source.unread_missing else [])],
    }
    return dict(without_nan(described))


def rows_of(described: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The same for people, without what is empty."""
    yield "path", described["path"]
    if described["state"] == "unfinished":
        yield "state", "unfinished: its job is still running, or must be run again"
        if described["tiles"]:
            yield "tiles", f"{described['tiles_done']:,} of {described['tiles']:,} are done"
        return
    crs, transform, spacings = described["crs"], described["transform"], described["spacing"]
    rows = {
        "shape": format_shape(described["shape"]),
        "axes": ", ".join(described["axes"]),
        "dtype": described["dtype"],
        "size": f"{format_bytes(described['bytes'])} uncompressed",
        "storage": described["storage"],
        "levels": _listed(list(map(format_shape, described["levels"]))) * (len(described["levels"]) > 1),
        "nodata": ("none" if described["nodata"] is None else str(described["nodata"]))
        + ", and a mask" * described["mask"],
        "spacing": _listed(
            [f"{name} {each['step']:.7g} {each['unit'] or ''}".strip() for name, each in spacings.items()]
        ),
        "channels": _listed([each["name"] or "unnamed" for each in described["channels"]]),
        "colors": described["colors"],
        "scaling": _listed([f"x {each['scale']:g} + {each['offset']:g}" for each in described["scaling"]]),
        "crs": crs and (crs.split('"')[1] if '"' in crs else crs),
        "affine": transform and ", ".join(f"{number:.12g}" for number in transform),
        "gcps": described["control_points"] and f"{described['control_points']} control points",
        "coords": _listed(described["coordinates"]),
    }
    if not any(each["name"] for each in described["channels"]):
        del rows["channels"]
    yield from ((label, text) for label, text in rows.items() if text)
    if (record := described["record"]) is not None:
        yield "state", f"finished by tilepipe {record['version']}"
        yield "input", record["input"]["path"]
        yield from (("with", f"{name}: {each['path']}") for name, each in record.get("images", {}).items())
        if "region" in record:
            spans = zip(record["axes"], record["region"][-len(record["axes"]) :], strict=True)
            yield "region", ",".join(f"{name}={start}:{stop}" for name, (start, stop) in spans)
        if record.get("unscale"):
            yield "values", "real: the input's scale and offset were applied"
        yield from (("step", ", ".join(f"{key} {value}" for key, value in step.items())) for step in record["steps"])
    yield from (("note", note) for note in described["notes"])

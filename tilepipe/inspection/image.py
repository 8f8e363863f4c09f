"""An image with its axes named, and the record of the job that made it, if one did."""

from typing import Any, NamedTuple

from tilepipe.checkpoint.collection import member_records
from tilepipe.checkpoint.record import finished_record, is_whole, refuse_newer
from tilepipe.errors import InputError
from tilepipe.formats.inputs import open_image
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.result_metadata import named
from tilepipe.formats.source import Source
from tilepipe.geometry.axis_names import Names, name_axes, role_of
from tilepipe.options import ImageOptions
from tilepipe.storage.urls import Location


class Opened(NamedTuple):
    source: Source
    names: Names
    metadata: Metadata
    notes: tuple[str, ...]

    def axis_of(self, role: str) -> int:
        return list(map(role_of, self.names)).index(role)


def open_named(path: Location, options: ImageOptions, names: Names | None = None) -> Opened:
    """`names`, if given, are final."""
    source, guesses = open_image(path, options), tuple[str, ...]()
    if names is None:
        names, guesses = name_axes(source.shape, source.axis_names, options.axes)
    if len(names) != len(source.shape):
        raise InputError(f"{path} has {len(source.shape)} axes, not {len(names)}")
    metadata, contradicted = named(source.metadata, source.shape, source.axis_names, names)
    return Opened(source, names, metadata, (*source.notes, *guesses, *contradicted))


def record_of(path: Location, source: Source) -> dict[str, Any] | None:
    """None too for a record that is damaged."""
    record, members = (finished_record(path) if path.exists() else None) or {}, member_records(path)
    for number, (name, its_record) in enumerate(members.items()):
        if source.choice.get("series") == number or str(source.choice.get("array")).rpartition("/")[0] == name:
            record = its_record or {}
    refuse_newer(record, path)
    return record if is_whole(record) else None

"""Which kind of output a path means."""

from pathlib import Path

from tilepipe.checkpoint.collection import finished_collection
from tilepipe.checkpoint.record import finished_record
from tilepipe.formats.sinks.sink import Sink, examining
from tilepipe.formats.sinks.tiff.sink import DiskTiffSink
from tilepipe.formats.sinks.zarr import DiskZarrSink
from tilepipe.storage.paths import is_named_tiff, is_there
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location


@snapshot()
def sink_for(path: Location) -> type[Sink]:
    """By its name; but an output that has been renamed stays what it is."""
    with examining(path):
        is_finished = is_there(path) and (finished_record(path) or finished_collection(path))
        is_tiff = path.is_file() if is_finished else is_named_tiff(path)
    if isinstance(path, Path):
        return DiskTiffSink if is_tiff else DiskZarrSink
    from tilepipe.formats.sinks.bucket import BucketTiffSink, BucketZarrSink

    return BucketTiffSink if is_tiff else BucketZarrSink

"""Which kind of output a path means."""

import os
from pathlib import Path

from tilepipe.checkpoint.collection import finished_collection
from tilepipe.checkpoint.record import finished_record
from tilepipe.formats.sinks.sink import Sink, examining
from tilepipe.formats.sinks.tiff.sink import TiffSink
from tilepipe.formats.sinks.zarr import ZarrSink
from tilepipe.storage.paths import is_named_tiff


def sink_for(path: Path) -> type[Sink]:
    """By its name; but an output that has been renamed stays what it is."""
    with examining(path):
        if os.path.exists(path) and (finished_record(path) or finished_collection(path)):  # noqa: PTH110  # never raises
            return TiffSink if path.is_file() else ZarrSink
    return TiffSink if is_named_tiff(path) else ZarrSink

"""Notes on what other programs will not find in a TIFF."""

import math

from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.sinks.tiff.geotiff import channel_of_each_band
from tilepipe.formats.sinks.tiff.tags import has_color_map


def tiff_losses(layout: Layout, metadata: Metadata) -> list[str]:
    array, y, place, notes = layout.levels[0], layout.arrangement.yx[0], metadata.georeference, []
    planes = [name for name, length in zip(array.axis_names[:y], array.shape, strict=False) if length > 1]
    are_pages = channel_of_each_band(layout) is None
    if layout.name == "geo" and place is None:
        notes.append("the input has no georeference, so the output has none")
    if layout.name == "geo" and planes and planes != ["band"]:
        notes.append(f"the planes along {', '.join(planes)} become {math.prod(array.shape[:y]):,} bands")
    if place is not None and place.transform is not None and place.control_points:
        notes.append("a GeoTIFF has a transform or control points, so the control points are dropped")
    if array.dtype.kind == "b":
        notes.append("bool is stored as uint8, since Bio-Formats misreads tiles of single bits")
    if metadata.coordinates:
        notes.append(f"a TIFF has no place for the coordinates {', '.join(each.name for each in metadata.coordinates)}")
    if len(metadata.scalings) > 1 and are_pages:
        notes.append("the channels differ in scale or offset, which only --layout geo carries; or use --unscale")
    if metadata.palette and not has_color_map(layout, metadata):
        notes.append(f"a TIFF has a colour map only for one band of uint8 or uint16, so this {array.dtype} has none")
    if layout.name == "array" and are_pages and any(channel.name for channel in metadata.channels):
        notes.append("a plain TIFF has no place for the channels' names; --layout ome keeps them")
    if layout.name == "ome" and layout.nodata is not None and not math.isnan(layout.nodata):
        notes.append(f"Bio-Formats knows no nodata value, and shows missing pixels as {layout.nodata}")
    return notes

"""What GDAL says of an array in its own ways: the colours of its bands, and its sidecars."""

from collections.abc import Iterator
from dataclasses import replace
from xml.etree import ElementTree

from tilepipe.formats.metadata import COLOR_ROLES, Channel, ControlPoint, Georeference, Metadata
from tilepipe.formats.zarr.archive import read_file
from tilepipe.formats.zarr.nodes import Node

_COLORS = {roles: colors for colors, roles in COLOR_ROLES.items()}


def is_gdals(array: Node) -> bool:
    """For v3. Where it writes no CRS, it is known by escaping the slash, which other writers do not."""
    return "_CRS" in array.attributes or b'"separator":"\\/"' in (read_file(array.folder, "zarr.json") or b"")


def with_bands(metadata: Metadata, array: Node) -> Metadata:
    """With the colours, colour map and names that it lacks."""
    roles = array.attributes.get("COLOR_INTERPRETATION")
    colors = _COLORS.get(tuple(role for role in roles if role != "Undefined")) if isinstance(roles, list) else None
    bands = {int(band.get("band", 0)): band for view in _views(array) for band in view.iter("PAMRasterBand")}
    names = {number: band.findtext("Description") for number, band in bands.items()}
    if any(names.values()) and not metadata.channels:
        count = len(roles) if isinstance(roles, list) else _band_count(array)
        metadata = replace(metadata, channels=tuple(Channel(names.get(number + 1)) for number in range(count)))
    if not metadata.colors and 1 in bands and (entries := bands[1].findall("ColorTable/Entry")):
        palette = tuple(
            (257 * int(e.attrib["c1"]), 257 * int(e.attrib["c2"]), 257 * int(e.attrib["c3"])) for e in entries
        )
        return replace(metadata, colors="palette", palette=palette)
    return replace(metadata, colors=metadata.colors or colors)


def sidecar_georeference(array: Node) -> Georeference:
    """It keeps the CRS of an array of several bands only there, and control points."""
    for listed in (each for view in _views(array) for each in view.iter("GCPList")):
        keys = "Line", "Pixel", "X", "Y", "Z"
        points = tuple(ControlPoint(*(float(point.get(key, 0)) for key in keys)) for point in listed.iter("GCP"))
        return Georeference(listed.get("Projection") or None, control_points=points)
    return Georeference(next((each.text for view in _views(array) for each in view.iter("SRS")), None))


def sidecar_content(array: Node) -> bytes:
    """Without the statistics that it adds whenever a user looks at the image."""
    try:
        tags = "SRS", "GCPList", "Description", "ColorTable"
        return b"".join(
            ElementTree.tostring(each).strip() for view in _views(array) for tag in tags for each in view.iter(tag)
        )
    except ElementTree.ParseError:
        return b""


def _band_count(array: Node) -> int:
    lengths = dict(zip(array.dimension_names, array.shape, strict=True))
    return 1 if len(array.shape) == 2 else lengths.get("Band", array.shape[0])


def _views(array: Node) -> Iterator[ElementTree.Element]:
    if text := read_file(array.folder, f"{'.zarray' if array.zarr_format == 2 else 'zarr.json'}.aux.xml"):
        yield from ElementTree.fromstring(text)
    if array.group and (text := read_file(array.folder.parent, "pam.aux.xml")):
        name = f"/{array.folder.name}"
        for each in ElementTree.fromstring(text):
            if each.get("name") == name or each.get("name", "").startswith(f"Sliced view of {name} ("):
                yield each

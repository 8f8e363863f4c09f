"""OME-XML: the files that an OME-TIFF is spread over, and what it says of an image."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tilepipe.errors import InputError, first_line
from tilepipe.io.metadata import MICROSCOPY, Channel, Metadata, make_spacing, with_spacings
from tilepipe.io.tiff.parsing import damaged, parsed
from tilepipe.io.units import unit_name

# tifffile makes a list of this many entries before it looks for any plane.
_MOST_PLANES = 10**7


def description_of(path: Path, file: Any) -> tuple[str, Path | None]:
    """The OME-XML of an OME-TIFF, and the file that holds it if that is another. Makes sure that no file is absent."""
    text, holder = file.ome_metadata, None
    if (pointer := _parse(path, text).find("{*}BinaryOnly")) is not None:
        holder = _companion(path, pointer.get("MetadataFile", ""))
        text = _read_description(holder)
    root = _parse(holder or path, text)
    own = _parse(path, file.ome_metadata).get("UUID")
    others = {each.get("FileName", "") for each in root.iterfind(".//{*}TiffData/{*}UUID") if each.text != own}
    for name in sorted(others):
        _companion(path, name)
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        counts = [int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"]
        counts += [int(data.get("PlaneCount", 1)) for data in pixels.iterfind("{*}TiffData")]
        if (planes := max([math.prod(counts[:3]), *counts[3:]])) > _MOST_PLANES:
            raise damaged(holder or path, f"it claims {planes:,} planes")
    if holder is not None:
        # tifffile takes the planes under the description's own UUID from the file that it has open.
        root.set("UUID", own or "")
        text = ElementTree.tostring(root, "unicode")
    return text, holder


def syntax_problem(text: str) -> str | None:
    try:
        ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        return f"its OME-XML does not parse: {first_line(error)}"
    return None


def first_file_of(companion: Path) -> Path:
    """A TIFF that the OME-XML file `companion` describes."""
    named = _parse(companion, _read_description(companion)).find(".//{*}TiffData/{*}UUID")
    if named is None:
        raise InputError(f"{companion} is OME-XML that names no TIFF file; give the image's own file")
    return _companion(companion, named.get("FileName", ""))


def ome_metadata(text: str, series: int, axes: str) -> Metadata:
    """`series` counts the images that have pixels. `axes` has a capital letter for each axis."""
    images = ElementTree.fromstring(text).findall("{*}Image")
    image = ([each for each in images if each.find("{*}Pixels/{*}TiffData") is not None] or images)[series]
    (pixels,) = image.findall("{*}Pixels")
    keys = {**{axis: (f"PhysicalSize{axis}", "um") for axis in "XYZ"}, "T": ("TimeIncrement", "s")}
    spacings = {
        axis: make_spacing(pixels.get(key), unit_name(pixels.get(f"{key}Unit", unit)))
        for axis, (key, unit) in keys.items()
    }
    channels = []
    for channel in pixels.iterfind("{*}Channel"):
        name, rgba, samples = channel.get("Name") or channel.get("Fluor"), channel.get("Color"), _samples(channel)
        color = None if rgba is None else f"{int(rgba) >> 8 & 0xFFFFFF:06X}"
        channels += [Channel(name, color)] if samples == 1 else [Channel(name)] * samples
    return with_spacings(Metadata(MICROSCOPY, image.get("Name"), channels=tuple(channels)), spacings, axes)


def _samples(channel: ElementTree.Element) -> int:
    return min(int(channel.get("SamplesPerPixel", 1)), 2**16)


def _companion(path: Path, name: str) -> Path:
    companion = path.parent / (name or path.name)
    if not companion.is_file():
        raise InputError(f"{path} needs its companion file {name}, which is missing; put it in the same folder")
    return companion


def _read_description(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(2) not in (b"II", b"MM"):
            return path.read_text("utf-8-sig", errors="replace")
    with parsed(path) as file:
        return str(file.ome_metadata)


def _parse(path: Path, text: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise damaged(path, str(syntax_problem(text))) from error

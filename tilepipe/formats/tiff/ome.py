"""OME-XML: the files that an OME-TIFF is spread over, and what it says of an image."""

import contextlib
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from xml.etree import ElementTree

from tilepipe.errors import InputError, RequestError, first_line
from tilepipe.formats.display import wavelength_color
from tilepipe.formats.metadata import MICROSCOPY, Channel, Metadata, OmeOrigin, make_spacing, with_spacings
from tilepipe.formats.source import MOST_PIXELS
from tilepipe.formats.tiff.directories import Directory, is_extra
from tilepipe.formats.tiff.images import MOST_PLANES
from tilepipe.formats.tiff.parser import MisfitError, damaged, parsed
from tilepipe.geometry.regions import format_shape
from tilepipe.geometry.units import METERS, unit_name
from tilepipe.storage.urls import AnyLocation, Location, Url

_STOKES_SHIFT = 25  # in nanometers, as of the usual dyes


class Description(NamedTuple):
    text: str  # in which the root has the UUID of the file at hand, as tifffile wants it
    holder: Location | None  # of the text, if that is another file
    is_new: bool  # whether the first release read another file's planes for this one's


def xml_of(page: Any) -> str:
    """The OME-XML of a file's first page, which may have two descriptions; or nothing."""
    return next((text for text in (page.description, page.description1) if text[-10:].strip().endswith("OME>")), "")


def description_of(path: Location, text: str, pages: Sequence[Directory]) -> Description:
    """For the file that has `text` and `pages`. Makes sure that its other files are there."""
    root, holder = _parse(path, text), None
    stated = root.get("UUID")
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        holder = _companion(path, pointer.get("MetadataFile", ""))
        root = _parse(holder, text := _read_description(holder))
    _check_sizes(holder or path, root, pages)
    files = _files(root)
    uuid = stated if stated in files else _identify(path, root, files, is_pointed_to=holder is not None)
    for other, name in files.items():
        # A set whose files all have one text has one UUID too, and only the names tell its files apart.
        if other != uuid and (found := _uuid_of(_companion(path, name))) != other and stated in files:
            if found == stated and path.name in files.values():
                uuid = next(each for each, name in files.items() if name == path.name)
            elif found is not None:
                raise InputError(f"{path} needs its companion file {name}, but the file of that name is another")
    if uuid is not None and uuid != root.get("UUID"):
        root.set("UUID", uuid)
        text = ElementTree.tostring(root, "unicode")
    return Description(text, holder, uuid in files and uuid != stated and (stated in files or files[uuid] != path.name))


def check_companions(path: Location, text: str) -> None:
    """For a file whose planes are found by other means. One that has been renamed stands for one that is absent."""
    names = set(_files(_parse(path, text)).values())
    absent = sorted(name for name in names if not (path.parent / name).is_file())
    for name in absent[path.name not in names :]:
        _companion(path, name)


def file_set(path: Location) -> set[Location]:
    """The files that hold an OME-TIFF or its description, if `path` is one of several; or else nothing."""
    with contextlib.suppress(InputError, OSError):
        if isinstance(path, Url) or not path.is_file():  # opening a named pipe would wait for ever
            return set()
        with path.open("rb") as file:
            start = file.read(4096)
        if (start[:2] not in (b"II", b"MM") and b"<OME" not in start) or not (text := _read_description(path)):
            return set()
        root, holder = _parse(path, text), path
        if (pointer := root.find("{*}BinaryOnly")) is not None:
            holder = _companion(path, pointer.get("MetadataFile", ""))
            root = _parse(holder, _read_description(holder))
        files = {path.with_name(name) for name in _files(root).values() if name and "/" not in name}
        # A copy under another name is an image of its own.
        if path in files or (b"<OME" in start and start[:2] not in (b"II", b"MM")):
            return {*files, holder}
    return set()


@lru_cache(maxsize=2)
def read_only_tree(text: str) -> ElementTree.Element:
    """Each image of a file asks for it."""
    return ElementTree.fromstring(text)


def plane_size(text: str) -> tuple[int, int] | None:
    """Of the first image: its height and width."""
    pixels = None if syntax_problem(text) else ElementTree.fromstring(text).find("{*}Image/{*}Pixels")
    return None if pixels is None else _plane_size(pixels)


def _plane_size(pixels: ElementTree.Element) -> tuple[int, int]:
    return int(pixels.get("SizeY", 0)), int(pixels.get("SizeX", 0))


def _check_sizes(path: Location, root: ElementTree.Element, pages: Sequence[Directory]) -> None:
    sizes = set()
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        counts = [int(data.get("PlaneCount", 1)) for data in pixels.iterfind("{*}TiffData")]
        planes = max([math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"), *counts])
        size = _plane_size(pixels)
        if planes > MOST_PLANES or math.prod(size) > MOST_PIXELS:
            raise damaged(path, f"it claims {planes:,} planes of {format_shape(size)}")
        sizes |= {size} if counts else set()
    if not any((page.keyframe.imagelength, page.keyframe.imagewidth) in sizes for page in pages if not is_extra(page)):
        raise MisfitError("its OME-XML has no image of the pages' size")


def _files(root: ElementTree.Element) -> dict[str | None, str]:
    """Their names, by UUID."""
    return {each.text: each.get("FileName", "") for each in root.iterfind(".//{*}TiffData/{*}UUID")}


def _identify(
    path: Location, root: ElementTree.Element, files: dict[str | None, str], *, is_pointed_to: bool
) -> str | None:
    """The UUID under which its planes are listed, for a file that does not say so itself."""
    for uuid, name in files.items():
        if name.lower() in (path.name.lower(), ""):
            return uuid
    if not files or any(data.find("{*}UUID") is None for data in root.iterfind(".//{*}TiffData")):
        return None
    if len(files) == 1 and not is_pointed_to:
        return next(iter(files))  # it has been renamed
    raise InputError(
        f"{path} is part of an OME-TIFF of several files, and none of them has its name; "
        f"give it back its old one, such as {next(iter(files.values()))}"
    )


def _uuid_of(path: Location) -> str | None:
    with parsed(path) as file:
        found = re.search(r"""<(?:\w+:)?OME\b[^>]*\sUUID=["']([^"']*)""", xml_of(file.pages.first))
    return found[1] if found else None


def syntax_problem(text: str) -> str | None:
    try:
        ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        return f"its OME-XML does not parse: {first_line(error)}"
    return None


def first_file_of(companion: Location) -> Location:
    """A TIFF that the OME-XML file `companion` describes."""
    named = _parse(companion, _read_description(companion)).find(".//{*}TiffData/{*}UUID")
    if named is None:
        raise InputError(f"{companion} is OME-XML that names no TIFF file; give the image's file")
    return _companion(companion, named.get("FileName", ""))


def ome_metadata(text: str, series: int, axes: str) -> Metadata:
    """`series` counts the images that have pixels. `axes` has a capital letter for each axis."""
    images = read_only_tree(text).findall("{*}Image")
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
        color = _emitted_color(channel) if rgba is None else f"{int(rgba) >> 8 & 0xFFFFFF:06X}"
        channels += [Channel(name, color)] if samples == 1 else [Channel(name)] * samples
    metadata = Metadata(
        MICROSCOPY, image.get("Name"), channels=tuple(channels), ome_xml=OmeOrigin(text, images.index(image))
    )
    return with_spacings(metadata, spacings, axes)


def _emitted_color(channel: ElementTree.Element) -> str | None:
    for kind, shift in ("Emission", 0), ("Excitation", _STOKES_SHIFT):
        meters = METERS.get(unit_name(channel.get(f"{kind}WavelengthUnit", "nm")) or "", 0)
        with contextlib.suppress(ValueError):
            if color := wavelength_color(float(channel.get(f"{kind}Wavelength", "")) * meters * 1e9 + shift):
                return color
    return None


def _samples(channel: ElementTree.Element) -> int:
    return min(int(channel.get("SamplesPerPixel", 1)), 2**16)


def spread(path: Url) -> RequestError:
    return RequestError(f"{path} is one of several files of an image, which is read only from a disk; download them")


def _companion(path: AnyLocation, name: str) -> AnyLocation:
    companion = path.parent / (name or path.name)
    if isinstance(path, Url) and companion != path:
        raise spread(path)
    if not companion.is_file():
        raise InputError(f"{path} needs its companion file {name}, which is missing; put it in the same folder")
    return companion


def _read_description(path: Location) -> str:
    with path.open("rb") as file:
        if file.read(2) not in (b"II", b"MM"):
            return path.read_text("utf-8-sig", errors="replace")
    with parsed(path) as file:
        return xml_of(file.pages.first)


def _parse(path: Location, text: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise damaged(path, str(syntax_problem(text))) from error

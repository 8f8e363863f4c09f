"""The OME-XML of an output: the input's own with new pixels, or else one that is made of the metadata."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from tilepipe.formats.display import channel_colors
from tilepipe.formats.metadata import Metadata, OmeOrigin, Spacing
from tilepipe.formats.tiff.ome import read_only_tree
from tilepipe.geometry.units import METERS, unit_name, unit_symbol
from tilepipe.version import __version__

NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
PIXEL_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)},
    **{"bool": "uint8", "float32": "float", "float64": "double"},
}
_INSTANCE = "{http://www.w3.org/2001/XMLSchema-instance}"
# Annotations on how the input's pixels were stored.
_PYRAMID, _MODULO = "openmicroscopy.org/PyramidResolution", "openmicroscopy.org/omero/dimension/modulo"
_ORIGINAL = "tilepipe/original-ome-xml"


def ome_document(names: Sequence[str], shape: Sequence[int], dtype: np.dtype[Any], metadata: Metadata) -> Element:
    """Of one image, whose planes are a TIFF's first pages."""
    lengths = dict.fromkeys("tczs", 1) | dict(zip(names, shape, strict=True))
    sizes = {f"Size{axis.upper()}": str(lengths[axis] * (lengths["s"] if axis == "c" else 1)) for axis in "xyzct"}
    spacings = {names[axis]: each for axis, each in metadata.spacings.items()}
    root, image, old = _document(metadata)
    has_same_planes = all(old.get(f"Size{axis}") == sizes[f"Size{axis}"] for axis in "ZCT")
    if any(old.get(f"Size{axis}") != sizes[f"Size{axis}"] for axis in "XY") or not has_same_planes:
        _remove(image, "ROIRef")
    _drop_annotations(root, {_PYRAMID} if has_same_planes else {_PYRAMID, _MODULO})

    stored = {"DimensionOrder": "XYZCT", "Type": PIXEL_TYPES[dtype.name], "BigEndian": "false"}
    pixels = Element("Pixels", {"ID": old.get("ID", "Pixels:0"), **stored, **sizes, **dict(_steps(spacings))})
    pixels.set("Interleaved", str(lengths["s"] > 1).lower())
    pixels.extend(channels := _channels(old, metadata, lengths["c"], lengths["s"]))
    SubElement(pixels, "TiffData", IFD="0", PlaneCount=str(math.prod(lengths[axis] for axis in "tcz")))
    planes = old.findall("Plane") if has_same_planes else _planes_in_region(old, lengths, spacings, channels)
    pixels.extend(_moved(planes, spacings) if planes else _planes(lengths, spacings))
    image[list(image).index(old)] = pixels
    return root


def merged(documents: Sequence[Element], original: str) -> Element:
    """Of their images in turn. Those of one `original` keep their places in its plates and datasets."""
    images = [document.findall("Image")[0] for document in documents]
    if _is_current(original):
        root = _copied(original, None)
        _drop_annotations(root, {_PYRAMID})
        first = next(place for place, each in enumerate(root) if each.tag == "Image")
        root[first:] = [*images, *(each for each in root[first:] if each.tag != "Image")]
        _drop_image_references(root, {image.get("ID") for image in images})
    else:
        # They all have the first one's annotation, if any.
        root = Element("OME")
        root.extend([*images, *documents[0].findall("StructuredAnnotations")])
        for number, image in enumerate(images):
            for place, node in enumerate(each for each in image.iter() if each.tag in ("Image", "Pixels", "Channel")):
                node.set("ID", f"{node.tag}:{number}" + f":{place - 2}" * (node.tag == "Channel"))
    page = 0
    for data in root.iterfind("Image/Pixels/TiffData"):
        data.set("IFD", str(page))
        page += int(data.attrib["PlaneCount"])
    return root


def without_pages(root: Element) -> Element:
    """For pixels that are in no TIFF."""
    for data in root.iterfind("Image/Pixels/TiffData"):
        data.tag, data.attrib = "MetadataOnly", {}
    return root


def add_plate(root: Element, groups: Mapping[str, Mapping[str, Any]], fields: Sequence[str]) -> None:
    """`groups` are OME-Zarr's, and `fields` has the path of each image."""
    described, images = groups[""]["plate"], dict(zip(fields, enumerate(root.findall("Image")), strict=True))
    rows, columns = ([str(each["name"]) for each in described[key]] for key in ("rows", "columns"))
    plate = Element("Plate", ID="Plate:0", Rows=str(len(rows)), Columns=str(len(columns)))
    plate.set("Name", _text(str(described.get("name", ""))))
    for number, path in enumerate(each["path"] for each in described["wells"]):
        row, column = path.split("/")
        well = SubElement(
            plate, "Well", ID=f"Well:{number}", Row=str(rows.index(row)), Column=str(columns.index(column))
        )
        for field in (f"{path}/{each['path']}" for each in groups[path]["well"]["images"]):
            index, image = images[field]
            image.set("Name", image.get("Name") or _text(field))
            sample = SubElement(well, "WellSample", ID=f"WellSample:{index}", Index=str(index))
            SubElement(sample, "ImageRef", ID=image.attrib["ID"])
    root.insert(0, plate)


def serialized(root: Element) -> bytes:
    """In UTF-8: Bio-Formats mangles references to characters."""
    root.attrib = {"xmlns": NAMESPACE, f"{_INSTANCE}schemaLocation": f"{NAMESPACE} {NAMESPACE}/ome.xsd"}
    root.set("Creator", f"tilepipe {__version__}")
    return f'<?xml version="1.0" encoding="UTF-8"?>{tostring(root, "unicode")}'.encode()


def _is_current(text: str) -> bool:
    return bool(text) and read_only_tree(text).tag == f"{{{NAMESPACE}}}OME"


def _copied(text: str, image: int | None) -> Element:
    """With that image or with all, and with OME's own elements under their bare names."""
    root, original = Element("OME"), read_only_tree(text)
    images = original.findall("{*}Image")
    others = set() if image is None else set(images) - {images[image]}
    root.extend(deepcopy(each) for each in original if each not in others)
    for node in (node for each in root for node in each.iter()):
        if not node.tag.startswith("{") and node.tag not in ("OriginalMetadata", "Key", "Value"):
            node.set("xmlns", "")
        node.tag = node.tag.removeprefix(f"{{{NAMESPACE}}}")
    return root


def _document(metadata: Metadata) -> tuple[Element, Element, Element]:
    """With one image. Gives its root, that image, and its pixels."""
    text, number, _ = metadata.ome_xml or OmeOrigin("", 0)
    if _is_current(text):
        (image,) = (root := _copied(text, number)).findall("Image")
        _drop_image_references(root, {image.get("ID")})
        return root, image, image.findall("Pixels")[0]
    root = Element("OME")
    image = SubElement(root, "Image", {"ID": "Image:0"} | ({"Name": _text(metadata.name)} if metadata.name else {}))
    pixels = SubElement(image, "Pixels")
    if text:  # of an older schema, whose elements would not be valid here
        note = SubElement(SubElement(root, "StructuredAnnotations"), "CommentAnnotation", ID="Annotation:0")
        note.set("Namespace", _ORIGINAL)
        SubElement(note, "Value").text = text
        SubElement(image, "AnnotationRef", ID="Annotation:0")
    return root, image, pixels


def _steps(spacings: dict[str, Spacing]) -> Iterator[tuple[str, str]]:
    """A step with no unit is left out, since readers would take it for micrometers or seconds."""
    for axis, spacing in spacings.items():
        if symbol := unit_symbol(spacing.unit, is_time=axis == "t"):
            key = "TimeIncrement" if axis == "t" else f"PhysicalSize{axis.upper()}"
            yield from ((key, repr(abs(float(spacing.step)))), (f"{key}Unit", symbol))


def _channels(old: Element, metadata: Metadata, count: int, samples: int) -> list[Element]:
    given, colors, channels = old.findall("Channel"), channel_colors(metadata, count * samples), list[Element]()
    if metadata.ome_xml is not None and metadata.ome_xml.channels is not None:
        given = [given[number] for number in metadata.ome_xml.channels if number < len(given)]
    for number in range(count):
        name = metadata.channels[number * samples].name if metadata.channels else None
        channel = (
            given[number] if len(given) == count else Element("Channel", ID=f"Channel:{old.get('ID', '0')}:{number}")
        )
        channel.set("SamplesPerPixel", str(samples))
        if samples == 1:
            channel.set("Color", str(int.from_bytes(bytes.fromhex(f"{colors[number]}FF"), signed=True)))
        if name and (samples == 1 or name == metadata.channels[number * samples + 1].name):
            channel.set("Name", _text(name))
        channels.append(channel)
    return channels


def _planes_in_region(
    old: Element, lengths: dict[str, int], spacings: dict[str, Spacing], channels: list[Element]
) -> list[Element]:
    """With their new numbers. An OME-TIFF's own origins are 0, so the result's tell where the region starts."""
    if any(int(old.get(f"Size{axis.upper()}", 0)) < lengths[axis] for axis in "tcz"):
        return []  # its axes have other roles now
    numbers = {
        "c": {place: channels.index(each) for place, each in enumerate(old.findall("Channel")) if each in channels}
    }
    for axis in "tz":
        start = round(spacings[axis].origin / spacings[axis].step) if axis in spacings else 0
        numbers[axis] = {start + number: number for number in range(lengths[axis])}
    planes = []
    for plane in old.iterfind("Plane"):
        found = {
            f"The{axis.upper()}": each.get(int(plane.get(f"The{axis.upper()}", 0))) for axis, each in numbers.items()
        }
        if None not in found.values():
            plane.attrib |= {key: str(number) for key, number in found.items()}
            planes.append(plane)
    return planes


def _moved(planes: list[Element], spacings: dict[str, Spacing]) -> list[Element]:
    """The stage's positions are of the input's first pixel, and a region starts elsewhere."""
    for plane in planes:
        _remove(plane, "HashSHA1")
        for axis in spacings.keys() & {"y", "x"}:
            key, spacing = f"Position{axis.upper()}", spacings[axis]
            unit = unit_name(plane.get(f"{key}Unit"))
            if spacing.origin and key in plane.attrib and unit in METERS and spacing.unit in METERS:
                plane.set(key, repr(float(plane.attrib[key]) + spacing.origin * METERS[spacing.unit] / METERS[unit]))
    return planes


def _planes(lengths: dict[str, int], spacings: dict[str, Spacing]) -> Iterator[Element]:
    """Only they can say where an image lies."""
    known = {axis: each for axis, each in spacings.items() if unit_symbol(each.unit, is_time=axis == "t")}
    for number in range(math.prod(lengths[axis] for axis in "tcz") * any(each.origin for each in known.values())):
        rest, z = divmod(number, lengths["z"])
        at = dict(zip("tcz", (*divmod(rest, lengths["c"]), z), strict=True))
        plane = Element("Plane", {f"The{axis.upper()}": str(index) for axis, index in at.items()})
        for axis, spacing in known.items():
            key = "DeltaT" if axis == "t" else f"Position{axis.upper()}"
            plane.set(key, repr(float(spacing.origin + at.get(axis, 0) * spacing.step)))
            plane.set(f"{key}Unit", str(unit_symbol(spacing.unit, is_time=axis == "t")))
        yield plane


def _drop_image_references(root: Element, kept: set[str | None]) -> None:
    for parent in root.iter():
        parent[:] = [each for each in parent if each.tag != "ImageRef" or each.get("ID") in kept]


def _drop_annotations(root: Element, namespaces: set[str]) -> None:
    dropped = {
        each.get("ID") for each in root.iterfind("StructuredAnnotations/*") if each.get("Namespace") in namespaces
    }
    for parent in root.iter() if dropped else ():
        parent[:] = [each for each in parent if "Annotation" not in each.tag or each.get("ID", "") not in dropped]


def _remove(parent: Element, tag: str) -> None:
    parent[:] = [each for each in parent if each.tag != tag]


def _text(name: str) -> str:
    return "".join(filter(str.isprintable, name))

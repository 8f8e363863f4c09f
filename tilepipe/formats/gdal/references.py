"""The files that a VRT or a tile index names, found without letting GDAL open any of them."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tilepipe.errors import InputError, first_line
from tilepipe.formats.gdal.library import VECTOR, call, open_dataset, released, texts_in
from tilepipe.formats.gdal.newer_vrts import require_understood

_INDEX_DRIVERS = "GPKG", "FlatGeobuf", "ESRI Shapefile"
# The one kind of connection string that is allowed: an array of a local file.
_ARRAY_OF_FILE = re.compile(r'(?:NETCDF|HDF5):(?:"([^"]+)"|([^":]+)):[^"]+', re.IGNORECASE)
_NO_FILE = re.compile(r"\s*([A-Za-z]\w*:|/vsi|\\)|.*(://|<)", re.DOTALL)
_REMOTE = re.compile(r"\s*(/vsi|(?!https?://(www\.)?opengis\.net/def/crs)[a-z0-9]+://)", re.IGNORECASE)
_PLAIN_KINDS = ("", "vrtsourcedrasterband", "vrtderivedrasterband", "vrtrawrasterband")
_RESAMPLING_KINDS = ("vrtwarpeddataset", "vrtwarpedrasterband", "vrtpansharpeneddataset", "vrtpansharpenedrasterband")
_REFUSED = ("group", "arraysource", "processingsteps", "verticalshiftgrids", "destinationdataset")
_NAMING = ("sourcefilename", "sourcedataset", "dempath")
_FREE_TEXT = ("metadata", "description", "categorynames", "gdalrasterattributetable")
_SAMPLE_BYTES = {"byte": 1, "int8": 1, "uint16": 2, "int16": 2, "uint64": 8, "int64": 8, "float64": 8}


class Reference(NamedTuple):
    path: Path  # relative if it is to the current folder
    array: str | None = None  # the whole name, with {} for the path, if that picks an array of the file
    band: int = 1
    shape: tuple[int, int] | None = None  # as the VRT has noted it
    raw_bytes: int | None = None  # if it is read as bare pixels, how many bytes that takes
    outline: tuple[float, ...] = ()  # in a tile index: its least and greatest x, then y
    is_index: bool = False


class References(NamedTuple):
    named: list[Reference]
    resamples: bool


def of_vrt(path: Path) -> References:
    root, named, resamples = _parsed(path, path.read_bytes()), [], False
    folder, size = path.resolve().parent, [int(_number(root, f"raster{axis}size")) for axis in "yx"]
    for node in _checked_nodes(path, root):
        kind = _value(node, "subclass").lower()
        if kind not in (*_PLAIN_KINDS, *_RESAMPLING_KINDS) or node.tag in _REFUSED:
            what = _value(node, "subclass") or f"<{node.tag}>"
            raise InputError(f"{path} is a VRT with {what}, which is not read; convert it with gdal_translate")
        if _value(node, "pixelfunctionlanguage").lower() not in ("", "c") or _value(node, "pixelfunctioncode"):
            raise InputError(f"{path} has a pixel function in Python, and a VRT may run no code")
        require_understood(path, node)
        resamples |= kind in _RESAMPLING_KINDS or _resamples(node)
        for child in node:
            is_geolocation = child.tag == "mdi" and _value(child, "key").lower() in ("x_dataset", "y_dataset")
            if child.tag not in _NAMING and not is_geolocation:
                continue
            is_raw = kind == "vrtrawrasterband"
            is_beside = child.tag.startswith("source") and _is_beside(path, child, default=is_raw)
            reference = _reference(path, (child.text or "").lstrip(), folder if is_beside else Path())
            named.append(reference._replace(raw_bytes=_raw_bytes(node, *size)) if is_raw else _noted(reference, node))
    return References(named, resamples)


def of_tile_index(path: Path) -> References:
    """GDAL tries a relative name beside the index and in the current folder, so both count."""
    is_xml = path.suffix.lower() not in (".gpkg", ".fgb")
    documents = [_parsed(path, path.read_bytes())] if is_xml else []
    indexes = _candidates(path, _value(documents[0], "indexdataset")) if is_xml else [Reference(path)]
    names: list[tuple[str, tuple[float, ...]]] = []
    for index in indexes:
        with released(open_dataset(index.path, VECTOR, _INDEX_DRIVERS), "GDALClose") as dataset:
            for number in range(call("GDALDatasetGetLayerCount", dataset)):
                names += _names_in_layer(path, call("GDALDatasetGetLayer", dataset, number), documents)
    if not names:
        raise InputError(f"{path} lists no tiles: its index has no rows, or no field 'location'")
    tiles = [each._replace(outline=outline) for name, outline in names for each in _candidates(path, name)]
    return References([*(each._replace(is_index=True) for each in indexes), *tiles], resamples=True)


def overviews_named_in(sidecar: Path) -> list[Reference]:
    """Of an .aux.xml."""
    if b"overview_file" not in (content := sidecar.read_bytes()).lower() and b"&#" not in content:
        return []
    try:
        items = list(_parsed(sidecar, content).iter("mdi"))
    except InputError:
        if b"overview_file" in content.lower():
            raise
        return []
    names = (each.text or "" for each in items if _value(each, "key").lower() == "overview_file")
    return [_reference(sidecar, name.replace(":::BASE:::", f"{sidecar.parent}/"), Path()) for name in names]


def _names_in_layer(path: Path, layer: Any, documents: list[Element]) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Of its overviews, and of its tiles with their outlines."""
    listed = (item.partition("=") for item in texts_in(call("GDALGetMetadata", layer, None)))
    items = {key.upper(): text for key, _, text in listed}
    embedded = texts_in(call("GDALGetMetadata", layer, "xml:GTI"))
    documents = [*documents, *(_parsed(path, text.encode()) for text in embedded)]
    _refuse_remote(path, items.get("SRS", ""))
    yield from ((text, ()) for key, text in items.items() if re.fullmatch(r"OVERVIEW_\d+_DATASET", key))
    for document in documents:
        yield from ((name, ()) for node in _checked_nodes(path, document) if (name := _value(node, "dataset")))
    stated = items.get("LOCATION_FIELD"), *(_value(each, "locationfield") for each in documents)
    fields = {call("OGR_L_FindFieldIndex", layer, name, 1) for name in list(filter(None, stated)) or ["location"]}
    while feature := call("OGR_L_GetNextFeature", layer):
        with released(feature, "OGR_F_Destroy"):
            names = [os.fsdecode(call("OGR_F_GetFieldAsString", feature, field)) for field in fields - {-1}]
            if geometry := call("OGR_F_GetGeometryRef", feature):
                call("OGR_G_GetEnvelope", geometry, outline := (ctypes.c_double * 4)())
        yield from ((name, tuple(outline) if geometry else ()) for name in names if name)


def _candidates(holder: Path, name: str) -> list[Reference]:
    both = list(dict.fromkeys(_reference(holder, name, folder) for folder in (holder.parent, Path())))
    return [each for each in both if each.path.exists()] or both[:1]


def _reference(holder: Path, name: str, folder: Path) -> Reference:
    array = None
    if found := _ARRAY_OF_FILE.fullmatch(name):
        array = f'{name.partition(":")[0]}:"{{}}"{name[found.end(1) + 1 if found[1] else found.end(2) :]}'
    file = (found[1] or found[2]) if found else name
    if not file or _NO_FILE.match(file):
        raise InputError(f"{holder} names {name[:200]!r}, which is no local file; fetch that, and name the copy")
    return Reference(folder / file, array)


def _is_beside(path: Path, name: Element, *, default: bool) -> bool:
    if (stated := _value(name, "relativetovrt")) not in ("", "0", "1"):
        raise InputError(f"{path} has relativeToVRT={stated!r}; make it 0 or 1")
    return stated == "1" if stated else default


def _noted(reference: Reference, source: Element) -> Reference:
    band = re.search(r"\d+", _value(source, "sourceband"))
    properties = source.find("sourceproperties")
    height, width = (0 if properties is None else int(_number(properties, f"raster{axis}size")) for axis in "yx")
    return reference._replace(band=int(band[0]) if band else 1, shape=(height, width) if height and width else None)


def _raw_bytes(band: Element, height: int, width: int) -> int:
    size = _SAMPLE_BYTES.get(_value(band, "datatype").lower() or "byte", 4)
    across = _number(band, "pixeloffset") or size
    down = _number(band, "lineoffset") or across * width
    return int(_number(band, "imageoffset") + max(0, down * (height - 1)) + max(0, across * (width - 1)) + size)


def _resamples(source: Element) -> bool:
    keys, rectangles = ("xsize", "ysize", "xoff", "yoff"), (source.find(name) for name in ("srcrect", "dstrect"))
    numbers = [[_number(each, key) for key in keys] for each in rectangles if each is not None]
    return len({tuple(each[:2]) for each in numbers}) > 1 or any(each % 1 for four in numbers for each in four)


def _checked_nodes(path: Path, root: Element) -> Iterator[Element]:
    """Without what only describes the image. A warper's metadata does more."""
    waiting = [(root, False)]
    while waiting:
        node, is_warping = waiting.pop()
        if node.tag in _FREE_TEXT and not is_warping:
            continue
        for text in node.text or "", *node.attrib.values():
            _refuse_remote(path, text)
        # GDAL takes an attribute for an element of that name.
        if node.attrib.keys() & {*_NAMING, *_REFUSED} or (
            node.tag == "ooi" and "root_path" in str(node.attrib).lower()
        ):
            raise InputError(
                f"{path} names its sources in a way that cannot be checked; convert it with gdal_translate"
            )
        yield node
        waiting += [(child, is_warping or node.tag == "gdalwarpoptions") for child in reversed(node)]


def _refuse_remote(path: Path, text: str) -> None:
    if _REMOTE.match(text):
        raise InputError(f"{path} names {text.strip()[:200]!r}, which is no local file; fetch that, and name the copy")


def _parsed(path: Path, content: bytes) -> Element:
    """With names in lower case, since GDAL takes them in any."""
    text = content.decode("utf-8-sig", "replace").strip()
    try:
        if "<!DOCTYPE" in text:
            raise ElementTree.ParseError("it has a DOCTYPE")
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is damaged or cut short: its XML does not parse ({first_line(error)})") from error
    for node in root.iter():
        node.tag = node.tag.rpartition("}")[2].lower()
        node.attrib = {key.lower(): value for key, value in reversed(node.attrib.items()) if "}" not in key}
    return root


def _value(node: Element, name: str) -> str:
    return (node.get(name) or node.findtext(name) or "").strip()


def _number(node: Element, name: str) -> float:
    with contextlib.suppress(ValueError):
        if abs(number := float(_value(node, name))) < 2**63:
            return number
    return 0

"""The .aux.xml in which GDAL and ArcGIS keep what they add to a TIFF. GDAL calls it PAM."""

import struct
from xml.etree import ElementTree

from tilepipe.storage.urls import Location

SUFFIX = ".aux.xml"
# The other domains are the programs' notes to themselves.
_DESCRIBING_DOMAINS = ("", "RPC", "xml:ESRI")


def nodata_texts(path: Location) -> dict[int, str]:
    """By band, from 0. They are read here because rasterio rounds 64-bit integers."""
    texts = {}
    for band in _root(path).iterfind("PAMRasterBand"):
        value, number = band.find("NoDataValue"), band.get("band", "")
        if value is not None and value.text and value.text.strip() and number.isdecimal():
            exact = value.get("le_hex_equiv")
            texts[int(number) - 1] = repr(struct.unpack("<d", bytes.fromhex(exact))[0]) if exact else value.text
    return texts


def description(path: Location) -> bytes:
    """Without the statistics and histograms that programs add whenever a user looks at the image."""
    try:
        return _described(_root(path)).encode()
    except ElementTree.ParseError:
        return path.read_bytes()


def _described(node: ElementTree.Element) -> str:
    is_statistic = node.tag == "Histograms" or node.get("key", "").startswith("STATISTICS_")
    if is_statistic or (node.tag == "Metadata" and node.get("domain", "") not in _DESCRIBING_DOMAINS):
        return ""
    content = (node.text or "").strip() + "".join(map(_described, node))
    is_hollow = not content and node.tag in ("PAMDataset", "PAMRasterBand", "Metadata")
    return "" if is_hollow else f"{node.tag}{sorted(node.items())}({content})"


def _root(path: Location) -> ElementTree.Element:
    # GDAL takes any bytes for text.
    return ElementTree.fromstring(path.read_bytes().decode("utf-8-sig", "replace").strip())

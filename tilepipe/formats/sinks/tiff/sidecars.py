"""The files beside a TIFF that GDAL applies to it. Ours has what no tag holds: classes, and the rare CRS."""

import contextlib
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring, tostring

import xxhash

from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.metadata import Metadata
from tilepipe.formats.sinks.tiff.geotiff import channel_of_each_band
from tilepipe.formats.tiff import gdal, pam
from tilepipe.storage.atomic_files import move, sync
from tilepipe.storage.paths import is_tiff, suffixed
from tilepipe.storage.urls import AnyLocation, Location

_DOMAIN = "tilepipe"
_PIXEL_COUNT = "1"  # among the usages of a table's columns
# QGIS and gdaladdo make these of the pixels. Beside other pixels they would show the old ones.
_DERIVED = (".ovr", ".OVR", f".ovr{pam.SUFFIX}")
_DESCRIBING = (".msk", ".MSK", ".aux", ".AUX", ".vat.dbf")


def sidecar_of(tiff: AnyLocation) -> AnyLocation:
    return suffixed(tiff, pam.SUFFIX)


def write_sidecar(tiff: Location, layout: Layout, metadata: Metadata, crs: str | None) -> bool:
    """Gives whether one is needed. It has the hash of what it says, by which later runs know that it is all ours."""
    root, path = Element("PAMDataset"), sidecar_of(tiff)
    if crs is not None:
        SubElement(root, "SRS").text = crs
    for band, channel in enumerate(channel_of_each_band(layout) or (), 1):
        if channel < len(metadata.class_tables) and (table := metadata.class_tables[channel]):
            SubElement(root, "PAMRasterBand", band=str(band)).extend(fromstring(f"<band>{table}</band>"))
    for attribute_table in root.iter("GDALRasterAttributeTable"):
        _drop_counts(attribute_table)
    if path.is_file():
        path.unlink()
    if not len(root):
        return False
    checksum = _checksum(root)
    SubElement(SubElement(root, "Metadata", domain=_DOMAIN), "MDI", key="checksum").text = checksum
    path.write_bytes(tostring(root, "unicode").encode())
    sync(path)
    return True


def has_our_sidecar(tiff: Location) -> bool:
    root = _parsed(sidecar_of(tiff))
    return root is not None and _stated(root) is not None


def first_addition(tiff: Location) -> Location | None:
    """One that says more than statistics, or than we did."""
    if (path := sidecar_of(tiff)).is_file() and pam.description(path):
        if (root := _parsed(path)) is None:
            return path
        _drop_repeated_names(root, tiff)
        if _checksum(root) not in (_stated(root), _checksum(Element("PAMDataset"))):
            return path
    return next((path for suffix in _DESCRIBING if (path := suffixed(tiff, suffix)).exists()), None)


def replace_sidecars(new: Location, tiff: Location, *, is_needed: bool) -> None:
    """Safe to repeat."""
    others = [suffixed(tiff, suffix) for suffix in (*_DERIVED, *[pam.SUFFIX] * (not is_needed))]
    for path in [each for each in others if isinstance(each, Path) or each.is_file()]:
        path.unlink(missing_ok=True)
    if is_needed and sidecar_of(new).exists():
        move(sidecar_of(new), sidecar_of(tiff))


def _drop_repeated_names(root: Element, tiff: Location) -> None:
    """When GDAL saves statistics, it adds the bands' names that it has from the file."""
    if root.find("PAMRasterBand/Description") is not None and is_tiff(tiff):
        import rasterio

        with contextlib.suppress(OSError), rasterio.Env(GDAL_PAM_ENABLED="NO"), gdal.opened(tiff) as image:
            names = {str(number): name for number, name in enumerate(image.descriptions, 1)}
            for band in root.iterfind("PAMRasterBand"):
                band[:] = [
                    each for each in band if (each.tag, each.text) != ("Description", names.get(band.get("band", "")))
                ]


def _drop_counts(table: Element) -> None:
    """They are of the input's pixels."""
    for place, column in reversed(list(enumerate(table.findall("FieldDefn")))):
        if column.findtext("Usage") == _PIXEL_COUNT:
            table.remove(column)
            for row in table.iterfind("Row"):
                del row[place : place + 1]
    for place, column in enumerate(table.iterfind("FieldDefn")):
        column.set("index", str(place))


def _parsed(path: Location) -> Element | None:
    try:
        return fromstring(path.read_bytes())
    except (FileNotFoundError, ParseError):
        return None


def _stated(root: Element) -> str | None:
    return root.findtext(f"Metadata[@domain='{_DOMAIN}']/MDI")


def _checksum(root: Element) -> str:
    """Of its texts alone, since GDAL spells all else in its own way when it adds statistics."""
    items = [each for each in root.iterfind(".//Metadata") if not each.get("domain")]
    notes = {node for tag in ("Metadata", "Histograms") for each in root.iter(tag) for node in each.iter()}
    notes -= {item for each in items for item in each if not item.get("key", "").startswith("STATISTICS_")}
    texts = [(node.tag, text) for node in root.iter() if node not in notes and (text := (node.text or "").strip())]
    # It also spells a CRS anew, and control points have only attributes.
    found = [(tag, "" if tag == "SRS" else text) for tag, text in texts] + [("GCP", "") for _ in root.iter("GCP")]
    return xxhash.xxh3_64_hexdigest(repr(sorted(found)).encode())

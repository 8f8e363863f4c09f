"""GDAL's own sidecar, for what it reads from no Zarr attribute: control points, band names and colour maps."""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from tilepipe.formats.layouts.stored_array import StoredArray
from tilepipe.formats.metadata import ControlPoint, Georeference, Metadata
from tilepipe.geometry.axis_names import role_of
from tilepipe.storage.atomic_files import sync_tree


def write_sidecar(array: StoredArray, metadata: Metadata, folder: Path) -> None:
    """`folder` is the output's."""
    root, ndim = Element("PAMDataset"), len(array.shape)
    # GDAL finds the description by the name that it gives to its 2-D view of the array.
    view = SubElement(root, "DerivedDataset", name=f"AsClassicDataset({ndim - 1},{ndim - 2}) view of /data")
    dataset = SubElement(view, "PAMDataset")
    _add_georeference(dataset, metadata.georeference or Georeference(), *array.shape[-2:])
    for number in range(band_count(array)):
        band = Element("PAMRasterBand", band=str(number + 1))
        if metadata.channels and (name := metadata.channels[number].name):
            SubElement(band, "Description").text = "".join(filter(str.isprintable, name))
        if metadata.palette:
            table = SubElement(band, "ColorTable")
            for red, green, blue in metadata.eight_bit_palette:
                SubElement(table, "Entry", c1=str(red), c2=str(green), c3=str(blue), c4="255")
        dataset.extend([band] if len(band) else [])
    if len(dataset):
        path = folder / array.path / f"{'.zarray' if array.zarr_format == 2 else 'zarr.json'}.aux.xml"
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(path, "utf-8")
        sync_tree(path)


def band_count(array: StoredArray) -> int:
    """0 where GDAL's bands are not the channels."""
    if len(array.shape) == 2:
        return 1
    return array.shape[0] if list(map(role_of, array.axis_names[:-2])) == ["c"] else 0


def _add_georeference(dataset: Element, georeference: Georeference, height: int, width: int) -> None:
    points = list(georeference.control_points)
    if georeference.transform is not None and georeference.is_rotated:
        # Before 3.13, GDAL takes a Zarr's transform only from its x and y arrays.
        a, b, c, d, e, f = georeference.transform
        points = [ControlPoint(y, x, a * x + b * y + c, d * x + e * y + f, 0) for y in (0, height) for x in (0, width)]
    if points:
        listed = SubElement(dataset, "GCPList", Projection=georeference.wkt or "")
        for number, point in enumerate(points, 1):
            values = dict(zip(("Line", "Pixel", "X", "Y", "Z"), map(repr, point), strict=True))
            SubElement(listed, "GCP", values, Id=str(number))

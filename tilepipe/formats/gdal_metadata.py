"""What a dataset that rasterio has opened says of its pixels, whichever its driver."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

from tilepipe.formats.metadata import GEOSPATIAL, Affine, Channel, ControlPoint, Georeference, Metadata, make_scalings
from tilepipe.geometry.silence import silenced

# GDAL opens a dataset's sources, masks and overviews with any driver. With these, none runs code or fetches anything.
OFFLINE = {
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    # curl gives up on a proxy of an unknown kind before it looks up any name.
    "GDAL_HTTP_PROXY": "none://none",
    "GDAL_HTTPS_PROXY": "none://none",
}
# Readers would take these items to be about the new pixels. Those from netCDF have "variable#" in front.
_OF_THE_PIXELS = re.compile(
    r"(.*#)?(statistics_.*|histo(gram.*|min|max|numbins|binvalues)|(actual|valid|data)_(range|min|max)"
    r"|min(imum)?|max(imum)?|mean|median|std(dev)?|_fillvalue|missing_value|nodata(_values)?)",
    re.IGNORECASE,
)
_CLASS_ELEMENTS = "CategoryNames[Category]", "GDALRasterAttributeTable[Row]"


def dataset_metadata(image: Any, transform: Affine | None = None) -> Metadata:
    """But for its colours and class tables. `transform` serves if GDAL finds none."""
    georeference, units = georeference_of(image, transform), set(image.units)
    attributes, of_bands = _items(image.tags()), [_items(image.tags(band)) for band in image.indexes]
    roles = tuple("undefined" if each.name == "alpha" else each.name for each in image.colorinterp)
    if len(units) > 1:
        attributes.pop("units", None)
        of_bands = [its | ({"units": unit} if unit else {}) for its, unit in zip(of_bands, image.units, strict=True)]
    if any(of_bands):
        attributes["band_metadata"] = of_bands
    return Metadata(
        GEOSPATIAL if georeference else None,
        channels=tuple(map(Channel, image.descriptions)) if any(image.descriptions) else (),
        scalings=make_scalings(image.scales, image.offsets),
        georeference=georeference,
        band_roles=roles if set(roles) - {"undefined", "gray", "palette"} else (),
        attributes={**attributes, **({"units": units.pop()} if len(units) == 1 and all(units) else {})},
        labels={} if of_bands[0].get("LAYER_TYPE") == "thematic" else None,
    )


def georeference_of(image: Any, transform: Affine | None = None) -> Georeference | None:
    points, points_crs = image.gcps
    crs = image.crs or points_crs
    wkt = crs.to_wkt(version="WKT2_2019") if crs else None
    georeference = Georeference(
        wkt=wkt,
        code=_code_of(crs) if crs else None,
        transform=transform if image.transform.is_identity else image.transform[:6],
        control_points=tuple(ControlPoint(each.row, each.col, each.x, each.y, each.z or 0) for each in points),
        rpcs=image.rpcs.to_dict() if image.rpcs else None,
    )
    return georeference if any(georeference) else None


@lru_cache(maxsize=8)
def _code_of(crs: Any) -> str | None:
    """A search of PROJ's database, which each tile of a mosaic would repeat."""
    authority = crs.to_authority(confidence_threshold=100)
    return ":".join(authority) if authority else None


def described_bands(image: Any) -> list[ElementTree.Element]:
    """As a VRT has them, which shows what rasterio does not."""
    import rasterio.shutil

    with rasterio.Env(**OFFLINE), rasterio.MemoryFile(ext=".vrt") as copy, silenced():
        rasterio.shutil.copy(image, copy.name, driver="VRT")
        # GDAL takes any bytes for text.
        text = re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "", copy.read().decode("utf-8", "replace"))
    # Ahead of the bands may stand other programs' XML, which need not parse.
    return ElementTree.fromstring(f"<VRTDataset>{text[text.index('<VRTRasterBand') :]}").findall("VRTRasterBand")


def class_tables(bands: Iterable[ElementTree.Element]) -> tuple[str, ...]:
    """Of `described_bands`."""
    found = ([each for path in _CLASS_ELEMENTS for each in band.iterfind(path)] for band in bands)
    tables = tuple("".join(ElementTree.tostring(each, "unicode").strip() for each in band) for band in found)
    return tables if any(tables) else ()


def _items(tags: dict[str, str]) -> dict[str, Any]:
    return {
        key: text for key, text in tags.items() if not (key.startswith("TIFFTAG_") or _OF_THE_PIXELS.fullmatch(key))
    }

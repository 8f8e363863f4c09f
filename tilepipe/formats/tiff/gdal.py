"""What GDAL, through rasterio, is asked about a TIFF: its georeference, and pixels that tifffile gets wrong."""

import contextlib
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tilepipe.errors import first_line
from tilepipe.formats.gdal_metadata import class_tables, dataset_metadata, described_bands
from tilepipe.formats.metadata import Affine, Metadata
from tilepipe.formats.tiff import pam
from tilepipe.formats.tiff.parser import damaged
from tilepipe.geometry.regions import Region
from tilepipe.geometry.silence import silenced

# Pixel scale, tie points, transformation, geo keys, GDAL's metadata and RPCs.
_GEO_TAGS = (33550, 33922, 34264, 34735, 42112, 50844)
_GDAL_METADATA = 42112
_PLACING = (".tfw", ".tifw", ".tiffw", ".wld", ".tab", ".rpb", "_rpc.txt")
_ATTRIBUTE_TABLE = ".vat.dbf"
_THEMATIC = re.compile(
    r'<CategoryNames>|<GDALRasterAttributeTable(?![^>]*athematic)|"(LAYER_TYPE|RepresentationType)"[^>]*>thematic<',
    re.IGNORECASE,
)
_DESCRIBING = re.compile(rb"<(?:SRS|GeoTransform|GCPList|GCP|NoDataValue|Scale|Offset|Description)\b[^<]*")
_FEW_FILES = 32
_OLD_JPEG, _JPEG, _LERC, _YCBCR = 6, 7, 34887, 6
_YCBCR_IN_CODEC = (_JPEG, 33003, 33005, 33007, 34712, 34892)


def sidecars(path: Path) -> list[Path]:
    """The files beside a TIFF from which GDAL takes its georeference, nodata values and classes."""
    stem = str(path).removesuffix(path.suffix)
    names = [stem + suffix for suffix in (*_PLACING, *map(str.upper, _PLACING))] + [f"{path}{pam.SUFFIX}"]
    names += [stem + suffix for suffix in (".aux", ".AUX", ".rpc", ".RPC", ".xml", ".XML", "_RPC.txt")]
    names += [f"{path}{suffix}" for suffix in (".aux", ".AUX", _ATTRIBUTE_TABLE)]
    names += _world_files(path)
    found = [Path(name) for name in dict.fromkeys(names) if os.access(name, os.F_OK) and Path(name).is_file()]
    # Microscopes leave XML files there too, which are not worth loading GDAL for.
    return [each for each in found if each.name.lower() != f"{path.stem}.xml".lower() or _places(each)]


def _world_files(path: Path) -> list[str]:
    """GDAL makes their suffix of the image's, and takes any case where it may list the folder."""
    suffixes = f"{path.suffix[:2]}{path.suffix[-1:]}w", f"{path.suffix}w", ".wld"
    stems = dict.fromkeys([path.stem, path.stem.lower(), path.stem.upper()])
    return [
        f"{path.parent}/{stem}{case(each)}" for stem in stems for each in suffixes for case in (str.lower, str.upper)
    ]


def _places(xml: Path) -> bool:
    """Whether it has ArcGIS's CRS or Maxar's RPCs."""
    return re.search(rb"<refSysInfo|<RPB>", xml.read_bytes()) is not None


def is_erdas(sidecar: Path) -> bool:
    return sidecar.suffix.lower() == ".aux"


def _is_fingerprinted(path: Path, sidecar: Path) -> bool:
    suffixes = *_PLACING, *map(str.upper, _PLACING), pam.SUFFIX
    return sidecar.name.startswith(path.stem) and sidecar.name.endswith(suffixes)


def sidecar_content(path: Path, sidecar: Path) -> bytes:
    """Its part in a fingerprint, whose recipe is fixed. `described_beside` covers more."""
    content = sidecar.read_bytes() if _is_fingerprinted(path, sidecar) else b""
    return b"".join(_DESCRIBING.findall(content)) if sidecar.suffix == ".xml" else content


def described_beside(path: Path) -> bytes:
    """Without what programs add there whenever a user looks at the image."""
    return b"".join(
        pam.description(each) if each.name.endswith(pam.SUFFIX) else each.read_bytes() for each in sidecars(path)
    )


def described_by_all(paths: Sequence[Path]) -> bytes:
    lone = without_sidecars(paths) if len(paths) > _FEW_FILES else set()
    contents = ((place, described_beside(path)) for place, path in enumerate(paths) if path not in lone)
    return b"".join(b"%d:" % place + hashlib.sha256(each).digest() for place, each in contents if each)


def without_sidecars(paths: Sequence[Path]) -> set[Path]:
    """Those after which no other file is named. One listing spares each of thousands its forty questions."""
    starts: dict[str, Counter[str]] = {}
    for folder in {os.path.dirname(path) for path in paths}:  # noqa: PTH120
        starts[folder] = Counter()
        with contextlib.suppress(OSError):
            names = map(str.lower, os.listdir(folder))  # noqa: PTH208
            starts[folder].update(name[: end.start()] for name in names for end in re.finditer(r"\.|_rpc|$", name))
    return {path for path in paths if starts[os.path.dirname(path)][path.stem.lower()] == 1}  # noqa: PTH120


def items_text(page: Any, sidecars: Sequence[Path] = ()) -> str:
    """The XML of GDAL's metadata in the file, then that beside it, which overrules it."""
    beside = (each.read_text("utf-8", "replace") for each in sidecars if each.name.endswith(pam.SUFFIX))
    return "".join([str(page.tags.valueof(_GDAL_METADATA) or ""), *beside])


def _holds_classes(page: Any, sidecars: Sequence[Path]) -> bool:
    has_table = any(each.name.endswith(_ATTRIBUTE_TABLE) for each in sidecars)
    return has_table or _THEMATIC.search(items_text(page, sidecars)) is not None


def is_described_anew(path: Path, page: Any, sidecars: Sequence[Path]) -> bool:
    """Whether its georeference or its classes may differ from those of `Source.reading` 1."""
    is_unseen = (
        not has_geo_tags(page) and bool(sidecars) and not any(_is_fingerprinted(path, each) for each in sidecars)
    )
    return is_unseen or any(map(is_erdas, sidecars)) or (page.colormap is None and _holds_classes(page, sidecars))


def is_georeferenced(path: Path, page: Any, sidecars: Sequence[Path]) -> bool:
    if any(tag in page.tags for tag in _GEO_TAGS if tag != _GDAL_METADATA):
        return True
    return bool(sidecars) and geo_metadata(path, page).georeference is not None


def nodata_values(path: Path) -> tuple[float | None, ...]:
    with _opened(str(path)) as image:
        return tuple(image.nodatavals)


def ends_in_alpha(path: Path, page: Any) -> bool:
    with _opened(_name(path, page)) as image:
        return bool(image.colorinterp[-1].name == "alpha")


def has_geo_tags(page: Any) -> bool:
    return any(tag in page.tags for tag in _GEO_TAGS)


def geo_metadata(path: Path, page: Any) -> Metadata:
    name = _name(path, page)
    beside = sidecars(path) if name == str(path) else []
    with _opened(name) as image:
        is_unplaced = image.transform.is_identity and not image.gcps[0] and name == str(path)
        metadata = dataset_metadata(image, _world_transform(path) if is_unplaced else None)
        has_classes = _holds_classes(page, beside)
        if has_classes or any(map(is_erdas, beside)) or "<GDALRasterAttributeTable" in items_text(page, beside):
            metadata = replace(metadata, class_tables=class_tables(described_bands(image)))
    return replace(metadata, labels={}) if has_classes else metadata


def _world_transform(path: Path) -> Affine | None:
    """Without a listing, GDAL misses a world file whose name is in another case."""
    with contextlib.suppress(StopIteration, ValueError):
        world = next(each for each in map(Path, _world_files(path)) if each.stem != path.stem and each.is_file())
        a, d, b, e, x, y = map(float, world.read_text().split()[:6])
        return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2
    return None


def needs_gdal(page: Any) -> bool:
    """tifffile takes LERC's missing pixels for zeros, any three bands in a JPEG for colours, and YCbCr as it is."""
    is_ycbcr = page.photometric == _YCBCR and page.compression not in _YCBCR_IN_CODEC and page.bitspersample == 8
    is_bands = page.samplesperpixel > 1 and (page.photometric in (0, 1) or page.planarconfig == 2)
    return bool(is_ycbcr or (page.compression == _JPEG and is_bands) or page.compression in (_OLD_JPEG, _LERC))


def read_directory(path: Path, offset: int, region: Region, out: NDArray[Any]) -> None:
    """`region` and `out` have the axes of a page. GDAL's datasets serve one thread, and cache blocks until closed."""
    from rasterio.errors import RasterioError

    bands = [1 + max(plane, sample) for plane, sample in _samples(region)]
    rows, columns = list(zip(region.start, region.stop, strict=True))[2:4]
    try:
        with _opened(_directory(path, offset), GEOREF_SOURCES="NONE") as image:
            pixels = image.read(bands, window=(rows, columns))
    except RasterioError as error:
        raise damaged(path, first_line(error.__cause__ or error)) from error
    out[...] = pixels.reshape(len(out), -1, 1, *pixels.shape[1:]).transpose(0, 2, 3, 4, 1)


def _samples(region: Region) -> Iterator[tuple[int, int]]:
    for plane in range(region.start[0], region.stop[0]):
        yield from ((plane, sample) for sample in range(region.start[4], region.stop[4]))


def _name(path: Path, page: Any) -> str:
    return str(path) if page.offset == page.parent.pages.first.offset else _directory(path, page.offset)


def _directory(path: Path, offset: int) -> str:
    return f"GTIFF_DIR:off:{offset}:{path}"


@contextlib.contextmanager
def _opened(name: str, **options: str) -> Iterator[Any]:
    import rasterio

    # Without a listing, GDAL asks for each sidecar by name, which is quicker in a folder of thousands.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
        with silenced():
            image = rasterio.open(name, driver="GTiff", **options)
        with image:
            yield image

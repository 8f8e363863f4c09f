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
from tilepipe.formats.tiff.gdal_opener import Opener
from tilepipe.formats.tiff.parser import damaged
from tilepipe.formats.tiff.stand_in import stand_in
from tilepipe.geometry.regions import Region
from tilepipe.geometry.silence import silenced
from tilepipe.storage.paths import scan
from tilepipe.storage.ranges import Fetched
from tilepipe.storage.urls import Location, Url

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


def sidecars(path: Location) -> list[Location]:
    """The files beside a TIFF from which GDAL takes its georeference, nodata values and classes."""
    stem = path.stem
    names = [stem + suffix for suffix in (*_PLACING, *map(str.upper, _PLACING))] + [f"{path.name}{pam.SUFFIX}"]
    names += [stem + suffix for suffix in (".aux", ".AUX", ".rpc", ".RPC", ".xml", ".XML", "_RPC.txt")]
    names += [f"{path.name}{suffix}" for suffix in (".aux", ".AUX", _ATTRIBUTE_TABLE)]
    names = list(dict.fromkeys(names + _world_files(path)))
    if isinstance(path, Url):
        found: list[Location] = [
            *path.parent.files_among([path.name + pam.SUFFIX] if is_probed_briefly(path) else names)
        ]
    else:
        folder = str(path).removesuffix(path.name)
        found = [Path(each) for name in names if os.access(each := folder + name, os.F_OK) and Path(each).is_file()]
    # Microscopes leave XML files there too, which are not worth loading GDAL for.
    return [each for each in found if each.name.lower() != f"{path.stem}.xml".lower() or _places(each)]


def is_probed_briefly(path: Location) -> bool:
    """Each name costs a web server a request. A COG has its own georeference, so only what overrules it is sought."""
    if not (isinstance(path, Url) and path.bucket.is_web):
        return False
    with path.open("rb") as file:
        return b"LAYOUT=IFDS_BEFORE_DATA" in file.read(256)


def _world_files(path: Location) -> list[str]:
    """GDAL makes their suffix of the image's, and takes any case where it may list the folder."""
    suffixes = f"{path.suffix[:2]}{path.suffix[-1:]}w", f"{path.suffix}w", ".wld"
    stems = dict.fromkeys([path.stem, path.stem.lower(), path.stem.upper()] if isinstance(path, Path) else [path.stem])
    return [f"{stem}{case(each)}" for stem in stems for each in suffixes for case in (str.lower, str.upper)]


def _places(xml: Location) -> bool:
    """Whether it has ArcGIS's CRS or Maxar's RPCs."""
    return re.search(rb"<refSysInfo|<RPB>", xml.read_bytes()) is not None


def is_erdas(sidecar: Location) -> bool:
    return sidecar.suffix.lower() == ".aux"


def _is_fingerprinted(path: Location, sidecar: Location) -> bool:
    suffixes = *_PLACING, *map(str.upper, _PLACING), pam.SUFFIX
    return sidecar.name.startswith(path.stem) and sidecar.name.endswith(suffixes)


def sidecar_content(path: Location, sidecar: Location) -> bytes:
    """Its part in a fingerprint, whose recipe is fixed. `described_beside` covers more."""
    content = sidecar.read_bytes() if _is_fingerprinted(path, sidecar) else b""
    return b"".join(_DESCRIBING.findall(content)) if sidecar.suffix == ".xml" else content


def described_beside(path: Location) -> bytes:
    """Without what programs add there whenever a user looks at the image."""
    return b"".join(
        pam.description(each) if each.name.endswith(pam.SUFFIX) else each.read_bytes() for each in sidecars(path)
    )


def described_by_all(paths: Sequence[Location]) -> bytes:
    lone = without_sidecars(paths) if len(paths) > _FEW_FILES else set()
    contents = ((place, described_beside(path)) for place, path in enumerate(paths) if path not in lone)
    return b"".join(b"%d:" % place + hashlib.sha256(each).digest() for place, each in contents if each)


def without_sidecars(paths: Sequence[Location]) -> set[Location]:
    """Those after which no other file is named. One listing spares each of thousands its forty questions."""
    starts: dict[str, Counter[str]] = {}
    folders = [str(path).rpartition("/")[0] for path in paths]  # thousands of parents would cost more than all else
    for folder, path in dict(zip(folders, paths, strict=True)).items():
        starts[folder] = Counter()
        with contextlib.suppress(OSError):
            names = (entry.name.lower() for entry in scan(path.parent))
            starts[folder].update(name[: end.start()] for name in names for end in re.finditer(r"\.|_rpc|$", name))
    return {path for path, folder in zip(paths, folders, strict=True) if starts[folder][path.stem.lower()] == 1}


def items_text(page: Any, sidecars: Sequence[Location] = ()) -> str:
    """The XML of GDAL's metadata in the file, then that beside it, which overrules it."""
    beside = (each.read_text("utf-8", "replace") for each in sidecars if each.name.endswith(pam.SUFFIX))
    return "".join([str(page.tags.valueof(_GDAL_METADATA) or ""), *beside])


def _holds_classes(page: Any, sidecars: Sequence[Location]) -> bool:
    has_table = any(each.name.endswith(_ATTRIBUTE_TABLE) for each in sidecars)
    return has_table or _THEMATIC.search(items_text(page, sidecars)) is not None


def is_described_anew(path: Location, page: Any, sidecars: Sequence[Location]) -> bool:
    """Whether its georeference or its classes may differ from those of `Source.reading` 1."""
    is_unseen = (
        not has_geo_tags(page) and bool(sidecars) and not any(_is_fingerprinted(path, each) for each in sidecars)
    )
    return is_unseen or any(map(is_erdas, sidecars)) or (page.colormap is None and _holds_classes(page, sidecars))


def is_georeferenced(path: Location, page: Any, sidecars: Sequence[Location]) -> bool:
    if any(tag in page.tags for tag in _GEO_TAGS if tag != _GDAL_METADATA):
        return True
    return bool(sidecars) and geo_metadata(path, page).georeference is not None


def nodata_values(path: Location) -> tuple[float | None, ...]:
    with opened(path) as image:
        return tuple(image.nodatavals)


def ends_in_alpha(path: Location, page: Any) -> bool:
    with opened(path, _directory(page)) as image:
        return bool(image.colorinterp[-1].name == "alpha")


def has_geo_tags(page: Any) -> bool:
    return any(tag in page.tags for tag in _GEO_TAGS)


def geo_metadata(path: Location, page: Any) -> Metadata:
    directory = _directory(page)
    beside = sidecars(path) if directory is None else []
    with opened(path, directory) as image:
        is_unplaced = image.transform.is_identity and not image.gcps[0] and directory is None
        metadata = dataset_metadata(image, _world_transform(path) if is_unplaced else None)
        has_classes = _holds_classes(page, beside)
        if has_classes or any(map(is_erdas, beside)) or "<GDALRasterAttributeTable" in items_text(page, beside):
            metadata = replace(metadata, class_tables=class_tables(described_bands(image)))
    return replace(metadata, labels={}) if has_classes else metadata


def _world_transform(path: Location) -> Affine | None:
    """Without a listing, GDAL misses a world file whose name is in another case."""
    with contextlib.suppress(StopIteration, ValueError):
        worlds = (path.with_name(name) for name in _world_files(path))
        world = next(each for each in worlds if each.stem != path.stem and each.is_file())
        a, d, b, e, x, y = map(float, world.read_text().split()[:6])
        return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2
    return None


def needs_gdal(page: Any) -> bool:
    """tifffile takes LERC's missing pixels for zeros, any three bands in a JPEG for colours, and YCbCr as it is."""
    is_ycbcr = page.photometric == _YCBCR and page.compression not in _YCBCR_IN_CODEC and page.bitspersample == 8
    is_bands = page.samplesperpixel > 1 and (page.photometric in (0, 1) or page.planarconfig == 2)
    return bool(is_ycbcr or (page.compression == _JPEG and is_bands) or page.compression in (_OLD_JPEG, _LERC))


def read_directory(file: Path | Fetched, offset: int, region: Region, out: NDArray[Any]) -> None:
    """`region` and `out` have the axes of a page. GDAL's datasets serve one thread, and cache blocks until closed."""
    from rasterio.errors import RasterioError

    bands = [1 + max(plane, sample) for plane, sample in _samples(region)]
    rows, columns = list(zip(region.start, region.stop, strict=True))[2:4]
    try:
        with opened(file, offset, GEOREF_SOURCES="NONE") as image:
            pixels = image.read(bands, window=(rows, columns))
    except RasterioError as error:
        raise damaged(
            file.pinned if isinstance(file, Fetched) else file, first_line(error.__cause__ or error)
        ) from error
    out[...] = pixels.reshape(len(out), -1, 1, *pixels.shape[1:]).transpose(0, 2, 3, 4, 1)


def _samples(region: Region) -> Iterator[tuple[int, int]]:
    for plane in range(region.start[0], region.stop[0]):
        yield from ((plane, sample) for sample in range(region.start[4], region.stop[4]))


def _directory(page: Any) -> int | None:
    """Its offset, unless it is the first."""
    return None if page.offset == page.parent.pages.first.offset else int(page.offset)


@contextlib.contextmanager
def opened(file: Location | Fetched, directory: int | None = None, **options: Any) -> Iterator[Any]:
    import rasterio

    with contextlib.ExitStack() as stack:
        if isinstance(file, Url):
            file = stack.enter_context(stand_in(file, directory, sidecars(file) if directory is None else []))
            directory = None
        name = str(file) if directory is None else f"GTIFF_DIR:off:{directory}:{file}"
        if isinstance(file, Fetched) and directory is not None:
            options["opener"] = stack.enter_context(Opener(file, directory))
            name = options["opener"].name
        # Without a listing, GDAL asks for each sidecar by name, which is quicker in a folder of thousands.
        stack.enter_context(rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"))
        with silenced():
            image = stack.enter_context(rasterio.open(name, driver="GTiff", **options))
        yield image

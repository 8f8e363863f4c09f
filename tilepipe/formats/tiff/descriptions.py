"""The shapes that writers' descriptions give a file's pages. Other programs copy them, so the pages have the say."""

import contextlib
import json
import math
from typing import Any

import tifffile
from tifffile.tifffile import shaped_description_metadata

from tilepipe.formats.tiff.directories import Directories, Directory
from tilepipe.formats.tiff.images import Series, ends_in_page, fitted, shortfall, stack_of, with_pyramids
from tilepipe.formats.tiff.parser import DoubtError, MisfitError
from tilepipe.geometry.regions import Shape, format_shape


def is_written_page_by_page(directories: Directories) -> bool:
    """Calling tifffile's writer in a loop makes each plane of a stack a separate image."""
    pages, first = directories.chain, directories.file.pages.first
    if not first.is_shaped or len(pages) < 2 or any(page.keyframe.hash != first.hash for page in pages):
        return False

    def is_whole(page: Directory) -> bool:
        try:
            shape = json.loads(directories.description(page).rstrip("\0"))["shape"]
        except (ValueError, TypeError, KeyError):
            shape = shaped_metadata(page.page()).get("shape", (0,))
        return bool(math.prod(shape) == first.size)

    return all(map(is_whole, pages))


def shaped_series(directories: Directories) -> list[Series]:
    """tifffile describes each image on its first page, and each level in a directory below that."""
    pages, start = directories.chain, 0
    series: list[Series] = []
    while start < len(pages):
        if not shaped_metadata(key := pages[start].page()):
            if not series:
                raise MisfitError("it does not parse")
            start += 1
            continue
        series.append(image := _shaped(directories, key, pages, start))
        run = pages[start : start + len(image.pages)]
        for level in zip(*map(directories.below, run), strict=False):
            below = level[0].page()
            if shaped_metadata(below):
                # The first release took the full-size pages for all but the first of an uncompressed level's.
                series.append(_shaped(directories, below, level, 0).amend(is_new=len(level) > 1 and below.is_final))
            else:
                series.append(stack_of(level, below, "generic"))
        start += len(run)
    return with_pyramids(series, must_be_reduced=True)


def _shaped(directories: Directories, key: Any, pages: Any, start: int) -> Series:
    described = shaped_metadata(key)
    shape, axes, name = tuple(described["shape"]), described.get("axes"), str(described.get("name", ""))
    if not ends_in_page(shape, key.shape):
        raise MisfitError(f"it gives the shape {format_shape(shape)} to pages of {format_shape(key.shape)}")
    count = math.prod(shape) // key.size
    if not isinstance(axes, str) or len(axes) != len(shape):
        stacked = (count,) * (count > 1)
        axes = tifffile.reshape_axes("Q" * len(stacked) + key.axes, (*stacked, *key.shape), shape)
    stop, most = start + 1, start + 1 if described.get("truncated") else min(len(pages), start + count)
    while stop < most and pages[stop].keyframe.hash == key.hash:
        stop += 1
    return _planes(directories, pages[start:stop], shape, axes, key, "shaped", name)


def shaped_metadata(page: Any) -> dict[str, Any]:
    """What tifffile's description on this page says, or nothing."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        found = shaped_description_metadata(page.shaped_description)
        if all(type(length) is int for length in found["shape"]):
            return found
    return {}


def imagej_series(directories: Directories) -> list[Series]:
    key, described = directories.file.pages.first, directories.file.imagej_metadata
    pages = [page for page in directories.chain if page.keyframe.hash == key.hash]
    sizes = {axis: described.get(name, 1) for axis, name in zip("CZT", ("channels", "slices", "frames"), strict=True)}
    images = described.get("images", 1)
    if not all(type(count) is int and count > 0 for count in (images, *sizes.values())):
        raise MisfitError("its counts are no positive numbers")
    page_axes, stacked = key.axes, sizes["Z"] * sizes["T"]
    # ImageJ saves three 16-bit channels as one RGB page, and still counts three images for it.
    is_48_bit = key.bitspersample == 16 and len(pages) != stacked * sizes["C"]
    if sizes["C"] == key.samplesperpixel > 1 and (key.shaped[0] > 1 or images == stacked or is_48_bit):
        sizes["C"], images = 1, stacked if images == stacked * sizes["C"] else images
    if key.shaped[0] > 1 and sizes["C"] == 1:
        page_axes = "C" + page_axes[1:]
    order = str(described.get("order", "")).upper()
    axes = order[::-1] if sorted(order) == sorted("CZT") else "TZC"
    shape, product = tuple(sizes[axis] for axis in axes), math.prod(sizes.values())
    if product > 1 and (len(pages) == product or (len(pages) < product and images in (1, product))):
        return [_planes(directories, pages, (*shape, *key.shape), axes + page_axes, key, "imagej")]
    count = images if len(pages) == 1 else len(pages)
    series = _planes(directories, pages, (count, *key.shape), "I" + page_axes, key, "imagej")
    if product > 1:
        return [series.amend(f"its ImageJ axes are set aside: they hold {product:,} planes, and not {count:,}")]
    is_new = len(directories.chain) != len(pages) or (count > 1 and described.get("channels", 1) > 1)
    return [series.amend(shortfall(count, images) if count < images else None, is_new=is_new)]


def scanimage_series(directories: Directories) -> list[Series]:
    """tifffile would work out where the frames lie from the first five."""
    file, key = directories.file, directories.file.pages.first
    pages = [page for page in directories.chain if page.keyframe.hash == key.hash]
    described = (file.scanimage_metadata or {}).get("FrameData", {})
    if (saved := described.get("SI.hChannels.channelSave")) is None:
        return [stack_of(pages, key, "scanimage").amend(is_new=not file.is_bigtiff and len(pages) >= 5)]
    channels = len(saved) if isinstance(saved, list) and saved else 1
    frames = described.get("SI.hStackManager.framesPerSlice", math.inf)
    frames = int(frames) if 1 <= frames < len(pages) / channels else math.ceil(len(pages) / channels)
    shape = (math.ceil(len(pages) / (frames * channels)), frames, channels, *key.shape)
    return [fitted(pages, shape, "ZTC" + key.axes, key, "scanimage")]


def _planes(
    directories: Directories, pages: Any, shape: Shape, axes: str, key: Any, kind: str, name: str = ""
) -> Series:
    """ImageJ and tifffile give only the first plane of a large stack a directory, and the others follow its pixels."""
    count = math.prod(shape) // key.size
    if len(pages) == 1 < count and key.is_contiguous and key.dataoffsets[0]:
        end = key.dataoffsets[0] + key.nbytes
        starts = [tag.valueoffset for tag in key.tags]
        starts += [at for page in directories.chain for at in (page.offset, *page.dataoffsets[:1])]
        size = directories.file.filehandle.size
        room = min((at for at in starts if at >= end), default=size) - end
        if room >= (count - 1) * key.nbytes:
            return Series(pages, shape, axes, key, kind, name)
        # A copy of the first plane alone ends with it, but for padding and the four bytes that end a COG's tile.
        if end + room == size and room > end % 2 + 4 * key.is_tiled:
            raise DoubtError(f"it holds {1 + room // key.nbytes:,} of its {count:,} planes")
    return fitted(pages, shape, axes, key, kind, name)

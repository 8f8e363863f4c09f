"""Makes one OME-TIFF of finished ones, without decoding a tile."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilepipe.checkpoint import tiff_tag
from tilepipe.formats.sinks.tiff.join import PLACES, Blueprint, Directory, Tag, Tiles
from tilepipe.formats.sinks.tiff.tags import DESCRIPTION
from tilepipe.formats.tiff.parser import parsed
from tilepipe.storage.urls import Location, as_it_is


def merged(images: Sequence[Location], xml: bytes, content: Mapping[str, Any]) -> Blueprint:
    """`content` is what the private tag holds beside the images' own."""
    entries = [_entry_of(image) for image in images]
    return _of([page for image in images for page in _pages(image)], Tag.text(xml), {**content, "images": entries})


def with_image(whole: Location, series: int, image: Location) -> Blueprint:
    """With `image` in place of that one of its own."""
    pages, new, content = _pages(whole), _pages(image), _entry_of(whole)
    levels = (each["manifest"]["levels"][0] for each in content["images"][:series])
    first = sum(int(np.prod(level["shape"][: level["y_axis"]])) for level in levels)
    description, content["images"] = pages[0].tags[DESCRIPTION], list(content["images"])
    content["images"][series] = _entry_of(image)
    return _of([*pages[:first], *new, *pages[first + len(new) :]], description, content)


def _of(pages: Sequence[Directory], description: Tag, content: Mapping[str, Any]) -> Blueprint:
    first = {DESCRIPTION: description, tiff_tag.TAG: Tag.text(tiff_tag.tag_value(content))}
    chain = list[Directory]()
    for page in pages:
        tags = {code: tag for code, tag in page.tags.items() if code not in first}
        chain.append(Directory(tags | ({} if chain else first), page.tiles, page.overviews))
    return Blueprint(chain, [(each,) for page in chain for each in (page, *page.overviews)])


def _entry_of(path: Location) -> dict[str, Any]:
    return {key: value for key, value in tiff_tag.read_tag(path).items() if key != "seal"}


def _pages(path: Location) -> list[Directory]:
    def directory(page: Any) -> Directory:
        tags = {}
        for tag in (tag for tag in page.tags if tag.code not in PLACES):
            file.filehandle.seek(tag.valueoffset)
            tags[tag.code] = Tag(tag.dtype, tag.count, file.filehandle.read(tag.valuebytecount))
        table = np.array([np.zeros(len(page.dataoffsets), int), page.dataoffsets, page.databytecounts], np.int64).T
        return Directory(tags, Tiles([held], table), [directory(each) for each in page.pages or ()])

    held = as_it_is(path)
    with parsed(path) as file:
        return [directory(page) for page in file.pages]

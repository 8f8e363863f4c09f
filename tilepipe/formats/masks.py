"""Turns the pixels under a mask into missing values, which is all that the filters know."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.formats.derived import DerivedSource
from tilepipe.formats.source import InPlaceSource, Source
from tilepipe.formats.stored_chunks import StoredChunks
from tilepipe.geometry.regions import Region
from tilepipe.ops.missing import MissingPolicy, make_missing_policy
from tilepipe.values import Number


@dataclass(frozen=True, kw_only=True)
class FilledSource(DerivedSource):
    """With `sentinel` in place of the hidden pixels."""

    sentinel: Number

    def read(self, region: Region) -> NDArray[Any]:
        stored = self.base.read(region)
        is_hidden, pixels = self.base.read_mask(region, stored), np.require(stored, self.dtype, "W")
        np.copyto(pixels, self.dtype.type(self.sentinel), where=is_hidden)
        return pixels

    def stored_chunks(self, region: Region) -> StoredChunks:
        return self.base.stored_chunks(region)


@dataclass(frozen=True, kw_only=True)
class InPlaceFilledSource(InPlaceSource, FilledSource):
    """For a sentinel that fits the source's own type."""

    base: InPlaceSource

    def read_into(self, region: Region, out: NDArray[Any]) -> None:
        self.base.read_into(region, out)
        if (is_hidden := self.base.read_mask(region, out)).any():
            np.copyto(out, self.dtype.type(self.sentinel), where=is_hidden)


def _filled(source: Source, sentinel: Number, **changes: Any) -> Source:
    described = source.description(
        nodata=sentinel, has_mask=False, has_near_nodata=False, **{"encoding": None} | changes
    )
    if isinstance(source, InPlaceSource) and described["dtype"] == source.dtype:
        return InPlaceFilledSource(**described, base=source, sentinel=sentinel)
    return FilledSource(**described, base=source, sentinel=sentinel)


def with_mask_filled(source: Source, nodata: object, holes: object) -> tuple[Source, MissingPolicy]:
    """The source as the filters read it, and how they tell its missing pixels. The options are the user's."""
    missing, word = make_missing_policy(source.dtype, nodata, holes, source.nodata), str(nodata).lower()
    if word == "auto" and source.unread_missing:
        raise RequestError(f"{source.path} has {source.unread_missing}, which is not read; give --nodata VALUE or none")
    if word == "auto" and missing.nodata is not None and not math.isnan(missing.nodata):
        note = f"the input declares {missing.nodata} as nodata, so it is left out; --nodata none filters it too"
        source = replace(source, notes=(*source.notes, note))
    if source.has_near_nodata and not source.has_mask and word == "auto" and missing.nodata is not None:
        encoding = source.encoding
        if encoding is not None:
            is_native = encoding.dtype.isnative or encoding.predictor != 1
            encoding = encoding._replace(near_nodata=missing.nodata) if is_native else None
        return _filled(source, missing.nodata, encoding=encoding), missing
    if not source.has_mask or word == "none":
        return source, missing
    dtype = source.dtype
    if missing.nodata is None and dtype.kind == "f":
        missing = replace(missing, nodata=math.nan)
    elif missing.nodata is None:
        if dtype.itemsize == 8:
            raise RequestError(f"{source.path} has a mask over {dtype}; name a value that marks it with --nodata")
        # Every value of the type may be a real one, so the sentinel needs a wider type.
        dtype = np.dtype(f"i{2 * dtype.itemsize}")
        missing = replace(missing, nodata=int(np.iinfo(dtype).min), masked_type=source.dtype)
    assert missing.nodata is not None
    notes = *source.notes, "the pixels under the input's mask are left out; --nodata none filters them too"
    return _filled(source, missing.nodata, dtype=dtype, notes=notes), missing

"""Whether pixels are decoded and encoded on the host or on the device."""

import math
import os
from typing import NamedTuple

from tilepipe.backends.cuda.codecs.encoders import can_encode
from tilepipe.backends.cuda.codecs.runner import MOST_AXES
from tilepipe.errors import RequestError, require_choice
from tilepipe.planner.division import Division
from tilepipe.planner.job import Job

VARIABLE = "TILEPIPE_CODECS"
# One warp decodes a chunk. Small ones cost more to list than to decode, and a large one keeps its tile waiting.
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 2**13, 2**22
# A core gets through this many sooner than the device's codecs are loaded and have their memory.
_PIXELS_A_CORE = 2**24


class Codecs(NamedTuple):
    decode: str = "host"
    encode: str = "host"
    reason: str = ""

    @property
    def use_device(self) -> bool:
        return "device" in self[:2]

    def __str__(self) -> str:
        return f"decode on the {self.decode}, encode on the {self.encode}" + f" ({self.reason})" * bool(self.reason)


def codec_choices(division: Division, backend: str, cores: int, images: float) -> list[Codecs]:
    """The best first. `cores` is what one GPU has to itself."""
    forced = require_choice(VARIABLE, os.environ.get(VARIABLE) or "auto", ("auto", "host", "device"))
    against = (
        _against_decoding(division, is_forced=forced == "device"),
        next(filter(None, map(_against_encoding, division.jobs)), None),
    )
    if forced == "device":
        if reason := "the back end is cpu" * (backend != "cuda") or next(filter(None, against), None):
            raise RequestError(f"{VARIABLE} is device, but {reason}")
        return [Codecs("device", "device", "as asked")]
    if forced == "host" or backend != "cuda":
        return [Codecs(reason="as asked" * (forced == "host"))]
    if division.tiler.region.size * min(images, cores) < _PIXELS_A_CORE * cores:
        return [Codecs(reason="the cores are done as soon with so small an image")]
    decode, encode = ("host" if reason else "device" for reason in against)
    best = Codecs(decode, encode, "; ".join(filter(None, against)) or "only compressed bytes cross the bus")
    return [best, Codecs(reason="the device has too little memory")] if best.use_device else [best]


def _against_decoding(division: Division, *, is_forced: bool) -> str | None:
    source, encoding = division.source, division.source.encoding
    if division.lead is None:
        return "the tiles have no one image to decode"
    if source.is_raw:
        return None if is_forced else "the input is not compressed"
    if encoding is None or len(source.shape) > MOST_AXES:
        return "only the host reads the input's codec, layout, mask or scale"
    size = math.prod(encoding.chunk_shape) * encoding.dtype.itemsize
    if size > _MOST_CHUNK_BYTES or (size < _LEAST_CHUNK_BYTES and not is_forced):
        return f"the input's chunks are too {'large' if size > _MOST_CHUNK_BYTES else 'small'} for the device"
    return "the input's files are too small for the device" if encoding.has_small_files and not is_forced else None


def _against_encoding(job: Job) -> str | None:
    if job.choice.seeks_fill:
        return "the tiles wait for their fill value"
    if job.choice.tiff_tile and job.result[1].masked_type is not None:
        return "only the host writes a TIFF's mask"
    chunk_bytes = 8 * math.prod(job.tiler.chunk(job.source.shape)) if job.options.chunk else _MOST_CHUNK_BYTES
    if not can_encode(job.choice.codec, chunk_bytes) or len(job.source.shape) > MOST_AXES:
        return f"only the host writes {job.choice.codec} in such chunks"
    return None

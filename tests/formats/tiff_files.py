"""TIFFs as instruments lay them out, which tifffile cannot write."""

import json
import struct
import uuid

import numpy as np

from tests.formats.readers import gdal_open
from tilepipe.geometry.regions import Region


def whole(source):
    return source.read(Region.whole(source.shape))


def gdal_pages(path, count):
    """The first band of each directory."""

    def page(number):
        with gdal_open(f"GTIFF_DIR:{number + 1}:{path}") as image:
            return image.read(1)

    return np.stack([page(number) for number in range(count)])


def ome_xml(shape, axes="TYX", attributes="", file_name=None):
    """For uint16 in one file. As in Micro-Manager's, the root has no UUID."""
    sizes = dict.fromkeys("TZC", 1) | dict(zip(axes, shape, strict=True))
    sides = " ".join(f'Size{axis}="{length}"' for axis, length in sizes.items())
    named = f'<UUID FileName="{file_name}">{uuid.UUID(int=1).urn}</UUID>' if file_name else ""
    return (
        '<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        f'<Image><Pixels DimensionOrder="XYCZT" Type="uint16" {sides} {attributes}>'
        f'<TiffData IFD="0" PlaneCount="{np.prod(shape[:-2], dtype=int)}">{named}</TiffData></Pixels></Image></OME>'
    )


def frame_bytes(at, frame, tags, *, is_big=False, is_last=False):
    """A directory for byte `at`, its values, then its uint16 pixels. `tags` pair codes with text, short or fraction."""
    count, word = ("Q", "Q") if is_big else ("H", "I")
    (height, width), size = frame.shape, struct.calcsize(word)
    tags = [*{256: width, 257: height, 258: 16, 259: 1, 262: 1, 277: 1, 278: height}.items(), *tags]
    start = at + struct.calcsize(count) + (len(tags) + 2) * (4 + 2 * size) + size
    entries, values = [], b""
    for code, value in tags:
        if isinstance(value, str):
            kind, length, content = 2, len(value) + 1, value.encode() + bytes(2 - len(value) % 2)
        else:
            kind, length = 5 if isinstance(value, tuple) else 3, 1
            content = np.array(value, "<u4" if kind == 5 else "<u2").tobytes()
        is_inline = len(content) <= size
        entries.append((code, kind, length, int.from_bytes(content, "little") if is_inline else start + len(values)))
        values += b"" if is_inline else content
    entries += [(273, 4, 1, start + len(values)), (279, 4, 1, frame.nbytes)]
    listed = b"".join(struct.pack(f"<HH2{word}", *entry) for entry in sorted(entries, key=lambda entry: entry[0]))
    link = struct.pack(f"<{word}", 0 if is_last else start + len(values) + frame.nbytes)
    return struct.pack(f"<{count}", len(entries)) + listed + link + values + frame.astype("<u2").tobytes()


def lay_out(frames, tags, header=b"", *, is_big=False, is_closed=True):
    """The file's bytes, and where its directories are. Unless `is_closed`, the last links to a frame yet to come."""
    header += bytes(len(header) % 2)
    start = (b"II+\0\x08\0\0\0", 16 + len(header)) if is_big else (b"II*\0", 8 + len(header))
    data, offsets = bytearray(struct.pack("<8sQ" if is_big else "<4sI", *start) + header), []
    for frame, its_tags in zip(frames, tags, strict=True):
        offsets.append(len(data))
        data += frame_bytes(len(data), frame, its_tags, is_big=is_big, is_last=is_closed and len(offsets) == len(tags))
    return data, offsets


def write_old_scanimage(path, frames, numbers, tail=b"", **options):
    """Each description has its frame's number, so their lengths may differ."""
    tags = [[(270, f"state.acq.frame={number}\rstate.acq.seconds={number}.5\r")] for number in numbers]
    path.write_bytes(lay_out(frames, tags, **options)[0] + tail)
    return path


def write_scanimage(path, frames, channels, frames_per_slice):
    saved = ";".join(map(str, range(1, channels + 1)))
    text = f"SI.hChannels.channelSave = [{saved}]\nSI.hStackManager.framesPerSlice = {frames_per_slice}\n"
    header = struct.pack("<4I", 117637889, 3, len(text) + 1, 0) + text.encode() + b"\0"
    path.write_bytes(lay_out(frames, [[(305, text)]] * len(frames), header, is_big=True)[0])
    return path


def write_micromanager(path, frames, descriptions=(), summary=None, plane=None, dots_per_centimeter=1911, position=0):
    """A time series: a summary after the header, the planes, then their index."""
    text = json.dumps({"MicroManagerVersion": "2.0.0", "Frames": len(frames), **(summary or {})}).encode()
    dots = dots_per_centimeter, 1
    common = [(282, dots), (283, dots), (296, 3), (51123, json.dumps({"Camera": "Left", **(plane or {})}))]
    tags = [[*common, *((270, each) for each in descriptions)], *[common] * (len(frames) - 1)]
    data, offsets = lay_out(frames, tags, bytes(32) + text)
    index = b"".join(struct.pack("<5I", 0, 0, time, position, offset) for time, offset in enumerate(offsets))
    display = len(data) + 8 + len(index)
    data[8:40] = struct.pack("<8I", 54773648, len(data), 483765892, display, 99384722, display + 10, 2355492, len(text))
    data += (
        struct.pack("<II", 3453623, len(frames))
        + index
        + struct.pack("<II2sII2s", 347834724, 2, b"{}", 84720485, 2, b"{}")
    )
    path.write_bytes(data)
    return path

"""Draws an image as a PNG; and an output beside the input that it was made from."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from tilepipe.checkpoint.record import image_options
from tilepipe.errors import InputError, RequestError, TilepipeError
from tilepipe.formats.display import RGB, channel_colors
from tilepipe.formats.identity import InputIdentity
from tilepipe.formats.inputs import open_image
from tilepipe.formats.masks import with_mask_filled
from tilepipe.formats.result_metadata import keeps_intensities
from tilepipe.formats.source import Source
from tilepipe.geometry.axis_names import channel_count
from tilepipe.geometry.regions import Region
from tilepipe.inspection import paint, subsample
from tilepipe.inspection.image import Opened, open_named, record_of
from tilepipe.inspection.view import View, channels_of, choose_view
from tilepipe.options import ImageOptions, JobOptions
from tilepipe.storage.failures import failing_as
from tilepipe.storage.paths import locate
from tilepipe.storage.snapshots import snapshot
from tilepipe.storage.urls import Location

# Up to here a picture comes from the level that was asked for. Lower levels are averaged, which hides noise.
_QUICK_PIXELS = 2**27
_log = logging.getLogger("tilepipe")


@snapshot()
def draw_preview(
    path: Location,
    picture: Path,
    *,
    region: str | None = None,
    planes: Sequence[str] = (),
    size: int = 1024,
    with_input: bool = True,
    options: ImageOptions | None = None,
) -> str:
    """Returns what the picture shows."""
    if picture.suffix.lower() != ".png":
        raise RequestError(f"the picture is a PNG; name it {picture.stem}.png")
    options = options or ImageOptions()
    image = open_named(path, options)
    record = record_of(path, image.source)
    view = choose_view(image, region, planes, size)
    values = _sampled(image, options, view, None if image.source.unread_missing else "auto")
    ranges = paint.ranges_of(values, are_alike=_is_colour(image, view))
    panels = [_painted(image, view, values, ranges)]
    del values
    # Under other names for the axes, the input would not match.
    if record is not None and with_input and options.axes is None:
        try:
            is_alike = (
                keeps_intensities(record["steps"])
                and not record.get("unscale")
                and "unscale" not in (each["filter"] for each in record["steps"])
            )
            panels.insert(0, _input_panel(record, view, ranges if is_alike else None))
        except TilepipeError as error:
            _log.warning("note: the input is not shown: %s", error)
    encoded = imagecodecs.png_encode(paint.side_by_side(panels))
    with failing_as(RequestError, f"cannot write {picture}"):
        picture.parent.mkdir(parents=True, exist_ok=True)
        picture.write_bytes(encoded)
    shown = [
        f"{image.names[axis]} {span[0]}" + f" to {span[-1]}" * (len(span) > 1)
        for axis, span in view.planes.items()
        if image.source.shape[axis] > 1
    ]
    if len(set(ranges)) == 1 and not image.metadata.palette:
        shown.append(f"values from {ranges[0][0]:.5g} to {ranges[0][1]:.5g}")
    return ", ".join(["before (left) and after"] * (len(panels) > 1) + shown)


def _input_panel(record: dict[str, Any], view: View, ranges: paint.Ranges | None) -> NDArray[np.uint8]:
    made_from = record["input"]
    nodata = "auto" if record["missing"].get("mask") else record["missing"]["nodata"]
    options = JobOptions(**image_options(made_from), nodata=nodata)
    image = open_named(locate(made_from["path"]), options, tuple(record["axes"]))
    if not InputIdentity(image.source).has_same_files(made_from):
        raise InputError(f"{image.source.path} has changed since it was filtered")
    if any(axis >= len(image.names) for group in record["storage"]["axes"] for axis in group):
        raise InputError("the result has axes that it lacks")
    # Along an axis that the result lacks, it shows the channel that was picked, or what it would show alone.
    shape, planes = image.source.shape, choose_view(image, None, (), 1).planes
    picks = {
        (step["axis"], step["index"]) for step in record["steps"] if step["filter"] == "channel" and "args" not in step
    }
    for name, index in picks if len(picks) == 1 else ():
        planes |= {
            axis: range(index, index + 1) for axis in planes if image.names[axis] == name and index < shape[axis]
        }
    part = Region(*zip(*record["region"], strict=True)) if "region" in record else Region.whole(shape)
    for axis, span in view.planes.items():
        group = record["storage"]["axes"][axis]
        if span[-1] >= np.prod([part.shape[each] for each in group]):
            continue  # it was repeated
        first, last = (
            np.add(np.unravel_index(end, [part.shape[each] for each in group]), [part.start[each] for each in group])
            for end in (span[0], span[-1])
        )
        planes.update({each: range(low, high + 1) for each, low, high in zip(group, first, last, strict=True)})
    yx = image.axis_of("y"), image.axis_of("x")
    start, stop = (
        tuple((part.start[axis] + share * part.shape[axis]) / shape[axis] for share, axis in zip(end, yx, strict=True))
        for end in view[:2]
    )
    shown = view._replace(start=start, stop=stop, planes=dict(sorted(planes.items())))
    values = _sampled(image, options, shown, nodata)
    if ranges is None or len(ranges) != len(values):
        ranges = paint.ranges_of(values, are_alike=_is_colour(image, shown))
    return _painted(image, shown, values, ranges)


def _sampled(image: Opened, options: ImageOptions, view: View, nodata: object) -> NDArray[np.float64]:
    axes = image.axis_of("y"), image.axis_of("x")

    def picks_in(source: Source) -> list[subsample.Picks]:
        start, stop = (
            tuple(share * source.shape[axis] for share, axis in zip(end, axes, strict=True)) for end in view[:2]
        )
        return subsample.picks_for(source, axes, start, stop, view.shape)

    source = image.source
    for level in range(options.level + 1, len(source.levels)):
        if subsample.decoded_pixels(source, axes, picks_in(source)) <= _QUICK_PIXELS:
            break
        source = open_image(source.path, replace(options, level=level))
    wanted = picks_in(source)
    picks = subsample.within_budget(source, axes, wanted)
    if any(shown is not asked for shown, asked in zip(picks, wanted, strict=True)):
        _log.warning(
            "note: %s is large and has no small level, so it is drawn coarsely; --region shows detail", source.path
        )
    # A level may have fewer planes, too.
    scales = np.divide(source.shape, image.source.shape)
    planes = {
        axis: range(first := int(span[0] * scales[axis]), first + len(span)) for axis, span in view.planes.items()
    }
    filled, missing = with_mask_filled(source, nodata, "keep")
    return subsample.sample(filled, axes, picks, planes, missing.nodata)


def _is_colour(image: Opened, view: View) -> bool:
    return len(channels_of(image, view)) == 3 and image.metadata.is_rgb


def _painted(image: Opened, view: View, values: NDArray[Any], ranges: paint.Ranges) -> NDArray[np.uint8]:
    metadata, shown = image.metadata, channels_of(image, view)
    if metadata.palette:
        return paint.looked_up(values, metadata.eight_bit_palette)
    count = channel_count(image.source.shape, image.names)
    colors = [channel_colors(metadata, count)[number] for number in shown]
    if len(shown) == 1:
        colors = ["FFFFFF"]
    elif _is_colour(image, view):
        colors = list(RGB)
    return paint.blended(values, ranges, colors, is_inverted=metadata.colors == "min-is-white")

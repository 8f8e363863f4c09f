"""What of the input's metadata is still true of the result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilepipe.geometry.axis_names import Names, role_of
from tilepipe.geometry.regions import Shape
from tilepipe.io.layouts.arrangement import Arrangement
from tilepipe.io.metadata import Metadata, Scaling
from tilepipe.io.units import LENGTHS, TIMES

# A step is given as its JSON, which an output's record holds too.
StepRecord = Mapping[str, Any]

_PICK_A_PIXEL = ("median", "percentile", "rank", "min", "max", "majority", "despike", "convert")
_AVERAGE = ("mean", "gaussian")
_MEASURE_SPREAD = ("range", "std")
# CF's attributes that say what the values are.
_OF_THE_VALUES = ("standard_name", "long_name", "valid_min", "valid_max", "valid_range")
_OF_THE_CLASSES = ("flag_values", "flag_masks", "flag_meanings")


def picks_pixels(steps: Sequence[StepRecord]) -> bool:
    return all(step["filter"] in _PICK_A_PIXEL and step.get("even") != "mean" for step in steps)


def keeps_levels(steps: Sequence[StepRecord]) -> bool:
    """Whether a flat image stays as it is."""
    return all(step["filter"] in _PICK_A_PIXEL + _AVERAGE or math.isclose(step.get("total", 0), 1) for step in steps)


def holds_classes(metadata: Metadata, steps: Sequence[StepRecord]) -> bool:
    """Whether a mean of the result's values has no meaning. `metadata` is the result's."""
    majorities = [done for done, step in enumerate(steps) if step["filter"] == "majority"]
    is_declared = metadata.colors == "palette" or not metadata.attributes.keys().isdisjoint(_OF_THE_CLASSES)
    return is_declared or bool(majorities and picks_pixels(steps[majorities[-1] :]))


def named(metadata: Metadata, shape: Shape, stated: Sequence[str | None], names: Names) -> tuple[Metadata, list[str]]:
    """Without what the axes' final names contradict, with a note on each such thing."""
    roles, notes = list(map(role_of, names)), []
    wrong_units = {"t": LENGTHS, "z": TIMES, "y": TIMES, "x": TIMES}
    spacings = {
        axis: spacing
        for axis, spacing in metadata.spacings.items()
        if roles[axis] != "c" and spacing.unit not in wrong_units.get(roles[axis] or "", ())
    }
    if len(spacings) < len(metadata.spacings):
        notes.append("an axis has a new role, so the output will not carry its spacing")
    count = math.prod(length for length, role in zip(shape, roles, strict=True) if role == "c")
    channels = metadata.channels if len(metadata.channels) == count else ()
    if any(channel.name for channel in metadata.channels) and not channels:
        notes.append(f"the input names {len(metadata.channels)} channels but has {count}; the names are dropped")
    is_moved = any(
        own != role
        for own, role in zip((name and role_of(name) for name in stated), roles, strict=True)
        if own in ("y", "x")
    )
    if is_moved and metadata.georeference is not None:
        notes.append("y and x are not the input's own, so the output will not carry its georeference")
        metadata = replace(metadata, georeference=None, domain=None)
    colors = None if metadata.is_rgb and count < 3 else metadata.colors
    if colors is None and stated[-1] is None and roles[-1] == "c" and shape[-1] in (3, 4):
        colors = "rgb"
    return replace(metadata, spacings=spacings, channels=channels, colors=colors), notes


def of_result(
    metadata: Metadata, steps: Sequence[StepRecord], stated: Sequence[str | None], arrangement: Arrangement
) -> tuple[Metadata, list[str]]:
    """Along the output's axes. `stated` are the input's own names for its axes."""
    scalings, notes = metadata.scalings, []
    dropped: set[str] = set()
    for step in steps:
        if step["filter"] not in (*_PICK_A_PIXEL, *_AVERAGE, *_MEASURE_SPREAD, "sum", "convolve"):
            dropped.add("units")
        after = [_scaling_after(step, scaling) for scaling in scalings]
        scalings = tuple(filter(None, after)) if all(after) else ()
    if metadata.scalings and not scalings:
        dropped.add("units")
        notes.append("the input's scale and offset do not apply to this result, which is of the stored values")
    if not keeps_levels(steps):
        dropped.update(_OF_THE_VALUES)
        metadata = replace(metadata, channels=tuple(each._replace(window=None) for each in metadata.channels))
        metadata = replace(metadata, colors=None if metadata.colors == "min-is-white" else metadata.colors)
    if not picks_pixels(steps):
        dropped.update(_OF_THE_CLASSES)
        if metadata.colors == "palette":
            notes.append("the result is no index into the input's colour map, so the output will not carry that")
            metadata = replace(metadata, colors=None, palette=())
    firsts = [group[0] for group in arrangement.groups]
    renamed = {stated[axis]: name for axis, name in zip(firsts, arrangement.names, strict=True)}
    coordinates = (
        each._replace(
            dimensions=tuple(renamed.get(name, name) for name in each.dimensions),
            name=renamed.get(each.name, each.name),
        )
        for each in metadata.coordinates
    )
    return replace(
        metadata,
        spacings={firsts.index(axis): spacing for axis, spacing in metadata.spacings.items() if axis in firsts},
        scalings=scalings,
        coordinates=tuple(coordinates),
        attributes={key: value for key, value in metadata.attributes.items() if key not in dropped},
    ), notes


def _scaling_after(step: StepRecord, scaling: Scaling) -> Scaling | None:
    name, (scale, offset) = step["filter"], scaling
    if name in _PICK_A_PIXEL or name in _AVERAGE:
        return scaling
    if name in _MEASURE_SPREAD:
        return Scaling(abs(scale), 0.0)
    if name == "convolve":
        return Scaling(scale, offset * step["total"])
    # A sum holds the offset once for each pixel that is present.
    return scaling if name == "sum" and not offset else None

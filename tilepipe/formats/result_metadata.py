"""What of the input's metadata is still true of the result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilepipe.formats.arrangement import Arrangement
from tilepipe.formats.attributes import Kept, array_attributes, group_attributes, label_description
from tilepipe.formats.metadata import CLASS_ATTRIBUTES, GEOSPATIAL, Metadata, Scaling
from tilepipe.geometry.axis_names import Names, channel_count, role_of
from tilepipe.geometry.edges import uses_cval
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.units import LENGTHS, TIMES
from tilepipe.ops.built_in import Meaning
from tilepipe.ops.catalogue import meaning_of, scaling_after

# A step is given as its JSON, which an output's record holds too.
StepRecord = Mapping[str, Any]

_AS_BRIGHT = Meaning.PIXEL, Meaning.AVERAGE


def picks_pixels(steps: Sequence[StepRecord]) -> bool:
    return all(meaning_of(step) is Meaning.PIXEL and step.get("even") != "mean" for step in steps)


def keeps_intensities(steps: Sequence[StepRecord]) -> bool:
    """Whether a flat image stays as it is."""
    return all(meaning_of(step) in _AS_BRIGHT or math.isclose(step.get("total", 0), 1) for step in steps)


def keeps_range(steps: Sequence[StepRecord]) -> bool:
    """Whether each pixel of the result is sure to be one of the input's."""
    # A step that names its type may have changed it.
    return picks_pixels(steps) and not any("dtype" in step or uses_cval(str(step.get("mode"))) for step in steps)


def holds_classes(metadata: Metadata, steps: Sequence[StepRecord]) -> bool:
    """Whether a mean of the result's values has no meaning. `metadata` is the result's."""
    majorities = [done for done, step in enumerate(steps) if step["filter"] == "majority" and "args" not in step]
    has_flags = not metadata.attributes.keys().isdisjoint(CLASS_ATTRIBUTES)
    is_declared = metadata.colors == "palette" or metadata.labels is not None or has_flags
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
    count = channel_count(shape, names)
    channels = metadata.channels if len(metadata.channels) == count else ()
    if any(channel.name for channel in metadata.channels) and not channels:
        notes.append(f"the input names {len(metadata.channels)} channels but has {count}; the names are dropped")
    said = (name and role_of(name) for name in stated)
    is_moved = any(old in ("y", "x") and old != role for old, role in zip(said, roles, strict=True))
    if is_moved and metadata.georeference is not None:
        notes.append("y and x are not the input's own, so the output will not carry its georeference")
        metadata = replace(metadata, georeference=None, domain=None)
    is_short = count < 3 if metadata.is_rgb else count < 2 and metadata.has_alpha
    colors = None if is_short else metadata.colors
    if colors is None and stated[-1] is None and roles[-1] == "c" and shape[-1] in (3, 4):
        colors = "rgb"
    return replace(metadata, spacings=spacings, channels=channels, colors=colors), notes


def of_result(
    metadata: Metadata,
    steps: Sequence[StepRecord],
    stated: Sequence[str | None],
    arrangement: Arrangement,
    scalings: tuple[Scaling, ...] | None = None,
) -> tuple[Metadata, list[str]]:
    """Along the output's axes. `stated` are the input's own names for its axes. A chain implies its `scalings`."""
    scalings, notes = _scalings_after(steps, metadata.scalings) if scalings is None else scalings, []
    has_units = all(meaning_of(step) is not Meaning.OTHER for step in steps)
    if metadata.scalings and not scalings:
        has_units = False
        notes.append("the input's scale and offset do not apply to this result, which is of the stored values")
    if not keeps_intensities(steps):
        metadata = without_alpha(metadata)
        metadata = replace(metadata, channels=tuple(each._replace(window=None) for each in metadata.channels))
        metadata = replace(metadata, colors=None if metadata.colors == "min-is-white" else metadata.colors)
    if not picks_pixels(steps):
        metadata = replace(metadata, labels=None, class_tables=())
        if metadata.colors == "palette":
            notes.append("the result is no index into the input's colour map, so the output will not carry that")
            metadata = replace(metadata, colors=None, palette=())
    types = {step["dtype"] for step in steps if "dtype" in step}
    kept = Kept(
        keeps_range(steps), picks_pixels(steps), keeps_intensities(steps), has_units, _cancels_origin(steps), types
    )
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
        attributes=array_attributes(metadata.attributes, kept),
        group_attributes=group_attributes(metadata.group_attributes, kept),
        labels=metadata.labels and label_description(metadata.labels),
    ), notes


def without_alpha(metadata: Metadata) -> Metadata:
    return replace(metadata, colors="rgb" if metadata.is_rgb else None) if metadata.has_alpha else metadata


def _cancels_origin(steps: Sequence[StepRecord]) -> bool:
    """Whether the result stays the same when a constant is added to the input."""
    return any(
        meaning_of(step) is Meaning.SPREAD or math.isclose(step.get("total", 1), 0, abs_tol=1e-9) for step in steps
    )


def _scalings_after(steps: Sequence[StepRecord], scalings: Sequence[Scaling]) -> tuple[Scaling, ...]:
    for step in steps:
        after = [scaling_after(step, *scaling) for scaling in scalings]
        scalings = [Scaling(*each) for each in after if each] if all(after) else ()
    return tuple(scalings)


def without_axes(metadata: Metadata, axes: Sequence[int], stated: Sequence[str | None], names: Names) -> Metadata:
    """Of a result that has been reduced along these, or is made of several places along them."""
    roles, gone = {role_of(names[axis]) for axis in axes}, {stated[axis] for axis in axes}
    metadata = replace(
        metadata,
        spacings={axis: each for axis, each in metadata.spacings.items() if axis not in axes},
        coordinates=tuple(each for each in metadata.coordinates if gone.isdisjoint(each.dimensions)),
    )
    if roles & {"y", "x"}:
        metadata = replace(
            metadata, georeference=None, domain=metadata.domain if metadata.domain != GEOSPATIAL else None
        )
    if "c" not in roles:
        return metadata
    return replace(
        metadata,
        channels=(),
        colors=None,
        palette=(),
        class_tables=(),
        band_roles=(),
        attributes={key: value for key, value in metadata.attributes.items() if key != "band_metadata"},
        ome_xml=metadata.ome_xml and metadata.ome_xml._replace(channels=()),
    )

"""Picks one channel of a result, or passes some through a step unchanged."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilepipe.errors import RequestError, suggestion
from tilepipe.expressions.conversions import working_float
from tilepipe.geometry.axis_names import channel_axes
from tilepipe.geometry.regions import format_shape
from tilepipe.graph import arithmetic
from tilepipe.graph.builder import Builder, Value, spread
from tilepipe.graph.language import Name
from tilepipe.graph.ops import Blend, Pick
from tilepipe.graph.ranges import Range


def picked(builder: Builder, value: Value, which: object, first: int) -> Value:
    """`first` is the number of the first channel."""
    number, axes = _channel(builder, value, which, first), channel_axes(builder.scene.names)
    axes = tuple(axis for axis in axes if axis not in value.lacks)
    name = value.channels[number] if value.channels else None
    label = f"{'band' if first else 'channel'} {number + first}" + f" ({name})" * bool(name)
    label += f" of {value.label}" * (value.label not in ("input", ""))
    scalings = value.scalings[number : number + 1] if len(value.scalings) > 1 else value.scalings
    for axis, index in zip(axes, np.unravel_index(number, [value.shape[axis] for axis in axes]), strict=True):
        op = Pick(
            operands=(value.key,),
            shape=(*value.shape[:axis], 1, *value.shape[axis + 1 :]),
            pixels=value.pixels,
            record={"filter": "channel", "axis": builder.scene.names[axis], "index": int(index)},
            text=label * (axis == axes[-1]),
            axis=axis,
            index=int(index),
        )
        value = builder.add(op, value, lacks={**value.lacks, axis: int(index)})
    return replace(value, label=label, scalings=scalings, channels=(name,) if name else ())


def blended(builder: Builder, filtered: Value, value: Value, channels: Sequence[object]) -> Value:
    """`filtered` in these channels, and `value` in the others."""
    axes = channel_axes(builder.scene.names)
    numbers = sorted({_channel(builder, value, each, 0) for each in channels})
    if filtered.shape != value.shape:
        shapes = " and ".join(format_shape(each.shape) for each in (filtered, value))
        raise RequestError(f"channels needs a result of the same shape as its input, but they are {shapes}")
    chosen = np.isin(np.arange(math.prod(value.shape[axis] for axis in axes)), numbers)
    if chosen.all():
        return filtered
    if filtered.scalings != value.scalings:
        filtered, value = builder.real(filtered), builder.real(value)
    if repr(filtered.pixels) != repr(value.pixels):
        filtered, value = _alike(builder, filtered, value)
    names = [f"{number} ({value.channels[number]})" if any(value.channels) else str(number) for number in numbers]
    op = Blend(
        operands=(filtered.key, value.key),
        shape=value.shape,
        pixels=value.pixels,
        record={"filter": "channels", "channels": numbers},
        text=f"only in channel {', '.join(names)}",
        chosen=spread(chosen, axes, value.shape),
    )
    ends = [*filtered.range[:2], *value.range[:2]]
    found = Range.around(ends, is_whole=filtered.range.is_whole and value.range.is_whole)
    return builder.add(op, value, range=found, label="", is_declared=value.is_declared or filtered.is_declared)


def _alike(builder: Builder, *values: Value) -> list[Value]:
    """In one type that holds both, with one mark for missing pixels."""
    dtype = np.result_type(*(each.pixels.true_type for each in values))
    dtype = max(map(working_float, (each.pixels.true_type for each in values))) if dtype.kind == "f" else dtype
    made, is_declared = [], any(each.is_declared for each in values)
    for each in values:
        held, missing = arithmetic.value_of(arithmetic.term_of(Name(0), [each.pixels]))
        is_marked = any(other.pixels.can_be_missing for other in values)
        result, pixels = arithmetic.marked(held, missing, dtype, is_declared=is_declared, is_marked=is_marked)
        key = builder.pointwise("convert", Name(0), [each], (result,), pixels, is_told=False).key
        made.append(replace(each, key=key, pixels=pixels))
    return made


def _channel(builder: Builder, value: Value, which: object, first: int) -> int:
    builder.scene.require_images()
    word, image = "band" if first else "channel", value.label or "the image"
    count = math.prod(value.shape[axis] for axis in channel_axes(builder.scene.names))
    if isinstance(which, int | np.integer) and not isinstance(which, bool):
        others = [name for axis, name in enumerate(builder.scene.names) if value.shape[axis] > 1]
        if not (first <= which < count + first or (not first and -count <= which < 0)):
            hint = "; --axes names its axis c" * (count == 1 and len(others) > 2)
            raise RequestError(f"{image} has no {word} {which}; its {word}s are {first} to {count + first - 1}{hint}")
        if len(others) > 2 and not channel_axes(builder.scene.names) and not value.channels:
            builder.notes.append(
                f"{image} has no channels among its axes {', '.join(others)}, so {word} {which} is all of it; "
                "--axes names its axis c"
            )
        return int(which - first) % count
    names = [name for name in value.channels if name]
    found = [number for number, name in enumerate(value.channels) if name == which]
    found = found or [
        number for number, name in enumerate(value.channels) if str(name).lower() == str(which).lower() and name
    ]
    if len(found) != 1:
        known = (
            f"{suggestion(which, names)}use one of: {', '.join(names)}" if names and not found else "give its number"
        )
        raise RequestError(f"{image} has {'more than one' if found else 'no'} {word} named {which!r}; {known}")
    return found[0]

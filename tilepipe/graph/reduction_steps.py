"""Steps with `along`, which reduce whole axes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilepipe import values
from tilepipe.errors import RequestError, suggestion
from tilepipe.expressions.conversions import working_float
from tilepipe.geometry.axis_names import channel_axes
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import Window
from tilepipe.graph.builder import Value, scalings_after
from tilepipe.graph.ops import Pixels, Reduction
from tilepipe.graph.ranges import Range
from tilepipe.graph.step_work import WINDOW_KEYS, StepWork
from tilepipe.ops.built_in import BuiltIn, Meaning
from tilepipe.ops.catalogue import BUILT_IN
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.order_statistics import Percentile
from tilepipe.ops.rank import LOWER_MIDDLE, RankFilter, RankRule
from tilepipe.ops.twins import Seen, Twin, in_order
from tilepipe.ops.twins import Value as Twinned

REDUCTIONS = ("min", "max", "sum", "mean", "std", "median", "percentile", "majority")


def reduced(step: StepWork, name: str, arguments: Mapping[str, Any], image: Value) -> Value:
    if name not in REDUCTIONS:
        hint = suggestion(name, REDUCTIONS)
        raise RequestError(f"along is not for {name or 'functions'}; {hint}use one of: {', '.join(REDUCTIONS)}")
    step.refuse(f"{name} along whole axes", "channels", "holes", *(key for key in WINDOW_KEYS if key != "even"))
    builder, definition = step.builder, BUILT_IN[name].of(arguments)
    even, named = definition.check_even(step.given["even"]), values.words("along", step.given["along"])
    along = tuple(sorted({builder.scene.axis("along", each) for each in named}))
    if arguments.get("ties", "least") != "least":
        raise RequestError("ties own needs a window, whose middle pixel is the own one")
    builder.require_axes(image, along)
    # Only the real values of channels with different scales can be compared, and a sum holds each offset.
    is_across = len(image.scalings) > 1 and not set(along).isdisjoint(channel_axes(builder.scene.names))
    if is_across or (name == "sum" and any(offset for _, offset in image.scalings)):
        image = builder.real(image)
    if name not in ("median", "percentile"):
        return _reduction(step, definition, image, along, None, definition.twin, {})
    parameter = definition.checked(0) if isinstance(definition, Percentile) else None
    ranked = RankFilter(name, Window((1,), (0,)), parameter)
    upper = _reduction(step, definition, image, along, ranked.rule, ranked.twin, {name: parameter} if arguments else {})
    if even == "upper":
        return upper
    lower = _reduction(step, definition, image, along, LOWER_MIDDLE, _lower_middle, {"middle": "lower"})
    dtype = upper.pixels.true_type if step.wanted is None else step.wanted
    mean = builder.calc("a / 2 + b / 2", {"a": lower, "b": upper}, dtype, name="middle")
    return replace(mean, scalings=upper.scalings)


def _lower_middle(seen: Seen) -> Twinned:
    return Twinned((ordered := in_order(seen))[(len(ordered) - 1) // 2])


def _reduction(
    step: StepWork,
    definition: BuiltIn,
    image: Value,
    along: Shape,
    rule: RankRule | None,
    twin: Twin,
    told: Mapping[str, Any],
) -> Value:
    names, pixels, found = [step.builder.scene.names[axis] for axis in along], image.pixels, image.range
    record = {"filter": definition.name, **told, "along": names}
    if definition.meaning is not Meaning.PIXEL:
        nodata = None if pixels.missing.nodata is None else math.nan
        pixels = Pixels(working_float(pixels.true_type), MissingPolicy(nodata))
        found = found._replace(is_whole=False) if definition.meaning is Meaning.AVERAGE else Range()
        record["dtype"] = pixels.dtype.name
    op = Reduction(
        operands=(image.key,),
        shape=tuple(1 if axis in along else length for axis, length in enumerate(image.shape)),
        pixels=pixels,
        record=record,
        text=" ".join([definition.name, *map(str, told.values()), "along", ", ".join(names)])
        + f"; of {image.label}" * (image.label not in ("input", "")),
        name=definition.name,
        along=along,
        lengths=tuple(image.shape[axis] for axis in along),
        rule=rule,
        twin=twin,
    )
    channels = image.channels if set(along).isdisjoint(channel_axes(step.builder.scene.names)) else ()
    lacks, scalings = {**image.lacks, **dict.fromkeys(along)}, scalings_after(record, image)
    return step.builder.add(op, image, range=found, label="", lacks=lacks, scalings=scalings, channels=channels)

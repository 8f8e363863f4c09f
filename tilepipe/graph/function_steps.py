"""Steps with `function`, which call a user's code on whole tiles."""

import math

import numpy as np

from tilepipe import values
from tilepipe.errors import RequestError, RunError, require_choice
from tilepipe.expressions.conversions import working_float
from tilepipe.expressions.graph import DType
from tilepipe.geometry.axis_names import role_of
from tilepipe.geometry.pixels import native_type
from tilepipe.geometry.regions import Shape
from tilepipe.geometry.windows import MAX_LINE
from tilepipe.graph.builder import Value
from tilepipe.graph.frames import Frame
from tilepipe.graph.language import Call, Name
from tilepipe.graph.ops import Function, Pixels
from tilepipe.graph.ranges import Range
from tilepipe.graph.step_work import StepWork
from tilepipe.graph.tile_functions import TileFunction
from tilepipe.ops.missing import MissingPolicy

FUNCTION_KEYS = ("function", "halo", "arrays", "args", "dtype", "holes", "channels")
_TRIED_SIDES = {"y": 128, "x": 128}


def through_function(step: StepWork, image: Value) -> Value:
    builder, given, scene = step.builder, step.given, step.builder.scene
    takes_cupy = require_choice("arrays", given.get("arrays") or "numpy", ("numpy", "cupy")) == "cupy"
    if given.get("halo") is None:
        raise RequestError("a function needs its halo: how many pixels away it looks, as in 'halo: 32', or 0")
    if TileFunction not in step.known:
        step.known[TileFunction] = TileFunction.of(given["function"], given["args"], takes_cupy=takes_cupy)
    function, (taken, halo) = step.known[TileFunction], _halo(step)
    record = {"filter": function.name, "language": "tiles", **function.record}
    scene.require_images()
    builder.require_axes(image, taken)
    entire = tuple(axis for axis in taken if role_of(scene.names[axis]) == "c")
    # It sees the missing pixels as NaN.
    has_marks = image.pixels.missing.nodata is not None
    seen = builder.converted(image, working_float(image.pixels.true_type), counts=False) if has_marks else image
    if has_marks and not math.isnan(seen.pixels.missing.nodata or 0):
        seen = builder.calc("a", {"a": seen}, name="convert")
    shape = tuple(
        min(
            image.shape[axis],
            2 * halo[axis]
            + (image.shape[axis] if axis in entire else _TRIED_SIDES.get(role_of(scene.names[axis]) or "", 16)),
        )
        for axis in taken
    )
    if (key := (seen.pixels.dtype, len(shape))) not in step.known:
        step.known[key] = _result_type(function, shape, seen.pixels.dtype)
    dtype = step.known[key]
    op = Function(
        operands=(seen.key,),
        shape=image.shape,
        pixels=Pixels(dtype, MissingPolicy(math.nan if has_marks and dtype.kind == "f" else None)),
        record=record | {"halo": {scene.names[axis]: halo[axis] for axis in taken}, "dtype": dtype.name},
        text=f"{function.name} on whole tiles of {', '.join(scene.names[axis] for axis in taken)}, giving {dtype}",
        function=function,
        taken=taken,
        halo=halo,
        entire=entire,
    )
    builder.drop_scale(image, function.name)
    result = builder.add(op, image, range=Range.of_type(dtype), label="", scalings=())
    if step.holes == "keep" and seen.pixels.can_be_missing:
        result = builder.arithmetic(Call("masked", (Name(0), Name(1))), [result, seen], name="holes")
    return result


def _halo(step: StepWork) -> tuple[Shape, Shape]:
    """The axes that the function is given, and the halo along each of the scene's."""
    scene, given = step.builder.scene, step.given["halo"]
    extents = values.extents_in("halo", given)
    if extents[0].axis is None:
        frame = Frame.for_lengths(scene, "halo", given)
        step.builder.notes += frame.notes_on_z() if len(frame.own) > 2 else ()
        reaches = dict(zip(frame.own, frame.in_pixels("halo", given), strict=True))
    else:
        named = {scene.axis("halo", str(each.axis)): each for each in extents}
        reaches = {axis: scene.in_pixels("halo", each, axis) for axis, each in named.items()}
    if not all(0 <= each <= MAX_LINE // 2 for each in reaches.values()):
        raise RequestError(f"halo {given!r} is out of range; use 0 to {MAX_LINE // 2} pixels")
    reaches = {axis: 0 if role_of(scene.names[axis]) == "c" else each for axis, each in reaches.items()}
    return tuple(sorted(reaches)), tuple(math.ceil(reaches.get(axis, 0)) for axis in range(len(scene.names)))


def _result_type(function: TileFunction, shape: Shape, dtype: DType) -> DType:
    """From a call on noise."""
    noise = np.random.default_rng(0).random(shape)
    tile = (noise if dtype.kind == "f" else noise < 0.5 if dtype.kind == "b" else 100 * noise).astype(dtype)
    try:
        return native_type(function(function.array(tile)).dtype)
    except RunError as error:
        raise RequestError(f"{error}\nThat was a trial on random values of shape {shape}.") from error

"""Adds operations to a graph, and keeps track of what their results mean."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.expressions.conversions import cast, cast_verdict, real_type
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import outside_input
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.axis_names import channel_axes
from tilepipe.geometry.edges import uses_cval
from tilepipe.geometry.regions import Shape
from tilepipe.graph import arithmetic
from tilepipe.graph.frames import Frame
from tilepipe.graph.graph import Graph, key_of
from tilepipe.graph.language import Call, Name, Tree, parse, printed
from tilepipe.graph.ops import Arithmetic, Constant, Filter, Op, Pixels, Read
from tilepipe.graph.ranges import Range, range_of
from tilepipe.graph.scene import Scene
from tilepipe.ops.arguments import described
from tilepipe.ops.built_in import Meaning
from tilepipe.ops.catalogue import meaning_of, scaling_after
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Step, pixels_after
from tilepipe.ops.program import Program, ProgramFilter

# A kernel's arguments have room for no more.
MOST_OPERANDS = 64


@dataclass(frozen=True)
class Value:
    """The result of the operation `key`."""

    key: str
    shape: Shape
    pixels: Pixels
    range: Range
    label: str  # for the plan
    # The axes that it lacks, each with the one place along it that it comes from, if there is one.
    lacks: Mapping[int, int | None] = field(default_factory=dict)
    scalings: tuple[tuple[float, float], ...] = ()
    channels: tuple[str | None, ...] = ()
    is_declared: bool = False  # some image behind it has a nodata value or a mask, and not just NaN
    is_constant: bool = False


class Builder:
    def __init__(self, scene: Scene) -> None:
        self.scene, self.notes = scene, list[str]()
        self._ops: dict[str, Op] = {}
        self._on_stored, self._has_real = list[str](), False

    def graph(self, result: Value) -> Graph:
        return Graph(self._ops).under([result.key])

    def add(self, op: Op, like: Value | None = None, **meaning: Any) -> Value:
        """The result means what `like` does, but for `meaning`."""
        self._ops.setdefault(key := key_of(op), op)
        own: dict[str, Any] = {"key": key, "shape": op.shape, "pixels": op.pixels, **meaning}
        return Value(**own) if like is None else replace(like, **own)

    def image(self, name: str) -> Value:
        shape, pixels, lacks, scalings, channels = self.scene.images[name]
        return self.add(
            Read(image=name, shape=shape, pixels=pixels, record={"image": name}),
            range=Range.of_type(pixels.true_type),
            label=name,
            lacks=dict.fromkeys(lacks),
            scalings=scalings,
            channels=channels,
            is_declared=pixels.missing.nodata is not None,
        )

    def constant(self, values: NDArray[Any], label: str) -> Value:
        record = {"filter": "constant", "values": described(values)}
        op = Constant(values=values, shape=values.shape, pixels=Pixels(values.dtype, MissingPolicy()), record=record)
        return self.add(op, range=Range(values.min(), values.max()), label=label, is_constant=True)

    def filter(
        self,
        steps: Sequence[Step],
        value: Value,
        frame: Frame,
        holes: str,
        *,
        counts: bool = False,
        is_for_holes: bool = False,
    ) -> Value:
        """`counts` says that the user chose the result's type."""
        for step in steps:
            is_deep, (z, *plane) = step.window.shape[0] > 1, frame.axes.zyx
            self.notes += frame.notes_on_z() if is_deep else ()
            axes = WindowAxes(frame.axes.ndim, (z if is_deep else None, *plane))
            moving = [axis for axis, side in zip(axes.zyx, step.window.shape, strict=True) if side > 1]
            self.require_axes(value, moving)
            record, text, missing = step.to_json(), str(step), replace(value.pixels.missing, holes=holes)
            if not replace(frame, axes=axes).has_usual_axes:
                record["axes"] = [axis if axis is None else self.scene.names[axis] for axis in axes.zyx]
                text = text.replace(str(step.window), self._window_text(step, axes), 1)
            if holes != self.scene.holes:
                record["holes"] = holes
            dtype, after = pixels_after(step, value.pixels.dtype, missing)
            pixels, found = Pixels(dtype, replace(after, holes="keep")), _range_after(step, record, value.range)
            casts = counts and isinstance(step, ProgramFilter) and step.counting is not None
            op = Filter(
                operands=(value.key,),
                shape=value.shape,
                pixels=pixels,
                record=record,
                text=text + f"; of {value.label}" * bool(value.label not in ("input", "")),
                collapse=found.collapse_in(pixels.true_type) if casts and record["filter"] == "stability" else None,
                step=step,
                axes=axes,
                missing=missing,
                counts=casts and not (found.is_whole and found.fits(pixels.true_type)),
                is_for_holes=is_for_holes,
            )
            if not (scalings := scalings_after(record, value)):
                self.drop_scale(value, step.name)
            value = self.add(op, value, range=_held(found, pixels), label="", scalings=scalings)
        return value

    def drop_scale(self, value: Value, name: str) -> None:
        """`name` works on it as it is stored, and no scale turns that result into real values."""
        self._on_stored += [name] * bool(value.scalings)
        self._note_mixing()

    def _note_mixing(self) -> None:
        self.notes += (
            f"{name} works on stored values and drops their scale and offset, but other values of this result are "
            "real ones; --unscale gives it real values too"
            for name in self._on_stored * self._has_real
        )

    def arithmetic(
        self,
        tree: Tree,
        operands: Sequence[Value],
        dtype: DType | None = None,
        *,
        counts: bool = False,
        marker: int | None = None,
        name: str = "calc",
        is_declared: bool = False,
    ) -> Value:
        """Of the values as they are stored. `tree` calls them by their numbers."""
        if len(operands) > MOST_OPERANDS:
            raise RequestError(f"one expression joins up to {MOST_OPERANDS} images; split it into steps")
        value, missing = arithmetic.value_of(arithmetic.term_of(tree, [each.pixels for each in operands]))
        dtype, is_declared = (
            value.dtype if dtype is None else dtype,
            is_declared or any(each.is_declared for each in operands),
        )
        result, pixels = arithmetic.marked(value, missing, dtype, is_declared=is_declared, marker=marker)
        if value.dtype.kind == "f" and _is_long(dtype) and any(_is_long(each.pixels.true_type) for each in operands):
            self.notes.append(f"arithmetic is in float64, so {dtype} values past 2^53 lose their last digits")
        found = range_of(tree, [each.range for each in operands])
        casts = counts and dtype.kind in "iu" and not (found.is_whole and found.fits(dtype))
        verdict = cast_verdict(value, dtype, missing) if casts else None
        made = self.pointwise(
            name, tree, operands, (result,), pixels, verdict, found.collapse_in(dtype) if casts else None
        )
        return replace(made, range=_held(found, pixels), is_declared=is_declared or marker is not None)

    def calc(
        self,
        text: str,
        operands: Mapping[str, Value],
        dtype: DType | None = None,
        **how: Any,
    ) -> Value:
        """For the expressions of built-ins."""
        tree = _numbered(parse(text, operands, {}), list(operands))
        return self.arithmetic(tree, list(operands.values()), dtype, **how)

    def converted(self, value: Value, dtype: DType | None, *, counts: bool = True) -> Value:
        if dtype is None or dtype == value.pixels.true_type:
            return value
        result = self.arithmetic(Name(0), [value], dtype, counts=counts, name="convert")
        return replace(result, scalings=value.scalings)

    def real(self, value: Value) -> Value:
        """With its scale and offset applied."""
        if not value.scalings:
            return value
        self._has_real = True
        self._note_mixing()
        axes, tables = channel_axes(self.scene.names) * (len(value.scalings) > 1), []
        if len(value.scalings) != (count := math.prod(value.shape[axis] for axis in axes)):
            raise RequestError(
                f"{value.label or 'the image'} has {len(value.scalings)} scales for {count} bands; "
                "name the bands' axis c with --axes"
            )
        for label, numbers in zip(("scale", "offset"), zip(*value.scalings, strict=True), strict=True):
            tables.append(self.constant(spread(np.array(numbers, float), axes, value.shape), label))
        dtype = real_type(value.pixels.true_type, value.scalings)
        result = self.calc("a * s + o", {"a": value, "s": tables[0], "o": tables[1]}, dtype, name="unscale")
        return replace(result, label=value.label)

    def patched(self, value: Value, fills: Value) -> Value:
        """With `fills` in its holes."""
        tree, result = Call("patched", (Name(0), Name(1))), arithmetic.patched([value.pixels, fills.pixels])
        made = self.pointwise("holes", tree, [value, fills], (result,), value.pixels)
        return replace(value, key=made.key, range=Range.of_type(value.pixels.true_type), label="")

    def narrowed(self, value: Value) -> Value:
        """In its true type, which cannot mark a missing pixel, so that one fails the job."""
        held, missing = arithmetic.value_of(arithmetic.term_of(Name(0), [value.pixels]))
        pixels = Pixels(value.pixels.true_type, MissingPolicy())
        made = self.pointwise("convert", Name(0), [value], (cast(held, pixels.dtype), missing), pixels, is_told=False)
        return replace(value, key=made.key, pixels=pixels)

    def require_axes(self, value: Value, axes: Sequence[int | None]) -> None:
        for axis in (axis for axis in axes if axis in value.lacks):
            raise RequestError(f"{value.label or 'this image'} has no axis {self.scene.names[axis or 0]} to work along")

    def pointwise(
        self,
        name: str,
        tree: Tree,
        operands: Sequence[Value],
        results: tuple[Node, ...],
        pixels: Pixels,
        verdict: Node | None = None,
        collapse: str | None = None,
        *,
        is_told: bool = True,
    ) -> Value:
        images = [each for each in operands if not each.is_constant]
        source_type, (_, y, x) = operands[0].pixels.dtype, self.scene.plane.zyx
        program = Program((1, 1, 1), source_type, outside_input(0, source_type), results)
        labels = {number: each.label or "the result above" for number, each in enumerate(operands)}
        shape = tuple(map(max, zip(*(each.shape for each in operands), strict=True)))
        # One more axis as z spares the copy of an operand that is repeated along it.
        z = max((axis for axis, length in enumerate(shape) if length > 1 and axis not in (y, x)), default=None)
        op = Arithmetic(
            operands=tuple(each.key for each in operands),
            shape=shape,
            pixels=pixels,
            record={"filter": name, "expression": printed(tree), "dtype": pixels.true_type.name},
            text=f"{printed(tree, labels)}, giving {pixels.true_type}" * is_told,
            collapse=collapse,
            tree=tree,
            program=program,
            counting=None if verdict is None else replace(program, results=(*results, verdict)),
            axes=WindowAxes(len(shape), (z, y, x)),
        )
        lacks = {
            axis: place if all(each.lacks[axis] == place for each in images) else None
            for axis, place in images[0].lacks.items()
            if all(axis in each.lacks for each in images)
        }
        channels = next((each.channels for each in images if _has_channels_of(each, shape, self.scene)), ())
        channels = () if None in (lacks.get(axis, 0) for axis in channel_axes(self.scene.names)) else channels
        return self.add(op, range=Range(), label="", lacks=lacks, channels=channels)

    def _window_text(self, step: Step, axes: WindowAxes) -> str:
        sides = (
            f"{self.scene.names[axis]}={side}"
            for axis, side in zip(axes.zyx, step.window.shape, strict=True)
            if axis is not None and side > 1
        )
        return ",".join(sides) + (" box" if step.window.is_box else f" footprint of {step.window.count} pixels")


def spread(values: NDArray[Any], axes: Shape, shape: Shape) -> NDArray[Any]:
    """From values that count through `axes`."""
    table = values.reshape([shape[axis] for axis in axes] + [1] * (len(shape) - len(axes)))
    return np.ascontiguousarray(np.moveaxis(table, range(len(axes)), axes))


def scalings_after(record: Mapping[str, Any], value: Value) -> tuple[tuple[float, float], ...]:
    after = [scaling_after(record, *each) for each in value.scalings]
    return tuple(filter(None, after)) if all(after) else ()


def _is_long(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def _has_channels_of(value: Value, shape: Shape, scene: Scene) -> bool:
    return bool(value.channels) and all(value.shape[axis] == shape[axis] for axis in channel_axes(scene.names))


def _range_after(step: Step, record: Mapping[str, Any], before: Range) -> Range:
    meaning = meaning_of(record)
    if uses_cval(step.mode) and meaning is not Meaning.OTHER:
        before = Range.around([*before[:2], step.cval, step.blank], is_whole=before.is_whole and step.blank % 1 == 0)
    if meaning in (Meaning.PIXEL, Meaning.AVERAGE):
        return before._replace(is_whole=before.is_whole and meaning is Meaning.PIXEL)
    return Range(0, 1) if record["filter"] == "stability" and "args" not in record else Range()


def _held(found: Range, pixels: Pixels) -> Range:
    if (dtype := pixels.true_type).kind == "f":
        return found
    low, high, _ = Range.of_type(dtype)
    return Range.around(
        np.clip([np.floor(found.low), np.ceil(found.high)], float(low), float(high)).tolist(), is_whole=True
    )


def _numbered(tree: Tree, names: Sequence[str]) -> Tree:
    if isinstance(tree, Call):
        return tree._replace(arguments=tuple(_numbered(each, names) for each in tree.arguments))
    return tree._replace(name=names.index(str(tree.name))) if isinstance(tree, Name) else tree

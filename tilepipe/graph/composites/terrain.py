"""Terrain measures as GDAL's gdaldem defines them: Horn 1981 for gradients, Riley et al. 1999 for ruggedness.

At the image's edge gdaldem continues the heights in a straight line. The windows here tell that edge by an infinite
constant beyond it.
"""

import functools
import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilepipe import values
from tilepipe.expressions.graph import Node
from tilepipe.expressions.operations import (
    FLOAT32,
    FLOAT64,
    add,
    apply,
    both,
    convert,
    divide,
    either,
    equal,
    less,
    multiply,
    subtract,
    where,
)
from tilepipe.graph.builder import Value
from tilepipe.graph.composites.composite import Composite
from tilepipe.graph.frames import Frame
from tilepipe.graph.step_work import DEFAULTS, WINDOW_KEYS, StepWork
from tilepipe.ops import twins
from tilepipe.ops.built_in import BuiltIn, Meaning
from tilepipe.ops.formula import Neighbourhood

_HORN = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 8
_AZIMUTH, _ALTITUDE = math.radians(315), math.radians(45)


class _OfRises(BuiltIn):
    """A weighted sum of how far each of the 3 x 3 pixels lies above the middle one. A missing one is level with it."""

    meaning, of_floats, is_nan_if_empty = Meaning.SPREAD, True, True
    weights: ClassVar[NDArray[Any]]
    power: ClassVar[int] = 1

    def graph(self, around: Neighbourhood) -> Node:
        z = np.array([around.floats_at(place) for place in range(9)], object).reshape(3, 3)
        middle = z[1, 1]
        top, bottom, left, right = (equal(each, np.inf) for each in (z[0, 1], z[2, 1], z[1, 0], z[1, 2]))
        rises = np.array([subtract(each, middle) for each in z.flat], object).reshape(3, 3)
        # No line can be drawn through an image's only row or column, so that goes on level.
        is_row, is_level = both(top, bottom), either(either(top, bottom), both(left, right))
        for row in rises:
            for side, is_beyond in (0, left), (2, right):
                continued = subtract(multiply(row[1], 2), row[2 - side])
                row[side] = where(is_beyond, where(is_level, row[1], continued), row[side])
        for column in rises.T:
            for side, is_beyond in (0, top), (2, bottom):
                continued = subtract(multiply(column[1], 2), column[2 - side])
                column[side] = where(is_beyond, where(is_row, column[1], continued), column[side])
        known = (where(less(apply("fabs", each), np.inf), each, 0) for each in rises.flat)
        terms = (
            multiply(each, each if self.power == 2 else float(weight))
            for each, weight in zip(known, self.weights.flat, strict=True)
            if weight
        )
        total = functools.reduce(add, terms)
        return apply("sqrt", total) if self.power == 2 else total

    def twin(self, seen: twins.Seen) -> twins.Value:
        z = np.where(seen.present, seen.values, np.nan).astype(np.longdouble).reshape(3, 3)
        rows, columns = ~np.isposinf(z[:, 1]), ~np.isposinf(z[1])
        widths = [(int(not each[0]), int(not each[2])) for each in (rows, columns)]
        inside = z[rows][:, columns]
        z = np.pad(inside, [(0, 0), widths[1]], "edge") if not rows.all() else inside
        z = np.pad(z, [widths[0], widths[1] if rows.all() else (0, 0)], "reflect", reflect_type="odd")
        rises = np.where(np.isfinite(z), z - z[1, 1], 0)
        total = (rises**self.power * self.weights).sum() ** (1 / self.power)
        return twins.Value(total, twins.SUM_TOLERANCE * float(np.abs(rises).sum()))


class _RiseAlongX(_OfRises):
    name, weights = "rise along x", _HORN


class _RiseAlongY(_OfRises):
    name, weights = "rise along y", _HORN.T


class _Prominence(_OfRises):
    name, weights = "height above the neighbours", np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]]) / -8


class _Ruggedness(_OfRises):
    name, weights, power = "ruggedness", np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]]), 2


class _Position(BuiltIn):
    name, meaning, of_floats, is_nan_if_empty = "height above the window", Meaning.SPREAD, True, True

    def graph(self, around: Neighbourhood) -> Node:
        self._own = int(around.window.footprint[around.window.before])
        present, own = around.floats.without_nan(), convert(around.as_float(around.center), FLOAT64)
        others = subtract(present.total(), own) if self._own else present.total()
        return subtract(own, divide(others, subtract(convert(present.count(), FLOAT64), self._own)))

    def twin(self, seen: twins.Seen) -> twins.Value:
        heights, own = seen.wide(), np.longdouble(seen.center)
        mean = (heights.sum() - self._own * own) / np.longdouble(len(heights) - self._own)
        return twins.Value(own - mean, twins.SUM_TOLERANCE * float(abs(own - mean)) + 1e-12 * float(abs(heights).sum()))


def _measured(name: str, step: StepWork, image: Value, *measures: type[_OfRises]) -> list[Value]:
    step.refuse(name, *(key for key in WINDOW_KEYS if key not in ("mode", "cval")))
    heights = step.builder.calc("where(isfinite(z), z, nan)", {"z": step.builder.real(image)}, name="heights")
    edge = {} if step.spec.get("mode") else {"mode": "constant", "cval": math.inf}
    return [step.with_keys(size=3, holes="keep", **edge).filter(each(), heights) for each in measures]


def _from_gradient(name: str, step: StepWork, image: Value, text: str, dtype: Any = FLOAT32, **how: Any) -> Value:
    """`text` has {east} and {north} for the rise in those directions."""
    builder = step.builder
    builder.scene.require_images()
    a, b, d, e = builder.scene.ground()
    operands = dict(zip("xy", _measured(name, step, image, _RiseAlongX, _RiseAlongY), strict=True))
    rises, area = {}, a * e - b * d
    for direction, factors in ("east", (e / area, -d / area)), ("north", (-b / area, a / area)):
        terms = []
        for axis, factor in (each for each in zip("xy", factors, strict=True) if np.any(each[1])):
            if np.ndim(factor):
                rows = np.asarray(factor, np.float32).reshape(builder.scene.plane.spread((1, -1, 1), 1))
                operands[f"{direction}_{axis}"] = builder.constant(rows, "the row's scale")
            terms.append(f"{axis} * " + (f"{direction}_{axis}" if np.ndim(factor) else f"{factor:.9g}"))
        rises[direction] = f"({' + '.join(terms)})"
    return builder.calc(text.format(**rises), operands, np.dtype(dtype), name=name, **how)


class Slope(Composite):
    name, help = "slope", "The steepness of terrain, in degrees."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        return _from_gradient(self.name, step, image, "degrees(arctan(sqrt({east} ** 2 + {north} ** 2)))")


class Aspect(Composite):
    name, help = "aspect", "The direction that terrain faces, in degrees clockwise from north."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        text = "where((x == 0) & (y == 0), nan, (degrees(arctan2({east}, {north})) + 180) % 360)"
        return _from_gradient(self.name, step, image, text, is_declared=True)


class Hillshade(Composite):
    name, help = "hillshade", "Terrain lit from the north-west at 45 degrees: 1 to 255, and 0 where missing."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        east, north = (math.cos(_ALTITUDE) * each(_AZIMUTH) for each in (math.sin, math.cos))
        facing = f"({math.sin(_ALTITUDE):.9g} - {east:.9g} * {{east}} - {north:.9g} * {{north}})"
        text = f"1 + 254 * maximum({facing} / sqrt(1 + {{east}} ** 2 + {{north}} ** 2), 0)"
        return _from_gradient(self.name, step, image, text, np.uint8, marker=0)


class Tpi(Composite):
    name, help = "tpi", "The height above the mean of the window's other pixels; by default 3 x 3."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        shaped = [
            key for key in ("footprint", "inner", "origin", "anchor") if str(step.given[key]) != str(DEFAULTS[key])
        ]
        if shaped or values.extents("size", step.given["size"] or 3) not in ((3,), (3, 3)):
            position = step.with_keys(holes="keep").filter(_Position(), step.builder.real(image))
        else:
            plain = step.with_keys(size=None, footprint=None, origin=None, anchor=None).with_defaults()
            (position,) = _measured(self.name, plain, image, _Prominence)
        return step.builder.converted(
            position, FLOAT32 if step.wanted is None else step.wanted, counts=step.wanted is not None
        )


class Tri(Composite):
    name, help = "tri", "Ruggedness: the root of the summed squares of the differences to the eight neighbours."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        (ruggedness,) = _measured(self.name, step, image, _Ruggedness)
        return step.builder.converted(
            ruggedness, FLOAT32 if step.wanted is None else step.wanted, counts=step.wanted is not None
        )

"""The background under a ball, after Sternberg 1983 and as scikit-image defines it."""

import functools
from typing import Any

import numpy as np

from tilepipe.expressions.conversions import key_of, value_of
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import add, apply, constant, gather, is_nan, minimum, where
from tilepipe.expressions.reductions import Elements
from tilepipe.geometry.windows import Window, make_window
from tilepipe.ops.built_in import BuiltIn, Meaning
from tilepipe.ops.formula import Neighbourhood, WindowOptions
from tilepipe.ops.passes import Step
from tilepipe.ops.twins import SUM_TOLERANCE, Seen, Value
from tilepipe.ops.weighted import squared_distances


class RollingBall(BuiltIn):
    name, help, meaning = "rolling_ball", "The background that a ball traces under the image.", Meaning.AVERAGE
    parameter, example = "radius", "5"
    of_floats = takes_lengths = True

    @property
    def ndim(self) -> int | None:
        return len(self.argument) if np.ndim(self.argument) else None

    def window(self, ndim: int, options: WindowOptions) -> Window:
        squares = squared_distances(self.name, self.argument, ndim, options)
        radius, is_under = float(np.ravel(self.argument)[-1]), np.isfinite(squares)
        # How far the ball's top lies above its surface.
        self._drops = radius - np.sqrt(np.maximum(radius**2 - squares[is_under], 0))
        numbers = np.cumsum(is_under).reshape(is_under.shape) - 1
        quarter: Any = (..., *(slice(side // 2 + 1) for side in is_under.shape[-2:]))
        flips = [(), (-1,), (-2,), (-1, -2)][: 2 * min(ndim, 2)]
        self._mirrored = [np.flip(numbers, axes)[quarter][is_under[quarter]] for axes in flips]
        return make_window(ndim, None, is_under, options.origin, options.anchor)

    def steps(self, around: Neighbourhood, mode: str, cval: object, even: object, dtype: DType | None) -> list[Step]:
        dtype = around.true_type if dtype is None else dtype
        self._truncates = around.true_type.kind != "f" and dtype.kind != "f"
        return super().steps(around, mode, cval, even, dtype)

    def recorded(self, around: Neighbourhood) -> dict[str, Any]:
        return {"radius": np.asarray(self.argument, float).tolist()}

    def graph(self, around: Neighbourhood) -> Node:
        drops, heights = self._drops, where(is_nan(around.floats.values), np.inf, around.floats.values)
        if self._truncates:  # any fraction does as well then, and a half is exact
            drops = (np.floor(drops) + np.ceil(drops)) / 2
        # Pixels that mirror each other lie under the same drop, so only their least needs it.
        keys, (first, *others) = key_of(heights), self._mirrored
        least = functools.reduce(minimum, (gather(keys, each) for each in others), gather(keys, first))
        raised = add(value_of(least, around.float_type), constant(drops[first], around.float_type))
        (lowest,) = Elements(raised, len(first)).extreme("minimum")
        return apply("trunc", lowest) if self._truncates else lowest

    def twin(self, seen: Seen) -> Value:
        lowest = (seen.wide() + self._drops[seen.present]).min()
        if self._truncates:
            return Value(np.trunc(lowest), 0)
        return Value(lowest, SUM_TOLERANCE * float(abs(lowest) + self._drops.max()))

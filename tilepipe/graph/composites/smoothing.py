"""The difference of Gaussians, and the filling of holes by inverse distance."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.graph.builder import Value
from tilepipe.graph.composites.composite import Composite
from tilepipe.graph.frames import Frame
from tilepipe.graph.step_work import WINDOW_KEYS, StepWork
from tilepipe.ops.built_in import Meaning
from tilepipe.ops.formula import WindowOptions
from tilepipe.ops.weighted import Convolve, Gaussian, squared_distances
from tilepipe.values import as_number


class Dog(Composite):
    name, help = "dog", "A Gaussian blur less a wider one, whose high_sigma is by default 1.6 times as much."
    parameter, example, optional, takes_lengths = "low_sigma", "1", ("high_sigma",), True

    def __init__(self, low_sigma: Any, high_sigma: Any = None) -> None:
        low, high = (
            np.array([as_number(name, each) for each in np.ravel(given)], float)
            for name, given in (
                ("low_sigma", low_sigma),
                ("high_sigma", low_sigma if high_sigma is None else high_sigma),
            )
        )
        high *= 1.6 if high_sigma is None else 1
        if 1 not in (len(low), len(high)) and len(low) != len(high):
            raise RequestError("low_sigma and high_sigma must have one number, or as many as each other")
        if (high < low).any():
            raise RequestError("high_sigma must be at least low_sigma")
        self._sigmas = [each.tolist() for each in np.broadcast_arrays(low, high)]

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        step, image = step.with_defaults(mode="nearest"), step.builder.real(image)
        low, high = (step.filter(Gaussian(sigma), image, frame) for sigma in self._sigmas)
        return step.builder.calc("a - b", {"a": low, "b": high})


class _InverseDistance(Convolve):
    name, meaning = "inverse distance mean", Meaning.AVERAGE


class Fill(Composite):
    name, help = "fill", "Missing pixels take the mean of those within the radius, weighted by 1 / distance^2."
    parameter, example, takes_lengths = "radius", "5", True

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        step.refuse(self.name, *(key for key in WINDOW_KEYS if key != "mode"))
        frame = frame or Frame.of(step.builder.scene, np.size(self.argument) if np.ndim(self.argument) else 2)
        squares = squared_distances(self.name, self.argument, len(frame.own), WindowOptions(None, None, 0, "center"))
        weights = 1 / np.where(squares, squares, np.inf)
        if not image.pixels.can_be_missing:
            step.builder.notes.append("the image has no nodata value or mask, so fill changes nothing; see --nodata")
            return image
        if step.wanted is not None and step.wanted.kind == "f":  # so that the means are not rounded first
            image = step.builder.converted(image, np.result_type(image.pixels.true_type, step.wanted))
        # There is nothing beyond the edge, unless the user says what.
        dtype, missing = image.pixels
        beyond = missing.nodata if dtype.kind != "f" and missing.masked_type is None else np.nan
        step = replace(step.with_defaults(mode="constant").with_keys(cval=beyond, holes="fill"), widens=False)
        fills = step.filter(_InverseDistance(weights / weights.sum()), image, frame, is_for_holes=True)
        return step.builder.patched(image, fills)

"""Openings and closings with a flat footprint, as in SciPy, and what they take away."""

from dataclasses import replace

from tilepipe.graph.builder import Value
from tilepipe.graph.composites.composite import Composite
from tilepipe.graph.frames import Frame
from tilepipe.graph.language import Call, Name
from tilepipe.graph.step_work import StepWork
from tilepipe.ops.statistics import Max, Min


class Opening(Composite):
    name, help = "opening", "min and then max: removes what is bright and smaller than the window."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        return step.filter(Max(), step.filter(Min(), image), is_mirrored=True)


class Closing(Composite):
    name, help = "closing", "max and then min: removes what is dark and smaller than the window."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        return step.filter(Min(), step.filter(Max(), image, is_mirrored=True))


class Tophat(Opening):
    name, help = "tophat", "The image less its opening."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        return _difference(step, image, super().compose(step, image, frame))


class Blackhat(Closing):
    name, help = "blackhat", "The closing less the image."

    def compose(self, step: StepWork, image: Value, frame: Frame | None) -> Value:
        return _difference(step, super().compose(step, image, frame), image)


def _difference(step: StepWork, upper: Value, lower: Value) -> Value:
    # A signed type is too narrow for the distance between its ends.
    dtype = upper.pixels.true_type if step.wanted is None else step.wanted
    result = step.builder.arithmetic(Call("difference", (Name(0), Name(1))), [upper, lower], dtype, counts=True)
    return replace(result, scalings=tuple((scale, 0.0) for scale, _ in upper.scalings))

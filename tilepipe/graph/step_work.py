"""One step on its way into a graph: its keys with their defaults, and the filters that it applies under them."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tilepipe.errors import RequestError, require_choice
from tilepipe.expressions.graph import DType
from tilepipe.geometry.edges import axis_modes, parse_mode, uses_cval
from tilepipe.geometry.pixels import parse_type, require_pixel
from tilepipe.graph.builder import Builder, Value
from tilepipe.graph.frames import Frame, frame_of
from tilepipe.ops.formula import Definition, Neighbourhood
from tilepipe.ops.missing import HOLES, MissingPolicy
from tilepipe.ops.program import ProgramFilter
from tilepipe.options import StepOptions, options_of
from tilepipe.values import as_number

DEFAULTS: dict[str, Any] = {
    **{key: each.default for key, each in options_of(StepOptions).items()},
    "holes": None,
    "args": {},
}
WINDOW_KEYS = ("size", "footprint", "inner", "origin", "anchor", "mode", "cval", "even")


@dataclass(frozen=True)
class StepWork:
    """With `widens`, its missing results will get a value of the user's choice. `known` lasts from image to image."""

    builder: Builder
    spec: Mapping[str, Any]
    widens: bool = False
    known: dict[Hashable, Any] = field(default_factory=dict)
    wanted: DType | None = None  # the type that its result will be given afterwards

    @cached_property
    def given(self) -> Mapping[str, Any]:
        return {**DEFAULTS, **self.spec}

    @cached_property
    def dtype(self) -> DType | None:
        return None if self.given["dtype"] is None else parse_type("dtype", self.given["dtype"])

    @cached_property
    def holes(self) -> str:
        return require_choice("holes", self.given["holes"] or self.builder.scene.holes, HOLES)

    def with_keys(self, **keys: Any) -> "StepWork":
        return replace(self, spec={**self.spec, **keys})

    def with_defaults(self, **keys: Any) -> "StepWork":
        return replace(self, spec={**keys, **{key: each for key, each in self.spec.items() if each is not None}})

    def refuse(self, name: str, *keys: str) -> None:
        for key in (key for key in keys if self.spec.get(key) is not None):
            raise RequestError(f"{name} takes no {key}")

    def filter(
        self,
        definition: Definition,
        value: Value,
        frame: Frame | None = None,
        *,
        is_mirrored: bool = False,
        is_for_holes: bool = False,
    ) -> Value:
        """Its holes are kept or filled, but no more."""
        given, holes = self.given, "keep" if self.holes == "keep" else "fill"
        frame = frame or frame_of(self.builder.scene, given, definition.ndim)
        window = definition.window(len(frame.own), frame.window_options(given))
        missing = replace(value.pixels.missing, holes=holes)
        spacing = tuple(map(self.builder.scene.spacing.get, frame.own))
        told = value.pixels.dtype, missing, spacing, self.widens, self.builder.scene.pinned
        around = Neighbourhood(window.mirrored if is_mirrored else window, frame.places, *told)
        mode = parse_mode(frame.mode(given["mode"]), has_z=around.window.shape[0] > 1)
        # Tracing a function takes longer than filtering a small file. A NaN equals nothing, but its text does.
        key = definition, around.window, around.axes, mode, around.dtype, repr(missing), self.widens, around.pinned
        steps = self.known.get(key) or self.known.get((key, spacing))
        if steps is None:
            cval = _cval(given["cval"], mode, self.dtype, missing)
            steps = definition.steps(around, mode, cval, given["even"], self.dtype)
            if definition is self.known.get(Definition):
                self.known[
                    (key, spacing) if isinstance(steps[0], ProgramFilter) and steps[0].takes_spacing else key
                ] = steps
        return self.builder.filter(steps, value, frame, holes, counts=self.dtype is not None, is_for_holes=is_for_holes)

    def in_pixels(self, arguments: Mapping[str, Any]) -> tuple[Frame | None, dict[str, Any]]:
        """Of parameters that are lengths, and so give the window. Plain numbers stay as they are."""
        frame, found = None, dict(arguments)
        for key, given in arguments.items():
            parts = given if isinstance(given, list | tuple) else [given]
            if isinstance(given, Mapping) or any(isinstance(each, str) and not _is_number(each) for each in parts):
                frame = frame or Frame.for_lengths(self.builder.scene, key, given)
                found[key] = frame.in_pixels(key, given)
        return frame, found


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _cval(given: object, mode: str, wanted: DType | None, missing: MissingPolicy) -> object:
    """Under a mask, the wider type that the pixels are held in must not show."""
    if missing.masked_type is None or not uses_cval(mode):
        return given
    if math.isnan(cval := as_number("cval", given)):
        return missing.nodata
    if "constant" in axis_modes(mode):
        require_pixel("cval", cval, missing.masked_type)
    if "interior" in axis_modes(mode):
        require_pixel("cval", cval, missing.masked_type if wanted is None else wanted)
    return cval

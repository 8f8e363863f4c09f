"""The steps of a file-to-file job, from the mappings that users write."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tilepipe.errors import RequestError
from tilepipe.geometry.edges import axis_modes, parse_mode, uses_cval
from tilepipe.geometry.pixels import parse_type, require_pixel
from tilepipe.ops.arguments import read_npy
from tilepipe.ops.catalogue import BUILT_IN, check_name, define
from tilepipe.ops.formula import Neighbourhood, PixelSizes, WindowOptions
from tilepipe.ops.missing import MissingPolicy
from tilepipe.ops.passes import Step, pixels_after, wrapped_axes
from tilepipe.ops.program import ProgramFilter
from tilepipe.options import StepOptions, options_of
from tilepipe.values import as_number, whole_numbers

StepSpec = Mapping[str, Any]

_DEFAULTS = {**{key: each.default for key, each in options_of(StepOptions).items()}, "args": {}}


def parse_steps(
    specs: StepSpec | Sequence[StepSpec],
    dtype: np.dtype[Any],
    missing: MissingPolicy | None = None,
    spacing: PixelSizes = (1.0, 1.0, 1.0),
    known: dict[Hashable, list[Step]] | None = None,
    *,
    is_marked: bool = False,
) -> tuple[Step, ...]:
    """`dtype` and `missing` describe the pixels that the first step gets, and `spacing` their size in z, y and x.

    The defaults serve to check steps that have no image yet. `known` keeps what was parsed of these `specs`.
    `is_marked` says that the last step's missing results will get a value of the user's choice.
    """
    listed = [specs] if isinstance(specs, Mapping) else specs
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(spec, Mapping) for spec in listed):
        raise RequestError(f"steps {specs!r} must be a list of mappings, like [{{'filter': 'median', 'size': 15}}]")
    steps: list[Step] = []
    known = {} if known is None else known
    for number, spec in enumerate(listed):
        pixels = pixels_after(steps, dtype, missing or MissingPolicy())
        widens = is_marked and number == len(listed) - 1
        key = number, repr(pixels), widens  # NaN equals nothing
        parsed = known.get(key) or known.get((key, spacing)) or _parse_step(spec, *pixels, spacing, widens)
        takes_spacing = isinstance(parsed[0], ProgramFilter) and parsed[0].takes_spacing
        known[(key, spacing) if takes_spacing else key] = parsed
        steps += parsed
    check_wrapping(steps)
    return tuple(steps)


def check_wrapping(steps: Sequence[Step]) -> None:
    if mixed := [axis for axis, wraps in zip("zyx", wrapped_axes(steps), strict=True) if len(wraps) > 1]:
        raise RequestError(f"mode 'wrap' must apply to every step of a chain or to none, but differs along {mixed[-1]}")


def _parse_step(
    spec: StepSpec, dtype: np.dtype[Any], missing: MissingPolicy, spacing: PixelSizes, widens: bool
) -> list[Step]:
    given = {**_DEFAULTS, **spec}
    function, arguments = given.get("filter"), _arguments(given)
    wanted = None if given["dtype"] is None else parse_type("dtype", given["dtype"])
    size, origin = (_lone_or_several(key, given[key]) for key in ("size", "origin"))
    options = WindowOptions(size, load_footprint(given["footprint"]), origin, given["anchor"])
    definition = define(function, arguments)
    ndim, axes = _axes(options, definition.ndim)
    around = Neighbourhood(definition.window(ndim, options), axes, dtype, missing, spacing[-ndim:], widens)
    mode = parse_mode(given["mode"], has_z=around.window.shape[0] > 1)
    return definition.steps(around, mode, _cval(given["cval"], mode, wanted, missing), given["even"], wanted)


def _cval(given: object, mode: str, wanted: np.dtype[Any] | None, missing: MissingPolicy) -> object:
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


def _arguments(given: StepSpec) -> dict[str, Any]:
    """A built-in filter's parameter may also stand beside its name."""
    function, arguments = given.get("filter"), given["args"]
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise RequestError(f"args {arguments!r} must be a mapping from names to values")
    built_in = BUILT_IN.get(check_name(function))
    parameters = [built_in.parameter] if built_in and built_in.parameter else []
    known = [*parameters, *_DEFAULTS]
    for key in given:
        if key != "filter" and key not in known:
            name = getattr(function, "__name__", function)
            raise RequestError(f"the {name} filter takes no {key!r}; it takes: {', '.join(known)}")
        if key in parameters and key in arguments:
            raise RequestError(f"{key} is given twice")
    return {**arguments, **{key: given[key] for key in parameters if key in given}}


def _axes(options: WindowOptions, ndim: int | None) -> tuple[int, tuple[int | None, ...]]:
    """How many axes the window has, and which of them are z, y and x."""
    if ndim is None:
        ndim = np.ndim(options.footprint) or (len(options.size) if isinstance(options.size, tuple) else 2)
    if ndim not in (2, 3):
        raise RequestError(f"the window has {ndim} axes; it must have two (y, x) or three (z, y, x)")
    return ndim, (None, 0, 1, 2)[ndim - 2 : ndim + 1]


def _lone_or_several(name: str, value: object) -> int | tuple[int, ...] | None:
    if value is None:
        return None
    numbers = whole_numbers(name, value)
    return numbers[0] if len(numbers) == 1 else numbers


def load_footprint(footprint: Any) -> Any:
    if not isinstance(footprint, str | os.PathLike) or footprint in ("box", "disk"):
        return footprint
    return read_npy("footprint", footprint, "'box', 'disk' or ")

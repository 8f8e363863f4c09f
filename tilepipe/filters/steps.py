"""The steps of a file-to-file job, from the mappings that users write."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilepipe.errors import RequestError, first_line, require_choice
from tilepipe.filters.rank import RANK_FILTERS, RankFilter, make_rank_filter
from tilepipe.geometry.windows import make_window, whole_numbers

StepSpec = Mapping[str, Any]

_DEFAULTS = {
    "size": None,
    "footprint": "box",
    "origin": 0,
    "anchor": "center",
    "mode": "reflect",
    "cval": 0,
    "even": "upper",
}


def parse_steps(specs: StepSpec | Sequence[StepSpec], dtype: np.dtype[Any]) -> tuple[RankFilter, ...]:
    listed = [specs] if isinstance(specs, Mapping) else specs
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(spec, Mapping) for spec in listed):
        raise RequestError(f"steps {specs!r} must be a list of mappings, like [{{'filter': 'median', 'size': 15}}]")
    steps = tuple(_parse_step(spec, dtype) for spec in listed)
    if len({step.mode == "wrap" for step in steps}) > 1:
        raise RequestError("mode 'wrap' must apply to every step of a chain or to none")
    return steps


def _parse_step(spec: StepSpec, dtype: np.dtype[Any]) -> RankFilter:
    name = require_choice("filter", spec.get("filter"), RANK_FILTERS)
    known = ["filter", *([] if name == "median" else [name]), *_DEFAULTS]
    for key in spec:
        if key not in known:
            raise RequestError(f"the {name} filter takes no {key!r}; it takes: {', '.join(known[1:])}")
    given = {**_DEFAULTS, **spec}
    size, origin = (_lone_or_several(key, given[key]) for key in ("size", "origin"))
    footprint = _load_footprint(given["footprint"])
    ndim = np.ndim(footprint) or (len(size) if isinstance(size, tuple) else 2)
    if ndim not in (2, 3):
        raise RequestError(f"the window has {ndim} axes; it must have two (y, x) or three (z, y, x)")
    window = make_window(ndim, size, footprint, origin, given["anchor"]).on_axes((None, 0, 1, 2)[ndim - 2 : ndim + 1])
    return make_rank_filter(
        name, given.get(name), window, dtype, mode=given["mode"], cval=given["cval"], even=given["even"]
    )


def _lone_or_several(name: str, value: object) -> int | tuple[int, ...] | None:
    if value is None:
        return None
    numbers = whole_numbers(name, value)
    return numbers[0] if len(numbers) == 1 else numbers


def _load_footprint(footprint: Any) -> Any:
    if not isinstance(footprint, str | os.PathLike) or footprint in ("box", "disk"):
        return footprint
    try:
        with Path(footprint).open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise RequestError(
            f"footprint {os.fspath(footprint)!r} is not 'box', 'disk' or a readable .npy file: {first_line(error)}"
        ) from error

"""Rank filters whose result is wanted in another type."""

from dataclasses import replace
from functools import partial

from tilepipe.expressions.graph import DType
from tilepipe.geometry.edges import parse_mode
from tilepipe.geometry.windows import make_window
from tilepipe.ops.chain import Step
from tilepipe.ops.formula import Definition, Formula, Neighbourhood, make_program_filter
from tilepipe.ops.rank import make_rank_filter


class _Convert(Definition):
    name = "convert"

    def formula(self, around: Neighbourhood) -> Formula:
        return Formula(around.own, of_floats=False, is_pixel=True)


def rank_steps(
    name: str,
    parameter: object,
    around: Neighbourhood,
    *,
    mode: object,
    cval: object,
    even: object,
    dtype: DType | None,
) -> list[Step]:
    """A rank filter; and if `dtype` is not the image's, a step that converts its result."""
    make = partial(make_rank_filter, name, parameter, around.window, around.dtype, mode=mode, even=even)
    if dtype is None or dtype == around.true_type:
        return [make(cval=cval)]
    mode, missing = parse_mode(mode), replace(around.missing, holes="keep")
    if mode == "interior":
        # The conversion blanks the rim, with a value of the new type.
        box = Neighbourhood(replace(around.window, packed_footprint=None), (0, 1, 2), around.dtype, missing)
        return [make(cval=0), make_program_filter(_Convert(), box, mode=mode, cval=cval, dtype=dtype)]
    pixel = Neighbourhood(make_window(3, 1, None), (0, 1, 2), around.dtype, missing)
    edge = "wrap" if mode == "wrap" else "nearest"
    return [make(cval=cval), make_program_filter(_Convert(), pixel, mode=edge, cval=0, dtype=dtype)]

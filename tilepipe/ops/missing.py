"""Which pixels count as missing, and what becomes of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe.errors import require_choice
from tilepipe.geometry.pixels import as_pixel, json_number, require_pixel
from tilepipe.values import Number, as_number

# No kernel knows the last: it is a filter that fills, and a choice between its result and its operand.
HOLES = ("keep", "fill", "only")


@dataclass(frozen=True)
class MissingPolicy:
    """NaN and `nodata` are left out of every window. With `holes="keep"` a missing pixel stays missing.

    With a `masked_type` the pixels are really of that type, under a mask. They were widened to make room for `nodata`.
    """

    nodata: Number | None = None
    holes: str = "keep"
    masked_type: np.dtype[Any] | None = None

    def true_type(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype if self.masked_type is None else self.masked_type

    def to_json(self) -> dict[str, Any]:
        if self.masked_type is not None:
            return {"nodata": None, "mask": True, "holes": self.holes}
        return {"nodata": json_number(self.nodata), "holes": self.holes}


def make_missing_policy(
    dtype: np.dtype[Any], nodata: object, holes: object, declared: Number | None = None
) -> MissingPolicy:
    """`nodata` is a number, None or "none" for no value, or "auto" for the one that the input `declared`."""
    word = nodata if isinstance(nodata, str) else None
    if nodata is None or word == "none":
        pixel = None
    elif word == "auto":
        # A declared value that the type cannot hold matches no pixel.
        pixel = None if declared is None else as_pixel(declared, dtype)
    else:
        pixel = require_pixel("nodata", as_number("nodata", nodata), dtype)
    holes = require_choice("holes", holes, HOLES)
    return MissingPolicy(None if pixel is None else as_number("nodata", pixel), holes)

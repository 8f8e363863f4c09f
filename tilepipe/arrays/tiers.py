"""Takes the next tier for as long as a function's kernel proves unfit."""

import logging
from collections.abc import Callable
from typing import Any

from tilepipe.arrays.request import Arguments
from tilepipe.ops.program import Pin, UnfitKernelError


def in_a_fit_tier(run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    pinned: dict[str, Pin] = {}
    while True:
        try:
            return run(arguments._replace(pinned=tuple(pinned.items())) if pinned else arguments)
        except UnfitKernelError as error:
            error.pin_in(pinned)
            logging.getLogger("tilepipe").warning("note: %s; so the function is called for each window", error)

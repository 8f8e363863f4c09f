"""How an image is shown where its file does not say: the colours of its channels, and its contrast."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.metadata import Metadata

RGB = ("FF0000", "00FF00", "0000FF")
_OTHERS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
_CLIPPED_PERCENT = 0.5


def channel_colors(metadata: Metadata, count: int) -> list[str]:
    """As RRGGBB."""
    defaults: tuple[str, ...] = ("FFFFFF",) if count == 1 or metadata.colors == "gray-alpha" else _OTHERS
    if metadata.is_rgb:
        defaults = RGB if count % 3 == 0 else (*RGB, "FFFFFF")
    stated = [channel.color for channel in metadata.channels] or [None] * count
    return [color or defaults[number % len(defaults)] for number, color in enumerate(stated)]


def display_range(values: NDArray[Any]) -> tuple[float, float]:
    """The values to show as black and as brightest. They always differ."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT], method="nearest")
    if low == high:
        low, high = finite.min(), finite.max()  # a few specks on a flat ground
    return (float(low), float(high)) if low < high else (min(0.0, float(low)), max(1.0, float(high)))

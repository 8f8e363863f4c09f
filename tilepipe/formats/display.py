"""How an image is shown where its file does not say: the colours of its channels, and its contrast."""

import itertools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.metadata import Metadata

RGB = ("FF0000", "00FF00", "0000FF")
_OTHERS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
_CLIPPED_PERCENT = 0.5
_BLUE, _CYAN, _GREEN, _YELLOW, _RED, _MAGENTA = "0000FF", "00FFFF", "00FF00", "FFFF00", "FF0000", "FF00FF"
# The usual colours of dyes and of laser lines. Far red is shown as magenta.
_DYES = {
    _BLUE: r"dapi|hoechst|(e|m?tag)?bfp|blue|350|405",
    _CYAN: r"e?cfp|m?cerulean|m?turquoise|cyan|445",
    _GREEN: r"(m?e|sf|cop)?gfp|fitc|gcamp|mneongreen|cy2|green|488",
    _YELLOW: r"e?yfp|m?venus|m?citrine|yellow|514",
    _MAGENTA: r"cy[57]|draq5|far.?red|magenta|63[38]|64[07]|680|750",
    _RED: r"(m|tag)?rfp|m?cherry|(td)?tomato|dsred|m?scarlet|tritc|rhodamine|t(exas|x).?red|cy3|red|546|555|56[18]|594",
    "FFFFFF": r"bright.?field|bf|dic|phase|transmitted",
}
# Each up to a wavelength of emission, in nanometers.
_BANDS = {475: _BLUE, 500: _CYAN, 545: _GREEN, 565: _YELLOW, 650: _RED, 900: _MAGENTA}


def channel_colors(metadata: Metadata, count: int) -> list[str]:
    """As RRGGBB."""
    defaults: tuple[str, ...] = ("FFFFFF",) if count == 1 or metadata.colors == "gray-alpha" else _OTHERS
    if metadata.is_rgb:
        defaults = RGB if count % 3 == 0 else (*RGB, "FFFFFF")
    stated = [channel.color for channel in metadata.channels] or [None] * count
    if metadata.channels and not metadata.is_rgb:
        stated = [channel.color or _dye_color(channel.name or "") for channel in metadata.channels]
        # The others take the colours that are still free.
        free = itertools.cycle([each for each in defaults if each not in stated] or defaults)
        return [color or next(free) for color in stated]
    return [color or defaults[number % len(defaults)] for number, color in enumerate(stated)]


def wavelength_color(nanometers: float) -> str | None:
    return next((color for limit, color in _BANDS.items() if 350 <= nanometers < limit), None)


def _dye_color(name: str) -> str | None:
    words = r"(?:(?<![a-z])(?=[a-z])|(?<!\d)(?=\d))(?:{})(?:(?<=[a-z])(?![a-z])|(?<=\d)(?!\d))"
    return next((color for color, dyes in _DYES.items() if re.search(words.format(dyes), name.lower())), None)


def display_range(values: NDArray[Any]) -> tuple[float, float]:
    """The values to show as black and as brightest. They always differ."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT], method="nearest")
    if low == high:
        low, high = finite.min(), finite.max()  # a few specks on a flat ground
    return (float(low), float(high)) if low < high else (min(0.0, float(low)), max(1.0, float(high)))

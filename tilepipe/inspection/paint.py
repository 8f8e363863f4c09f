"""From sampled values to the pixels of a picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.formats.display import display_range

_GAP = 8
_BAND_ROWS = 128
_MOST_RANKED_SIDE = 1024

Ranges = Sequence[tuple[float, float]]


def ranges_of(values: NDArray[Any], *, are_alike: bool) -> Ranges:
    """For each channel. Red, green and blue share one, or the hues would change."""
    step = -(-max(values.shape[1:]) // _MOST_RANKED_SIDE)
    values = values[:, ::step, ::step]
    return [display_range(values)] * len(values) if are_alike else list(map(display_range, values))


def blended(values: NDArray[Any], ranges: Ranges, colors: Sequence[str], *, is_inverted: bool) -> NDArray[np.uint8]:
    """RGBA. Where every channel is missing, it is transparent."""
    picture = np.empty((*values.shape[1:], 4), np.uint8)
    for top in range(0, len(picture), _BAND_ROWS):
        band = values[:, top : top + _BAND_ROWS]
        light = np.zeros((*band.shape[1:], 3))
        for channel, (low, high), color in zip(band, ranges, colors, strict=True):
            share = ((channel / 2 - low / 2) / (high / 2 - low / 2)).clip(0, 1)  # halves cannot overflow
            light += np.nan_to_num(1 - share if is_inverted else share)[..., None] * list(bytes.fromhex(color))
        picture[top : top + _BAND_ROWS] = _with_alpha(light.clip(0, 255).round(), band)
    return picture


def looked_up(values: NDArray[Any], palette: Sequence[tuple[int, ...]]) -> NDArray[np.uint8]:
    table = np.array(palette, np.uint8)
    return _with_alpha(table[np.nan_to_num(values[0]).clip(0, len(table) - 1).astype(int)], values)


def side_by_side(panels: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """With no more channels than it needs."""
    gap = np.full((len(panels[0]), _GAP, 4), 255, np.uint8)
    picture = np.hstack([part for panel in panels for part in (gap, panel)][1:])
    if (picture[..., 3] < 255).any():
        return picture
    is_grey = (picture[..., :3] == picture[..., :1]).all()
    return np.ascontiguousarray(picture[..., 0] if is_grey else picture[..., :3])


def _with_alpha(colors: NDArray[Any], values: NDArray[Any]) -> NDArray[np.uint8]:
    is_present = ~np.isnan(values).all(axis=0)[..., None]
    return np.asarray(np.dstack([colors * is_present, np.uint8(255) * is_present]), np.uint8)

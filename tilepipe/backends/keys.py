"""Pixels as bit patterns: how the kernels order them and tell which are missing.

A key is a pixel's bits changed so that unsigned order is the pixel type's order: flip the sign bit of signed integers
and positive floats, and every bit of negative floats. Keys put -0 below +0 and keep denormals, which hardware float
comparisons do not.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilepipe.ops.missing import MissingPolicy
from tilepipe.values import Number


class KeyFormat(NamedTuple):
    """key = bits ^ flip ^ (negative_flip if the top bit is set); NaN is bits & negative_flip > infinity."""

    flip: int
    negative_flip: int
    infinity: int


class MissingBits(NamedTuple):
    """A pixel is nodata where bits & mask == value. `sentinel` is the result of a window with no value in it."""

    mask: int
    value: int
    sentinel: int


@cache
def bits_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")


def bits_of(value: Number, dtype: np.dtype[Any]) -> int:
    return int(np.array(value, dtype).view(bits_type(dtype)))


def key_format(dtype: np.dtype[Any]) -> KeyFormat:
    sign = 1 << (8 * dtype.itemsize - 1)
    if dtype.kind == "f":
        return KeyFormat(sign, sign - 1, bits_of(np.inf, dtype))
    return KeyFormat(sign if dtype.kind == "i" else 0, 0, 0)


def can_be_missing(dtype: np.dtype[Any], missing: MissingPolicy) -> bool:
    return dtype.kind == "f" or missing.nodata is not None


def missing_bits(dtype: np.dtype[Any], missing: MissingPolicy) -> MissingBits:
    if missing.nodata is None:
        return MissingBits(0, 1, bits_of(np.nan, dtype) if dtype.kind == "f" else 0)
    sentinel = bits_of(missing.nodata, dtype)
    mask = (1 << 8 * dtype.itemsize) - 1
    if dtype.kind == "f" and missing.nodata == 0:
        mask >>= 1  # both zeros
    return MissingBits(mask, sentinel & mask, sentinel)

"""Sparse footprints on a CPU: find each result's key bit by bit, by counting the window's keys below a guess.

The work grows with the footprint's pixels and not with its box, most of which a tile sort would sort in vain.
"""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import Kernel
from tilepipe.backends.cpu.launch import BISECTION_LANES as _RUN
from tilepipe.backends.cpu.launch import Selection
from tilepipe.backends.cpu.pixels import address_of, is_missing, key_of, rank_among
from tilepipe.backends.cpu.simd import copy_bytes, load, on_stack, store, where_below


def kernel(bits: np.dtype[Any]) -> Kernel:
    pixel, width = bits.type, 8 * bits.itemsize

    def bisection(source: Any, out: Any, selection: Selection, offsets: Any, keys: Any) -> None:
        raw, found = on_stack((_RUN,), pixel), on_stack((_RUN,), pixel)
        # algorithms.py sends no footprint here whose pixels 16 bits cannot count.
        present, ranks = on_stack((_RUN,), np.uint16), on_stack((_RUN,), np.uint16)
        before = selection.before
        for row in range(out.shape[0] * out.shape[1] * out.shape[2]):
            plane, z, y = row // out.shape[2] // out.shape[1], row // out.shape[2] % out.shape[1], row % out.shape[2]
            for x0 in range(0, out.shape[3], _RUN):
                length = min(_RUN, out.shape[3] - x0)
                present.fill(0)
                for index in range(len(offsets)):
                    first = address_of(
                        source, plane, z + offsets[index, 0], y + offsets[index, 1], x0 + offsets[index, 2]
                    )
                    copy_bytes(np.int64(raw.ctypes.data), first, length * raw.itemsize)
                    for x in range(np.uint64(length)):
                        # No guess is above the greatest key, so a missing pixel is never counted.
                        is_absent = is_missing(raw[x], selection)
                        keys[np.uint64(index), x] = key_of(raw[x], selection) | np.uint64(-np.int64(is_absent))
                        present[x] += not is_absent
                for x in range(_RUN):
                    found[x], ranks[x] = 0, rank_among(np.int64(present[x]), selection)
                known, wanted = load(found, 0, _RUN), load(ranks, 0, _RUN)
                for bit in range(width - 1, -1, -1):
                    guess, below = known + (1 << bit), wanted - wanted
                    for index in range(len(offsets)):
                        below = where_below(load(keys, index * _RUN, _RUN), guess, below + 1, below)
                    known = where_below(wanted, below, known, guess)
                store(found, 0, known)
                for x in range(length):
                    key, center = np.uint64(found[x]), source[plane, z + before[0], y + before[1], x0 + x + before[2]]
                    result = key ^ selection.flip ^ (np.uint64(0) if key & selection.flip else selection.negative_flip)
                    if is_missing(center, selection) and (selection.keep_holes or present[x] == 0):
                        result = np.uint64(center)
                    elif present[x] == 0:
                        result = selection.sentinel
                    out[plane, z, y, x0 + x] = result

    return bisection

"""Windows along z alone, such as time, on a CPU: each pixel of a row keeps its own window sorted, in one lane.

A step takes the pixel that leaves out of the order and puts the one that enters in, with no branch. The work grows with
the window, but a whole vector of pixels shares it.
"""

from typing import Any

import numpy as np

from tilepipe.backends.cpu.compiler import Kernel
from tilepipe.backends.cpu.launch import VECTOR_BYTES, Selection
from tilepipe.backends.cpu.pixels import address_of, is_missing, key_of, rank_among
from tilepipe.backends.cpu.simd import copy_bytes, load, on_stack, store, where_below


def kernel(bits: np.dtype[Any]) -> Kernel:
    pixel, lanes, top = bits.type, VECTOR_BYTES // bits.itemsize, np.uint64(np.iinfo(bits).max)

    def sorted_line(source: Any, out: Any, selection: Selection, raw: Any, keys: Any, order: Any) -> None:
        side, before, stretch = selection.shape[0], selection.before[0], len(raw) - selection.shape[0] + 1
        present, full_rank = on_stack((lanes,), np.int64), rank_among(side, selection)
        for row in range(out.shape[0] * out.shape[2]):
            plane, y = row // out.shape[2], row % out.shape[2]
            for x0 in range(0, out.shape[3], lanes):
                width = min(lanes, out.shape[3] - x0)
                for z0 in range(0, out.shape[1], stretch):
                    depth, absent = min(stretch, out.shape[1] - z0), 0
                    # In loops of their own, the reads and the writes of far-apart rows wait for memory together.
                    for z in range(depth + side - 1):
                        first = address_of(source, plane, z0 + z, y, x0)
                        copy_bytes(np.int64(raw.ctypes.data) + z * VECTOR_BYTES, first, width * raw.itemsize)
                    for z in range(np.uint64(depth + side - 1)):
                        for x in range(np.uint64(lanes)):
                            # A missing pixel sorts last.
                            is_absent = is_missing(raw[z, x], selection)
                            keys[z, x] = key_of(raw[z, x], selection) | np.uint64(-np.int64(is_absent))
                            absent |= is_absent
                    present.fill(0)
                    for place in range(np.uint64(side + 1)):
                        for x in range(np.uint64(lanes)):
                            order[place, x] = top
                    for z in range(depth + side - 1):
                        entering = load(keys, z * lanes, lanes)
                        leaving = (
                            load(keys, (z - side) * lanes, lanes) if z >= side else load(order, side * lanes, lanes)
                        )
                        own, lower = load(order, 0, lanes), entering - entering
                        for place in range(min(side, z + 1)):
                            following = load(order, (place + 1) * lanes, lanes)
                            kept = where_below(own, leaving, own, following)
                            least = where_below(kept, entering, kept, entering)
                            store(order, place * lanes, where_below(least, lower, lower, least))
                            own, lower = following, kept
                        if absent:
                            for x in range(np.uint64(lanes)):
                                present[x] += not is_missing(raw[np.uint64(z), x], selection)
                                present[x] -= z >= side and not is_missing(raw[np.uint64(z - side), x], selection)
                        done = z - side + 1
                        if done < 0:
                            continue
                        # The pixel that has left makes room for a result; the first has a row past the others.
                        at = np.uint64(done - 1 if done else len(raw))
                        for x in range(np.uint64(lanes)):
                            rank = max(0, rank_among(present[x], selection)) if absent else full_rank
                            key = np.uint64(order[np.uint64(rank), x])
                            result = (
                                key
                                ^ selection.flip
                                ^ (np.uint64(0) if key & selection.flip else selection.negative_flip)
                            )
                            if absent:
                                center = raw[np.uint64(done + before), x]
                                if is_missing(center, selection) and (selection.keep_holes or present[x] == 0):
                                    result = np.uint64(center)
                                elif present[x] == 0:
                                    result = selection.sentinel
                            keys[at, x] = pixel(result)
                    for z in range(depth):
                        found = np.int64(keys.ctypes.data) + (z - 1 if z else len(raw)) * VECTOR_BYTES
                        copy_bytes(address_of(out, plane, z0 + z, y, x0), found, width * raw.itemsize)

    return sorted_line

"""Reads many ranges of a file in few system calls."""

import os

_GAP = memoryview(bytearray(64))  # whose content nobody reads


def read_scattered(file: int, offsets: list[int], targets: list[memoryview]) -> bool:
    """In one call for each run of ranges that follow one another, perhaps with a few bytes between, as in a COG.

    False if the file ends early.
    """
    runs: list[tuple[int, list[memoryview]]] = []
    end = 0
    for offset, target in zip(offsets, targets, strict=True):
        if runs and 0 <= offset - end <= len(_GAP) and len(runs[-1][1]) < 1000:  # the system takes 1,024 buffers
            runs[-1][1].extend([_GAP[: offset - end], target])
        else:
            runs.append((offset, [target]))
        end = offset + len(target)
    return all(os.preadv(file, buffers, offset) == sum(map(len, buffers)) for offset, buffers in runs)

import weakref

import numpy as np

from tilepipe.geometry import buffers
from tilepipe.geometry.buffers import empty_block

SHAPE, DTYPE = (4096, 2048), np.dtype("u2")


def test_memory_is_used_again_only_when_no_view_is_left():
    held, block = empty_block(SHAPE, DTYPE), empty_block(SHAPE, DTYPE)
    address, views = block.ctypes.data, [block[5:].T[::2], memoryview(block[7])]
    del block
    others = []
    while views:
        others.append(empty_block(SHAPE, DTYPE))
        assert others[-1].ctypes.data != address
        views.pop()
    again = empty_block((4098, 2050), DTYPE)
    assert again.ctypes.data == address != held.ctypes.data
    assert (again.shape, again.dtype, again.flags.writeable) == ((4098, 2050), DTYPE, True)


def test_nothing_is_kept_after_the_last_block(monkeypatch):
    monkeypatch.setattr(buffers, "_lent", set())
    blocks = [empty_block(SHAPE, DTYPE) for _ in range(4)]
    owners = [weakref.ref(block.base.base.obj) for block in blocks]
    blocks.clear()
    assert [owner() for owner in owners] == [None] * 4

"""A pytest plugin that makes garbage collections rare. Imports and Numba make many objects, and little garbage."""

import gc

OBJECTS = 50_000


def pytest_configure():
    gc.set_threshold(OBJECTS)

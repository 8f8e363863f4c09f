"""Corners of Python and NumPy that tracing has to imitate. Each takes a 3 x 3 window of the values 0 to 9."""

import math
from dataclasses import dataclass

import numpy as np

CLASSES = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]


def python_bools(window):
    a, b = float(window[0, 0]), window[1, 1].item()
    count = (a > 2) + (b > 2) + bool(a) + any(window[0] > 5) + (window[window > 3].size > 2)
    return count + 10 * ((a > b) - (a < b)) + 100 * ((a > 4) & True) + 1000 * ~np.isnan(a)


def python_numbers(window):
    total = int(window[0, 0])
    total += 2 ** int(window[1, 1] - 5) + (window[window > 3].size + 1) ** -1 + divmod(total, 4)[1]
    return total + math.hypot(*window[0]) + sorted(window.flat)[2] + sum(window[window > 4].reshape(-1))


def edits_through_views(window):
    copy, total = window.copy(), np.zeros(())
    copy[:2, :2].flat[0] = 100
    copy.T.flat[1] = 50
    np.fill_diagonal(copy[1:], -3)
    np.add(total, copy.sum(), out=total)
    row = window[2].copy()
    row.partition(1)
    return total + row[1]


def type_tests(window):
    tests = [isinstance(window, np.ndarray), isinstance(float(window[0, 0]), float), np.isscalar(window.mean())]
    return window[0, 0] + sum(tests) + 10 * (window.astype(np.float32).dtype.type == np.float32)


def rarer_arguments(window):
    extremes = window[window > 7].max(initial=-1) + np.min(window, where=window > 6, initial=8)
    lower = np.nanpercentile(window, 30, None, None, False, "lower")
    return extremes + lower + np.clip(window.astype("u1"), 2, 300).sum(initial=5)


def tables(window):
    y, x = np.unravel_index(np.argmax(window), window.shape)
    mean_class = np.asarray(CLASSES)[window.astype(int)].mean() + window[x - 3, 2 - y]
    return mean_class + np.take(CLASSES, int(window[0, 0])) + np.linalg.norm([y - 1, x - 1]) + np.dot([1, 2], [y, x])


def constants(window):
    return window[0, 0] * {1: 5.0}[np.array([1, 2])[0]] + np.exp(2j * np.arange(3)).real.sum()


@dataclass(frozen=True)
class _Floor:
    level: float

    def __call__(self, window):
        return self.raised(window.mean())

    def raised(self, value):
        return max(float(value), self.level)


_HELPERS = {"floor": _Floor(4.5), "pair": lambda a, b: np.array([a, b]).max()}


def helpers_of_every_kind(window):
    import numpy

    return _HELPERS["floor"](window) + _HELPERS["pair"](window[0, 0], numpy.float32(window[1, 1]))


ALL = [
    value for name, value in list(globals().items()) if getattr(value, "__module__", 0) == __name__ and name[0] != "_"
]

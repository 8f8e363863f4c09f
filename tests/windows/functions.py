"""Window functions as users write them. Each takes a 2-D window of at least 5 x 5."""

import math

import numpy as np

SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
LEVELS = np.array([3.0, 1.5, -2.0, 8.0])


def _middle(window):
    return window[window.shape[0] // 2, window.shape[1] // 2]


def stability(window, xp):
    height, width = window.shape
    return xp.sum(xp.array(window == xp.max(window), dtype=float)) / (height * width)


def deviation_from_median(window):
    return np.nanmedian(np.abs(window - np.nanmedian(window)))


def quartile_range(window):
    low, high = np.percentile(window, [25, 75])
    return high - low + np.nanpercentile(window, 90, method="nearest")


def z_score(window):
    return (_middle(window) - np.nanmean(window)) / np.nanstd(window, ddof=1)


def plain_moments(window):
    return window.mean() + window.var() - window.std() + np.ptp(window)


def skewness(window):
    centred = window - window.mean()
    return 1 + (centred**3).mean() / (centred**2).mean() ** 1.5


def brighter_mean(window):
    bright = window[window >= _middle(window)]
    return bright.mean() + bright.size + len(bright[bright < 30])


def place_of_extremes(window):
    return window.argmax() * 100 + np.argmin(window[::-1]) + 10_000 * np.nanargmax(window)


def counts(window):
    return np.count_nonzero(window > 20) + 100 * (window == 7).any() + 1000 * np.all(window > 1)


def edge_strength(window):
    corner = window[1:4, 1:4]
    return math.hypot(np.sum(corner * SOBEL), (corner * SOBEL.T).sum())


def python_loops(window):
    total = 0.0
    for y in range(window.shape[0] - 1):
        for x in range(0, window.shape[1], 2):
            total += abs(window[y + 1, x] - window[y, x]) * (y + 1)
    return max(total, 600.0)


def kuwahara(window, xp):
    quarters = [window[:3, :3], window[:3, -3:], window[-3:, :3], window[-3:, -3:]]
    spreads = xp.array([xp.nanmax(each) - xp.nanmin(each) for each in quarters])
    return xp.array([xp.nanmean(each) for each in quarters])[xp.argmin(spreads)]


def along_axes(window):
    return np.nanmax(window, axis=0).min() + np.nansum(np.abs(window - np.nanmedian(window, axis=1, keepdims=True)))


def trimmed_mean(window):
    return np.sort(window, axis=None)[3:-6].mean()


def entropy(window):
    shares = (window + 1) / np.nansum(window + 1)
    return -np.nansum(shares * np.log2(shares))


def geometric_mean(window):
    return np.exp(np.nanmean(np.log(window + 0.5)))


def bilateral(window):
    weights = np.exp(-(((window - _middle(window)) / 9) ** 2))
    return np.nansum(weights * window) / np.nansum(weights)


def clipped(window):
    return np.nanvar(np.where(window > 10, window.clip(12, 30), -window)) + np.nanmin(np.minimum(window, 5))


def bit_pattern(window):
    code = (window[:3, :3].ravel() > _middle(window)).astype(np.uint16) << np.arange(9, dtype=np.uint16)
    return (code.sum() ^ 0x55) % 37 + (np.nan_to_num(window).astype(int) // -7).min()


def assignments(window, xp):
    copy = window.copy()
    copy[1:-1, 1:-1] = 0
    copy[copy > 25] = 1
    copy[0] *= 2
    rows = xp.zeros(3)
    for index in range(3):
        rows[index] = xp.nansum(copy[index])
    return rows @ LEVELS[:3]


def gradients(window):
    down, across = np.gradient(window)
    return np.nanmean(np.arctan2(down, across + 0.25) ** 2) + np.nanmax(np.diff(window.T, axis=0), initial=None)


def looked_up(window, xp):
    return xp.asarray(LEVELS)[xp.nan_to_num(_middle(window)).astype(int) % 4] * xp.trace(window[:5, :5])


def reshaped(window):
    blocks = window[:4, :4].reshape(2, 2, 2, 2).sum(axis=(1, 3))
    return np.linalg.norm(np.concatenate([blocks.ravel(), np.rot90(window)[0], np.cumsum(window[2])]))


def sigma_clipping(window):
    kept = np.isfinite(window)
    for _ in range(2):
        kept = np.abs(window - window[kept].mean()) < 1.31 * window[kept].std() + 0.013
    return window[kept].sum()


def rounding(window):
    return np.nansum(np.round(window / 4) + np.floor(window / 3) * np.sign(window - 9) + window % -2.5)


def weighted(window):
    weights = np.outer(np.hanning(window.shape[0]), np.arange(1, window.shape[1] + 1))
    return np.average(np.sqrt(window), weights=weights) + np.tanh(np.prod(window[0, :3] / 20))


ALL = [value for name, value in list(globals().items()) if callable(value) and not name.startswith("_")]

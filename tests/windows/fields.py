"""Functions for `generic_filter`, as people in various fields write them. Each takes a flat window of 5 x 5."""
# ruff: noqa: RET505, SIM114

import math
from collections import Counter

import numpy as np
from scipy import stats

ROUGHNESS_LENGTH = np.array([0.0002, 0.03, 0.1, 0.25, 0.5, 1.0, 1.5, 2.0])
HABITAT_SCORE = {0: 0.0, 1: 0.2, 2: 0.2, 3: 0.9, 4: 1.0, 5: 0.5, 6: 0.1, 7: 0.0}
RING = [6, 7, 8, 13, 18, 17, 16, 11]


def entropy(values):
    _, counts = np.unique(values, return_counts=True)
    p = counts / counts.sum()
    return -np.sum(p * np.log2(p))


def richness(values):
    return len(np.unique(values[values > 0]))


def simpson_diversity(values):
    counts = np.bincount(values.astype(int))
    p = counts[counts > 0] / values.size
    return 1 - (p**2).sum()


def modal_class(values):
    return np.bincount(values.astype(np.int64), minlength=8).argmax()


def minority(values):
    classes, counts = np.unique(values, return_counts=True)
    return classes[np.argmin(counts)]


def histogram_energy(values):
    hist, _ = np.histogram(values, bins=8, range=(0, 256))
    hist = hist / hist.sum()
    return np.sum(hist**2)


def circular_variance(degrees):
    radians = np.deg2rad(degrees[degrees >= 10])
    if radians.size < 3:
        return np.nan
    return 1 - math.hypot(np.sin(radians).mean(), np.cos(radians).mean())


def kuwahara(values):
    w = values.reshape(5, 5)
    best, result = np.inf, 0
    for quadrant in (w[:3, :3], w[:3, 2:], w[2:, :3], w[2:, 2:]):
        variance = quadrant.var()
        if variance < best:
            best, result = variance, quadrant.mean()
    return result


def sigma_clipped_mean(values):
    for _ in range(3):
        keep = np.abs(values - values.mean()) <= 1.7 * values.std()
        if keep.all():
            break
        values = values[keep]
    return values.mean()


def game_of_life(cells):
    alive = cells[12] > 3
    neighbours = sum(1 for index in RING if cells[index] > 3)
    if alive and (neighbours < 2 or neighbours > 3):
        return 0
    elif not alive and neighbours != 3:
        return 0
    return 1


def local_binary_pattern(values):
    code = 0
    for bit, index in enumerate(RING):
        if values[index] >= values[12]:
            code |= 1 << bit
    return code


def lee_speckle(values):
    mean, variance = values.mean(), values.var()
    if mean == 0 or variance == 0:
        return mean
    weight = max(0, 1 - 0.05 / (variance / mean**2))
    return mean + weight * (values[len(values) // 2] - mean)


def hampel(values):
    median = np.median(values)
    mad = 1.4826 * np.median(np.abs(values - median))
    return median if abs(values[12] - median) > mad else values[12]


def elevation_percentile(heights):
    lower = valid = 0
    for height in heights:
        if height <= 5:
            continue
        valid += 1
        if height < heights[12]:
            lower += 1
    return 100 * lower / valid if valid else -1


def flow_direction(heights):
    steepest, direction = 0.0, 0
    for number, index in enumerate(RING):
        drop = (heights[12] - heights[index]) / (1.0 if number % 2 else math.sqrt(2))
        if drop > steepest:
            steepest = drop
            direction = 2**number
    return direction


def landform(heights):
    tpi = (heights[12] - heights.mean()) / heights.std()
    if tpi > 1:
        kind = 1
    elif 0.5 < tpi <= 1:
        kind = 2
    elif -0.5 <= tpi <= 0.5:
        kind = 3
    else:
        kind = 4
    return kind


def habitat(classes):
    return HABITAT_SCORE[int(classes[12])] * np.log1p(ROUGHNESS_LENGTH[classes.astype(int)]).mean()


def glcm_homogeneity(values):
    levels = (values.reshape(5, 5) // 32).astype(np.int64)
    matrix = np.zeros((8, 8))
    for row in range(5):
        for column in range(4):
            matrix[levels[row, column], levels[row, column + 1]] += 1
    return (matrix * matrix).sum() / matrix.sum() ** 2


def skewness(values):
    return stats.skew(values)


def second_commonest(values):
    ranked = Counter(values.tolist()).most_common(2)
    return ranked[-1][0]


ON_CLASSES = [entropy, richness, simpson_diversity, modal_class, minority, game_of_life, habitat, second_commonest]
ON_MEASUREMENTS = [
    *(histogram_energy, circular_variance, kuwahara, sigma_clipped_mean, local_binary_pattern, lee_speckle, hampel),
    *(elevation_percentile, flow_direction, landform, glcm_homogeneity, skewness),
]
COMPILED = [glcm_homogeneity]
INTERPRETED = [skewness, second_commonest]

"""Functions of a 3 x 3 window whose branches and counts are easily traced wrongly."""

import numba
import numpy as np

TABLE, NAMES = np.arange(12.0) ** 2, [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


def assigns_to_an_array(w):
    kept = np.zeros(3)
    for row in range(3):
        if w[row, 0] > w[row, 1]:
            kept[row] = w[row, 2]
            kept += 1
        elif w[row, 0] == 2:
            kept[:2] = kept[1:]
        else:
            kept[0] -= kept[row]
    return kept @ [1, 10, 100]


def appends_to_a_list(w):
    found = [1]
    for value in w[1]:
        if value > 4:
            found.append(value)
    return sum(found) / len(found)


def extends_a_list_in_place(w):
    found = alias = [1]
    if w[0, 0] > 4:
        found += [w[0, 1]]
    return sum(alias)


def assigns_to_a_list(w):
    sums = [0, 0]
    for value in w[1]:
        if value > 4:
            sums[0] += value
    return sums[0]


def starts_with_none(w):
    first = None
    for value in w[0]:
        if first is None and value > 5:
            first = value
    return -1 if first is None else first


def changes_the_chosen_array(w):
    one, other = w[0].copy(), w[1].copy()
    chosen = one if w[2, 2] > 4 else other
    chosen[0] = 100
    return one.sum() - 2 * other.sum()


def wraps_on_one_side(w):
    value = w[0, 0].astype(np.uint8) if w[1, 1] > 4 else 200
    return value + 250


def keeps_the_operands_of_and_or(w):
    return (w[0, 0] and w[0, 1]) + 10 * (w[1, 0] or w[1, 1] or 7) + 100 * (not w[2, 2]) + (2 < w[2, 0] <= w[2, 1] < 9)


def swaps(w):
    low, high = w[0, 0], w[2, 2]
    if low > high:
        low, high = high, low
    return 10 * low + high


def returns_a_large_integer(w):
    if w[0, 0] > 7:
        return 16777217 * 3
    return w.max()


def looks_up(w):
    return TABLE[w.astype(int)].sum() + NAMES[int(w[0, 0])] + TABLE[:3][w[0] > 4].sum()


def indexes_a_sorted_selection(w):
    high = np.sort(w[w > 4])
    return high[0] - 3 * high[-1] + 7 * high[high.size // 2] + w[w > 4][1] if len(high) > 1 else 0


def counts_in_bins(w):
    bins = np.bincount(w.ravel().astype(int), minlength=7)
    return len(bins) + 20 * bins[3] + 200 * (bins == 0).sum() + 3000 * bins.max() + np.sum((bins + 1) / 4) + bins.min()


def counts_between_its_own_extremes(w):
    counts, edges = np.histogram(w, 3)
    return counts @ [1, 10, 100] + edges[1] + np.histogram(w, [0, 2, 3, 8], density=True)[0][2]


def counts_nothing(w):
    bins = np.bincount(w[w > 8].astype(int), minlength=4)
    return bins.max() + 10 * len(bins) + 100 * bins.argmax() + np.histogram(w[w > 8], 4)[1][1]


def asks_for_true_itself(w):
    is_high, is_low = False, not w[1, 1] > 4
    if w[0, 0] > 4:
        is_high = True
    match is_low, is_high:
        case True, False:
            return 5
    return 1 if is_high is True else 2


def uses_up_an_iterator(w):
    rest, total = iter([1, 2, 3]), 0
    if w[0, 0] > 4:
        total = sum(rest)
    return 100 * total + sum(rest)


def has_a_helper_with_numpys_name(w):
    def power(value):
        seen.append(value)
        return value

    seen, total = [], 0
    if w[0, 0] > 4:
        total = power(2)
    return len(seen) + total


@numba.njit
def _above(value, limit):
    return value if value > limit else 0.0


@numba.njit
def is_numbas(w):
    total = 0.0
    for row in numba.prange(3):
        for column in range(3):
            total += _above(w[row, column], 2)
    return total


ALL = [each for name, each in list(globals().items()) if callable(each) and not name.startswith("_")]

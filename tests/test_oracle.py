"""The oracle is itself checked, against SciPy where SciPy is defined and by hand where it is not."""

import numpy as np
import pytest
from scipy import ndimage

from tests import oracle
from tests.helpers import noise


@pytest.mark.parametrize("mode", oracle.MODES[:5])
@pytest.mark.parametrize(("size", "origin"), [((3, 3), 0), ((4, 7), (1, -2)), ((2, 1), (-1, 0))])
def test_agrees_with_scipy(mode, size, origin):
    image = noise((13, 17))
    options = {"mode": mode, "cval": 9, "origin": origin}
    oracle.assert_same_bits(oracle.rank_filter(image, size, **options), ndimage.median_filter(image, size, **options))
    oracle.assert_same_bits(
        oracle.rank_filter(image, size, percentile=30, **options), ndimage.percentile_filter(image, 30, size, **options)
    )


def test_missing_pixels_and_zeros():
    row = np.array([1, np.nan, 4, 0.0, -0.0], "f4")
    expected = np.array([1, 2.5, 2, 0.0, -0.0], "f4")
    oracle.assert_same_bits(oracle.rank_filter(row, 3, mode="nearest", holes="fill", even="mean"), expected)

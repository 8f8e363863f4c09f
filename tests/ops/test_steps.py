import numpy as np
import pytest

from tests.helpers import median, steps_of
from tilepipe import RequestError
from tilepipe.ops.missing import make_missing_policy


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "list of mappings"),
        ("median", "list of mappings"),
        ({"filter": "blur", "size": 3}, "filter 'blur' is unknown"),
        (median(3, sise=3), "takes no 'sise'"),
        (median(3, rank=3), "takes no 'rank'"),
        (median((3, 3, 3, 3)), "4 axes"),
        (median(3, mode="edge"), "mode 'edge'"),
        (median(3, mode="constant", cval=256), "cval 256 does not fit"),
        (median(3, mode="constant", cval=0.5), "cval 0.5 does not fit"),
        (median(3, mode="constant", cval="many"), "not a number"),
        (median(None, footprint="absent.npy"), "absent.npy"),
        ({"filter": "rank", "size": 3}, "needs its rank"),
        ({"filter": "rank", "size": 3, "rank": 9}, "0 to 8"),
        ({"filter": "percentile", "size": 3, "percentile": "nan"}, "out of range"),
        ({"filter": "percentile", "size": 3, "percentile": 5, "even": "mean"}, "no use for it"),
    ],
)
def test_refusals(steps, message):
    with pytest.raises(RequestError, match=message):
        steps_of(steps, np.dtype("u1"))


def test_large_integers_given_as_text_stay_exact():
    (step,) = steps_of(median(3, mode="constant", cval=str(2**62 + 12345)), np.dtype("i8"))
    assert step.cval == 2**62 + 12345


def test_a_footprint_file_is_never_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[1, None]], object), allow_pickle=True)
    with pytest.raises(RequestError, match=r"readable \.npy"):
        steps_of(median(None, footprint=tmp_path / "objects.npy"), np.dtype("u1"))


def test_nodata_that_the_type_cannot_hold():
    assert make_missing_policy(np.dtype("u1"), "auto", "keep", declared=-9999).nodata is None
    with pytest.raises(RequestError, match="nodata -9999 does not fit"):
        make_missing_policy(np.dtype("u1"), -9999, "keep")

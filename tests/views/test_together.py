"""All the views of a source in one job, on each way that a tile can take."""

import numpy as np
import pytest

import tilepipe
from tests import oracle
from tests.codecs.test_jobs import Jobs
from tests.formats.readers import main_array, write_geotiff
from tests.helpers import median, noise

MODES = [("constant", "wrap"), ("nearest", "wrap")], [("reflect", "nearest"), ("mirror", "constant")]


def chain(image, modes, **missing):
    """The steps, and their result."""
    for each in modes:
        image = oracle.rank_filter(image, 3, mode=each, cval=500, **missing)
    return [median(3, mode={"y": y, "x": x}, cval=500) for y, x in modes], image


@pytest.mark.parametrize("modes", MODES)
@pytest.mark.parametrize(("decode", "encode"), [("device", "device"), ("host", "device"), ("device", "host")])
def test_with_the_devices_codecs(backend, tmp_path, monkeypatch, write_tiff, modes, decode, encode):
    image, jobs = (
        (100 + noise((70, 90)) // 2) * (noise((70, 90), "u1", seed=1) > 20),
        Jobs(backend, tmp_path, monkeypatch),
    )
    steps, expected = chain(image, modes, nodata=0)
    jobs.use(decode, encode)
    source = write_tiff(image, tile=(32, 32), compression="zstd")
    result = jobs(source, steps, region=":61,13:", nodata=0, out_nodata=1, tile=32, batch=2)
    oracle.assert_same_bits(result, np.maximum(expected, 1)[:61, 13:])


@pytest.mark.slow
def test_on_a_cluster(placement, tmp_path):
    image = noise((70, 90))
    source = write_geotiff(tmp_path / "in.tif", image[None], described={"scales": [0.5]}, nodata=image[9, 20])
    steps, expected = chain(np.where(image == image[9, 20], np.nan, image / 2).astype("f4"), MODES[0])
    options = {"region": ":61,13:", "unscale": True, "out_nodata": -1, "tile": 32, "workers": 1}
    tilepipe.process(source, tmp_path / "out.zarr", steps, **options, **placement)
    oracle.assert_same_bits(main_array(tmp_path / "out.zarr")[...], np.nan_to_num(expected, nan=-1)[:61, 13:])

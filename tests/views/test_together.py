"""All the views of a source in one job, on each way that a tile can take."""

import numpy as np
import pytest
import tifffile

import tilepipe
from tests import oracle
from tests.codecs.test_jobs import Jobs
from tests.formats.readers import gdal_open, main_array, write_geotiff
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


def test_into_a_cog(placement, tmp_path):
    image, is_present = 100 + noise((2, 70, 90)) // 2, noise((70, 90), "u1", seed=1) > 20
    source, out = write_geotiff(tmp_path / "in.tif", image, mask=is_present), tmp_path / "out.tif"
    steps, expected = chain(image[1] * is_present, MODES[0], nodata=0)
    tilepipe.process(source, out, steps, region="band=1,y=5:61,x=13:", out_nodata=1, **placement)
    with gdal_open(out) as result, gdal_open(source) as whole:
        oracle.assert_same_bits(result.read(1), np.maximum(expected, 1)[5:61, 13:])
        assert (result.nodata, result.xy(0, 0)) == (1, pytest.approx(whole.xy(5, 13), abs=1e-6))
    assert tilepipe.verify(out, samples=10)["status"] == "verified"


def test_samples_that_are_no_longer_rgb_become_an_ome_tiffs_channels(placement, write_tiff, tmp_path):
    image, out = noise((20, 24, 4)), tmp_path / "out.ome.tif"
    tilepipe.process(write_tiff(image, photometric="rgb"), out, median(3), region="s=1:,x=3:", **placement)
    expected = oracle.rank_filter(image, (3, 3, 1))[:, 3:, 1:]
    oracle.assert_same_bits(tifffile.imread(out), np.moveaxis(expected, -1, 0))


@pytest.mark.slow
def test_on_a_cluster(placement, tmp_path):
    image = noise((70, 90))
    source = write_geotiff(tmp_path / "in.tif", image[None], described={"scales": [0.5]}, nodata=image[9, 20])
    steps, expected = chain(np.where(image == image[9, 20], np.nan, image / 2).astype("f4"), MODES[0])
    options = {"region": ":61,13:", "unscale": True, "out_nodata": -1, "tile": 32, "workers": 1}
    tilepipe.process(source, tmp_path / "out.zarr", steps, **options, **placement)
    oracle.assert_same_bits(main_array(tmp_path / "out.zarr")[...], np.nan_to_num(expected, nan=-1)[:61, 13:])

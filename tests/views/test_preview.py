"""A preview shows the part of the input that an output was made of."""

import imagecodecs
import numpy as np

import tilepipe
from tests.formats.readers import write_geotiff
from tests.helpers import median, noise
from tilepipe.inspection.preview import draw_preview


def test_a_region_of_real_values_looks_like_its_input(tmp_path):
    source = write_geotiff(tmp_path / "in.tif", noise((3, 300, 400)), described={"scales": (1, 0.5, 0.25)})
    options = {"region": "band=1:,y=20:276,x=100:356", "unscale": True, "backend": "cpu"}
    tilepipe.process(source, tmp_path / "out.zarr", median(1), **options)
    draw_preview(tmp_path / "out.zarr", tmp_path / "out.png")
    picture = imagecodecs.png_decode((tmp_path / "out.png").read_bytes())
    assert picture.shape[1] >= 512
    np.testing.assert_array_equal(picture[:, :256], picture[:, -256:])

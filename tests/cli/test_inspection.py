"""`tilepipe info` and `tilepipe preview`."""

import json

import imagecodecs
import numpy as np
import pytest
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import write_geotiff
from tests.helpers import median, noise, run_cli
from tilepipe import RequestError
from tilepipe.inspection.preview import draw_preview


@pytest.fixture
def drawn(tmp_path):
    def draw(path, **options):
        draw_preview(path, tmp_path / "picture.png", **options)
        return imagecodecs.png_decode((tmp_path / "picture.png").read_bytes())

    return draw


@pytest.mark.slow
def test_info_as_text_and_json(write_tiff, tmp_path):
    described = {"axes": "CYX", "PhysicalSizeX": 0.5, "Channel": {"Name": ["DAPI", "GFP"]}}
    out = tmp_path / "out.zarr"
    tilepipe.process(
        write_tiff(noise((2, 20, 30)), ome=True, metadata=described), out, median(3), pyramid=True, backend="cpu"
    )
    found = json.loads(run_cli("info", out, "--json").stdout)
    assert (found["format"], found["state"], found["axes"]) == (1, "finished", ["c", "y", "x"])
    assert (found["levels"], found["record"]["layout"]) == ([[2, 20, 30], [2, 10, 15]], "ome")
    assert found["spacing"]["x"] == {"step": 0.5, "unit": "micrometer", "origin": 0}
    assert all(text in run_cli("info", out).stdout for text in ("x 0.5 micrometer", "DAPI, GFP", "2 x 10 x 15"))
    path = write_geotiff(tmp_path / "dem.tif", noise((1, 9, 9), "f4"), nodata=np.nan)
    found = json.loads(run_cli("info", path, "--json").stdout, parse_constant=pytest.fail)
    assert (found["crs"], found["transform"][0], found["nodata"], found["state"]) == ("EPSG:32633", 0.3, "NaN", None)


@pytest.mark.slow
def test_before_and_after_share_their_stretch(write_tiff, tmp_path):
    image = noise((400, 500), "u1").astype("u2") + 1000
    source, out, picture = write_tiff(image), tmp_path / "out.zarr", tmp_path / "new" / "é.PNG"
    tilepipe.process(source, out, median(3), backend="cpu")
    result = run_cli("preview", out, picture, "--region", "50:350,100:")
    assert (result.returncode, "before (left) and after" in result.stderr) == (0, True), result.stderr
    before, after = image[50:350, 100:], oracle.rank_filter(image, 3)[50:350, 100:]
    low, high = np.percentile(after, [0.5, 99.5])
    expected = np.hstack([before, np.full((300, 8), high), after])
    drawn = imagecodecs.png_decode(picture.read_bytes())
    np.testing.assert_allclose(drawn, 255 * ((expected - low) / (high - low)).clip(0, 1), atol=1)
    write_tiff(image + 1)
    assert "the input is not shown" in run_cli("preview", out, picture).stderr
    assert imagecodecs.png_decode(picture.read_bytes()).shape == (400, 500)


@pytest.mark.parametrize("layout", ["array", "ome", "geo"])
def test_both_panels_show_the_same_plane_and_colours(write_tiff, tmp_path, drawn, layout):
    image = noise((5, 2, 260, 20, 3), "u1")
    source = write_tiff(image, ome=True, photometric="rgb", metadata={"axes": "ZCYXS"})
    tilepipe.process(source, tmp_path / "out.zarr", median(1), backend="cpu", layout=layout)
    for planes, shown in ([], image[2, 0]), (["z=4"], image[4, 0]):
        picture = drawn(tmp_path / "out.zarr", planes=planes)
        np.testing.assert_array_equal(picture[:, :20], picture[:, 28:])
        np.testing.assert_allclose(picture[:, :20], shown, atol=2)


def test_missing_pixels_are_transparent_and_stretch_nothing(tmp_path, drawn):
    image = np.tile(np.arange(300, dtype="f4"), (1, 10, 1))
    image[:, :5] = -3.4e38
    picture = drawn(write_geotiff(tmp_path / "in.tif", image, nodata=-3.4e38))
    assert (picture[:5, :, 3].max(), picture[5:, :, 3].min()) == (0, 255)
    np.testing.assert_allclose(picture[7, :, 0], np.linspace(0, 255, 300), atol=2)


def test_palettes_min_is_white_and_flat_images(write_tiff, drawn):
    image, palette = noise((256, 9), "u1"), noise((3, 256))
    np.testing.assert_array_equal(drawn(write_tiff(image, colormap=palette)), palette.T[image] >> 8)
    np.testing.assert_array_equal(drawn(write_tiff(image > 99, photometric="miniswhite")), 255 * (image <= 99))
    assert drawn(write_tiff(np.full((2, 4), np.inf))).shape == (128, 256)


def test_a_terapixel_image_is_drawn_from_a_bounded_part(tmp_path, drawn, monkeypatch, caplog):
    monkeypatch.setattr("tilepipe.inspection.subsample.MOST_DECODED_PIXELS", 2**22)
    array = zarr.create_array(tmp_path / "in.zarr", shape=(10**6, 2 * 10**6), chunks=(256, 256), dtype="u1")
    array[600_000:600_150, 5:305] = 9
    assert drawn(tmp_path / "in.zarr").shape == (512, 1024)
    assert "coarsely" in caplog.text
    detail = drawn(tmp_path / "in.zarr", region="600000:600300,5:305")
    assert (detail[:150].min(), detail[150:].max()) == (255, 0)


def test_a_large_image_is_drawn_from_a_lower_level(write_tiff, tmp_path, drawn, monkeypatch):
    monkeypatch.setattr("tilepipe.inspection.preview._QUICK_PIXELS", 512**2)
    image = np.indices((1024, 1024)).sum(0) % 2 * 100 + np.arange(1024) // 8
    tilepipe.process(write_tiff(image.astype("u1")), tmp_path / "out.zarr", median(1), backend="cpu", pyramid=True)
    picture = drawn(tmp_path / "out.zarr", with_input=False, size=333)
    assert (np.diff(picture.astype(int)) >= 0).all()  # the ramp, without the chequers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": "0,0,5,5"}, "rows and then columns"),
        ({"region": "200:300,:"}, "100 x 120"),
        ({"planes": ["z=1"]}, "only y and x"),
        ({"size": 0}, "1 to 4096"),
    ],
)
def test_bad_requests(small_tiff, drawn, options, message):
    with pytest.raises(RequestError, match=message):
        drawn(small_tiff, **options)
    with pytest.raises(RequestError, match=r"name it in.png"):
        draw_preview(small_tiff, small_tiff)

"""VRTs and tile indexes: their pixels, the files under them, and that they run and fetch nothing."""

import http.server
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import rasterio.shutil
from rasterio.vrt import WarpedVRT
from scipy import ndimage

import tilepipe
from tests.formats.gdal_files import convert, read_whole, source_element, write_tile, write_tile_index, write_vrt
from tests.formats.gdal_oracle import assert_read_like_gdal, read_in_pieces
from tests.formats.readers import gdal_open, main_array, write_geotiff
from tests.helpers import ROOT, median, noise
from tilepipe.errors import InputError, RequestError
from tilepipe.formats.gdal.guard import guarded, open_raster
from tilepipe.formats.inputs import open_source

PIXELS = noise((20, 60))


@pytest.fixture
def nested(tmp_path):
    """A VRT of a PNG, and of another VRT in a folder of its own."""
    write_tile(tmp_path / "inner" / "left.tif", PIXELS[:, :30], 0, 0)
    write_vrt(tmp_path / "inner" / "left.vrt", (20, 30), source_element("left.tif"))
    convert(tmp_path / "a & b.png", "PNG", PIXELS[None, :, 30:])
    sources = source_element("inner/left.vrt", (0, 0, 20, 30)) + source_element("a & b.png", (0, 30, 20, 30))
    return write_vrt(tmp_path / "all.vrt", PIXELS.shape, sources)


@pytest.fixture(scope="module")
def server():
    """On the loopback. It lists what it is asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            listener.asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.asked, listener.url = [], f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        yield listener
        listener.shutdown()


def test_a_job_follows_every_file_under_a_vrt(nested, placement, tmp_path):
    def run(**options):
        return tilepipe.process(nested, tmp_path / "out.zarr", median(3), tile=16, **placement, **options)["status"]

    names = {path.name for path in assert_read_like_gdal(nested).parts}
    assert names == {"all.vrt", "left.vrt", "left.tif", "a & b.png"}
    assert (run(), run()) == ("finished", "up to date")
    np.testing.assert_array_equal(main_array(tmp_path / "out.zarr"), ndimage.median_filter(PIXELS, 3))
    write_tile(tmp_path / "inner" / "left.tif", PIXELS[:, 30:], 0, 0)
    with pytest.raises(RequestError, match="has changed since"):
        run()
    assert run(update=True) == "finished"
    assert tilepipe.verify(tmp_path / "out.zarr", samples=5)["status"] == "verified"
    with pytest.raises(RequestError, match="lies inside the output"):
        tilepipe.process(nested, tmp_path / "inner", median(3))


def test_a_changed_file_is_read_anew_whoever_has_the_old_one_open(nested, tmp_path):
    np.testing.assert_array_equal(read_whole(earlier := open_source(nested)), PIXELS)
    with gdal_open(nested) as callers:
        callers.read()
        write_tile(tmp_path / "inner" / "left.tif", PIXELS[:, 30:], 0, 0)
        np.testing.assert_array_equal(read_whole(open_source(nested))[:, :30], PIXELS[:, 30:])
    del earlier


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.unlink(), "left.tif, which is missing"),
        (lambda path: os.truncate(path, 900), "cannot read"),
        (lambda path: os.truncate(path, 20), "cannot read .*left.tif"),
        (lambda path: convert(path, "BMP", noise((1, 20, 30), "u1")), "none of the formats"),
        (lambda path: write_vrt(path, (20, 30), source_element("left.vrt")), "made of itself"),
        (lambda path: os.truncate(path.with_suffix(".vrt"), 90), "left.vrt is damaged"),
        (lambda path: write_vrt(path.with_suffix(".vrt"), (20, 30), source_element(path, band=2)), "band 2 of"),
        (lambda path: os.truncate(path.parent.parent / "a & b.png", 500), "libpng"),
    ],
)
def test_a_bad_file_under_a_vrt_is_an_error(nested, harm, cause):
    harm(nested.parent / "inner" / "left.tif")
    with pytest.raises(InputError, match=cause):
        read_whole(open_source(nested))


def test_a_file_that_vanishes_or_shrinks_later_is_an_error(tmp_path):
    tile = write_tile(tmp_path / "a.tif", PIXELS, 0, 0)
    rasterio.shutil.copy(tile, tmp_path / "a.vrt", driver="VRT")
    index = write_tile_index(tmp_path / "a.gti.gpkg", {"a.tif": tile})
    bare = write_vrt(tmp_path / "bare.vrt", PIXELS.shape, source_element("a.tif"))
    sources = [open_source(path) for path in (tmp_path / "a.vrt", index, bare)]
    tile.unlink()
    for source in sources:
        with pytest.raises(InputError, match=r"a\.tif"):
            read_whole(source)
    write_tile(tile, PIXELS[:10], 0, 0)
    with pytest.raises(InputError, match="another size than when"):
        open_source(tmp_path / "a.vrt")


def test_masks_and_wide_nodata_values(tmp_path):
    write_geotiff(tmp_path / "a.tif", noise((2, 20, 60), "u1") % 2 * 255)
    own_mask = f'<MaskBand><VRTRasterBand dataType="Byte">{source_element("a.tif", band=2)}</VRTRasterBand></MaskBand>'
    bands = source_element("a.tif") + own_mask, source_element("a.tif") + "<NoDataValue>255</NoDataValue>"
    assert assert_read_like_gdal(write_vrt(tmp_path / "a.vrt", (20, 60), *bands)).has_mask
    path = write_vrt(tmp_path / "wide.vrt", (2, 2), f"<NoDataValue>{2**62 + 1}</NoDataValue>", kind="Int64")
    assert open_source(path).nodata == 2**62 + 1
    path.write_text((tmp_path / "a.vrt").read_text().replace("UInt16", "Float32", 1))
    with pytest.raises(InputError, match="bands of float32 and uint16"):
        open_source(path)


def test_bare_pixels_must_all_be_there(tmp_path):
    PIXELS.tofile(raw := tmp_path / "a.raw")
    band = '<SourceFilename relativeToVRT="1">a.raw</SourceFilename>'
    path = write_vrt(tmp_path / "a.vrt", PIXELS.shape, band, attributes='subClass="VRTRawRasterBand"')
    np.testing.assert_array_equal(read_whole(open_source(path)), PIXELS)
    os.truncate(raw, PIXELS.nbytes - 1)
    with pytest.raises(InputError, match="cut short"):
        open_source(path)


def test_an_array_of_a_local_file_may_be_named(tmp_path):
    convert(tmp_path / "a.nc", "netCDF", PIXELS[None].astype("i2"))
    path = write_vrt(tmp_path / "a.vrt", PIXELS.shape, source_element('NETCDF:"a.nc":Band1'), kind="Int16")
    assert tmp_path / "a.nc" in assert_read_like_gdal(path, side=None).parts


def test_names_relative_to_the_current_folder_hold_only_there(nested, monkeypatch, tmp_path):
    path = write_vrt(tmp_path / "a.vrt", (20, 30), source_element("left.tif", relative=0))
    with pytest.raises(InputError, match="relative to the current folder"):
        open_source(path)
    monkeypatch.chdir(tmp_path / "inner")
    source = assert_read_like_gdal(path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="start the workers there"):
        read_whole(source)


@pytest.mark.parametrize("warps", [False, True])
def test_resampled_pixels_do_not_depend_on_the_window(tmp_path, warps):
    tile = write_tile(tmp_path / "a.tif", noise((90, 700)), 0, 0)
    band = source_element("a.tif", (0, 0, 67, 611), size=(90, 700)).replace("Source>", 'Source resampling="cubic">', 1)
    path = write_vrt(tmp_path / "a.vrt", (67, 611), band)
    if warps:
        with gdal_open(tile) as image, WarpedVRT(image, crs="EPSG:4326") as warped:
            rasterio.shutil.copy(warped, path, driver="VRT")
    source = open_source(path)
    np.testing.assert_array_equal(pixels := read_in_pieces(source, 200)[0], read_whole(source))
    with rasterio.Env(GDAL_VRT_WARP_USE_DATASET_RASTERIO="NO"), gdal_open(path) as image:
        np.testing.assert_allclose(pixels, image.read(1), atol=1)
    assert tile in source.parts


def test_a_tile_index(tmp_path, filtered):
    tiles = {f"tiles/{n}.tif": write_tile(tmp_path / f"tiles/{n}.tif", PIXELS[:, n : n + 30], 0, n) for n in (0, 30)}
    index = write_tile_index(tmp_path / "a.gti.gpkg", tiles)
    described = tmp_path / "a.gti"
    described.write_text(f"<GDALTileIndexDataset><IndexDataset>{index}</IndexDataset></GDALTileIndexDataset>")
    for path in index, described:
        assert set(assert_read_like_gdal(path, side=16).parts) == {path, index, *tiles.values()}
    np.testing.assert_array_equal(filtered(index, median(3), tile=16), ndimage.median_filter(PIXELS, 3))
    tiles["tiles/30.tif"].unlink()
    with pytest.raises(InputError, match=r"30.tif, which is missing"):
        open_source(described)


def test_a_tile_index_loses_no_tile_that_begins_with_a_window(tmp_path):
    pixels = noise((4, 1024))
    tiles = {
        f"{row}_{column}.tif": write_tile(
            tmp_path / f"{row}_{column}.tif", pixels[row:, column:][:2, :256], row, column
        )
        for row in (0, 2)
        for column in range(0, 1024, 256)
    }
    index = write_tile_index(tmp_path / "a.gti.gpkg", tiles)
    np.testing.assert_array_equal(read_whole(open_source(index)), pixels)
    if tuple(map(int, rasterio.__gdal_version__.split(".")[:3])) < (3, 11, 4):
        with pytest.raises(InputError, match="would lose tiles"):
            open_source(write_vrt(tmp_path / "a.vrt", pixels.shape, source_element(index)))
        write_tile(tiles["2_256.tif"], pixels[:2, :100], 2, 256)
        with pytest.raises(InputError, match=r"larger outline for .*2_256.tif"):
            open_source(index)


def test_python_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GDAL_VRT_ENABLE_PYTHON", "YES")
    code = f"def f(*arguments, **keywords): open({str(tmp_path / 'ran')!r}, 'w')"
    band = "<PixelFunctionType>f</PixelFunctionType><pixelfunctionlanguage>Python</pixelfunctionlanguage>"
    band += f"<PixelFunctionCode>{code}</PixelFunctionCode>"
    write_vrt(tmp_path / "inner.vrt", (2, 2), band, attributes='subClass="VRTDerivedRasterBand"')
    with pytest.raises(InputError, match=r"inner.vrt has a pixel function in Python"):
        open_source(write_vrt(tmp_path / "a.vrt", (2, 2), source_element("inner.vrt")))
    assert not (tmp_path / "ran").exists()
    write_geotiff(tmp_path / "a.tif", PIXELS[None] // 2)
    band = "<PixelFunctionType>sum</PixelFunctionType>" + 2 * source_element("a.tif")
    path = write_vrt(tmp_path / "a.vrt", PIXELS.shape, band, attributes='subClass="VRTDerivedRasterBand"')
    np.testing.assert_array_equal(read_whole(open_source(path)), PIXELS // 2 * 2)


@pytest.mark.parametrize(
    "name",
    [
        "{}/a.tif",
        "/vsicurl/{}/a.tif",
        "/vsizip//vsicurl/{}/a.zip/a.tif",
        "WMS:{}",
        'NETCDF:"{}/a.nc":v',
        "vrt://{}/a.tif",
    ],
)
@pytest.mark.parametrize("place", ["nested", "mask", "overview", "index"])
def test_nothing_is_fetched(tmp_path, server, name, place):
    tile, name = write_tile(tmp_path / "a.tif", PIXELS, 0, 0), name.format(server.url)
    holder = {"mask": "a.tif.msk", "overview": "a.tif.ovr"}.get(place, "inner.vrt")
    write_vrt(tmp_path / holder, PIXELS.shape, source_element(name, relative=0))
    path = write_vrt(tmp_path / "a.vrt", PIXELS.shape, source_element("inner.vrt" if place == "nested" else "a.tif"))
    if place == "index":
        path = write_tile_index(tmp_path / "a.gti.gpkg", {name: tile})
    with pytest.raises(InputError, match="no local file"):
        open_source(path)
    assert not server.asked


def test_nor_is_a_web_service_that_a_local_file_describes(tmp_path, server):
    (tmp_path / "a.dat").write_text(f"<GDAL_WMTS><GetCapabilitiesUrl>{server.url}</GetCapabilitiesUrl></GDAL_WMTS>")
    path = write_vrt(tmp_path / "a.vrt", (2, 2), source_element("a.dat"))
    for header in "", "ENVI\nsamples = 2\nlines = 2\nbands = 1\ndata type = 1\n":
        (tmp_path / "a.hdr").write_text(header)
        with pytest.raises(InputError, match="none of the formats"):
            open_source(path)
    for name in str(tmp_path / "a.dat"), f"/vsicurl/{server.url}/a.tif":
        with pytest.raises(InputError), guarded(path):
            open_raster(name, None)
    assert not server.asked


@pytest.mark.slow
def test_nor_is_a_grid_of_projs(tmp_path, server):
    place = {"crs": "EPSG:4267", "transform": rasterio.Affine(0.01, 0, -100, 0, -0.01, 40)}
    with gdal_open(write_geotiff(tmp_path / "a.tif", PIXELS[None], **place)) as image:  # noqa: SIM117
        with WarpedVRT(image, crs="EPSG:4269") as warped:
            rasterio.shutil.copy(warped, tmp_path / "a.vrt", driver="VRT")
    code = """
import sys
from tests.formats.gdal_files import read_whole
from tilepipe.formats.gdal.library import call
from tilepipe.formats.inputs import open_source
assert read_whole(open_source(sys.argv[1])).any() and call("OSRGetPROJEnableNetwork")
"""
    online = {"PROJ_NETWORK": "ON", "PROJ_NETWORK_ENDPOINT": server.url, "PROJ_USER_WRITABLE_DIRECTORY": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.vrt"], env=os.environ | online, cwd=ROOT, check=True)
    assert not server.asked


SOURCE = '<SourceFilename relativeToVRT="1">a.tif</SourceFilename>'
SUM = "<NoDataValue>9</NoDataValue><PixelFunctionType>sum</PixelFunctionType>" + 2 * source_element("a.tif")
DERIVED = 'subClass="VRTDerivedRasterBand"'


@pytest.mark.parametrize(
    ("band", "expected"),
    [
        (
            f"<KernelFilteredSource>{SOURCE}<Kernel><Size>3</Size><Coefs>{'1 ' * 9}</Coefs></Kernel>"
            "<Function>max</Function></KernelFilteredSource>",
            [9, 9, 9],
        ),
        (
            f"<ComplexSource>{SOURCE}<Exponent>2</Exponent><SrcMin>0</SrcMin><SrcMax>1</SrcMax><DstMin>0</DstMin>"
            "<DstMax>1</DstMax><Clip>false</Clip></ComplexSource>",
            [1, 81, 4],
        ),
        (f'{SUM}<PixelFunctionArguments propagateNoData="true"/>', [2, 9, 4]),
        (f"{SUM}<SkipNonContributingSources>true</SkipNonContributingSources>", [2, 0, 4]),
        (SUM, [2, 0, 4]),
    ],
    ids=["kernel", "clip", "propagate", "skip", "nodata"],
)
def test_what_a_later_gdal_writes_is_read_as_meant_or_refused(tmp_path, band, expected):
    write_geotiff(tmp_path / "a.tif", np.uint16([[[1, 9, 2]]]))
    path = write_vrt(tmp_path / "a.vrt", (1, 3), band, attributes=DERIVED * (SUM in band))
    try:
        assert read_whole(open_source(path)).tolist() == [expected]
    except InputError as error:
        assert "too old" in str(error)

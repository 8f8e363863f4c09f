"""Images at URLs. The pixels are compared with the arrays that were written, and all else with the file on a disk."""

import json
import os
import subprocess
import sys

import numcodecs
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from benchmarks.latency import traffic_of, write_inputs
from benchmarks.servers import FileServer
from tests.codecs.test_jobs import jobs, smooth  # noqa: F401
from tests.formats.gdal_files import write_tile
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import median, noise, read_zarr
from tilepipe import InputError, RequestError
from tilepipe.errors import InputChangedError, StoreError
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.regions import Region
from tilepipe.inspection.info import describe
from tilepipe.inspection.preview import draw_preview
from tilepipe.options import ImageOptions
from tilepipe.storage import ranges
from tilepipe.storage.paths import locate

IMAGE, STACK = noise((90, 110)), noise((3, 90, 110))


@pytest.fixture(params=["s3", "http"])
def published(request, tmp_path, web, new_bucket):
    """Gives the URL of a path in the test's folder."""
    if request.param == "http":
        return lambda path: f"{web.url}/{path.relative_to(tmp_path)}"
    bucket = new_bucket("s3")

    def publish(path):
        bucket.upload(tmp_path, "in")
        return f"{bucket.url}/in/{path.relative_to(tmp_path)}"

    return publish


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a small file's pixels do not come with its header."""
    monkeypatch.setattr(ranges, "_BLOCK_BYTES", 64)


def described(path, **options):
    return json.loads(json.dumps(describe(locate(path), ImageOptions(**options)) | {"path": None}))


def assert_any_region_is_read(url, pixels):
    source = open_source(url)

    @given(st.tuples(*(st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True) for side in pixels.shape)))
    def check(ends):
        region = Region(tuple(map(min, ends)), tuple(map(max, ends)))
        np.testing.assert_array_equal(source.read(region), pixels[region.slices], strict=True)

    check()


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (32, 48), "compression": "zstd", "predictor": True},
        {"rowsperstrip": 7, "byteorder": ">"},
        {"tile": (16, 16)},
        {"rowsperstrip": 8, "compression": "lzw", "bigtiff": True},
        {"tile": (32, 32), "compression": "lerc"},
        {"imagej": True},
    ],
)
def test_a_tiff(published, write_tiff, small_blocks, options):
    path = write_tiff(STACK, photometric="minisblack", **options)
    assert_any_region_is_read(url := published(path), STACK)
    assert described(url) == described(path)


@pytest.mark.parametrize(
    "options",
    [
        {"shards": (32, 64), "compressors": zarr.codecs.BloscCodec(cname="zstd")},
        {"zarr_format": 2, "compressors": numcodecs.Zlib()},
        {"shards": {"shape": (48, 32), "index_location": "start"}, "compressors": zarr.codecs.GzipCodec()},
        {"serializer": zarr.codecs.BytesCodec(endian="big")},
        {"shards": (32, 64), "filters": [zarr.codecs.TransposeCodec(order=(1, 0))]},
        {"zarr_format": 2, "order": "F", "compressors": None},
    ],
)
def test_a_zarr_with_chunks_that_were_never_written(published, tmp_path, options):
    pixels = IMAGE.copy()
    pixels[:48, :64] = pixels[64:80, 80:96] = 7
    zarr.create_array(path := tmp_path / "in.zarr", data=pixels, chunks=(16, 16), fill_value=7, **options)
    assert_any_region_is_read(url := published(path), pixels)
    assert described(url) == described(path)


@pytest.mark.parametrize("shards", [None, (32, 32)])
def test_a_damaged_chunk_is_refused(published, tmp_path, shards):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE, chunks=(16, 16), shards=shards)
    (chunk := tmp_path / "in.zarr/c/1/1").write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(InputError, match="may be damaged"):
        tilepipe.open(published(tmp_path / "in.zarr")).compute()


def test_what_lies_beside_a_tiff_counts(published, tmp_path, write_tiff):
    path = write_tiff(IMAGE)
    (tmp_path / "in.tfw").write_text("2\n0\n0\n-2\n101\n499\n")
    band = "<PAMRasterBand band='1'><NoDataValue>9</NoDataValue></PAMRasterBand>"
    (tmp_path / "in.tif.aux.xml").write_text(f"<PAMDataset><SRS>EPSG:32633</SRS>{band}</PAMDataset>")
    found = described(published(path))
    assert (found["transform"], found["crs"], found["nodata"]) == ([2, 0, 100, 0, -2, 500], "EPSG:32633", 9)


def test_a_masked_cog_gives_gdals_missing_pixels_and_place(published, tmp_path):
    mask = noise(IMAGE.shape, "bool")
    url = published(write_geotiff(tmp_path / "in.tif", IMAGE[None], mask=mask, tiled=True))
    tilepipe.process(url, tmp_path / "out.tif", median(1), backend="cpu")
    with gdal_open(tmp_path / "out.tif") as result, gdal_open(tmp_path / "in.tif") as source:
        assert (result.crs, result.transform) == (source.crs, source.transform)
        np.testing.assert_array_equal(result.read(1, masked=True).filled(0), IMAGE * mask)
        np.testing.assert_array_equal(result.read_masks(1) > 0, mask)
    assert tilepipe.verify(tmp_path / "out.tif")["status"] == "verified"
    assert "before (left) and after" in draw_preview(tmp_path / "out.tif", tmp_path / "both.png")


def test_folders_and_patterns(any_bucket, tmp_path):
    for z, plane in enumerate(STACK):
        write_tile(tmp_path / f"in/planes/a_z{z}.tif", plane, 0, 0, compress="zstd")
        write_tile(tmp_path / f"in/tiles/{z}/t.tif", plane, 0, 110 * z)
    top = any_bucket.upload(tmp_path / "in")
    for name in "planes", "planes/a_z?.tif", "planes/a_z{z}.tif":
        np.testing.assert_array_equal(tilepipe.open(f"{top}/{name}").compute(), STACK)
    np.testing.assert_array_equal(tilepipe.open(f"{top}/tiles/**/*.tif", mosaic=True).compute(), np.hstack(STACK))
    any_bucket.put("in/planes/a_z1.tif", any_bucket.get("in/planes/a_z2.tif"))
    np.testing.assert_array_equal(tilepipe.open(f"{top}/planes").compute(), STACK[[0, 2, 2]])


def test_a_web_server_needs_a_groups_image_named_or_consolidated(web, tmp_path):
    zarr.create_group(tmp_path / "in.zarr").create_array("a", data=IMAGE)
    with pytest.raises(RequestError, match="name its image with --array"):
        tilepipe.open(f"{web.url}/in.zarr")
    np.testing.assert_array_equal(tilepipe.open(f"{web.url}/in.zarr", array="a").compute(), IMAGE)
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(tmp_path / "in.zarr")
    np.testing.assert_array_equal(tilepipe.open(f"{web.url}/in.zarr").compute(), IMAGE)


@pytest.mark.parametrize("kind", ["tiff", "sharded", "unsharded"])
def test_the_devices_decoders_are_fed_from_a_url(jobs, web, tmp_path, small_blocks, kind):  # noqa: F811
    pixels, path = smooth((200, 260), "u2"), tmp_path / ("in.tif" if kind == "tiff" else "in.zarr")
    pixels[:64, :128] = 0
    if kind == "tiff":
        tifffile.imwrite(path, pixels, tile=(32, 48), compression="zstd", predictor=True)
    else:
        zarr.create_array(path, data=pixels, chunks=(32, 32), shards=(64, 64) if kind == "sharded" else None)
    np.testing.assert_array_equal(jobs(f"{web.url}/{path.name}", median(3), tile=96), ndimage.median_filter(pixels, 3))
    assert (jobs.report["decode"], jobs.declined) == ("device", 0)


@pytest.mark.slow
def test_little_more_than_the_input_is_fetched(bucket, tmp_path, small_blocks):
    for source in (sources := write_inputs(tmp_path, 1024, 64)):
        url, out = bucket.upload(source), tmp_path / f"{source.stem}-out.tif"
        tilepipe.process(url, out, median(5), backend="cpu", tile=128, batch=1)
        assert traffic_of(bucket, source).fetched < 1.1
    np.testing.assert_array_equal(tifffile.imread(out), ndimage.median_filter(read_zarr(sources[1]), 5))


def test_info_takes_three_requests_for_a_cog_with_long_lists_of_tiles(bucket, web, tmp_path):
    options = {"dtype": "uint8", "blocksize": 16, "compress": "none", "crs": "EPSG:32633", "overview_count": 3}
    with gdal_open(tmp_path / "in.tif", "w", "COG", 2000, 2000, 1, **options) as image:
        image.write(noise((1, 2000, 2000), "u1"))
    for url, requests in (
        (bucket.upload(tmp_path / "in.tif"), bucket.proxy.requests),
        (f"{web.url}/in.tif", web.requests),
    ):
        assert len(described(url)["levels"]) == 4
        assert len(requests) <= 3


@pytest.mark.parametrize("name", ["in.tif", "in.zarr", "sharded.zarr"])
def test_an_input_that_is_replaced_in_mid_run_fails_it(bucket, tmp_path, small_blocks, name):
    def publish(pixels):
        if name == "in.tif":
            tifffile.imwrite(tmp_path / name, pixels, tile=(16, 16))
        else:
            shards = (32, 32) if "sharded" in name else None
            zarr.create_array(
                tmp_path / name, data=pixels, chunks=(32, 16), shards=shards, compressors=None, overwrite=True
            )
        return bucket.upload(tmp_path / name)

    replacements, out = [IMAGE[::-1]], f"{bucket.url}/out.zarr"
    with pytest.raises(InputChangedError):
        replace = lambda done, total: done and replacements and publish(replacements.pop())  # noqa: E731
        tilepipe.process(url := publish(IMAGE), out, median(3), backend="cpu", tile=16, progress=replace)
    assert (bucket.names("out"), bucket.names(".")) == ([], [])
    assert tilepipe.process(url, out, median(3), backend="cpu")["tiles_kept"] == 0


@pytest.mark.parametrize("has_tags", [True, False])
def test_a_web_servers_file_is_pinned_too(tmp_path, write_tiff, small_blocks, has_tags):
    with FileServer(tmp_path, has_tags=has_tags) as web:
        lazy = tilepipe.open(f"{web.url}/{write_tiff(IMAGE).name}")
        write_tiff(IMAGE[:-1])
        with pytest.raises(InputChangedError):
            lazy.compute()


def test_arrays_that_cannot_be_listed_are_not_taken_for_each_other(bucket, tmp_path):
    for name, image in ("a.zarr", STACK[0]), ("b.zarr", STACK[1]):
        zarr.create_array(tmp_path / name, data=image, chunks=(50, 60))
        bucket.upload(tmp_path / name)
    bucket.proxy.watch = lambda request: "list-type" in request.path and "403"
    for status in "finished", "up to date":
        assert (
            tilepipe.process(f"{bucket.url}/a.zarr", tmp_path / "o.zarr", median(3), backend="cpu")["status"] == status
        )
    with pytest.raises(RequestError, match="another input"):
        tilepipe.process(f"{bucket.url}/b.zarr", tmp_path / "o.zarr", median(3), backend="cpu")


def test_files_that_a_query_chooses_are_not_taken_for_each_other(tmp_path):
    with FileServer(tmp_path, has_tags=False) as web:

        def run(number):
            tifffile.imwrite(tmp_path / "get", STACK[number])
            os.utime(tmp_path / "get", (0, 0))
            web.query = f"id={number}"
            return tilepipe.process(f"{web.url}/get?{web.query}", tmp_path / "o.zarr", median(3), backend="cpu")

        assert [run(0)["status"] for _ in range(2)] == ["finished", "up to date"]
        with pytest.raises(RequestError, match="another input"):
            run(1)


@pytest.mark.parametrize("options", [{}, {"shards": (100, 120)}, {"compressors": numcodecs.BZ2(), "zarr_format": 2}])
def test_a_web_page_in_a_chunks_place_is_not_read_as_fill(web, tmp_path, options):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE, chunks=(50, 60), **options)
    chunk = tmp_path / "in.zarr" / ("0.0" if "zarr_format" in options else "c/0/0")
    chunk.unlink(), chunk.mkdir()
    with pytest.raises(StoreError, match="answers with a web page"):
        tilepipe.open(f"{web.url}/in.zarr").compute()


def test_a_server_that_ignores_ranges_is_never_misread(tmp_path, write_tiff, small_blocks):
    large = noise((900, 900))
    write_tiff(IMAGE, "small.tif", tile=(48, 48)), write_tiff(large, "large.tif", tile=(256, 256))
    zarr.create_array(tmp_path / "chunks.zarr", data=large, chunks=(450, 900))
    zarr.create_array(tmp_path / "shards.zarr", data=large, chunks=(90, 90), shards=(900, 900))
    with FileServer(tmp_path, has_ranges=False) as web:
        for name, pixels in ("small.tif", IMAGE), ("chunks.zarr", large):
            np.testing.assert_array_equal(tilepipe.open(f"{web.url}/{name}").compute(), pixels)
        for name in "large.tif", "shards.zarr":
            with pytest.raises(StoreError, match="ignores requests for a range"):
                tilepipe.open(f"{web.url}/{name}").compute()


def test_what_is_read_only_from_a_disk_is_refused(published, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(30))
    (tmp_path / "a.zip").write_bytes(b"PK\3\4" + bytes(30))
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:{z}</UUID></TiffData>' for z in (0, 1)
    )
    sizes = 'DimensionOrder="XYZCT" Type="uint16" SizeX="110" SizeY="90" SizeZ="2" SizeC="1" SizeT="1"'
    for z in 0, 1:
        text = f'<OME xmlns="ome" UUID="urn:{z}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(tmp_path / f"z{z}.ome.tif", STACK[z], description=text, metadata=None)
    assert tilepipe.open(tmp_path / "z0.ome.tif").shape == (2, 90, 110)
    for name in "a.png", "a.zip", "z0.ome.tif":
        with pytest.raises((InputError, RequestError), match="download"):
            tilepipe.open(published(tmp_path / name))
    with pytest.raises(InputError, match=r"absent\.tif does not exist"):
        tilepipe.open(published(tmp_path / "absent.tif"))


@pytest.mark.parametrize(
    ("source", "output", "words"),
    [
        ("in.tif", "http://127.0.0.1:1/out.zarr", "is only read"),
        ("in.tif", "s3://bucket", "is a whole bucket"),
        ("s3:///in.tif", "out.zarr", "has no host"),
        ("s3://bucket/../in.tif", "out.zarr", "has '..'"),
        ("s3:/bucket/in.tif", "out.zarr", "as a str, not a Path"),
    ],
)
def test_a_url_that_cannot_be_meant_is_refused(small_tiff, monkeypatch, source, output, words):
    monkeypatch.chdir(small_tiff.parent)
    with pytest.raises(RequestError, match=words):
        tilepipe.process(source, output, median(3), backend="cpu")


def test_a_local_job_loads_no_library_of_the_clouds(small_tiff, tmp_path):
    job = f"tilepipe.process({str(small_tiff)!r}, {str(tmp_path / 'out.tif')!r}, {median(3)}, backend='cpu')"
    code = f"import sys, tilepipe; {job}; print(sys.modules.keys() & {{'obstore', 'botocore'}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

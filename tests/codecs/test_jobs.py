"""Whole jobs with the device's codecs; and, with a CPU's filters between them, with their host build."""

import json
import re

import numcodecs
import numpy as np
import pytest
import tensorstore
import tifffile
import zarr
from dask.sizeof import sizeof
from dask.utils import parse_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests import oracle
from tests.codecs.decoding import decoded_under_sanitizers
from tests.codecs.host_build import HostRunner
from tests.helpers import median, noise, read_zarr
from tilepipe import InputError
from tilepipe.backends.cuda.codecs import reader
from tilepipe.backends.cuda.codecs.memory import DeviceBlock, DeviceMemory
from tilepipe.planner import codecs, plan
from tilepipe.runtime import device_tiles


class Jobs:
    def __init__(self, backend, folder, monkeypatch):
        self.backend, self.out, self.monkeypatch, self.declined = backend, folder / "out.zarr", monkeypatch, 0

        def counting(runner, encoding, stored, *arguments, decode=reader._decode_into):
            is_done = decode(runner, encoding, stored, *arguments)
            self.declined += np.count_nonzero(~is_done & (stored.lengths != 0))
            return is_done

        monkeypatch.setattr(reader, "_decode_into", counting)
        self.use("device", "device")
        if backend == "cpu":
            monkeypatch.setattr(device_tiles, "device_memory", lambda: DeviceMemory(HostRunner()))

    def use(self, decode, encode):
        self.monkeypatch.setattr(plan, "codec_choices", lambda *_: [codecs.Codecs(decode, encode)])

    def run(self, source, steps, **options):
        self.report = tilepipe.process(source, self.out, steps, backend=self.backend, **{"overwrite": True} | options)
        assert tilepipe.verify(self.out, samples=0)["status"] == "intact"

    def __call__(self, source, steps, **options):
        self.run(source, steps, **{"layout": "array"} | options)
        return read_zarr(self.out)


@pytest.fixture
def jobs(backend, tmp_path, monkeypatch):
    return Jobs(backend, tmp_path, monkeypatch)


def smooth(shape, dtype):
    return (noise(shape, "u1") // 32 + np.indices(shape).sum(axis=0) // 3).astype(dtype)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u2", {"tile": (32, 48)}),
        ("u1", {"rowsperstrip": 8, "predictor": True}),
        ("i4", {"tile": (16, 16), "byteorder": ">", "predictor": True}),
        ("f4", {"tile": (64, 32), "predictor": True}),
        ("f8", {"rowsperstrip": 16, "byteorder": ">"}),
    ],
)
def test_a_tiff(jobs, write_tiff, compression, dtype, options):
    image, options = smooth((150, 130), dtype), options | ({} if compression else {"predictor": None})
    source = write_tiff(image, compression=compression, **options)
    oracle.assert_same_bits(jobs(source, median(5), tile=(64, 192), batch=2), oracle.rank_filter(image, 5))
    assert (jobs.report["decode"], jobs.report["encode"], jobs.declined) == ("device", "device", 0)


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_samples_and_pages(jobs, write_tiff, planar):
    image = smooth((4, 3, 70, 90), "u2")
    stored = image if planar == "separate" else np.moveaxis(image, 1, -1)
    options = {"tile": (32, 32), "compression": "zstd", "predictor": True, "planarconfig": planar}
    source = write_tiff(stored, photometric="rgb", **options)
    result = jobs(source, median((3, 3, 3)), tile=(2, 32, 64), axes="zsyx" if planar == "separate" else "zyxs")
    result = result if planar == "separate" else np.moveaxis(result, -1, 1)
    oracle.assert_same_bits(result, np.stack([oracle.rank_filter(image[:, each], (3, 3, 3)) for each in range(3)], 1))
    assert (jobs.report["decode"], jobs.declined) == ("device", 0)


def test_a_stack_whose_files_differ_in_codec(jobs, tmp_path):
    image = smooth((5, 40, 50), "u2")
    (tmp_path / "in").mkdir()
    for number, plane in enumerate(image):
        tifffile.imwrite(
            tmp_path / f"in/{number}.tif", plane, tile=(16, 32), compression="lzw" if number == 3 else "zlib"
        )
    oracle.assert_same_bits(jobs(tmp_path / "in", median((3, 3, 3))), oracle.rank_filter(image, (3, 3, 3)))
    assert jobs.declined


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4"), "dtype": ">u2"},
        {"zarr_format": 2, "compressors": numcodecs.Zlib()},
        {"zarr_format": 2, "compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {},
        {"compressors": zarr.codecs.GzipCodec(), "serializer": zarr.codecs.BytesCodec(endian="big")},
        {"compressors": zarr.codecs.BloscCodec(cname="zstd", shuffle="shuffle"), "shards": (40, 90)},
        {"shards": {"shape": (60, 60), "index_location": "start"}},
    ],
    ids=["v2 blosc", "v2 zlib", "v2 plain", "zstd", "gzip", "shards", "index first"],
)
def test_a_zarr_with_chunks_that_were_never_written(jobs, tmp_path, options):
    image = smooth((110, 130), "u2") + 10
    image[:65, :95] = 7
    zarr.create_array(
        tmp_path / "in.zarr", shape=image.shape, chunks=(20, 30), fill_value=7, **{"dtype": "u2"} | options
    )[...] = image
    result = jobs(tmp_path / "in.zarr", median(3), tile=(40, 60), nodata="none")
    oracle.assert_same_bits(result, oracle.rank_filter(image, 3))
    assert (jobs.report["decode"], jobs.declined) == ("device", 0)


@settings(max_examples=20)
@given(
    st.tuples(st.integers(2, 70), st.integers(2, 70)),
    st.sampled_from([3, 4, 41]),
    st.sampled_from(oracle.MODES),
    st.sampled_from([16, 32]),
    st.integers(1, 3),
    st.sampled_from([("device", "device"), ("device", "host"), ("host", "device")]),
)
def test_edges_and_halos(jobs, write_tiff, shape, size, mode, tile, batch, places):
    jobs.use(*places)
    source = write_tiff(image := noise(shape), tile=(16, 16), compression="zstd")
    result = jobs(source, median(size, mode=mode, cval=7), tile=tile, batch=batch)
    oracle.assert_same_bits(result, oracle.rank_filter(image, size, mode=mode, cval=7))


@pytest.mark.parametrize("codec", ["blosc-zstd", "zstd", "none"])
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_the_output_is_the_hosts_to_every_reader(jobs, write_tiff, codec, zarr_format, dtype):
    image = smooth((601, 700), dtype)
    image[:300, :300] = 0
    source = write_tiff(image, tile=(128, 128), compression="zstd")
    options = {"layout": "ome", "pyramid": True, "codec": codec, "zarr_format": zarr_format, "tile": 512, "chunk": 128}
    outcomes = []
    for place in "host", "device":
        jobs.use(place, place)
        jobs.run(source, median(3), **options)
        levels = json.loads((jobs.out / "0/tilepipe-manifest.json").read_text())["levels"]
        outcomes.append((levels, sorted(jobs.out.rglob("*"))))
    assert outcomes[0] == outcomes[1]
    expected = oracle.rank_filter(image, 3)
    oracle.assert_same_bits(zarr.open_array(jobs.out / "0", mode="r")[...], expected)
    spec = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": f"file://{jobs.out}/0"}
    oracle.assert_same_bits(tensorstore.open(spec).result().read().result(), expected)


def test_a_masked_image_is_encoded_with_its_mask(jobs, tmp_path):
    with tifffile.TiffWriter(tmp_path / "in.tif") as writer:
        writer.write(noise((70, 90), "u1"), compression="zlib", metadata=None)
        writer.write(noise((70, 90), "u1", 1) > 60, subfiletype=4, photometric="mask", metadata=None)
    jobs.use("host", "device")
    jobs.run(tmp_path / "in.tif", median(3), tile=32, layout="ome", pyramid=True)
    assert tilepipe.verify(jobs.out)["status"] == "verified"


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_near_nodata_are_missing(jobs, write_tiff, dtype):
    image = smooth((40, 50), dtype)
    image[5:9, 3:30], image[20, 20] = -9999.001, -9999
    source = write_tiff(image, tile=(16, 16), compression="zlib", extratags=[(42113, "s", 0, "-9999", True)])
    result = jobs(source, median(3))
    assert (jobs.report["decode"], jobs.declined, np.count_nonzero(result < 0)) == ("device", 0, 4 * 27 + 1)
    assert set(result[result < 0].tolist()) == {-9999}


@pytest.mark.parametrize(("compression", "codec"), [("lzw", "lzw"), ("zlib", "zlib"), ("zstd", "zstd")])
def test_a_damaged_tile_fails_the_run_with_the_hosts_message(jobs, write_tiff, compression, codec):
    source = write_tiff(smooth((128, 128), "u2"), tile=(32, 32), compression=compression)
    with tifffile.TiffFile(source) as file:
        start, length = file.pages.first.dataoffsets[5], file.pages.first.databytecounts[5]
    content = bytearray(source.read_bytes())
    content[start + 2 : start + length // 2] = b"\xff" * (length // 2 - 2)
    source.write_bytes(content)
    assert decoded_under_sanitizers(codec, [(bytes(content[start : start + length]), 2048)]) == [None]
    messages = []
    for place in "host", "device":
        jobs.use(place, place)
        with pytest.raises(InputError, match="tile or strip 5") as caught:
            jobs(source, median(3))
        messages.append(str(caught.value))
    assert (messages[0], jobs.declined > 0) == (messages[1], True)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("host", "device"), ("device", "host")])
def test_a_run_resumes_under_the_other_codecs(jobs, write_tiff, first, second):
    def stop(done, total):
        if done > total // 4:
            raise KeyboardInterrupt

    source = write_tiff(image := noise((400, 400)), tile=(16, 16), compression="zstd")
    options = {"tile": 32, "layout": "ome", "pyramid": True, "overwrite": False, "streams": 2}
    jobs.use(first, first)
    with pytest.raises(KeyboardInterrupt):
        jobs.run(source, median(3), progress=stop, **options)
    jobs.use(second, second)
    jobs.run(source, median(3), **options)
    assert jobs.report["tiles_kept"] > 0 < jobs.report["tiles_computed"]
    assert tilepipe.verify(jobs.out)["status"] == "verified"
    oracle.assert_same_bits(read_zarr(jobs.out / "0"), oracle.rank_filter(image, 3))


@pytest.mark.parametrize("every", [1, 7, 23])
def test_a_tile_without_device_memory_takes_the_hosts_way(jobs, small_tiff, monkeypatch, every):
    runner, calls = type(device_tiles.device_memory().runner), iter(range(10**9))

    def scarce(self, *arguments, empty=runner.empty):
        if next(calls) % every == 0:
            raise MemoryError
        return empty(self, *arguments)

    monkeypatch.setattr(runner, "empty", scarce)
    oracle.assert_same_bits(jobs(small_tiff, median(3), tile=32, batch=2), oracle.rank_filter(noise((100, 120)), 3))


def test_dask_knows_the_size_of_a_block(runner):
    assert 60_000 <= sizeof(DeviceBlock(runner.empty((100, 300), "u2"))) < 60_100


@pytest.mark.gpu
def test_blocks_travel_between_workers(write_tiff, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPIPE_CODECS", "device")
    source = write_tiff(image := noise((500, 600)), tile=(64, 64), compression="lzw")
    report = tilepipe.process(source, tmp_path / "out.zarr", median(7), tile=64, batch=10, workers=2)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), oracle.rank_filter(image, 7))
    assert report["stages"]["decode"] > 0 < report["stages"]["encode"]


def test_the_near_nodata_kernel_compiles(assert_compiles):
    for itemsize in 4, 8:
        assert_compiles(reader.near_nodata_kernel(itemsize))


def test_gdal_reads_the_output(jobs, write_tiff):
    rasterio = pytest.importorskip("rasterio")
    source = write_tiff(image := smooth((300, 400), "u2"), tile=(64, 64), compression="zstd")
    for codec in "blosc-zstd", "zstd":
        jobs.run(source, median(3), layout="geo", codec=codec, chunk=128)
        with rasterio.open(jobs.out) as opened:
            oracle.assert_same_bits(opened.read(1), oracle.rank_filter(image, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"batch": 1}, {"batch": 2, "pyramid": True}])
def test_the_projection_bounds_the_devices_memory(write_tiff, tmp_path, monkeypatch, options):
    import cupy

    monkeypatch.setenv("TILEPIPE_CODECS", "device")
    source, pool, peaks = (
        write_tiff(noise((8192, 8192)), tile=(512, 512), compression="zstd"),
        cupy.cuda.MemoryPool(),
        [],
    )
    cupy.cuda.set_allocator(pool.malloc)
    try:
        options = {"tile": 2048, "streams": 3, "progress": lambda *_: peaks.append(pool.total_bytes()), **options}
        report = tilepipe.process(source, tmp_path / "out.zarr", median(3), **options)
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    projected = parse_bytes(re.search(r"; (.*) on each GPU", report["plan"])[1])
    assert projected / 4 < max(peaks) <= projected


@pytest.mark.parametrize("codec", ["zstd", "deflate", "none"])
@pytest.mark.parametrize(("dtype", "shape"), [("u2", (150, 300)), ("u1", (70, 90, 3)), ("f4", (2, 70, 90))])
def test_a_tiff_output(jobs, write_tiff, codec, dtype, shape):
    image, jobs.out = smooth(shape, dtype), jobs.out.with_name("out.ome.tif")
    jobs.run(
        write_tiff(image, tile=(32, 32), compression="zstd"), median(3), codec=codec, chunk=32, tile=64, pyramid=True
    )
    assert jobs.report["encode"] == "device"
    expected = ndimage.median_filter(image, 3, axes=(0, 1) if shape[-1] == 3 else (-2, -1))
    np.testing.assert_array_equal(tifffile.imread(jobs.out), expected)


def test_a_graph_of_two_images_a_reduction_and_two_outputs(jobs, write_tiff, tmp_path):
    image, flat = noise((3, 70, 90)), noise((70, 90), seed=1)
    source = write_tiff(image, tile=(32, 32), compression="zlib", photometric="minisblack", metadata={"axes": "ZYX"})
    steps = [
        {"name": "even", "calc": "median(input, size=3) - flat + max(flat, along=('y', 'x'))"},
        {"name": "top", "filter": "max", "along": "z"},
    ]
    outputs, others = (
        {name: tmp_path / f"{name}.zarr" for name in ("even", "top")},
        {"flat": write_tiff(flat, "flat.tif")},
    )
    report = tilepipe.process(source, outputs, steps, with_=others, tile=32, layout="array", backend=jobs.backend)
    expected = ndimage.median_filter(image, (1, 3, 3)).astype(float) - flat + flat.max()
    assert (report["decode"], report["encode"], jobs.declined) == ("device", "device", 0)
    np.testing.assert_array_equal(read_zarr(outputs["even"]), expected)
    np.testing.assert_array_equal(read_zarr(outputs["top"]), expected.max(0))

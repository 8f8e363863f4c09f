"""Formats, codecs, chunks and pyramids."""

import warnings
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tilepipe
from tests import oracle
from tests.formats.readers import assert_valid_ome, main_array
from tests.helpers import TYPES, awkward_values, median, noise
from tilepipe import InputError, RequestError
from tilepipe.backends.cpu.encoder import CpuEncoder
from tilepipe.formats.inputs import open_source
from tilepipe.formats.layouts.pyramid import halved


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("codec", ["blosc-zstd", "lz4", "zstd:9", "gzip", "none"])
def test_codecs_and_chunks(small_tiff, out, codec, zarr_format):
    options = {"codec": codec, "zarr_format": zarr_format, "chunk": (16, 24), "backend": "cpu"}
    tilepipe.process(small_tiff, out, median(3), tile=50, **options)
    array = main_array(out)
    oracle.assert_same_bits(array[...], oracle.rank_filter(noise((100, 120)), 3))
    assert (array.chunks, array.shards) == ((16, 24), (64, 72) if zarr_format == 3 else None)
    assert not array.compressors if codec == "none" else codec[-4:].strip(":9") in str(array.compressors).lower()
    assert open_source(out).nodata is None
    assert tilepipe.process(small_tiff, out, median(3), **options)["status"] == "up to date"
    with pytest.raises(RequestError, match="--overwrite"):
        tilepipe.process(small_tiff, out, median(3), **options | {"chunk": 16})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "snappy"}, "blosc-zstd"),
        ({"codec": "gzip:12"}, "1 to 9"),
        ({"zarr_format": 4}, "one of: 2, 3"),
        ({"chunk": 0}, "chunk 0"),
        ({"chunk": (2, 8, 8)}, "z axis"),
        ({"layout": "array", "pyramid": True}, "--layout ome"),
    ],
)
def test_bad_options(small_tiff, out, options, message):
    with pytest.raises(RequestError, match=message):
        tilepipe.process(small_tiff, out, median(3), backend="cpu", **options)


def test_sizes_that_cannot_be_stored(tmp_path, out):
    zarr.create_array(tmp_path / "in.zarr", shape=(10**7, 10**7), chunks=(512, 512), dtype="f8")
    with pytest.raises(RequestError, match="800 TB uncompressed"):
        tilepipe.process(tmp_path / "in.zarr", out, median(3), backend="cpu", codec="none")
    zarr.create_array(tmp_path / "in.zarr", shape=(2**40, 2**40), chunks=(512, 512), dtype="f8", overwrite=True)
    with pytest.raises(InputError, match="claims the shape"):
        tilepipe.process(tmp_path / "in.zarr", out, median(3), backend="cpu")


def halved_by_numpy(image):
    """The last two axes of a float image."""
    *planes, height, width = image.shape
    padded = np.pad(image, [(0, 0)] * len(planes) + [(0, height % 2), (0, width % 2)], constant_values=np.nan)
    with warnings.catch_warnings(action="ignore"):
        return np.nanmean(padded.reshape(*planes, -1, 2, padded.shape[-1] // 2, 2), (-3, -1))


@pytest.mark.parametrize(("zarr_format", "tile", "nodata"), [(3, (77, 333), None), (2, 200, 65535), (3, None, 65535)])
def test_each_level_is_the_whole_image_above_it_halved(write_tiff, out, placement, zarr_format, tile, nodata):
    image = noise((301, 1203, 3)) // 2
    image[40:140, 300:777] = image[noise(image.shape, "u1") < 30] = 65535
    options = {"zarr_format": zarr_format, "tile": tile, "nodata": nodata, "pyramid": True}
    tilepipe.process(write_tiff(image, photometric="rgb"), out, median(1), **options, **placement)
    levels = [array for _, array in sorted(zarr.open_group(out, mode="r").arrays())]
    assert [level.shape[1:] for level in levels] == [(301, 1203), (151, 602), (76, 301), (38, 151)]
    expected = np.moveaxis(np.where(image == nodata, np.nan, image), -1, 0)
    for level in levels:
        np.testing.assert_array_equal(level[...], np.nan_to_num(expected, nan=65535))
        expected = halved_by_numpy(expected).round()


def test_only_large_ome_output_gets_a_pyramid_unasked(write_tiff, out):
    for width, options, count in (2048, {}, 1), (2049, {}, 5), (2049, {"pyramid": False}, 1):
        path = write_tiff(noise((5, width)), ome=True)
        for version in 2, 3:
            tilepipe.process(path, out, median(3), backend="cpu", overwrite=True, zarr_format=version, **options)
            placed = [(level.scale["x"], level.translation["y"]) for level in assert_valid_ome(out)[0]]
            assert placed == [(2**number, (2**number - 1) / 2) for number in range(count)]


def awkward_images(dtype):
    shapes = st.sampled_from([(9, 11), (10, 70)])
    return arrays(dtype, shapes, elements=st.sampled_from(awkward_values(dtype)), fill=st.nothing())


@pytest.mark.parametrize("halve", [halved, CpuEncoder().halved], ids=["NumPy", "kernel"])
@given(st.sampled_from(TYPES[1:9]).flatmap(awkward_images), st.sampled_from([None, 1, 3]))
def test_integer_means_are_exact(halve, image, nodata):
    result = halve(image, (0, 1), nodata, is_categorical=False)
    for y, x in np.ndindex(5, (image.shape[1] + 1) // 2):
        values = [each for each in image[2 * y : 2 * y + 2, 2 * x : 2 * x + 2].ravel().tolist() if each != nodata]
        mean = round(Fraction(sum(values), len(values))) if values else None
        assert int(result[y, x]) == (nodata if mean is None else mean + (mean == nodata))


def test_a_palette_is_kept_and_its_levels_hold_only_its_indices(write_tiff, out, tmp_path):
    image, palette = noise((40, 50), "u1") // 100 * 50, noise((3, 256))
    once = tmp_path / "once.zarr"
    tilepipe.process(write_tiff(image, colormap=palette), once, median(1), backend="cpu")
    tilepipe.process(once, out, median(1), backend="cpu", pyramid=True)
    np.testing.assert_array_equal(open_source(out, level=1).metadata.palette, palette.T)
    blocks = image.reshape(20, 2, 25, 2).swapaxes(1, 2).reshape(-1, 4)
    assert zarr.open_array(out / "1")[...].ravel().tolist() == [Counter(each).most_common(1)[0][0] for each in blocks]
    tilepipe.process(once, out, {"filter": "mean", "size": 3}, backend="cpu", overwrite=True)
    assert not open_source(out).metadata.palette

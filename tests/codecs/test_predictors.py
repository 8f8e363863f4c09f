import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from tests.codecs.strided import ITEM_TYPES, random_bits
from tilepipe.backends.cuda.codecs.predictors import predictor_kernel, undo_predictor

orders = st.sampled_from("<>")


@st.composite
def chunk_shapes(draw):
    """With the count in front."""
    samples = draw(st.sampled_from([1, 1, 2, 3, 4, 7, 100, 129, 256, 257]))
    width = min(draw(st.integers(1, 70) | st.sampled_from([256, 512, 1445, 1446, 4352, 4353, 9000])), 40_000 // samples)
    rows = min(draw(st.integers(1, 20) | st.just(300)), 80_000 // (width * samples))
    return draw(st.integers(1, 3)), rows, width, samples


def undone(runner, stored, predictor):
    count, *shape = stored.shape
    size = stored[0].nbytes
    chunks = np.pad(stored.reshape(count, -1).view("u1"), ((0, 0), (0, -size % 16 + 16)))
    result = runner.download(undo_predictor(runner, runner.upload(chunks), predictor, stored.dtype, *shape))
    assert result.shape == chunks.shape
    return result[:, :size].tobytes()


@given(chunk_shapes(), st.sampled_from([*ITEM_TYPES, "i2", "f4"]), orders)
def test_differences_are_summed(runner, shape, dtype, order):
    differences = random_bits(shape, f"u{dtype[1]}")
    stored = differences.astype(f"{order}u{dtype[1]}").view(order + dtype)
    assert undone(runner, stored, 2) == imagecodecs.delta_decode(differences, axis=-2).tobytes()


@given(chunk_shapes(), st.sampled_from(["f2", "f4", "f8"]), orders)
def test_planes_of_bytes_become_floats(runner, shape, dtype, order):
    stored = random_bits(shape, dtype)
    assert undone(runner, stored.view(order + dtype), 3) == imagecodecs.floatpred_decode(stored, axis=-2).tobytes()


@pytest.mark.parametrize("shape", [(1, 2, 500_000, 1), (2, 1, 100_000, 3), (2, 600, 16, 1), (2, 3, 20, 300)])
@pytest.mark.parametrize("dtype", ["<u1", ">u2", "<u4", ">u8"])
def test_rows_of_any_length(runner, shape, dtype):
    stored = random_bits(shape, dtype)
    assert undone(runner, stored, 2) == stored.cumsum(axis=2, dtype=dtype[1:]).tobytes()


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("samples", [1, 3])
def test_what_tifffile_writes_comes_back(runner, dtype, order, samples):
    image, file = random_bits((32, 48, samples), dtype), io.BytesIO()
    options = {"byteorder": order, "tile": (16, 48), "photometric": "rgb" if samples == 3 else "minisblack"}
    tifffile.imwrite(file, image.squeeze(), compression="zlib", predictor=True, **options)
    data = file.getvalue()
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages[0]
        places = zip(page.dataoffsets, page.databytecounts, strict=True)
        tiles = b"".join(imagecodecs.zlib_decode(data[start : start + size]) for start, size in places)
    stored = np.frombuffer(tiles, order + dtype).reshape(2, 16, 48, samples)
    assert undone(runner, stored, page.predictor) == image.tobytes()


@pytest.mark.parametrize(
    ("predictor", "dtype", "shape"), [(3, "u2", (1, 4, 1)), (34892, "u1", (1, 4, 1)), (2, "u2", (2, 16, 1))]
)
def test_other_predictors_and_short_chunks_are_refused(runner, predictor, dtype, shape):
    with pytest.raises(ValueError, match="no room" if predictor == 2 else "cannot undo"):
        undo_predictor(runner, runner.empty((1, 32)), predictor, np.dtype(dtype), *shape)


@pytest.mark.parametrize("item_bytes", [1, 2, 4, 8])
def test_it_compiles(assert_compiles, item_bytes):
    for name in "accumulate", "accumulate_samples", "interleave":
        assert_compiles(predictor_kernel(name, item_bytes))

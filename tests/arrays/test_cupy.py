import dask.array
import numpy as np
import pytest

import tilepipe
from tests import oracle
from tests.helpers import noise

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.mark.parametrize("size", [3, 21])
def test_views_and_outputs(cupy, size):
    image = noise((90, 300))
    on_device = cupy.asarray(image)
    for view in np.s_[:], np.s_[3:, 1:], np.s_[::-1], np.s_[::2, ::3]:
        result = tilepipe.median_filter(on_device[view], size)
        assert isinstance(result, cupy.ndarray)
        oracle.assert_same_bits(result.get(), oracle.rank_filter(image[view], size))
    misaligned = cupy.zeros(image.size + 1, image.dtype)[1:].reshape(image.shape)
    for out in cupy.zeros_like(on_device), misaligned, on_device:
        assert tilepipe.median_filter(on_device, size, output=out) is out
        oracle.assert_same_bits(out.get(), oracle.rank_filter(image, size))


def test_colour_keeps_its_denormals(cupy):
    image = noise((40, 50, 3), "u2").astype("u4").view("f4")
    result = tilepipe.median_filter(cupy.asarray(image), 3, axes=(0, 1), mode="interior", cval=float(image.max()))
    oracle.assert_same_bits(result.get(), oracle.rank_filter(image, (3, 3, 1), mode="interior", cval=image.max()))


def test_work_is_queued_on_the_current_stream(cupy):
    image = noise((200, 300), "f4")
    ready, late = cupy.asarray(image), cupy.zeros(image.shape, "f4")
    wait = cupy.RawKernel(
        'extern "C" __global__ void wait() { auto start = clock64(); while (clock64() - start < 500000000); }', "wait"
    )
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        tilepipe.median_filter(late, 3)
        wait((1,), (1,), ())
        late[...] = ready
        result = tilepipe.median_filter(late, 3)
        oracle.assert_same_bits(result.get(stream), oracle.rank_filter(image, 3))


def test_dask_of_cupy_blocks(cupy):
    image = noise((90, 100))
    lazy = dask.array.from_array(cupy.asarray(image), 32, asarray=False)
    result = tilepipe.median_filter(lazy, 5, mode="wrap").compute(scheduler="threads")
    oracle.assert_same_bits(result.get(), oracle.rank_filter(image, 5, mode="wrap"))


@pytest.mark.parametrize(("size", "footprint"), [(3, "box"), (21, "box"), (21, "disk")])
def test_more_than_four_billion_pixels(cupy, size, footprint):
    if cupy.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of device memory")
    # With `wrap`, a repeated patch filters to the filtered patch, repeated. Its odd sides hide no wrapped-around index.
    patch, repeats = noise((257, 263), "u1"), 253
    selected = np.ones((size, size), bool) if footprint == "box" else ((np.indices((21, 21)) - 10) ** 2).sum(0) <= 100
    expected = cupy.asarray(np.tile(oracle.rank_filter(patch, footprint=selected, mode="wrap"), (1, repeats)))
    image = cupy.tile(cupy.asarray(patch), (repeats, repeats))
    assert image.size > 2**32
    result = tilepipe.median_filter(image, size, footprint, mode="wrap")
    assert all((band == expected).all() for band in result.reshape(repeats, *expected.shape))
    del image, result
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize(
    "options",
    [
        {"function": "median", "size": 3},
        {"function": "median", "size": 5, "even": "mean"},
        {"function": "max", "size": (3, 401)},
        {"function": "max", "size": 5, "mode": "interior"},
        {"function": "despike", "size": 7, "threshold": 0.5},
    ],
)
def test_a_repeated_call_reads_its_own_array(cupy, options):
    images = [np.random.default_rng(seed).normal(size=(70, 300)).astype("f4") for seed in range(4)]
    images[1][::9, ::7] = images[2][40:, :50] = np.nan
    on_device = [cupy.asarray(image) for image in images]
    results = [tilepipe.window_filter(image, **options) for image in on_device[:3]]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        results.append(tilepipe.window_filter(on_device[3], **options))
        stream.synchronize()
    for image, result in zip(images, results, strict=True):
        oracle.assert_same_bits(result.get(), tilepipe.window_filter(image, **options, backend="cpu"))


def test_a_repeated_call_writes_its_own_output(cupy):
    image = noise((70, 300))
    room = cupy.zeros((210, 300), image.dtype)
    # Apart, adjacent, overlapping from either side, and in place.
    for source, target in (0, 140), (140, 70), (70, 139), (70, 1), (70, 70), (0, 70):
        room[source : source + 70] = cupy.asarray(image)
        out = room[target : target + 70]
        assert tilepipe.median_filter(room[source : source + 70], 5, output=out) is out
        oracle.assert_same_bits(out.get(), oracle.rank_filter(image, 5))

"""Every kernel family against the oracle, on images large enough to hold several of its tiles."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tilepipe
from tests import oracle
from tests.backends.devices import A10, T4
from tests.helpers import TYPES, awkward_values, noise
from tilepipe.arrays.request import Arguments, make_request

# For a network, a tile sort (or histogram), a sliding pivot, and bisection.
FAMILIES = {
    "small box": np.ones((3, 3), bool),
    "large box": np.ones((19, 22), bool),
    "footprint": noise((21, 23), "?"),
    "sparse": np.eye(35, 37, 3, bool),
}


def images(shape, dtype):
    """Keys that differ in all of their bits, in some, and in none."""
    yield noise(shape, dtype)
    yield np.random.default_rng(1).choice(awkward_values(dtype), shape)
    if np.dtype(dtype).itemsize > 1:
        yield (np.add.outer(np.arange(shape[0]), np.arange(shape[1])) * 9 + noise(shape, "u1")).astype(dtype)
    yield np.ones(shape, dtype)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type(backend, dtype, family):
    for image in images((70, 150), dtype):
        result = tilepipe.median_filter(image, footprint=FAMILIES[family], backend=backend)
        oracle.assert_same_bits(result, oracle.rank_filter(image, footprint=FAMILIES[family]))


def assert_median_is_right(backend, dtype, size):
    image = noise((150, 400) if np.max(size) < 20 else (70, 140), dtype)
    oracle.assert_same_bits(tilepipe.median_filter(image, size, backend=backend), oracle.rank_filter(image, size))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7, 15, 31, 51, 101, (1, 9), (40, 1), (2, 300)], ids=str)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_every_size(backend, dtype, size):
    assert_median_is_right(backend, dtype, size)


@pytest.mark.parametrize(
    ("backend", "dtype", "size"),
    [("cpu", "u1", 9), ("cpu", "u2", 11), ("cpu", "f4", 13)]
    + [
        pytest.param("cuda", dtype, size, marks=pytest.mark.gpu) for dtype in ("u1", "u2", "f4") for size in (9, 11, 13)
    ],
)
def test_large_networks(backend, dtype, size):
    """Each takes seconds to compile. With the side of 15 above, the CPU meets every side and each type's largest."""
    assert_median_is_right(backend, dtype, size)


@pytest.mark.parametrize("size", [150, 255, 300, 1025])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_very_large_windows_at_sampled_pixels(backend, dtype, size):
    image = noise((560, 600), dtype) if size < 1025 else noise((40, 600), dtype)
    result = tilepipe.median_filter(image, size, backend=backend)
    padded = np.pad(image, size // 2, "symmetric")
    corners = [(0, 0), (len(image) - 1, 599)]
    for y, x in [*corners, *np.random.default_rng(0).integers(0, image.shape, (25, 2))]:
        assert result[y, x] == np.partition(padded[y : y + size, x : x + size], size**2 // 2, axis=None)[size**2 // 2]


@pytest.mark.parametrize(
    ("size", "footprint"), [(3, "box"), (7, "box"), ((2, 9, 20), "box"), ((40, 1, 1), "box"), (9, "disk")], ids=str
)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_volumes(backend, dtype, size, footprint):
    image = noise((19, 37, 140) if size == 3 else (19, 21, 45), dtype)
    selected = None if footprint == "box" else ((np.indices((9, 9, 9)) - 4) ** 2).sum(axis=0) <= 16
    result = tilepipe.median_filter(image, size, footprint, backend=backend)
    oracle.assert_same_bits(result, oracle.rank_filter(image, size, footprint=selected))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("holes", ["keep", "fill"])
@pytest.mark.parametrize(("dtype", "nodata"), [("u1", 0), ("i2", -32768), ("f4", None), ("f4", 0.0), ("f8", -9999.0)])
def test_missing_pixels(backend, dtype, nodata, holes, family):
    image = noise((100, 300), dtype)
    marker = np.nan if nodata is None else nodata
    image[60:95, 250:290] = image[31, 127] = image[0, 0] = marker
    image[:20, 140:200][noise((20, 60), "?")] = np.nan if image.dtype.kind == "f" else marker
    image[50, 20] = -marker if nodata == 0 else marker
    options = {"footprint": FAMILIES[family], "nodata": nodata, "holes": holes}
    oracle.assert_same_bits(
        tilepipe.median_filter(image, backend=backend, **options), oracle.rank_filter(image, **options)
    )
    oracle.assert_same_bits(
        tilepipe.rank_filter(image, 7, backend=backend, **options), oracle.rank_filter(image, rank=7, **options)
    )


@pytest.mark.parametrize("size", [(41, 1, 1), (1, 38, 1), (4, 1, 1)], ids=str)
@pytest.mark.parametrize(("dtype", "nodata"), [("i1", 0), ("u2", None), ("u2", 65535), ("f4", None), ("f8", 0.0)])
def test_lines_across_the_rows(backend, size, dtype, nodata, monkeypatch):
    monkeypatch.setattr("tilepipe.backends.cpu.launch.SORTED_LINE_STRETCH", 23)
    for image in images((50 * 45, 70), dtype):
        image = image.reshape(50, 45, 70)[:, : 45 if size[1] > 1 else 2]
        if nodata is not None or dtype == "f4":
            image[3:48, :, 5:9] = image[::7, 1] = np.nan if nodata is None else nodata
        for holes in "keep", "fill":
            options = {"percentile": 35, "size": size, "nodata": nodata, "holes": holes}
            result = tilepipe.percentile_filter(image, backend=backend, **options)
            oracle.assert_same_bits(result, oracle.rank_filter(image, **options))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(170, 160), (30, 29, 31)], ids=str)
@pytest.mark.parametrize(("dtype", "nodata"), [("i1", 0), ("u2", None), ("f4", None), ("u8", 1), ("f8", 0.0)])
def test_windows_too_large_for_shared_memory(backend, size, dtype, nodata):
    shape = (3, 135) if len(size) == 2 else (2, 3, 70)
    for image in images((np.prod(shape[:-1]), shape[-1]), dtype):
        image = image.reshape(shape)
        if image.dtype.kind == "f":
            image[..., 5:9] = np.nan
        options = {"percentile": 35, "size": size, "nodata": nodata, "holes": "fill", "mode": "wrap"}
        result = tilepipe.percentile_filter(image, backend=backend, **options)
        oracle.assert_same_bits(result, oracle.rank_filter(image, **options))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(101, 101), (261, 240)], ids=str)
def test_large_footprints(backend, size):
    image, footprint = noise((6, 300), "f4"), noise(size, "?")
    image[2, 100:120] = np.nan
    result = tilepipe.median_filter(image, footprint=footprint, backend=backend)
    oracle.assert_same_bits(result, oracle.rank_filter(image, footprint=footprint))


@pytest.mark.parametrize("mode", oracle.MODES)
def test_a_few_pixels_in_a_large_deep_box(backend, mode):
    image, footprint = noise((5, 20, 140), "f4"), np.zeros((9, 41, 201), bool)
    footprint[::4, ::20, ::100] = True
    options = {"footprint": footprint, "mode": mode, "cval": np.nan, "rank": 20}
    oracle.assert_same_bits(
        tilepipe.rank_filter(image, backend=backend, **options), oracle.rank_filter(image, **options)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_but_missing_pixels(backend, family):
    image = np.full((70, 80), np.nan, "f4")
    oracle.assert_same_bits(
        tilepipe.median_filter(image, footprint=FAMILIES[family], holes="fill", backend=backend), image
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_mean_of_the_two_middles(backend, dtype):
    for image in images((20, 30), dtype):
        result = tilepipe.median_filter(image, 2, even="mean", backend=backend)
        oracle.assert_same_bits(result, oracle.rank_filter(image, 2, even="mean"))


@pytest.mark.parametrize(
    "footprint",
    [np.ones(shape, bool) for shape in [(3, 3), (19, 21), (1, 5, 5), (3, 7, 9)]]
    + [np.tri(29, dtype=bool), np.eye(35, dtype=bool)],
)
@pytest.mark.parametrize(("dtype", "nodata"), [("u2", 0), ("f4", None)])
def test_an_odd_window_has_two_middles_only_beside_missing_pixels(backend, dtype, nodata, footprint):
    image = noise((80, 300) if footprint.ndim == 2 else (11, 12, 150), dtype)
    image[-1, ..., 127:130] = np.nan if nodata is None else nodata
    options = {"footprint": footprint, "nodata": nodata, "even": "mean", "holes": "fill"}
    oracle.assert_same_bits(
        tilepipe.median_filter(image, backend=backend, **options), oracle.rank_filter(image, **options)
    )


@pytest.mark.parametrize("options", [{}, {"even": "mean"}, {"nodata": True, "holes": "fill"}], ids=str)
def test_any_byte_but_zero_is_true(backend, options):
    image = noise((20, 41), "?")
    as_from_pillow = (image * np.uint8(255)).view(bool)
    result = tilepipe.median_filter(as_from_pillow, 2, backend=backend, **options)
    np.testing.assert_array_equal(result, oracle.rank_filter(image, 2, **options))


def test_a_mean_never_turns_into_nodata(backend):
    row = np.array([-1, 1, 5], "i2")
    assert tilepipe.median_filter(row, 2, even="mean", nodata=0, backend=backend).tolist() == [-1, 1, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("device", [T4, A10], ids=lambda device: device.name)
@pytest.mark.parametrize(
    "footprint",
    [np.ones((k, k), bool) for k in (3, 7, 15, 31, 51, 75, 101)]
    + [np.ones((k, k, k), bool) for k in (3, 7, 13)]
    + [np.tri(k, dtype=bool) for k in (5, 31, 101)],
    ids=lambda footprint: f"{footprint.sum()} of {footprint.shape}",
)
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_the_kernels_chosen_for_older_cards(device, footprint, dtype):
    from tilepipe.backends.cuda.backend import CudaBackend

    image = noise((70, 140) if footprint.ndim == 2 else (10, 18, 70), dtype)
    image.flat[1000] = np.nan if dtype == "f4" else 0
    request = make_request(image.shape, image.dtype, Arguments("median", footprint=footprint))
    result = CudaBackend(device).filter_block(request.axes.to_planes(image), request.whole_pass, request.missing)
    oracle.assert_same_bits(result.reshape(image.shape), oracle.rank_filter(image, footprint=footprint))


def run_python(code, **environment):
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True, timeout=300)


@pytest.mark.slow
def test_a_second_process_compiles_nothing(backend, tmp_path):
    def run():
        code = f"import numpy, tilepipe\nfor k in 3, 21: tilepipe.median_filter(numpy.eye(50), k, backend={backend!r})"
        run_python(code, TILEPIPE_CACHE_DIR=str(tmp_path))
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    first = run()
    assert len(first) >= 2
    assert run() == first


@pytest.mark.slow
def test_a_cpu_without_wide_vectors_gives_the_same_results(tmp_path):
    image = noise((60, 200), "u1")
    np.save(tmp_path / "image.npy", image)
    code = f"""
import os, numpy, tilepipe
os.chdir({str(tmp_path)!r})
image = numpy.load("image.npy")
cases = [(image, 3), (image, 21), (image.astype("f4"), 21)]
numpy.save("results.npy", [tilepipe.median_filter(*case, backend="cpu") for case in cases])
"""
    run_python(code, NUMBA_CPU_NAME="generic")
    np.testing.assert_array_equal(
        np.load(tmp_path / "results.npy"), [oracle.rank_filter(image, k) for k in (3, 21, 21)]
    )

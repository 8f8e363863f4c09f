"""Window filters from file to file."""

import json
import shutil

import numpy as np
import pytest
import zarr
from scipy import ndimage

from tests import oracle
from tests.helpers import ROOT, noise, read_zarr, run_cli
from tilepipe import RequestError, process, window_filter
from tilepipe.ops.arguments import parse_arguments

EXAMPLES = ROOT / "pipelines"
STABILITY = f"{EXAMPLES / 'stability.py'}:stability"


def two_loops(heights, height, width):
    result = np.zeros(heights.shape)
    for y in range(heights.shape[0] - height + 1):
        for x in range(heights.shape[1] - width + 1):
            window = heights[y : y + height, x : x + width]
            result[y, x] = np.sum(np.array(window == np.max(window), dtype=float)) / (height * width)
    return result


@pytest.mark.slow
def test_the_height_map_function_equals_its_two_loops(backend, write_tiff, tmp_path):
    heights = (noise((70, 90), "u1") // 50).astype("f4")
    options = ["--size", "4,7", "--anchor", "corner", "--mode", "interior", "--tile", 32, "--backend", backend]
    done = run_cli("filter", STABILITY, write_tiff(heights), tmp_path / "out.zarr", *options)
    assert done.returncode == 0, done.stderr
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), two_loops(heights, 4, 7))


@pytest.mark.slow
def test_workers_need_neither_the_file_nor_what_it_imports(small_tiff, tmp_path):
    from distributed import Client, LocalCluster

    folder = tmp_path / "mine"
    folder.mkdir()
    (folder / "my_helpers.py").write_text("def spread(values):\n    return values.max() - values.min()\n")
    (folder / "mine.py").write_text(
        "import shutil, pathlib\nfrom my_helpers import spread\nshutil.rmtree(pathlib.Path(__file__).parent)\n"
        "def half_range(window):\n    return spread(window) / 2\n"
    )
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster) as client:
        step = {"filter": f"{folder / 'mine.py'}:half_range", "size": 3}
        process(small_tiff, tmp_path / "out.zarr", step, scheduler=client, backend="cpu", tile=64)
    assert not folder.exists()
    expected = oracle.window_by_window(noise((100, 120)), np.ptp, 3) / 2
    np.testing.assert_array_equal(read_zarr(tmp_path / "out.zarr"), expected)


@pytest.mark.parametrize("mode", ["mirror", "wrap", "interior"])
def test_a_chain_changes_type_and_nodata_at_each_step(mode, filtered, write_tiff, tmp_path):
    image = noise((50, 61), "u2") // 256 + 1
    image[10:20, 10:30] = 0
    steps = [
        {"filter": "median", "size": 3, "dtype": "u1"},
        {"filter": "sum", "size": (7, 6), "origin": 2},
        {"filter": "median", "size": 3},
        {"filter": lambda window: np.count_nonzero(window > 5000), "size": 2},
        {"filter": "max", "size": 3},
    ]
    result = filtered(write_tiff(image), [{**step, "mode": mode} for step in steps], nodata=0, tile=16)
    expected = oracle.rank_filter(image, 3, nodata=0, mode=mode).clip(0, 255)
    expected = oracle.window_by_window(expected, np.nansum, (7, 6), origin=2, nodata=0, mode=mode)
    expected = oracle.rank_filter(expected, 3, mode=mode)
    expected = oracle.window_by_window(expected, steps[3]["filter"], 2, mode=mode)
    expected = oracle.window_by_window(expected, np.nanmax, 3, mode=mode)
    marker = zarr.open_array(tmp_path / "out.zarr").attrs["nodata"]
    assert (result.dtype, marker) == (np.int64, -(2**63))
    np.testing.assert_array_equal(np.where(result == marker, np.nan, result), expected)


def test_a_job_is_known_by_its_function_and_arguments_but_not_their_path(small_tiff, tmp_path):
    (tmp_path / "gain.txt").write_text("2")
    text = f"GAIN = float(open({str(tmp_path / 'gain.txt')!r}).read())\ndef f(w, plus): return w.max() * GAIN + plus\n"
    (tmp_path / "f.py").write_text(text)
    (tmp_path / "moved").mkdir()
    shutil.copy(tmp_path / "f.py", tmp_path / "moved")

    def status(file="f.py", plus=1):
        step = {"filter": f"{tmp_path / file}:f", "size": 1, "args": {"plus": plus}}
        return process(small_tiff, tmp_path / "out.zarr", step, backend="cpu")["status"]

    assert (status(), status("moved/f.py")) == ("finished", "up to date")
    with pytest.raises(RequestError, match="--overwrite"):
        status(plus=2)
    (tmp_path / "gain.txt").write_text("3")
    with pytest.raises(RequestError, match="--overwrite"):
        status()


def test_each_file_gets_the_modules_beside_it(tmp_path):
    for gain in 1, 100:
        folder = tmp_path / str(gain)
        folder.mkdir()
        (folder / "early.py").write_text(f"def scaled(value): return float(value) * {gain}\n")
        (folder / "late.py").write_text(f"OFFSET = {gain}\n")
        (folder / "f.py").write_text(
            "import early\ndef f(w):\n  import late\n  return early.scaled(w[0]) + late.OFFSET"
        )
        assert window_filter(np.array([2.0]), f"{folder / 'f.py'}:f", 1) == 3 * gain


def test_the_record_of_a_traced_step_is_stable(small_tiff, tmp_path):
    """Stored outputs are recognised by it, so a change to how functions are traced must keep it."""
    process(small_tiff, tmp_path / "out.zarr", {"filter": STABILITY, "size": (4, 7)}, backend="cpu")
    (step,) = json.loads((tmp_path / "out.zarr" / "zarr.json").read_text())["attributes"]["tilepipe"]["steps"]
    assert step.pop("source").startswith("sha256:")
    assert step == {
        **{"filter": "stability.py:stability", "language": "python", "args": {}, "dtype": "float64"},
        **{"size": [1, 4, 7], "origin": [0, 0, 0], "footprint": "box", "mode": "reflect", "cval": 0},
        "trace": "ab5ab313d57628e199fc7bc2fce1da76",
    }


def test_arguments_on_the_command_line(small_tiff, tmp_path):
    weights = np.array([[0, 1], [2, 0.5]])
    np.save(tmp_path / "w.npy", weights)
    arguments = ["--arg", f"weights={tmp_path / 'w.npy'}", "--dtype", "uint16", "--backend", "cpu"]
    done = run_cli("filter", "convolve", small_tiff, tmp_path / "out.zarr", *arguments)
    assert done.returncode == 0, done.stderr
    expected = ndimage.convolve(noise((100, 120)).astype(float), weights).round().clip(0, 65535).astype("u2")
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), expected)


def test_arguments_are_literals_or_text():
    texts = ["a=1", "b=-2.5e3", "c=1,2", "d=[[1],[2]]", "e=True", "f=inf", "g=linear", "h=__import__('os')", "i=a=b"]
    expected = [1, -2500.0, (1, 2), [[1], [2]], True, np.inf, "linear", "__import__('os')", "a=b"]
    assert list(parse_arguments(texts).values()) == expected
    for bad in ["a"], ["=1"], ["a=1", "a=2"], ["a=nowhere.npy"]:
        with pytest.raises(RequestError):
            parse_arguments(bad)


@pytest.mark.untraced
@pytest.mark.parametrize(
    ("text", "reference", "message"),
    [
        ("def f(w):\n    return 1 +\n", "f.py:f", r"f.py, line 2: invalid syntax"),
        ("import nothing_of_the_kind\n", "f.py:f", r"f.py, line 1: ModuleNotFoundError"),
        ("raise SystemExit(3)\n", "f.py:f", r"f.py, line 1: SystemExit"),
        ("def g(w): return 1\n", "f.py:f", r"no function 'f'; it has: g"),
        ("def f(w):\n    if w.max() > 1:\n        print\n", "f.py:f", r"f.py:f returns None"),
        ("", "other.py:f", r"cannot read .*other.py"),
        ("", "f.py", r"must name a file and a function"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(text, reference, message, small_tiff, tmp_path):
    (tmp_path / "f.py").write_text(text)
    with pytest.raises(RequestError, match=message):
        process(small_tiff, tmp_path / "out.zarr", {"filter": f"{tmp_path / reference}", "size": 3})
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize(
    ("step", "algorithm"),
    [
        ({"filter": STABILITY}, "prefix and suffix scans"),
        ({"filter": lambda window: np.nanstd(window) / window[1:].max()}, "prefix and suffix scans"),
        ({"filter": np.nanmedian}, "tile sort"),
        ({"filter": "mean", "footprint": "disk"}, "loops over the window"),
    ],
)
def test_the_plan_names_the_algorithm(step, algorithm, small_tiff, tmp_path):
    report = process(small_tiff, tmp_path / "out.zarr", {**step, "size": 51}, backend="cpu", dry_run=True)
    assert f"; by {algorithm}\n" in report["plan"]

import os
import signal
import subprocess
import time
from datetime import UTC, datetime

import imagecodecs
import psutil
import pytest
import zarr

from tests import oracle
from tests.helpers import command, noise, read_zarr, run_cli


def test_median_then_info_then_nothing_to_do(backend, small_tiff, tmp_path):
    out = tmp_path / "out put.zarr"
    arguments = "median", small_tiff, out, "--size", "4,7", "--origin", "-1,2", "--mode", "wrap", "--backend", backend
    result = run_cli(*arguments)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    lines = [line for line in result.stderr.splitlines() if "compiling" not in line]
    assert [line.split()[1] for line in lines[:2]] + lines[2].split()[:1] == ["back", "100%", "wrote"]
    assert abs(datetime.fromisoformat(lines[1].split()[0]) - datetime.now(UTC)).total_seconds() < 300
    assert backend in lines[0]
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(noise((100, 120)), (4, 7), origin=(-1, 2), mode="wrap"))
    described = run_cli("info", out).stdout
    assert all(text in described for text in ("100 x 120", "y, x", "uint16", "Zarr v3", "finished", "mode wrap"))
    again = run_cli(*arguments)
    assert (again.returncode, "already holds" in again.stderr) == (0, True)


def test_percentile_quietly(small_tiff, tmp_path):
    arguments = "--size", 3, "--percentile", 25, "--quiet", "--backend", "cpu"
    result = run_cli("filter", "percentile", small_tiff, tmp_path / "out.zarr", *arguments)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), oracle.rank_filter(noise((100, 120)), 3, percentile=25))


def test_dry_run_prints_the_plan(backend, small_tiff, tmp_path):
    result = run_cli("median", small_tiff, tmp_path / "out.zarr", "--size", 31, "--dry-run", "--backend", backend)
    assert all(text in result.stdout for text in ("tiles", "15 x 15", "tile sort", backend, "memory", "disk"))
    assert list(tmp_path.iterdir()) == [small_tiff]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.tif out.zarr --size 3", "absent.tif does not exist"),
        ("notes.tif out.zarr --size 3", "notes.tif is not a TIFF"),
        ("cut.tif out.zarr --size 3", "cut.tif is truncated"),
        ("in.tif out.zarr --size 0", "size 0"),
        ("in.tif out.zarr --size three", "'three' must be a whole number"),
        ("in.tif out.zarr", "--size 15"),
        ("in.zarr in.zarr/out.zarr --size 3", "inside the input"),
        ("in.tif notes.tif/out.zarr --size 3", "is a file"),
        ("in.tif out.zarr --size 3 --backend cuda", "cuda back end cannot run"),
        ("in.tif in.tif --size 3", "is the input itself"),
        ("in.tif out.zarr --size 3 --cval 7", "needs --mode constant"),
        ("in.tif out.zarr --size 3 --tile 0", "tile 0"),
        ("in.tif out.zarr --size 3,3,3", "needs a z axis"),
        ("in.tif out.zarr --size 3 --trace out.zarr/a/b.json", "inside a Zarr store"),
        ("in.tif out.zarr --size 3 --memory-limit lots", "'lots' is not a size"),
        ("ftp://host/in.tif out.zarr --size 3", "use s3://, gs://, az:// or https://"),
    ],
)
def test_a_bad_request_gives_one_line_and_writes_nothing(small_tiff, tmp_path, arguments, message):
    (tmp_path / "notes.tif").write_text("not an image")
    (tmp_path / "cut.tif").write_bytes(small_tiff.read_bytes()[:9000])
    zarr.create_array(tmp_path / "in.zarr", data=noise((9, 9)))
    before = set(tmp_path.rglob("*"))
    result = run_cli("median", *arguments.split(), cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert message in result.stderr
    assert set(tmp_path.rglob("*")) == before


def test_debug_shows_the_traceback():
    assert "Traceback" in run_cli("info", "absent.tif", "--debug").stderr


@pytest.mark.parametrize("workers", [[], ["--workers", 1]], ids=["threads", "processes"])
def test_a_damaged_tile_fails_the_run_in_a_line(small_tiff, tmp_path, workers):
    content = small_tiff.read_bytes()
    small_tiff.write_bytes(content[:-3000] + bytes(3000))
    result = run_cli(
        "median", small_tiff, tmp_path / "out.zarr", "--size", 3, "--tile", 32, "-q", "--backend", "cpu", *workers
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert not (tmp_path / "out.zarr" / "zarr.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [[], ["--workers", 1]], ids=["default", "one worker"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_held_output_and_a_signal(backend, tmp_path, number, workers):
    zarr.create_array(tmp_path / "in.zarr", shape=(10**5, 10**5), chunks=(256, 256), dtype="u2", fill_value=1)
    out = tmp_path / "out.zarr"
    arguments = "median", tmp_path / "in.zarr", out, "--size", 3, "--tile", 256, "--backend", backend, "-q", *workers
    running = psutil.Popen(command(*arguments), stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        deadline = time.monotonic() + 120
        while not any(out.glob("*/c")):
            assert running.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert run_cli(*arguments).returncode == 75
        children = running.children(recursive=True)
        # A terminal sends Ctrl-C to the whole group; `kill` reaches the command alone.
        (os.killpg if number == signal.SIGINT else os.kill)(running.pid, number)
        errors = running.communicate(timeout=60)[1]
    finally:
        if running.poll() is None:
            os.killpg(running.pid, signal.SIGKILL)
    assert (running.returncode, errors) == (128 + number, f"tilepipe: stopped by {number.name}\n")
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=3)[1])
    assert "unfinished" in run_cli("info", out).stdout


@pytest.mark.slow
def test_a_signal_that_lands_in_a_finaliser_still_stops_the_run(small_tiff, tmp_path):
    code = "import signal, time\ntype('A', (), {'__del__': lambda self: signal.raise_signal(15)})()\ntime.sleep(20)"
    (tmp_path / "slow.py").write_text(code)
    result = run_cli("filter", f"{tmp_path}/slow.py:f", small_tiff, tmp_path / "out.zarr", "--size", 3)
    assert (result.returncode, result.stderr) == (143, "tilepipe: stopped by SIGTERM\n")


@pytest.mark.slow
def test_demo(backend, tmp_path):
    result = run_cli("demo", "--backend", backend, cwd=tmp_path)
    assert (result.returncode, "equal NumPy" in result.stdout) == (0, True), result.stderr
    picture = imagecodecs.png_decode((tmp_path / "tilepipe-demo" / "before-after.png").read_bytes()).astype(int)
    roughness = abs(picture[1:] - picture[:-1])
    assert roughness[:, :800].mean() > 20 * roughness[:, -800:].mean()

"""What the command loads, says and flushes in its process, and that the library leaves its caller's alone."""

import json
import os
import subprocess
import sys

import pytest

from tests import oracle
from tests.helpers import median, noise, read_zarr, run_cli

SLOW_TO_LOAD = {"dask.array", "distributed", "numba", "pandas", "rasterio", "rich", "scipy", "xarray", "zarr"}

# -X importtime would miss what `import_module` loads.
LISTING_MODULES = """
import json, os, sys
from tilepipe.cli.main import main

def leave(status, own=os._exit):
    print(json.dumps([name for name, module in sys.modules.items() if module]), flush=True)
    own(status)

os._exit = leave
main()
"""

CALLER = f"""
import gc, logging, os, signal, sys, tifffile

def state():
    logger = logging.getLogger("tilepipe")
    return {{
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "environment": dict(os.environ),
        "tifffile": (tifffile.tifffile.logger, tifffile.logger().level, tifffile.logger().filters[:]),
        "logging": (logger.level, logger.propagate, logger.handlers[:], logging.root.handlers[:]),
        "handlers": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "hidden modules": [name for name in ("cupy", "pandas", "scipy") if sys.modules.get(name, sys) is None],
        "main": __spec__,
    }}

gc.set_threshold(1234)
before = state()
import tilepipe
workers = int(sys.argv[2]) or None
tilepipe.process("in.tif", "out.zarr", {median(3)}, backend=sys.argv[1], workers=workers, tile=32, batch=2)
after = state()
after["environment"], before["environment"] = set(after["environment"].items() ^ before["environment"].items()), set()
print({{key: now for key, now in after.items() if now != before[key]}})
"""


def modules_after(*arguments):
    result = subprocess.run(
        [sys.executable, "-c", LISTING_MODULES, *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return set(json.loads(result.stdout.splitlines()[-1]))


@pytest.mark.parametrize("arguments", ["--help", "median --help", "run --help", "--version"])
def test_help_does_not_even_load_numpy(arguments):
    loaded = modules_after(*arguments.split())
    assert "click" in loaded
    assert not loaded & {"numpy", "dask", *SLOW_TO_LOAD}


@pytest.mark.parametrize(("options", "needed"), [([], set()), (["--tile", 32, "--batch", 2], {"dask.array"})], ids=str)
def test_a_small_job_with_its_kernel_cached_loads_only_what_it_needs(filtered, backend, small_tiff, options, needed):
    expected, out = filtered(small_tiff, median(3)), small_tiff.with_name("again.zarr")
    loaded = modules_after("median", small_tiff, out, "--size", 3, "--backend", backend, *options)
    if backend == "cuda":  # but for what CuPy itself loads
        code = "import cupy, sys; print(*sys.modules)"
        loaded -= set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded & SLOW_TO_LOAD == needed
    oracle.assert_same_bits(read_zarr(out), expected)


@pytest.mark.slow
def test_starting_workers_does_not_load_pandas(backend, small_tiff):
    arguments = small_tiff, small_tiff.with_name("out.zarr"), "--size", 3, "--backend", backend, "--workers", 1
    assert modules_after("median", *arguments) & {"distributed", "pandas"} == {"distributed"}


@pytest.mark.slow
def test_only_a_first_run_says_that_it_is_compiling(backend, small_tiff, tmp_path):
    arguments = "median", small_tiff, tmp_path / "out.zarr", "--size", 3, "--backend", backend, "--overwrite"
    runs = [run_cli(*arguments, env=os.environ | {"TILEPIPE_CACHE_DIR": str(tmp_path / "cache")}) for _ in range(2)]
    assert [(each.returncode, each.stderr.count("compiling kernels")) for each in runs] == [(0, 1), (0, 0)]


@pytest.mark.parametrize(("body", "status"), [("w.max()", 0), ("{0: 0}.get(int(w.max() > 5000))", 1), ("w.meen()", 2)])
def test_all_that_was_printed_reaches_a_pipe_with_the_exit_status(small_tiff, tmp_path, body, status):
    """The command leaves by `os._exit`, and only Click's own lines flush themselves."""
    prints = "print('from the file')\natexit.register(print, 'at exit')\nsys.stderr.write('half a line')"
    (tmp_path / "f.py").write_text(f"import atexit, sys, numpy as np\n{prints}\ndef f(w): return {body}\n")
    arguments = "filter", "f.py:f", small_tiff, "out.zarr", "--size", 3, "--backend", "cpu", "-q", "--report", "r.json"
    result = run_cli(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert (result.returncode, result.stdout) == (status, "from the file\nat exit\n"), result.stderr
    assert result.stderr.startswith("half a line")
    assert json.loads((tmp_path / "r.json").read_text())["status"] == ("failed" if status else "finished")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1], ids=["threads", "cluster"])
def test_a_library_call_leaves_its_process_as_it_was(backend, small_tiff, tmp_path, workers):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    start = [sys.executable, "-c", CALLER, backend, str(workers)]
    assert subprocess.check_output(start, cwd=tmp_path, env=environment, text=True, timeout=300) == "{}\n"
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), oracle.rank_filter(noise((100, 120)), 3))


def test_a_file_that_a_users_code_leaves_open_is_flushed(small_tiff, tmp_path):
    (tmp_path / "own.py").write_text("log = open('log.txt', 'w')\nlog.write('loaded')\ndef top(w): return w.max()")
    result = run_cli("filter", "own.py:top", small_tiff, "out.zarr", "--size", 3, "--dry-run", cwd=tmp_path)
    assert (result.returncode, (tmp_path / "log.txt").read_text()) == (0, "loaded"), result.stderr

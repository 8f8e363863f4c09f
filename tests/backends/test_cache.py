"""The kernel cache, on kernels that are quick to compile."""

import logging
import math
import os
import subprocess
import sys

import llvmlite
import numba
import numpy as np
import pytest
from scipy import ndimage

from tests import oracle
from tests.helpers import ROOT, files_in, noise
from tilepipe.backends import cache
from tilepipe.backends.cpu import compiler, loader
from tilepipe.backends.cuda.variants import Pixels, average_variant
from tilepipe.errors import RunError
from tilepipe.expressions.operations import MATH_FUNCTIONS


def kernel(number):
    def add(out, value):
        if value < 0:
            raise ValueError
        out[0] = value + number

    def needs_numba(out, value):
        out[0] = math.gamma(value)  # Numba has its own

    return add if number >= 0 else needs_numba


def load_on_cpu(number, value=10):
    """As a new process would. Gives what the kernel adds, and whether it had to be compiled."""
    loader._functions.clear()
    loader._toolchain.cache_clear()
    out, calls, compile_kernel = np.zeros(1, int), [], compiler.compile_kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "compile_kernel", lambda *arguments: calls.append(1) or compile_kernel(*arguments))
        loader.run_kernel(__name__, (number,), out, value)
    return out[0] - value, bool(calls)


def load_for_cuda(number):
    cuda = pytest.importorskip("tilepipe.backends.cuda.compiler", reason="NVRTC's bindings are not installed")
    calls, compile_cubin = [], cuda.compile_cubin
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "compile_cubin", lambda *arguments: calls.append(1) or compile_cubin(*arguments))
        cubin = cuda.cubin_for(average_variant(Pixels(np.dtype(f"u{number}"), False), (1, 8, 256)), 90)
    assert cubin.startswith(b"\x7fELF")
    return cubin, bool(calls)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPIPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(loader, "_functions", {})
    cache._say_compiling.cache_clear()
    yield tmp_path / "cache"
    loader._toolchain.cache_clear()


@pytest.mark.parametrize("load", [load_on_cpu, load_for_cuda])
def test_a_damaged_entry_is_compiled_again_and_replaced(load, folder):
    load(2)
    (of_another_kernel,) = files_in(folder).values()
    expected, _ = load(1)
    ((name, sound),) = (item for item in files_in(folder).items() if item[1] != of_another_kernel)
    half = len(sound) // 2
    one_bit_off = sound[:half] + bytes([sound[half] ^ 1]) + sound[half + 1 :]
    for damaged in b"", sound[:9], sound[:-1], sound[:half].ljust(len(sound), b"\0"), one_bit_off, of_another_kernel:
        (folder / name).write_bytes(damaged)
        assert load(1) == (expected, True)
        assert load(1) == (expected, False)


@pytest.mark.parametrize("load", [load_on_cpu, load_for_cuda])
def test_a_cache_that_cannot_be_written_is_no_error(load, folder):
    expected, _ = load(1)
    (name,) = files_in(folder)
    (folder / name).unlink()
    (folder / name).mkdir()
    assert load(1) == (expected, True)
    assert not files_in(folder)

    folder.rename(folder.with_name("gone"))
    folder.touch()
    assert load(1) == (expected, True)


@pytest.mark.parametrize("load", [load_on_cpu, load_for_cuda])
def test_compiling_is_said_once_and_loading_not_at_all(load, folder, caplog):
    caplog.set_level(logging.INFO, "tilepipe.compiling")
    load(1), load(2)
    assert caplog.messages == ["compiling kernels for this filter; later runs will not need to"]
    cache._say_compiling.cache_clear()
    load(1)
    assert len(caplog.messages) == 1

    folder.rename(folder.with_name("gone"))
    folder.touch()
    load(1)
    assert "as every run will" in caplog.messages[1] and str(folder) in caplog.messages[1]


@pytest.mark.parametrize("mode", [0o775, 0o757])
@pytest.mark.parametrize("part", ["folder", "file"])
def test_an_entry_that_others_could_write_is_not_run_and_the_way_is_closed(part, mode, folder):
    umask = os.umask(0)
    try:
        load_on_cpu(1)
        (entry,) = folder.rglob("*.o")
        (entry if part == "file" else entry.parent).chmod(mode)
        assert load_on_cpu(1) == (1, True)
        assert load_on_cpu(1) == (1, False)
    finally:
        os.umask(umask)
    assert not any(path.stat().st_mode & 0o022 for path in (entry, entry.parent))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_entry_is_not_run_and_their_folder_is_not_used(folder):
    load_on_cpu(1)
    (entry,) = folder.rglob("*.o")
    os.chown(entry, 12345, -1)
    assert load_on_cpu(1) == (1, True)
    os.chown(entry.parent, 12345, -1)
    assert [load_on_cpu(1), load_on_cpu(2)] == [(1, True), (2, True)]
    assert len(files_in(folder)) == 1


def test_a_read_only_cache_is_used(folder):
    load_on_cpu(1)
    (folder / "cpu").chmod(0o555)
    assert [load_on_cpu(1), load_on_cpu(2)] == [(1, False), (2, True)]


@pytest.mark.parametrize(
    "change",
    [
        (sys, "version", sys.version + "1"),
        (np, "__version__", np.__version__ + "1"),
        (llvmlite, "__version__", llvmlite.__version__ + "1"),
        (loader.metadata, "version", {"numba": numba.__version__ + "1"}.get),
        (loader.binding, "get_host_cpu_name", lambda: "another"),
        (loader.binding, "get_host_cpu_features", loader.binding.FeatureMap),
    ],
    ids=["Python", "NumPy", "llvmlite", "Numba", "CPU", "features"],
)
def test_another_version_or_cpu_has_its_own_entry(change, monkeypatch):
    load_on_cpu(1)
    with monkeypatch.context() as patch:
        patch.setattr(*change)
        assert load_on_cpu(1) == (1, True)
    assert load_on_cpu(1) == (1, False)


def test_other_sources_have_their_own_entry(tmp_path, monkeypatch):
    source = tmp_path / "backends" / "cpu" / "loader.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(loader, "__file__", str(source))
    for text, is_compiled in ("one", True), ("two", True), ("one", False):
        source.write_text(text)
        assert load_on_cpu(1) == (1, is_compiled)


def test_other_types_of_argument_have_their_own_entry():
    assert [load_on_cpu(1, value) for value in (10, 10.0, 10)] == [(1, True), (1, True), (1, False)]


def test_a_kernel_that_raises_or_needs_numba_is_an_error(folder):
    with pytest.raises(RunError, match="cannot run without it"):
        load_on_cpu(-1)
    assert not files_in(folder)
    with pytest.raises(RunError, match="failed"):
        load_on_cpu(1, -1)


@pytest.mark.slow
def test_machines_that_write_at_once_each_keep_their_own_code(folder):
    code = "from tests.backends.test_cache import load_on_cpu\nfor number in range(4): load_on_cpu(number)"
    machines = [{}, {}, {"NUMBA_CPU_NAME": "generic"}]
    writers = [subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=os.environ | each) for each in machines]
    assert [writer.wait(120) for writer in writers] == [0, 0, 0]
    assert len(files_in(folder)) == 2 * 4
    assert [load_on_cpu(number) for number in range(4)] == [(number, False) for number in range(4)]


EVERY_FAMILY = """
import sys, numpy as np, tilepipe
image, names = np.load(sys.argv[1]), sys.argv[3:]
def every_function(window):
    value = window[0, 0] / 1024 + 0.5
    functions = [getattr(np, name) for name in names]
    return sum(each(*[value + (each is np.arccosh)] * each.nin) for each in functions)
results = [
    tilepipe.median_filter(image, 3, backend="cpu"),
    tilepipe.median_filter(image, 17, backend="cpu"),
    tilepipe.median_filter(image.astype("u2"), 17, backend="cpu"),
    tilepipe.median_filter(image.astype("u2"), footprint=np.eye(35, dtype=bool), backend="cpu"),
    tilepipe.window_filter(image, "max", 35, backend="cpu"),
    tilepipe.window_filter(image.astype("f4"), every_function, 1, backend="cpu"),
    tilepipe.window_filter(image.astype("f8"), every_function, 1, backend="cpu"),
]
np.save(sys.argv[2], results)
print("numba" in sys.modules)
"""


@pytest.mark.slow
def test_no_kernel_needs_numba_once_it_is_cached(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")  # which leaves the most to the C library
    image, functions = noise((40, 50), "u1"), MATH_FUNCTIONS.values()
    np.save(tmp_path / "in.npy", image)
    command = [sys.executable, "-c", EVERY_FAMILY, tmp_path / "in.npy", tmp_path / "out.npy"]
    command += [each.__name__ for each in functions]
    assert [subprocess.check_output(command, cwd=ROOT, text=True) for _ in range(2)] == ["True\n", "False\n"]
    families = {path.name.rsplit("_", 2)[0] for path in folder.rglob("*.o")}
    assert families == {"network", "histogram", "tile_sort", "bisection", "scan", "stencil"}

    results = np.load(tmp_path / "out.npy")
    ranked = [oracle.rank_filter(image, size) for size in (3, 17, 17)]
    ranked += oracle.rank_filter(image, footprint=np.eye(35, dtype=bool)), ndimage.maximum_filter(image, 35)
    np.testing.assert_array_equal(results[:5], ranked)
    total = sum(each(*[image / 1024 + 0.5 + (each is np.arccosh)] * each.nin) for each in functions)
    np.testing.assert_allclose(results[5:], [total] * 2, rtol=1e-5)

"""The kernel cache, on kernels that are quick to compile."""

import os
import subprocess
import sys

import llvmlite
import numba
import numpy as np
import pytest

from tests.helpers import ROOT, files_in
from tilepipe.backends.cpu import compiler
from tilepipe.backends.cuda.variants import Pixels, average_variant


def load_on_cpu(number):
    """As a new process would. Gives what the kernel computes, and whether it had to be compiled."""

    def add(value):
        return value + number

    compiler._kernels.clear()
    kernel = compiler.compile_kernel(add, (numba.int64,))
    assert kernel(10) == 10 + number
    return kernel(0), bool(kernel.stats.cache_misses)


def load_for_cuda(number):
    cuda = pytest.importorskip("tilepipe.backends.cuda.compiler", reason="NVRTC's bindings are not installed")
    calls, compile_cubin = [], cuda._compile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "_compile", lambda *arguments: calls.append(1) or compile_cubin(*arguments))
        cubin = cuda.cubin_for(average_variant(Pixels(np.dtype(f"u{number}"), False), (1, 8, 256)), 90)
    assert cubin.startswith(b"\x7fELF")
    return cubin, bool(calls)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPIPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_kernels", {})
    return tmp_path / "cache"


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


@pytest.mark.parametrize("library", [sys, numba, llvmlite, np], ids=lambda library: library.__name__)
def test_another_version_has_its_own_entry(library, monkeypatch):
    attribute = "version" if library is sys else "__version__"
    load_on_cpu(1)
    with monkeypatch.context() as patch:
        patch.setattr(library, attribute, getattr(library, attribute) + "1")
        assert load_on_cpu(1) == (1, True)
    assert load_on_cpu(1) == (1, False)


def test_machines_that_write_at_once_each_keep_their_own_code(folder):
    code = "from tests.backends.test_cache import load_on_cpu\nfor number in range(4): load_on_cpu(number)"
    machines = [{}, {}, {"NUMBA_CPU_NAME": "generic"}]
    writers = [subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=os.environ | each) for each in machines]
    assert [writer.wait(120) for writer in writers] == [0, 0, 0]
    assert len(files_in(folder)) == 2 * 4
    assert [load_on_cpu(number) for number in range(4)] == [(number, False) for number in range(4)]

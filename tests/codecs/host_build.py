"""The codecs' sources, built for the host by its C++ compiler."""

import ctypes
import subprocess
import uuid
from functools import cache
from pathlib import Path

import numpy as np

from tilepipe.backends.cache import cache_directory, digest
from tilepipe.backends.cuda import codecs
from tilepipe.backends.cuda.codecs.runner import MOST_AXES, Runner, codec_sources

KERNELS = Path(codecs.__file__).parent / "kernels"
# A pattern in place of what the device leaves undefined.
FLAGS = "-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-ftrivial-auto-var-init=pattern"


@cache
def built(source, *flags):
    target = cache_directory("host-builds") / digest(source.read_text(), codec_sources(), flags)
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        part = target.with_name(uuid.uuid4().hex)
        subprocess.run(["c++", *FLAGS, *flags, f"-I{KERNELS}", "-x", "c++", source, "-o", part], check=True)
        part.replace(target)
    return target


class Axes(ctypes.Structure):
    _fields_ = (("at", ctypes.c_int64 * MOST_AXES),)


class HostRunner(Runner):
    def __init__(self, *flags):
        self.flags = flags

    def empty(self, shape, dtype=np.uint8):
        array = np.empty(shape, dtype)
        array.reshape(-1).view("u1")[...] = 0xA5
        return array

    def host_bytes(self, size):
        return self.empty(size)

    def upload(self, array):
        return np.array(array, order="C")

    def download(self, array, out=None):
        assert array.flags.c_contiguous
        out = np.empty_like(array) if out is None else out
        out[...] = array
        return out

    def library(self, kernel):
        return built(KERNELS / kernel.file, "-O2", "-shared", "-fPIC", *kernel.definitions, *self.flags)

    def launch(self, kernel, teams, *arguments):
        getattr(_loaded(self.library(kernel)), kernel.name)(*map(_argument, arguments))


_loaded = cache(ctypes.CDLL)


def _argument(value):
    if isinstance(value, tuple):
        return Axes(value)
    return ctypes.c_void_p(value.ctypes.data) if isinstance(value, np.ndarray) else ctypes.c_int64(int(value))

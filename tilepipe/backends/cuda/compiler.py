"""Compiles a kernel variant with NVRTC, which needs no GPU, and keeps the machine code on disk."""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from tilepipe.backends.cache import cache_directory, digest
from tilepipe.backends.cuda.variants import USER_FILE, Variant
from tilepipe.errors import RequestError, RunError

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def nvrtc_version() -> tuple[int, ...]:
    return tuple(_checked(nvrtc.nvrtcVersion()))


def cubin_for(variant: Variant, architecture: int) -> bytes:
    sources = {**kernel_sources(), **variant.generated}
    path = cache_directory("cuda") / f"{variant.kernel}_{digest(sources, architecture, nvrtc_version())}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    cubin = _compile(f"{variant.kernel}.cu", sources, architecture, variant.user_path)
    # Without a writable cache, each process compiles for itself.
    with contextlib.suppress(OSError):
        _save(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


@cache
def kernel_sources() -> dict[str, str]:
    folder = files("tilepipe.backends.cuda") / "kernels"
    return dict(sorted((path.name, path.read_text("utf-8")) for path in folder.iterdir() if path.is_file()))


def _compile(main: str, sources: dict[str, str], architecture: int, user_path: str | None) -> bytes:
    names, texts = ([item.encode() for item in items] for items in (sources, sources.values()))
    (program,) = _checked(nvrtc.nvrtcCreateProgram(sources[main].encode(), main.encode(), len(names), texts, names))
    try:
        options = [
            f"--gpu-architecture=sm_{architecture}".encode(),
            b"--std=c++17",
            b"--fmad=false",
            b"-default-device",
        ]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))[0]
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            text = log[:-1].decode(errors="replace").strip()
            if user_path is not None:
                raise RequestError(f"{user_path} does not compile:\n{text.replace(USER_FILE, user_path)}")
            raise RunError(f"NVRTC could not compile {main} for sm_{architecture}: {text}")
        cubin: bytes = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))[0]
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise RunError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]


def _save(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)

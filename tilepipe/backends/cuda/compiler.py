"""Compiles a kernel variant with NVRTC, which needs no GPU, and keeps the machine code on disk."""

from functools import cache
from importlib.resources import files
from typing import Any

from cuda.bindings import nvrtc

from tilepipe.backends.cache import cache_directory, digest, read_entry, write_entry
from tilepipe.backends.cuda.variants import USER_FILE, Variant
from tilepipe.errors import RequestError, RunError


@cache
def nvrtc_version() -> tuple[int, ...]:
    return tuple(_checked(nvrtc.nvrtcVersion()))


def cubin_for(variant: Variant, architecture: int) -> bytes:
    sources = {**kernel_sources(), **variant.generated}
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--fmad=false", "-default-device"]
    path = cache_directory("cuda") / f"{variant.kernel}_{digest(sources, options, nvrtc_version())}.cubin"
    cubin = read_entry(path)
    if cubin is None:
        cubin = _compile(f"{variant.kernel}.cu", sources, options, variant.user_path)
        write_entry(path, cubin)
    return cubin


@cache
def kernel_sources() -> dict[str, str]:
    folder = files("tilepipe.backends.cuda") / "kernels"
    return dict(sorted((path.name, path.read_text("utf-8")) for path in folder.iterdir() if path.is_file()))


def _compile(main: str, sources: dict[str, str], options: list[str], user_path: str | None) -> bytes:
    names, texts = ([item.encode() for item in items] for items in (sources, sources.values()))
    (program,) = _checked(nvrtc.nvrtcCreateProgram(sources[main].encode(), main.encode(), len(names), texts, names))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))[0]
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            text = log[:-1].decode(errors="replace").strip()
            if user_path is not None:
                raise RequestError(f"{user_path} does not compile:\n{text.replace(USER_FILE, user_path)}")
            raise RunError(f"NVRTC could not compile {main} with {options[0]}: {text}")
        cubin: bytes = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))[0]
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise RunError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]

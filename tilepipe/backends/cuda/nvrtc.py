"""Calls NVRTC, which needs no GPU."""

from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from tilepipe.errors import RequestError, RunError


@cache
def nvrtc_version() -> tuple[int, ...]:
    return tuple(_checked(nvrtc.nvrtcVersion()))


def compile_cubin(main: str, sources: dict[str, str], options: list[str], user_paths: dict[str, str]) -> bytes:
    """`user_paths` has the true name of any source that is a user's."""
    names, texts = ([item.encode() for item in items] for items in (sources, sources.values()))
    (program,) = _checked(nvrtc.nvrtcCreateProgram(sources[main].encode(), main.encode(), len(names), texts, names))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))[0]
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            text = log[:-1].decode(errors="replace").strip()
            for name, user_path in user_paths.items():
                raise RequestError(f"{user_path} does not compile:\n{text.replace(name, user_path)}")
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

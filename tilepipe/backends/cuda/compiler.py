"""The machine code of a kernel variant, compiled or from the cache."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from tilepipe.backends.cache import cache_directory, digest, read_entry, write_entry
from tilepipe.backends.cuda.nvrtc import compile_cubin, nvrtc_version
from tilepipe.backends.cuda.variant import USER_FILE, Variant


def cubin_for(variant: Variant, architecture: int) -> bytes:
    user_paths = {USER_FILE: variant.user_path} if variant.user_path else {}
    return cached_cubin(f"{variant.kernel}.cu", {**kernel_sources(), **variant.generated}, architecture, (), user_paths)


def cached_cubin(
    main: str,
    sources: Mapping[str, str],
    architecture: int,
    definitions: Sequence[str],
    user_paths: dict[str, str] | None = None,
) -> bytes:
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--fmad=false", "-default-device", *definitions]
    path = cache_directory("cuda") / f"{main.removesuffix('.cu')}_{digest(sources, options, nvrtc_version())}.cubin"
    if (cubin := read_entry(path)) is None:
        write_entry(path, cubin := compile_cubin(main, dict(sources), options, user_paths or {}))
    return cubin


@cache
def kernel_sources() -> dict[str, str]:
    folder = files("tilepipe.backends.cuda") / "kernels"
    return dict(sorted((path.name, path.read_text("utf-8")) for path in folder.iterdir() if path.is_file()))

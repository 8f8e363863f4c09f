"""The machine code of a kernel variant, compiled or from the cache."""

from functools import cache
from importlib.resources import files

from tilepipe.backends.cache import cache_directory, digest, read_entry, write_entry
from tilepipe.backends.cuda.nvrtc import compile_cubin, nvrtc_version
from tilepipe.backends.cuda.variants import USER_FILE, Variant


def cubin_for(variant: Variant, architecture: int) -> bytes:
    sources = {**kernel_sources(), **variant.generated}
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--fmad=false", "-default-device"]
    path = cache_directory("cuda") / f"{variant.kernel}_{digest(sources, options, nvrtc_version())}.cubin"
    cubin = read_entry(path)
    if cubin is None:
        user_paths = {USER_FILE: variant.user_path} if variant.user_path else {}
        cubin = compile_cubin(f"{variant.kernel}.cu", sources, options, user_paths)
        write_entry(path, cubin)
    return cubin


@cache
def kernel_sources() -> dict[str, str]:
    folder = files("tilepipe.backends.cuda") / "kernels"
    return dict(sorted((path.name, path.read_text("utf-8")) for path in folder.iterdir() if path.is_file()))

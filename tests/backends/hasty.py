"""Optimising a kernel takes NVRTC up to twenty times as long as to check and assemble it."""

import contextlib

import pytest


@contextlib.contextmanager
def optimising(is_optimised):
    """Gives the compiler's module. The option is part of the cache's key, so no job gets unoptimised code."""
    compiler = pytest.importorskip("tilepipe.backends.cuda.compiler", reason="NVRTC's bindings are not installed")

    def hastily(main, sources, architecture, definitions, *rest, own=compiler.cached_cubin):
        return own(main, sources, architecture, (*definitions, "--Ofast-compile=max"), *rest)

    with pytest.MonkeyPatch.context() as patch:
        if not is_optimised and compiler.nvrtc_version() >= (12, 9):
            patch.setattr(compiler, "cached_cubin", hastily)
        yield compiler

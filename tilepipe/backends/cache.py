"""Where compiled kernels are kept between runs."""

import hashlib
import os
from pathlib import Path


def cache_directory(backend: str) -> Path:
    chosen = os.environ.get("TILEPIPE_CACHE_DIR")
    # Path.expanduser raises for a user with no home, which containers often have.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return (Path(chosen) if chosen else Path(home) / "tilepipe") / backend


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

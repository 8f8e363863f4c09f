"""Users' functions of whole tiles. They run as they are, on the workers."""

import contextlib
import hashlib
import inspect
import os
import pickle
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from tilepipe.errors import RequestError, RunError, first_line
from tilepipe.ops.arguments import described

_loading = threading.Lock()


@dataclass(frozen=True, eq=False)
class TileFunction:
    """`code` is a function, or else a file, its text and a name in it."""

    name: str
    code: Callable[..., Any] | tuple[Path, bytes, str] | bytes
    arguments: Mapping[str, Any] = field(default_factory=dict)
    takes_cupy: bool = False

    @classmethod
    def of(cls, reference: Any, arguments: Mapping[str, Any], *, takes_cupy: bool) -> "TileFunction":
        from tilepipe.ops.scripts import read_code

        if callable(reference):
            return cls(getattr(reference, "__name__", type(reference).__name__), reference, arguments, takes_cupy)
        file, _, name = os.fspath(reference).rpartition(":") if isinstance(reference, str | os.PathLike) else ("",) * 3
        if (path := Path(file)).suffix != ".py" or not name:
            raise RequestError(f"function {reference!r} must name a file and a function in it, as in denoise.py:run")
        return cls(f"{path.name}:{name}", (path.resolve(), read_code(path), name), arguments, takes_cupy)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        code = cloudpickle.dumps(self.code) if callable(self.code) else self.code
        return TileFunction, (self.name, code, self.arguments, self.takes_cupy)

    def __call__(self, tile: Any) -> Any:
        from tilepipe.tracing.trace import explain

        try:
            result = self._loaded[0](tile, **self.arguments)
            result = result if self.takes_cupy else np.asanyarray(result)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(explain(error, self.name)) from error
        if isinstance(result, np.ma.MaskedArray):
            if result.dtype.kind != "f":
                raise RunError(f"{self.name} returns a masked array of {result.dtype}; only floats can keep its mask")
            result = result.filled(np.nan)
        if getattr(result, "shape", None) != tile.shape or result.dtype.kind not in "biuf":
            given = f"{result.dtype} of shape {result.shape}" if hasattr(result, "dtype") else type(result).__name__
            raise RunError(
                f"{self.name} returns {given}; it must return numbers in the shape that it got, {tile.shape}"
            )
        return result

    def array(self, tile: Any) -> Any:
        """A copy of the kind that it takes, from NumPy's or CuPy's. It may write to that."""
        if not self.takes_cupy:
            return tile.get() if hasattr(tile, "get") else np.array(tile, order="C")
        try:
            return import_module("cupy").array(tile, order="C")
        except (ImportError, RuntimeError) as error:
            raise RequestError(f"{self.name} takes CuPy's arrays, which need a GPU: {first_line(error)}") from error

    @cached_property
    def record(self) -> dict[str, Any]:
        """A file is known by its text and that of the modules beside it, and a function by its code and closure."""
        function, texts = self._loaded
        if not texts:
            from dask.tokenize import tokenize

            with contextlib.suppress(OSError, TypeError):
                inner = function.func if isinstance(function, partial) else function
                texts = [inspect.getsource(inner if inspect.isroutine(inner) else type(inner)).encode()]
            try:
                texts = [*texts, tokenize(function, ensure_deterministic=True).encode()]
            except RuntimeError as error:
                raise RequestError(f"{self.name} cannot be pickled ({first_line(error)}); put it in a file") from error
        source = f"sha256:{hashlib.sha256(b'|'.join(texts)).hexdigest()}"
        return {"source": source, "args": {name: described(value) for name, value in self.arguments.items()}}

    @cached_property
    def _loaded(self) -> tuple[Callable[..., Any], list[bytes]]:
        if callable(self.code):
            return self.code, []
        with _loading:
            return (_unpickled(self.code), []) if isinstance(self.code, bytes) else _from_file(*self.code)


@lru_cache(maxsize=8)
def _unpickled(code: bytes) -> Any:
    return pickle.loads(code)


def _from_file(path: Path, text: bytes, name: str) -> tuple[Callable[..., Any], list[bytes]]:
    from tilepipe.ops.scripts import Script

    script = Script(path, text)
    return script.function(name), [text, *script.neighbours()]

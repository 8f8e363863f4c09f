"""Runs a user's Python file, with the modules beside it."""

import contextlib
import gc
import hashlib
import io
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilepipe.errors import RequestError, first_line
from tilepipe.tracing.copies import is_library
from tilepipe.tracing.trace import explain


class Script:
    """Its neighbours are imported for it alone: another folder may have modules of the same names, or these change."""

    has_run = False  # any, in this process

    def __init__(self, path: Path, text: bytes) -> None:
        module = types.ModuleType(f"tilepipe_functions_{hashlib.sha256(text).hexdigest()[:16]}")
        module.__file__ = str(path)
        self._path, self._folder, self._modules = path, path.resolve().parent, {module.__name__: module}
        self.names: dict[str, Any] = vars(module)
        Script.has_run = True
        try:
            with self.running():
                exec(compile(text, str(path), "exec", dont_inherit=True), self.names)
        except SyntaxError as error:
            raise RequestError(f"{error.filename or path}, line {error.lineno}: {error.msg}") from error
        except (Exception, SystemExit) as error:
            raise RequestError(explain(error, str(path))) from error

    def __getstate__(self) -> dict[str, Any]:
        """Its functions travel by themselves, with the names that they use; but they may import its neighbours."""
        neighbours = {name: each for name, each in self._modules.items() if vars(each) is not self.names}
        return {**vars(self), "_modules": neighbours, "names": {}}

    def function(self, name: str) -> Callable[..., Any]:
        if callable(function := self.names.get(name)):
            return function  # type: ignore[no-any-return]
        defined = [key for key, value in self.names.items() if getattr(value, "__globals__", None) is self.names]
        raise RequestError(f"{self._path} has no function {name!r}" + f"; it has: {', '.join(defined)}" * bool(defined))

    def neighbours(self) -> list[bytes]:
        """The text of each module beside it that it has imported."""
        files = {getattr(module, "__file__", None) for module in self._modules.values()} - {None, str(self._path)}
        return [read_code(Path(file)) for file in sorted(map(str, files))]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For any call of its code."""
        others = set(sys.modules)
        sys.modules.update({name: module for name, module in self._modules.items() if name not in others})
        sys.path.insert(0, str(self._folder))
        # Python knows stale bytecode by a file's size and second, and so misses a quick change of one digit.
        writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = writes_none
            sys.path.remove(str(self._folder))
            for name in set(sys.modules) - others:
                if name in self._modules or self._is_neighbour(name):
                    self._modules[name] = sys.modules.pop(name)

    def _is_neighbour(self, name: str) -> bool:
        file, top = getattr(sys.modules[name], "__file__", None), self._folder / name.partition(".")[0]
        if file is None:
            return top.is_dir() and hasattr(sys.modules[name], "__path__")
        return not is_library(file) and (Path(file) == top.with_suffix(".py") or Path(file).is_relative_to(top))


def read_code(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read {path}: {first_line(error)}") from error


def flush_their_files() -> None:
    """Those that scripts have left open, for a process that ends without unloading its modules."""
    if Script.has_run:
        gc.unfreeze()
        for file in [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]:
            with contextlib.suppress(OSError, ValueError):
                file.flush()

"""A function that is not traced, and so is called for each window: compiled by Numba, or else as it stands."""

import contextlib
import io
import pickle
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from timeit import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError, RunError, first_line
from tilepipe.expressions.graph import DType
from tilepipe.geometry.silence import silenced
from tilepipe.ops.code_hash import code_hash
from tilepipe.tracing.copies import is_users
from tilepipe.tracing.trace import Spacing, WindowFunction, calling, explain

_PROBES, _PROBE_SECONDS = 24, 1.0
_UNMEASURED_SECONDS, _QUICK_SECONDS = 1e-4, 5e-4
_UNITS = ("days", 86400), ("hours", 3600), ("min", 60), ("s", 1)
# No other pixels would cure these.
_MISTAKES = NameError, AttributeError, ImportError


class Probe(NamedTuple):
    """A made-up window, with the function's result and the time that took."""

    window: NDArray[Any]
    center: Any
    result: float
    seconds: float


class Compiled(NamedTuple):
    loop: Callable[[Any, Any, Any], None]
    takes_missing: bool  # Numba's median treats NaN otherwise than NumPy's
    seconds: float


@dataclass(frozen=True, eq=False)
class WindowCalls:
    """`positions` and `center` are places in the window's box. `reason` says what kept it from being traced."""

    function: WindowFunction
    spacing: Spacing
    positions: NDArray[Any]
    center: int
    float_type: DType
    reason: str
    may_compile: bool
    probes: tuple[Probe, ...] = ()
    is_random: bool = False
    python_seconds: float = _UNMEASURED_SECONDS  # for one window

    def probed(self, true_type: DType, can_be_missing: bool, met: BaseException | None) -> "WindowCalls":
        """Refuses a function that can give no right result. An error that tracing has `met` too rests on no pixel."""
        name, probes, errors = self.function.name, list[Probe](), list[BaseException]()
        before, deadline, varies = self._state(), time.perf_counter() + _PROBE_SECONDS, False
        for box in _made_up(int(max(self.positions.max(), self.center)) + 1, true_type, can_be_missing):
            window, center = box[self.positions].astype(self.float_type), self.float_type.type(box[self.center])
            try:
                with silenced():
                    first, started = self.function(window.copy(), center, self.spacing), time.perf_counter()
                    again = self.function(window.copy(), center, self.spacing)
                    seconds = time.perf_counter() - started
            except (Exception, SystemExit) as error:
                errors.append(error)
                continue
            try:
                results = [_number(each, name) for each in (first, again)]
            except RunError as error:
                errors.append(RequestError(str(error)))
                continue
            probes.append(Probe(window, center, results[0], seconds))
            varies |= repr(results[0]) != repr(results[1])
            if len(probes) > 3 and time.perf_counter() > deadline:
                break
        for mistake in () if probes else errors:
            if isinstance(mistake, RequestError):
                raise mistake
            if isinstance(mistake, _MISTAKES) or repr(mistake) == repr(met):
                raise RequestError(explain(mistake, name)) from mistake
        if varies and self._state() != before:
            raise RequestError(
                f"{name} keeps state from one window to the next, so its results would depend on the tiles and on "
                "their order; compute each result from its window alone"
            )
        return replace(self, probes=tuple(probes), is_random=varies, python_seconds=self._timed(probes))

    def _timed(self, probes: list[Probe]) -> float:
        """Many at once, as in a tile. Making ready for a call can take ten times as long as the call."""
        seconds = float(np.median([each.seconds for each in probes])) if probes else _UNMEASURED_SECONDS
        if probes and seconds < _QUICK_SECONDS:
            windows, centers = (np.array([each[part] for each in probes] * 4) for part in (0, 1))
            with contextlib.suppress(RunError):
                return min(repeat(lambda: self._in_python(windows.copy(), centers), number=1, repeat=3)) / len(windows)
        return seconds

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_can_travel()
        return _unpickled, (self._pickled,)

    def check_can_travel(self) -> None:
        if isinstance(pickled := self._pickled, str):
            raise RequestError(f"{self.function.name} cannot be sent to workers ({pickled}); run without them")

    @property
    def can_travel(self) -> bool:
        return not isinstance(self._pickled, str)

    @property
    def is_compiled(self) -> bool:
        return isinstance(self._compiled, Compiled)

    @property
    def seconds(self) -> float:
        return self._compiled.seconds if isinstance(self._compiled, Compiled) else self.python_seconds

    @property
    def manner(self) -> str:
        return "compiled by Numba" if self.is_compiled else "called in Python for each window"

    def note(self, windows: int, cores: int) -> str:
        seconds = windows * self.seconds / cores
        unit, size = next(each for each in _UNITS if seconds >= 2 * each[1] or each[1] == 1)
        numba = "" if self.is_compiled or not self._compiled else f"\n    {self._compiled}"
        return (
            f"{self.function.name} is {self.manner}, which takes about {max(1, round(seconds / size))} {unit} on "
            f"{cores} core{'s' * (cores > 1)}. What keeps it from a kernel, and so from a GPU: {self.reason}{numba}"
        )

    def __call__(self, windows: NDArray[Any], centers: NDArray[Any]) -> NDArray[np.float64]:
        """It may change the windows."""
        results = np.empty(len(windows))
        if not isinstance(compiled := self._compiled, Compiled):
            return self._in_python(windows, centers)
        is_whole = compiled.takes_missing or ~(np.isnan(windows).reshape(len(windows), -1).any(1) | np.isnan(centers))
        try:
            if np.all(is_whole):
                compiled.loop(windows.copy(), centers, results)
                return results
            compiled.loop(windows[is_whole], centers[is_whole], some := results[is_whole])
        except Exception:
            return self._in_python(windows, centers)  # which goes on as NumPy does, or names the line
        results[is_whole], results[~is_whole] = some, self._in_python(windows[~is_whole], centers[~is_whole])
        return results

    def _in_python(self, windows: NDArray[Any], centers: NDArray[Any]) -> NDArray[np.float64]:
        function, keywords = self.function, self.function.keywords(xp=np, spacing=self.spacing)
        call = partial(function.function, **keywords) if keywords else function.function
        try:
            with calling, function.surroundings(), silenced():
                if "center" in function.wanted:
                    results = [call(window, center=center) for window, center in zip(windows, centers, strict=True)]
                else:
                    results = list(map(call, windows))
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(explain(error, function.name)) from error
        with contextlib.suppress(ValueError), silenced():
            if (found := np.array(results)).dtype.kind in "biuf" and found.size == len(windows):
                return found.astype(float).ravel()
        return np.array([_number(each, function.name) for each in results])

    def _state(self) -> str:
        with self.function.surroundings():
            return code_hash(self.function.function, self.function.arguments)

    @cached_property
    def _pickled(self) -> bytes | str:
        """Or why it cannot be. Workers need not find out again that Numba fails."""
        fields = {name: vars(self)[name] for name in self.__dataclass_fields__} | {"may_compile": self.is_compiled}
        try:
            with calling:  # while a script's code runs, its modules are loaded, and would be sent by name
                return _by_value(fields)
        except Exception as error:
            return first_line(error)

    @cached_property
    def _compiled(self) -> Compiled | str:
        """Or why it is not."""
        whole = [each for each in self.probes if not np.isnan(each.window).any()]
        if not self.may_compile or not whole or self.is_random:
            return ""
        from tilepipe.ops.compiled import window_loop

        def agrees(probes: list[Probe]) -> bool:
            windows, centers, expected, _ = map(np.array, zip(*probes, strict=True))
            loop(windows, centers, found := np.empty(len(probes)))
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            return bool(np.allclose(found, expected, 1e-4, 1e-7 * scale, equal_nan=True))

        function, takes_missing = self.function, False
        try:
            with calling, function.surroundings(), silenced():
                keywords = function.keywords(xp=np, spacing=self.spacing)
                loop, names = window_loop(function.function, keywords, "center" in function.wanted)
                if not agrees(whole):
                    return "What Numba compiles gives other results than Python"
        except Exception as error:
            lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
            cause = next((each for each in lines if each.strip() and not each.startswith("Failed in")), repr(error))
            return f"Numba cannot compile it: {cause.strip()[:160]}"
        windows, centers = (np.array([each[part] for each in whole] * 8) for part in (0, 1))
        started = time.perf_counter()
        loop(windows, centers, np.empty(len(windows)))
        seconds = (time.perf_counter() - started) / len(windows) + 3e-9 * self.positions.size  # to gather a window
        with contextlib.suppress(Exception):
            takes_missing = "median" not in names and len(whole) < len(self.probes) and agrees(list(self.probes))
        return Compiled(loop, takes_missing, seconds)


def _by_value(value: Any) -> bytes:
    """Also of functools' caches, which pickle would look for in a module that workers cannot import."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, each: Any) -> Any:
            if type(each) is type(_unpickled) and is_users(each.__wrapped__):
                return _cached, (each.__wrapped__, each.cache_parameters())
            if type(each) is cached_property:
                return cached_property, (each.func,), {"attrname": each.attrname}
            return super().reducer_override(each)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


@lru_cache(maxsize=8)
def _unpickled(pickled: bytes) -> WindowCalls:
    return WindowCalls(**pickle.loads(pickled))


def _number(result: Any, name: str) -> float:
    if result is np.ma.masked:
        return np.nan
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(result, str) and not np.iscomplexobj(result):
            return float(np.asarray(result).item())
    given = "several values" if isinstance(result, list | tuple | np.ndarray) else repr(result)
    raise RunError(f"{name} returns {given}; it must return one number, such as window.mean()")


def _made_up(size: int, dtype: DType, can_be_missing: bool) -> Iterator[NDArray[np.float64]]:
    """Boxes of classes, of bytes, and of the type's wider values; flat ones; and some with missing pixels."""
    random = np.random.default_rng(0)
    for number in range(_PROBES):
        box = random.integers(0, 2 if dtype.kind == "b" else (2, 5, 100, 5)[number % 4], size).astype(float)
        if number % 8 == 2 and dtype.itemsize > 1:
            box = random.normal(50, 40, size) if dtype.kind == "f" else random.integers(0, 4000, size).astype(float)
        if number % 12 == 11:
            box[:] = 1
        if can_be_missing and number % 3 == 1 and size > 1:
            box[random.integers(0, size, 1 + size // 8)] = np.nan
        yield box

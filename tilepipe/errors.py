"""The errors that tilepipe raises on purpose, each with its exit status."""

import difflib
import re
from collections.abc import Collection
from typing import Any, NoReturn


class TilepipeError(Exception):
    """Base of every error whose message is meant for the user as it stands."""

    exit_status = 1
    # What `process` or `run_pipeline` would have returned, where there is something to tell.
    report: dict[str, Any] | None = None


class RunError(TilepipeError, RuntimeError):
    """A valid job started and could not finish."""


class ClusterLostError(RunError):
    """No job can go on."""

    def __init__(self, message: str = "the scheduler went away, or dropped the work; run again to resume") -> None:
        super().__init__(message)


class StalledError(ClusterLostError):
    """A task never ended, and may still hold its thread."""


class RequestError(TilepipeError, ValueError):
    """An argument is wrong, or asks for something that cannot be done."""

    exit_status = 2


class ArgumentError(RequestError, RuntimeError, TypeError):
    """Of an array function. SciPy raises any of the three, so whichever a caller's code expects of it is caught."""


class InputError(TilepipeError):
    """The input is missing, damaged or no image."""

    exit_status = 2


class InputChangedError(InputError):
    """The input is still being written, or changed while a job read it."""


class OutputBusyError(TilepipeError):
    """Another run holds the output."""

    exit_status = 75


class StoreError(TilepipeError):
    """A bucket or a server has failed. That says nothing of an image, so it must never pass for damage or absence."""


class AccessError(StoreError):
    """The credentials, the bucket or the region are wrong."""

    exit_status = 2


def busy(output: object) -> OutputBusyError:
    return OutputBusyError(f"another run is writing {output}; wait for it, or use another output")


def raise_as_scipy(error: RequestError) -> NoReturn:
    if type(error) is not RequestError:
        raise error
    raise ArgumentError(*error.args).with_traceback(error.__traceback__) from error.__cause__


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise RequestError(f"{name} {value!r} is unknown; {suggestion(value, choices)}use one of: {', '.join(choices)}")
    return value


def suggestion(word: object, choices: Collection[str]) -> str:
    """Names the nearest of `choices`, ahead of the rest of a message; or is empty."""
    typed, lowered = str(word).lower(), {choice.lower(): choice for choice in choices}
    swapped = [choice for choice in lowered if sorted(choice) == sorted(typed)]
    nearest = swapped or difflib.get_close_matches(typed, list(lowered), n=1)
    return f"did you mean {lowered[nearest[0]]!r}? Otherwise " if nearest else ""


def message_of(error: BaseException) -> str:
    """For the user, of any error."""
    if isinstance(error, TilepipeError) or not isinstance(error, Exception):
        return redacted(error) or type(error).__name__
    return f"unexpected {type(error).__name__}: {redacted(first_line(error))}; --debug shows where"


def redacted(text: object) -> str:
    """With no password and no query in any URL."""
    without_user = re.sub(r"(?<=://)[^/\s]*@|(?<=://)[^/\s:@]+:(?!\d+(?:/|$))\S*@", "", str(text))
    # A path may hold spaces, and a query quotes and spaces.
    end = r"""\S*[^\s'",.;:)]"""
    shown, count = re.subn(rf"(?i)(https?://[^\s?]*)\?{end}|(://[^\n?]*)\?[\w.%-]+=(?:{end})?", r"\1\2", without_user)
    return re.sub(rf"&[\w.%-]+={end}", "", shown) if count else shown


def first_line(error: BaseException) -> str:
    """A library's error cut down to fit inside one of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    # TensorStore appends its whole specification and C++ source locations in square brackets.
    text = str(error).strip().split("\n")[0].split(" [source locations")[0].split(" [tensorstore_spec")[0]
    return text[:300].removesuffix(".") or type(error).__name__

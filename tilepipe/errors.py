"""The errors that tilepipe raises on purpose, each with its exit status."""

from collections.abc import Collection


class TilepipeError(Exception):
    """Base of every error whose message is meant for the user as it stands."""

    exit_status = 1


class RunError(TilepipeError, RuntimeError):
    """A valid job started and could not finish."""


class RequestError(TilepipeError, ValueError):
    """An argument is wrong, or asks for something that cannot be done."""

    exit_status = 2


class InputError(TilepipeError):
    """The input is missing, damaged or no image."""

    exit_status = 2


class OutputBusyError(TilepipeError):
    """Another run holds the output."""

    exit_status = 75


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise RequestError(f"{name} {value!r} is unknown; use one of: {', '.join(choices)}")
    return value


def first_line(error: BaseException) -> str:
    """A library's error cut down to fit inside one of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    # TensorStore appends its whole specification and C++ source locations in square brackets.
    text = str(error).strip().split("\n")[0].split(" [source locations")[0].split(" [tensorstore_spec")[0]
    return text[:300] or type(error).__name__

"""The values that users pass to a filter: read from text or files, and described in the output's record."""

import ast
import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError, first_line
from tilepipe.geometry.pixels import json_number


def parse_arguments(texts: Iterable[str]) -> dict[str, Any]:
    """From NAME=VALUE. A value is a Python literal, the array in a .npy file, or else plain text."""
    arguments: dict[str, Any] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or not name.isidentifier():
            raise RequestError(f"--arg {text!r} must be NAME=VALUE, as in --arg threshold=10")
        if name in arguments:
            raise RequestError(f"--arg {name} is given twice")
        arguments[name] = read_npy(name, value) if value.endswith(".npy") else _literal(value)
    return arguments


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    with contextlib.suppress(ValueError):
        return float(text)  # nan and inf
    return text


def read_npy(name: str, path: str | os.PathLike[str], others: str = "") -> NDArray[Any]:
    """`others` names what else the argument could have been."""
    try:
        with Path(path).open("rb") as file:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise RequestError(
            f"{name} {os.fspath(path)!r} is not {others}a readable .npy file: {first_line(error)}"
        ) from error


def described(value: Any) -> Any:
    """As JSON: plain values as they are, arrays by their hash, and anything else by its type."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return json_number(value) if isinstance(value, float) else value
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        stored = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        return {
            "shape": list(value.shape),
            "dtype": value.dtype.name,
            "sha256": hashlib.sha256(stored.data).hexdigest(),
        }
    return {"type": type(value).__name__}

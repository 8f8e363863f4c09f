"""What a disk, a bucket and a web server have in common. One suite of tests runs on each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Status:
    """Of an object. The first two are named as a file's are."""

    st_size: int
    st_mtime: float
    tag: str  # changes whenever the content does: the ETag, without its quotes
    version: str | None = None


Condition = Status | Literal["absent"] | None


class ConflictError(Exception):
    """A write's condition did not hold. If its first reply was lost, what is in the way may be that very write."""


class Store(ABC):
    """Objects by key. Several threads may use it at once."""

    @abstractmethod
    def get(self, key: str, start: int = 0, stop: int | None = None) -> tuple[memoryview, Status]:
        """Those of these bytes that the object has, all of one version. A negative `start` counts from its end.

        Raises FileNotFoundError.
        """

    @abstractmethod
    def put(self, key: str, content: bytes, condition: Condition = None) -> Status:
        """Raises ConflictError unless the object is as `condition` says. Of several that create it, one succeeds."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Those that exist."""

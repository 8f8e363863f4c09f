"""Hears what tifffile logs in this thread, however the program has set up or silenced logging."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator

from tifffile import tifffile

_threads = threading.local()
_usual_logger = tifffile.logger


class _Listener(logging.Logger):
    def __init__(self, wanted: re.Pattern[str]) -> None:
        super().__init__("tifffile")
        self._wanted, self.heard = wanted, list[str]()

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.WARNING

    def handle(self, record: logging.LogRecord) -> None:
        message = re.sub(r"<tifffile\.[^>]*> ?", "", record.getMessage())  # without the file's name
        if self._wanted.search(message):
            self.heard.append(message)


@contextlib.contextmanager
def complaints_about(wanted: re.Pattern[str]) -> Iterator[list[str]]:
    """Other messages are dropped."""
    listeners = vars(_threads).setdefault("listeners", [])
    listeners.append(listener := _Listener(wanted))
    try:
        yield listener.heard
    finally:
        listeners.remove(listener)


def _logger() -> logging.Logger:
    listeners: list[_Listener] = vars(_threads).get("listeners", [])
    return listeners[-1] if listeners else _usual_logger()


tifffile.logger = _logger

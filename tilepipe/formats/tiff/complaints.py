"""Hears what tifffile logs in this thread. A handler or filter would hear nothing where logging is silenced."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator

from tifffile import tifffile

_usual_logger, _lock = tifffile.logger, threading.Lock()
_listeners: list["_Listener"] = []


class _Listener(logging.Logger):
    def __init__(self, wanted: re.Pattern[str]) -> None:
        super().__init__("tifffile")
        self._wanted, self.heard, self.thread = wanted, list[str](), threading.get_ident()

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.WARNING

    def handle(self, record: logging.LogRecord) -> None:
        message = re.sub(r"<tifffile\.[^>]*> ?", "", record.getMessage())  # without the file's name
        if self._wanted.search(message):
            self.heard.append(message)


@contextlib.contextmanager
def complaints_about(wanted: re.Pattern[str]) -> Iterator[list[str]]:
    """Other messages of this thread are dropped. tifffile has its logger back when the last listener leaves."""
    with _lock:
        _listeners.append(listener := _Listener(wanted))
        tifffile.logger = _logger
    try:
        yield listener.heard
    finally:
        with _lock:
            _listeners.remove(listener)
            tifffile.logger = _logger if _listeners else _usual_logger


def _logger() -> logging.Logger:
    return next((each for each in _listeners[::-1] if each.thread == threading.get_ident()), _usual_logger())

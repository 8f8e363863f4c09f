"""Tries again after the errors that a network file system gives and then gets over."""

import errno
import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

from tilepipe.errors import first_line

T = TypeVar("T")

PAUSE_SECONDS = (0.1, 0.5, 2.0, 5.0)
_PASSING = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EINTR,
    errno.EIO,
    errno.EMFILE,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENFILE,
    errno.ENOTCONN,
    errno.ESHUTDOWN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}


def retried(action: Callable[[], T]) -> T:
    """`action` must be safe to repeat."""
    for pause in PAUSE_SECONDS:
        try:
            return action()
        except Exception as error:
            if error_number(error) not in _PASSING:
                raise
            logging.getLogger("tilepipe").warning("trying again in %g s after: %s", pause, first_line(error))
        time.sleep(pause)
    return action()


def error_number(error: BaseException | None) -> int | None:
    """The operating system's, from behind our own errors and TensorStore's."""
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if found := re.search(r"\[os_error_code='(\d+)'\]", str(error)):
            return int(found[1])
        error = error.__cause__
    return None

"""Turns SIGINT, SIGTERM and SIGHUP into an exception, and sees to it that the process ends within seconds."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
# `timeout`, and scripts that pass signals on, deliver one signal twice.
_ECHO_SECONDS = 1
_RESEND_SECONDS = 0.1
# For the tiles under way and an orderly end. All that is finished has been recorded before.
_GRACE_SECONDS = 4

# Called, from another thread, before the process is cut short.
abort_hooks: list[Callable[["Stopped"], None]] = []


class Stopped(BaseException):
    """Not a KeyboardInterrupt, which click would turn into exit status 1."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.number, self.exit_status = number, 128 + number


def stop_on_signals() -> None:
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    sys.unraisablehook = _stop_again


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    stopped, first = Stopped(number), time.monotonic()

    def on_repeat(*_: object) -> None:
        if time.monotonic() - first > _ECHO_SECONDS:
            _cut_short(stopped)

    for each in _SIGNALS:
        signal.signal(each, on_repeat)
    _later(_GRACE_SECONDS, _cut_short, stopped)
    raise stopped


def _stop_again(unraisable: Any) -> None:
    """Python drops an exception that a signal raises in a finaliser or a callback of the garbage collector."""
    if not isinstance(stopped := unraisable.exc_value, Stopped):
        sys.__unraisablehook__(unraisable)
        return
    signal.signal(stopped.number, _stop)
    _later(_RESEND_SECONDS, signal.pthread_kill, threading.get_ident(), stopped.number)


def _cut_short(stopped: Stopped) -> NoReturn:
    """A kernel or a compiler cannot be interrupted, and a tile of a large window may take minutes."""
    try:
        import multiprocessing

        for child in multiprocessing.active_children():
            child.kill()
        for action in reversed(abort_hooks):
            action(stopped)
    finally:
        os._exit(stopped.exit_status)


def _later(seconds: float, action: Callable[..., object], *arguments: object) -> None:
    timer = threading.Timer(seconds, action, arguments)
    timer.daemon = True
    timer.start()

"""Runs kernels in another process, so that one that hangs or crashes fails only its own test."""

import contextlib
import gc
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import cloudpickle
import pytest

from tests.collector import OBJECTS


class KernelFailure(BaseException):
    """No Exception, which Hypothesis would try to shrink, waiting out the time limit for each try."""


class Watchdog:
    def __init__(self, seconds=90):
        self._seconds, self._pool, self._child = seconds, None, None

    def __call__(self, function, *arguments, **options):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), gc.set_threshold, (OBJECTS,))
            self._child = self._pool.submit(os.getpid).result()
        future = self._pool.submit(_run, cloudpickle.dumps((function, arguments, options)))
        try:
            return future.result(self._seconds)
        except (TimeoutError, BrokenProcessPool) as error:
            if not future.done():
                os.kill(self._child, signal.SIGKILL)
            self.close()
            raise KernelFailure(f"{type(error).__name__} with {arguments} and {options}") from error

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


@pytest.fixture(scope="module")
def watched():
    with contextlib.closing(Watchdog()) as watchdog:
        yield watchdog


def _run(packed):
    function, arguments, options = cloudpickle.loads(packed)
    return function(*arguments, **options)

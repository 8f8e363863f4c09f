"""Shares out a batch's small files among forks of the command, each of which runs whole jobs on its own threads.

Opening, planning and finishing a small file takes one interpreter longer than all the cores take for its pixels. Dask's
local scheduler hands out groups of files. What the forks do not finish, for whatever reason, is left for the command.
"""

import concurrent.futures
import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

from dask.local import get_async
from dask.task_spec import Task

from tilepipe.errors import StalledError
from tilepipe.graph.recipes import Recipe
from tilepipe.options import JobOptions
from tilepipe.pipeline.file_attempts import FileAttempt
from tilepipe.pipeline.forked_jobs import ForkedJobs
from tilepipe.pipeline.quiescence import Settling
from tilepipe.pipeline.running_jobs import WAKE_SECONDS
from tilepipe.planner.small_files import groups_of
from tilepipe.runtime import head_start

# On the first, a fork finishes the files that it holds; a pool that has lost one sends that to the others.
_FINISH, _CANCEL = signal.SIGTERM, signal.SIGUSR1
_SIGNALS = signal.SIGINT, signal.SIGHUP, _FINISH, _CANCEL
_PR_SET_PDEATHSIG = 1
_log = logging.getLogger("tilepipe")
_jobs: ForkedJobs  # of this process, if it is a fork


def may_fork() -> bool:
    """Another thread may hold a lock. CUDA, like most runtimes that would not survive a fork, has one once started."""
    return head_start.is_command and sys.platform == "linux" and len(list(Path("/proc/self/task").iterdir())) == 1


def run_in_forks(
    attempts: Sequence[FileAttempt],
    recipe: Recipe,
    options: JobOptions,
    settling: Settling,
    count: int,
    reported: Callable[[], contextlib.AbstractContextManager[None]],
) -> None:
    """`reported` puts the report onto an error at once, since the command may be cut short while its forks end."""
    # Of independent tasks, Dask starts with the last key.
    groups = {f"files-{len(attempts) - group.start:012}": group for group in groups_of(len(attempts), count)}
    graph = {key: Task(key, _run_group, group) for key, group in groups.items()}
    with ThreadPoolExecutor(2, "tilepipe-forks") as threads, contextlib.ExitStack() as stack:
        try:
            pool, pipes = stack.enter_context(_forked(partial(ForkedJobs, attempts, recipe, options, settling), count))
        except (OSError, NotImplementedError):  # the system allows no more processes, or has no semaphores
            return
        work = threads.submit(get_async, pool.submit, count, graph, list(graph), callbacks=[], chunksize=1)
        listen = partial(threads.submit, _listen, pipes, attempts)
        first = listening = listen()
        try:
            with reported():
                while not concurrent.futures.wait([work, first], WAKE_SECONDS, concurrent.futures.FIRST_COMPLETED).done:
                    pass
                if not first.done() and isinstance(stall := work.exception(), StalledError):
                    raise stall
                _signal_until(first, _FINISH)
                first.result()
        finally:
            # Each lets go of its outputs before it leaves, so that another machine need not wait for their leases.
            while pipes:
                _signal_until(listening, _CANCEL)
                listening = listen()  # after an error, or a fork would block on its pipe
    if error := work.exception():
        _log.debug("a process failed", exc_info=error)
        _log.warning("note: one of %d processes has failed, so the command goes on alone", count)


def _signal_until(ended: Future[None], number: int) -> None:
    """Again and again, since Python misses a signal that comes just before a wait."""
    while not ended.done():
        for process in multiprocessing.active_children():
            with contextlib.suppress(ProcessLookupError):
                os.kill(cast(int, process.pid), number)
        concurrent.futures.wait([ended], WAKE_SECONDS)


@contextlib.contextmanager
def _forked(make: Callable[..., ForkedJobs], count: int) -> Iterator[tuple[ProcessPoolExecutor, list[Connection]]]:
    context = multiprocessing.get_context("fork")
    receivers, senders = zip(*(context.Pipe(duplex=False) for _ in range(count)), strict=True)
    pool = ProcessPoolExecutor(count, context, _begin, (make, senders, context.Value("i"), os.getpid()))
    # The command's own handlers must not run in them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        try:
            pool.submit(int)  # forks them all, before the pool has a thread
        finally:
            for sender in senders:
                sender.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield pool, list(receivers)
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        pool.shutdown()


def _listen(pipes: list[Any], attempts: Sequence[FileAttempt]) -> None:
    """Until all the forks have ended."""
    while pipes:
        for pipe in wait(pipes):
            assert isinstance(pipe, Connection)
            try:
                number, action, *arguments = pipe.recv()
            except (EOFError, OSError):
                pipes.remove(pipe)
            else:
                action(attempts[number], *arguments)


def _begin(make: Callable[..., ForkedJobs], senders: Sequence[Connection], begun: Any, parent: int) -> None:
    global _jobs
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    with begun.get_lock():
        rank, begun.value = begun.value, begun.value + 1
    for other in (*senders[:rank], *senders[rank + 1 :]):
        other.close()
    _jobs = make(rank, len(senders), senders[rank])
    for number in _SIGNALS:
        signal.signal(number, {_FINISH: _jobs.finish, _CANCEL: _jobs.cancel}.get(number, signal.SIG_IGN))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    # One for which the GPUs have no room must take no files. The first always answers, so that Dask's graph ends.
    while rank and not _jobs.has_resources:
        signal.pause()


def _run_group(numbers: range) -> None:
    _jobs.run(numbers)

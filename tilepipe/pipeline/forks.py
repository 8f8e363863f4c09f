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
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from dask.local import get_async
from dask.task_spec import Task

from tilepipe.graph.recipes import Recipe
from tilepipe.options import JobOptions
from tilepipe.pipeline.file_attempts import FileAttempt
from tilepipe.pipeline.forked_jobs import ForkedJobs
from tilepipe.pipeline.quiescence import Settling
from tilepipe.pipeline.running_jobs import WAKE_SECONDS
from tilepipe.planner.small_files import groups_of
from tilepipe.runtime import head_start

_SIGNALS = signal.SIGINT, signal.SIGHUP, signal.SIGTERM
_PR_SET_PDEATHSIG = 1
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
    """`reported` puts the report onto an error. That precedes the wait for the forks, which a slow tile may outlast."""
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
        finally:
            # Each lets go of its outputs before it leaves, so that another machine need not wait for their leases.
            while pipes:
                for process in multiprocessing.active_children():
                    process.terminate()  # again and again: Python misses a signal that comes just before a wait
                if concurrent.futures.wait([listening], WAKE_SECONDS).done:
                    listening = listen()  # also after an error, or a fork would block on its pipe
        first.result()
    if work.exception():
        logging.getLogger("tilepipe").warning("note: one of %d processes was lost, so the command goes on alone", count)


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
    _jobs = make(rank, len(senders), senders[rank])
    for number in _SIGNALS:
        signal.signal(number, _jobs.stop if number == signal.SIGTERM else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    # One for which the GPUs have no room must take no files. If that holds for all, the first passes them by.
    while rank and not _jobs.has_resources:
        signal.pause()


def _run_group(numbers: range) -> None:
    _jobs.run(numbers)

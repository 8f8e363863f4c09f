"""Runs the jobs of small files side by side.

One thread opens and plans each file in turn, since tracing a user's function is not safe in two threads. Each job then
runs in a thread of its own, which only waits: for its tiles, and for the disk.
"""

import concurrent.futures
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from tilepipe.pipeline.file_attempts import FileAttempt
from tilepipe.planner.memory import idle_bytes
from tilepipe.planner.plan import Plan
from tilepipe.runtime.attempt import Run
from tilepipe.runtime.workers import Workers

# A small job spends much of its time on its metadata, so the threads need more of them than they can run at once.
_TILES_A_THREAD = 3
_MOST_JOBS = 128
# The system may hand a signal to another thread, and then Python notices it only when this one wakes.
WAKE_SECONDS = 0.25


class RunningJobs:
    def __init__(self, workers: Workers) -> None:
        self.workers, self._threads = workers, ThreadPoolExecutor(_MOST_JOBS, "tilepipe-job")
        self._running: dict[Future[None], Plan] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            self.workers.stop_jobs()
        self._threads.shutdown()

    def add(self, attempt: FileAttempt, runs: Sequence[Run]) -> None:
        """Waits until there is room for it."""
        if not runs:
            attempt.opened(0)
            attempt.end()
            return
        self._make_room(largest := max((run.plan for run in runs), key=lambda plan: plan.memory.host))
        self.workers.start(largest.resources)
        attempt.opened(sum(run.plan.pixels for run in runs))
        self._running[self._threads.submit(attempt.carry_out, runs, self.workers)] = largest

    def wait_for_all(self) -> None:
        while self._running:
            self._wait()

    def _make_room(self, plan: Plan) -> None:
        resources, idle = plan.resources, idle_bytes(plan.resources)
        while self._running:
            others = self._running.values()
            memory = idle + sum(each.memory.host - idle for each in (plan, *others))
            # One large job alone never keeps the next from being made ready.
            tiles = sum(min(each.schedule.tiles_in_flight, 2 * resources.threads) for each in others)
            if memory <= resources.memory_limit and tiles < min(_MOST_JOBS, _TILES_A_THREAD * resources.threads):
                return
            self._wait()

    def _wait(self) -> None:
        for future in concurrent.futures.wait(self._running, WAKE_SECONDS, concurrent.futures.FIRST_COMPLETED).done:
            del self._running[future]
            future.result()

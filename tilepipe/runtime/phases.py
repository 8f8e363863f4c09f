"""The work before and after the tiles: plain tasks, which the timeline and the progress tell of too."""

import os
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tilepipe.backends.timeline import Span, recording, timed
from tilepipe.planner.plan import Plan
from tilepipe.runtime.attempt import Attempt
from tilepipe.runtime.dispatch import as_graphs, dispatch
from tilepipe.runtime.executors import Executor


class _Outcome(NamedTuple):
    value: Any
    worker: str
    spans: list[Span]


@dataclass(frozen=True)
class Phases:
    plan: Plan
    executor: Executor
    attempt: Attempt

    def run(self, name: str, tasks: Iterable[Callable[[], Any]], keep: Callable[[Any], None], at_once: int = 0) -> None:
        """Each task's result goes to `keep`. By default, as many are under way as there are threads."""
        dispatch(
            self.executor,
            as_graphs(name, (partial(_timed, name, task) for task in tasks)),
            at_once or self.plan.schedule.threads,
            self.plan.source.path,
            lambda outcome: keep(outcome.value),
            lambda outcome: self.attempt.worked(outcome.worker, outcome.spans),
        )

    def run_here(self, name: str, task: Callable[[], None]) -> None:
        outcome = _timed(name, task)
        self.attempt.traced(outcome.worker, outcome.spans)


def _timed(name: str, task: Callable[[], Any]) -> _Outcome:
    with recording() as spans, timed(name):
        value = task()
    return _Outcome(value, f"{socket.gethostname()}, process {os.getpid()}", spans)

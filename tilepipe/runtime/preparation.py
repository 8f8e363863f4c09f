"""Plans an input's jobs, and again with a later tier for as long as a function's kernel proves unfit."""

from collections.abc import Callable, Sequence
from functools import partial

from tilepipe.backends.choice import needs_a_gpu
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Filter
from tilepipe.graph.recipes import Recipe
from tilepipe.ops.passes import Step
from tilepipe.ops.program import UnfitKernelError
from tilepipe.planner.job import Job
from tilepipe.runtime.attempt import Attempt, Run
from tilepipe.runtime.dispatch import as_graphs, dispatch
from tilepipe.runtime.run import readers_of
from tilepipe.runtime.spot_check import (
    Sample,
    check_length,
    compare,
    take_samples,
    with_kernels_to_check,
)
from tilepipe.runtime.workers import Workers


class Preparation:
    """For the inputs of one recipe; a kernel is checked on the first that uses it. `rest` waits for running jobs."""

    def __init__(
        self, recipe: Recipe, workers: Workers, images: int = 1, rest: Callable[[], None] = lambda: None
    ) -> None:
        self._recipe, self._workers, self._images, self._rest = recipe, workers, images, rest
        self._checked: dict[int, Step] = {}

    def runs(self, jobs: Sequence[Job], attempt: Attempt, remake: Callable[[], Sequence[Job]] | None) -> list[Run]:
        """Without `remake`, the jobs are fixed."""
        while True:
            try:
                for op in Graph.joined(job.graph for job in jobs).of_kind(Filter).values():
                    check_length(op.step, "cpu")
                runs = attempt.prepare(jobs, self._workers, self._images)
                for run in runs:
                    self._check(run)
                return runs
            except UnfitKernelError as error:
                if remake is None:
                    raise
                error.pin_in(self._recipe.pinned)
            self._rest()
            self._workers.start_over()
            jobs = remake()

    def _check(self, run: Run) -> None:
        """The kernels run on a worker, and the functions here."""
        graph, plan, samples = Graph.joined(job.graph for job in run.jobs), run.plan, list[Sample]()
        steps = {id(op.step): op.step for op in with_kernels_to_check(graph).values()}
        if steps.keys() - self._checked.keys():
            task = partial(take_samples, graph, readers_of(run.jobs), plan.region, plan.resources.backend)
            with self._workers.executor(plan.resources) as executor:
                dispatch(executor, as_graphs("take-samples", [task]), 1, plan.source.path, samples.extend)
            compare(samples, graph)
            self._checked |= steps


def with_fit_kernels(recipe: Recipe, make: Callable[[], list[Job]]) -> list[Job]:
    """For jobs that will be fixed before any worker starts. The CPU's kernels stand in for the workers'."""
    while True:
        jobs, checked = make(), set[int]()
        try:
            for job in jobs:
                steps = {id(op.step): op.step for op in with_kernels_to_check(job.graph).values()}
                if steps.keys() - checked and not any(map(needs_a_gpu, job.graph.ops.values())):
                    for step in steps.values():
                        check_length(step, "cpu")
                    compare(take_samples(job.graph, readers_of([job]), job.region, "cpu"), job.graph)
                checked |= steps.keys()
            return jobs
        except UnfitKernelError as error:
            error.pin_in(recipe.pinned)

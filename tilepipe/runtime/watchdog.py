"""Tells a task that will never end, as on a stalled device or mount, from one that is slow."""

LEAST_SECONDS = 300.0
_TIMES_THE_SLOWEST = 50


class Watchdog:
    """For all the jobs on one set of workers, since one job's tasks may wait behind another's."""

    def __init__(self) -> None:
        self.results, self.has_stalled = 0, False
        self._expected = self._slowest = 0.0

    def expect(self, seconds: float) -> None:
        """A sound task may take so long, however quick its peers."""
        self._expected = max(self._expected, seconds)

    def count(self, waited: float) -> None:
        """A result that came after this wait."""
        self.results += 1
        self._slowest = max(self._slowest, waited)

    def is_overdue(self, waited: float) -> bool:
        # The first task has no peers, and may have kernels to compile.
        least = (LEAST_SECONDS + self._expected) * (1 if self.results else 6)
        return waited > max(least, _TIMES_THE_SLOWEST * self._slowest)

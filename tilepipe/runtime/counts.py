"""The pixels that a run has saturated or left missing."""

from tilepipe.backends.evaluation import Casts
from tilepipe.expressions.conversions import FRACTION_LOST
from tilepipe.planner.plan import Plan
from tilepipe.runtime.attempt import Attempt
from tilepipe.runtime.tile_work import Written

# Below this share of the pixels, the report alone tells of them.
_NOTED_SHARE = 0.01


class Counts:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._casts, self._missing = plan, Casts(), 0

    def add(self, written: Written) -> None:
        self._casts.add(written.casts)
        self._missing += sum(written.missing.values())

    def tell(self, attempt: Attempt, *, is_whole: bool) -> None:
        """Unless the run `is_whole`, the counts are of just its own tiles, so that of the missing would mislead."""
        report, plan, saturated = attempt.report, self._plan, self._casts.saturated
        report["saturated"] = (report["saturated"] or 0) + saturated
        if is_whole and any(each.counts_missing for each in plan.targets):
            report["missing"] = (report["missing"] or 0) + self._missing
        if saturated > _NOTED_SHARE * sum(each.region.size for each in plan.targets):
            attempt.warn(f"{saturated:,} pixels did not fit their type, and were saturated; rescale them, or widen it")
        for key in (key for key, verdict in self._casts.verdicts.items() if verdict == FRACTION_LOST):
            dtype = plan.graph.ops[key].pixels.true_type
            attempt.warn(f"all values lay between -1 and 1, so {dtype} has kept almost nothing; multiply them first")

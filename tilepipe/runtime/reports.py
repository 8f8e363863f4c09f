"""The keys of reports, and which run a report's or a trace's file belongs to. Nothing slow may be imported here."""

import contextlib
from pathlib import Path
from typing import Any

from tilepipe.errors import OutputBusyError, redacted
from tilepipe.storage.locks import hold_lock

REPORT_VERSION = 2

Report = dict[str, Any]


def job_report(input: object, output: object) -> Report:
    """docs/pipelines.md lists the keys. What is not known stays None."""
    return {
        "format": REPORT_VERSION,
        "status": "not started",
        "input": redacted(input),
        "output": redacted(output),
        "outputs": None,
        "backend": None,
        "decode": None,
        "encode": None,
        "pixels": None,
        "tiles": None,
        "tiles_kept": 0,
        "tiles_computed": 0,
        "saturated": None,
        "missing": None,
        "seconds": 0.0,
        "startup_seconds": None,
        "steady_seconds": None,
        "stages": None,
        "bottleneck": None,
        "plan": None,
        "notes": [],
        "images": None,
        "error": None,
    }


def outputs_in(report: Report) -> str:
    return ", ".join((report["outputs"] or {"": report["output"]}).values())


def batch_report(pipeline: object) -> Report:
    told: Report = {"files": [], "counts": {}, "seconds": 0.0, "error": None}
    return {"format": REPORT_VERSION, "status": None, "pipeline": str(pipeline), **told}


def verification_report(output: object) -> Report:
    """docs/resuming.md lists the keys."""
    counts = {"tiles": 0, "windows": 0, "windows_undecided": 0, "unchecked": None}
    told: Report = {"problems": [], "repaired": [], "summary": None, "seconds": 0.0, "error": None}
    return {"format": REPORT_VERSION, "status": None, "output": redacted(output), **counts, **told}


class Claim(contextlib.ExitStack):
    """Overlapping runs of one command name the same file. It is the first one's, until that ends or is killed."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.is_held = path, False

    def take(self) -> bool:
        if not self.is_held:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OutputBusyError):
                self.enter_context(hold_lock(self.path.with_name(f".{self.path.name}.lock"), self.path))
                self.is_held = True
        return self.is_held

    def drop_earlier(self) -> None:
        """Removes the file, if the run that wrote it has ended."""
        if self.path.exists() and self.take():
            self.path.unlink(missing_ok=True)

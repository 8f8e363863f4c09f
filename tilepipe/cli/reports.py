"""`--report FILE.json`, which says `running` from the command's first moment, and then how it ended."""

import contextlib
import datetime
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from tilepipe.cli.signals import Stopped, abort_hooks
from tilepipe.errors import OutputBusyError, RequestError, RunError, TilepipeError, first_line, message_of
from tilepipe.options import Progress
from tilepipe.runtime.reports import Claim, Report, batch_report, job_report, verification_report
from tilepipe.storage.paths import json_path

_RENEW_SECONDS = 10


class ReportFile:
    """A run that finds the file claimed leaves it alone, until the claim is free or it has a result of its own work."""

    def __init__(self, claim: Claim | None, blank: Report) -> None:
        self._claim, self.report = claim, blank
        self._run = {"host": os.uname().nodename, "pid": os.getpid(), "started": _now()}
        self._lock, self._renewed = threading.RLock(), time.monotonic()
        self._has_worked = self._has_ended = False
        self._progress: dict[str, int] | None = None
        self._written: bytes | None = None
        self._displaced: bytes | None = None  # the result of a run that ended beside this one

    def begin(self) -> None:
        with self._writing() as claim:
            if claim and claim.take():
                self._write(claim.path, {"status": "running"})

    def watching(self, progress: Progress | None) -> Progress | None:
        def advance(done: int, total: int) -> None:
            self._has_worked, self._progress = True, {"done": done, "total": total}
            with contextlib.suppress(RunError):  # the job matters more, and the end will tell
                self._renew()
            if progress is not None:
                progress(done, total)

        return progress if self._claim is None else advance

    def _renew(self) -> None:
        with self._writing() as claim:
            if not claim or self._has_ended or (claim.is_held and time.monotonic() - self._renewed < _RENEW_SECONDS):
                return
            if claim.take():
                self._renewed = time.monotonic()
                if (found := _content(claim.path)) != self._written:
                    self._displaced = found
                self._write(claim.path, {"status": "running"})

    def end(self, error: BaseException | None = None) -> None:
        if error is not None:
            self.report.update(getattr(error, "report", None) or {})
            status = (
                "stopped" if isinstance(error, Stopped) else "busy" if isinstance(error, OutputBusyError) else "failed"
            )
            self.report.update(status=status, error=message_of(error))
        with self._writing() as claim:
            self._has_ended = True
            if claim is None:
                return
            if self.report["status"] != "busy" and not self.report.get("counts", {}).get("busy"):
                if claim.take() or self._has_worked:
                    self._write(claim.path, {})
            elif claim.is_held and _content(claim.path) in (self._written, None):
                if self._displaced is None:
                    self._write(claim.path, {})
                else:
                    _replace(claim.path, self._displaced)

    def _write(self, path: Path, changes: Report) -> None:
        told = {"updated": _now(), "progress": self._progress}
        self._written = json.dumps(self.report | changes | self._run | told, indent=2).encode()
        _replace(path, self._written)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Claim | None]:
        with self._lock:
            try:
                yield self._claim
            except OSError as error:
                assert self._claim is not None
                with contextlib.suppress(OSError):
                    self._claim.path.unlink()  # an earlier run's must not pass for this one's
                raise RunError(f"cannot write the report {self._claim.path}: {first_line(error)}") from error


@contextlib.contextmanager
def report_kept(
    name: str | None, blank: Report, trace: str | None = None, dry_run: bool = False
) -> Iterator[ReportFile]:
    """Also removes an earlier run's trace."""
    with contextlib.nullcontext() if name is None else Claim(json_path("report", name)) as claim:
        file = ReportFile(claim, blank)
        abort_hooks.append(file.end)
        try:
            file.begin()
            if trace is not None:
                path = json_path("trace", trace)
                if claim is not None and path == claim.path:
                    raise RequestError(f"--report and --trace both name {name}; give each its own file")
                if not dry_run:
                    with Claim(path) as earlier, contextlib.suppress(OSError):  # which opening the trace will report
                        earlier.drop_earlier()
            yield file
        except (Exception, Stopped) as error:
            with contextlib.suppress(RunError):  # the first error matters more
                file.end(error)
            raise
        else:
            file.end()
        finally:
            abort_hooks.remove(file.end)


def report_misuse(words: Sequence[str], message: str) -> None:
    """For a command line that does not parse, as far as its `--report` and `--trace` can be made out."""
    options = [click.Option(["--report"]), click.Option(["--trace"]), click.Option(["--dry-run"], is_flag=True)]
    lenient = click.Command(None, params=[*options], add_help_option=False)
    context = lenient.make_context(None, list(words), resilient_parsing=True, ignore_unknown_options=True)
    blanks = {"run": batch_report(""), "verify": verification_report("")}
    blank = next((blanks[word] for word in words[:2] if word in blanks), job_report("", ""))
    given = context.params
    with contextlib.suppress(TilepipeError), report_kept(given["report"], blank, given["trace"], given["dry_run"]):
        raise RequestError(message)


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _replace(path: Path, content: bytes) -> None:
    """Two runs may end at once, so each has a part of its own."""
    part = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with part.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)

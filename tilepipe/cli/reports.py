"""`--report FILE.json`, which is written however the command ends."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilepipe.cli.stopping import Stopped, last_words
from tilepipe.errors import OutputBusyError, RequestError, RunError, first_line, message_of

Report = dict[str, Any]


@contextlib.contextmanager
def report_kept(name: str | None, report: Report, trace: str | None = None) -> Iterator[Callable[[Report], None]]:
    """`report` is what stands until the function that this gives is called with a fuller one."""
    from tilepipe.io.opening import json_path

    path = None if name is None else json_path("report", name)
    if path is not None and trace is not None and path.resolve() == json_path("trace", trace).resolve():
        raise RequestError(f"--report and --trace both name {name}; give each its own file")

    def write(error: BaseException | None = None) -> None:
        if error is not None:
            report.update(getattr(error, "report", None) or {})
            status = (
                "stopped" if isinstance(error, Stopped) else "busy" if isinstance(error, OutputBusyError) else "failed"
            )
            report.update(status=status, error=message_of(error))
        if path is not None:
            _write(path, report)

    last_words.append(write)
    try:
        yield report.update
    except (Exception, Stopped) as error:
        with contextlib.suppress(RunError):  # the first error matters more
            write(error)
        raise
    else:
        write()
    finally:
        last_words.remove(write)


def _write(path: Path, report: Report) -> None:
    from tilepipe.io.durable import write_json

    try:
        write_json(path, json.loads(json.dumps(report)))
    except OSError as error:
        path.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
        raise RunError(f"cannot write the report {path}: {first_line(error)}") from error

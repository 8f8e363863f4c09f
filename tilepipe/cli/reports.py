"""`--report FILE.json`, which is written however the command ends."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilepipe.cli.stopping import Stopped, last_words
from tilepipe.errors import RequestError, RunError, first_line, message_of

Report = dict[str, Any]


@contextlib.contextmanager
def report_kept(name: str | None, report: Report) -> Iterator[Callable[[Report], None]]:
    """`report` is what stands until the function that this gives is called with a fuller one."""
    path = None if name is None else _checked(name)

    def write(error: BaseException | None = None) -> None:
        if error is not None:
            report.update(getattr(error, "report", None) or {})
            status = {75: "busy", 130: "stopped", 143: "stopped"}.get(getattr(error, "exit_status", 1), "failed")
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


def _checked(name: str) -> Path:
    """Only JSON is written over, so that a slip cannot cost an input or a pipeline file."""
    from tilepipe.io.opening import ZARR_METADATA, is_zarr, local_path
    from tilepipe.io.unfinished import MARKER

    path = local_path(name)
    try:
        if path.suffix.lower() != ".json" or path.name in ZARR_METADATA or path.is_dir():
            raise RequestError(f"the report {name} must be a file whose name ends in .json")
        if is_zarr(path.parent) or (path.parent / MARKER).exists() or path.parent.suffix == ".zarr":
            raise RequestError(f"the report {name} would lie inside a Zarr store; put it beside that")
        folder = next(parent for parent in path.parents if parent.exists())
    except OSError as error:
        raise RequestError(f"cannot write the report {name}: {first_line(error)}") from error
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise RequestError(f"cannot write the report {name}: {folder} is no folder that may be written to")
    return path


def _write(path: Path, report: Report) -> None:
    from tilepipe.io.durable import write_json

    try:
        write_json(path, json.loads(json.dumps(report)))
    except OSError as error:
        path.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
        raise RunError(f"cannot write the report {path}: {first_line(error)}") from error

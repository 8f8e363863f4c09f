"""One run at a time for each output. The operating system releases the lock of a run that dies."""

import contextlib
import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from tilepipe.errors import OutputBusyError

# The last is the kernel's own ENOTSUPP, which Cray's file systems let through.
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
_log = logging.getLogger("tilepipe")


@contextlib.contextmanager
def hold_lock(lock: Path, output: Path, *, warns: bool = True) -> Iterator[None]:
    while True:
        with lock.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputBusyError(f"another run is writing {output}; wait for it, or use another output") from None
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                if warns:
                    _log.warning("%s cannot be locked; never run two jobs on it at once", output)
            # The last holder may have removed the file between our opening and our locking it.
            if _is_at(file.fileno(), lock):
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False

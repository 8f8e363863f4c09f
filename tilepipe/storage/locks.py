"""One run of a machine at a time for each output. The operating system releases the lock of a run that dies."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from tilepipe.errors import busy

# The last is the kernel's own ENOTSUPP, which Cray's file systems let through.
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


@contextlib.contextmanager
def hold_lock(lock: Path, output: Path, lease: Path | None = None) -> Iterator[bool]:
    """Gives whether the file system has locks. The file stays while `lease` does, for the machine that has that."""
    has_locks = True
    while True:
        with lock.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy(output) from None
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                has_locks = False
            # The last holder may have removed the file between our opening and our locking it.
            if _is_at(file.fileno(), lock):
                try:
                    yield has_locks
                finally:
                    if lease is None or not lease.exists():
                        lock.unlink(missing_ok=True)
                return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False

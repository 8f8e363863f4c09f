"""One run at a time for each output, where no lock reaches all machines.

A lease is a small object that names its holder, who rewrites it every few seconds. Another run takes it over once it
has seen it unchanged for long enough by its own clock, or at once if the holder was a process of its own machine.
"""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tilepipe.errors import OutputBusyError, StoreError, busy
from tilepipe.storage.disk_store import DiskStore
from tilepipe.storage.store import Condition, ConflictError, Status, Store
from tilepipe.storage.urls import Location, Url

RENEW_SECONDS, LAPSE_SECONDS = 3.0, 30.0
_LOOKS_A_RENEWAL = 6

# Those of this process: by their outputs, and with those that it is still asking for.
_held: dict[Location, "Lease"] = {}
_taking: set["Lease"] = set()


class _Found(NamedTuple):
    holder: dict[str, Any]  # empty while it is being written on a disk
    status: Status


class Lease:
    def __init__(self, place: Location, output: Location) -> None:
        self._store: Store = place.store if isinstance(place, Url) else DiskStore(place.parent)
        self._key = place.key if isinstance(place, Url) else place.name
        self._output, self.nonce, self._count = output, os.urandom(16).hex(), 0
        self._renewed, self._is_lost = (0.0, 0.0), False
        self._lock, self._ended = threading.Lock(), threading.Event()

    def take(self, *, has_lock: bool) -> None:
        """With a lock, no other process of this machine can be the holder."""
        if not self._write("absent"):
            if (found := self._read()) is None:
                raise busy(self._output)  # its holder let go just now
            if not self._has_died(found.holder, has_lock):
                self._watch(found)
            while not self._write(found.status):
                # A renewal may arrive after its sender has died.
                if (found := self._read()) is None or not self._has_died(found.holder, has_lock):
                    raise busy(self._output)
            if isinstance(self._store, DiskStore) and not self._has_died(found.holder, has_lock):
                time.sleep(RENEW_SECONDS / 3)  # for another machine's write, which a disk would not have refused
                if not self._is_ours(self._read()):
                    raise busy(self._output)
        threading.Thread(target=self._keep, name="tilepipe-lease", daemon=True).start()

    def check(self) -> None:
        """That no other run can have taken over, nor can for a while. It costs a request only after a long pause."""
        if not self._is_lost and self._age > LAPSE_SECONDS / 2:
            self._renew()
        if self._is_lost:
            raise OutputBusyError(f"another run has taken over {self._output}, as this one seemed to have died")

    def release(self) -> None:
        self._ended.set()
        # One that cannot be removed lapses.
        with contextlib.suppress(OutputBusyError, StoreError, OSError):
            self.check()
            with self._lock:
                self._store.delete([self._key])

    @property
    def _age(self) -> float:
        """One clock may be set back, and the other stands still while the machine sleeps."""
        return max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1])

    def _keep(self) -> None:
        while not self._is_lost and not self._ended.wait(RENEW_SECONDS):
            with contextlib.suppress(StoreError, OSError):
                self._renew(is_routine=True)

    def _renew(self, *, is_routine: bool = False) -> None:
        """It reads first, since MinIO lets a write whose condition names a version create an absent object."""
        with self._lock:
            if not (is_routine and self._ended.is_set()):
                found = self._read()
                self._is_lost = not (found and self._is_ours(found) and self._write(found.status))

    def _write(self, condition: Condition) -> bool:
        """Equal bodies may have equal ETags, so each has its count."""
        self._count, began = self._count + 1, (time.monotonic(), time.time())
        holder = {"nonce": self.nonce, "count": self._count, **_process(os.getpid())}
        try:
            self._store.put(self._key, json.dumps(holder).encode(), condition)
        except ConflictError:
            if not self._is_ours(self._read()):  # or else it was this write, whose reply was lost
                return False
        self._renewed = began
        return True

    def _read(self) -> _Found | None:
        try:
            content, status = self._store.get(self._key)
        except FileNotFoundError:
            return None
        with contextlib.suppress(ValueError):
            if isinstance(holder := json.loads(bytes(content)), dict):
                return _Found(holder, status)
        return _Found({}, status)

    def _is_ours(self, found: _Found | None) -> bool:
        return found is not None and found.holder.get("nonce") == self.nonce

    def _has_died(self, holder: dict[str, Any], has_lock: bool) -> bool:
        if holder.get("boot") != _boot() or not isinstance(pid := holder.get("pid"), int) or pid <= 0:
            return False
        if holder.get("namespace") != _namespace():
            return has_lock
        if pid == os.getpid():
            return not any(
                each.nonce == holder.get("nonce") and each._output == self._output for each in tuple(_taking)
            )
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
        return _began(pid) not in (None, holder.get("began"))

    def _watch(self, found: _Found) -> None:
        """Returns once the lease has lapsed. One that a run died in writing names nobody."""
        seconds, began, is_told = LAPSE_SECONDS if found.holder else RENEW_SECONDS, time.monotonic(), False
        while (waited := time.monotonic() - began) < seconds:
            if waited > 2 * RENEW_SECONDS and not is_told:
                is_told, host = True, ascii(found.holder.get("host"))
                logging.getLogger("tilepipe").info(
                    "a run on %s holds %s and is silent; taking over in %.0f s", host, self._output, seconds - waited
                )
            time.sleep(RENEW_SECONDS / _LOOKS_A_RENEWAL)
            if (now := self._read()) is None or now.status.tag != found.status.tag:
                raise busy(self._output)


@contextlib.contextmanager
def hold_lease(place: Location, output: Location, *, has_lock: bool = False) -> Iterator[None]:
    _taking.add(lease := Lease(place, output))
    try:
        lease.take(has_lock=has_lock)
        _held[output] = lease
        try:
            yield
        finally:
            if _held.get(output) is lease:
                del _held[output]
            lease.release()
    finally:
        _taking.discard(lease)


def check_lease(output: Location) -> None:
    """Before a step that could harm the run that has taken over. An image may be held as a part of its plate."""
    next(_held[each] for each in itertools.chain([output], output.parents) if each in _held).check()


@cache
def _process(pid: int) -> dict[str, Any]:
    return {"host": os.uname().nodename, "pid": pid, "boot": _boot(), "namespace": _namespace(), "began": _began(pid)}


@cache
def _boot() -> str:
    """Tells machines apart, whatever their names."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return os.uname().nodename


@cache
def _namespace() -> int:
    """Each container numbers its processes for itself."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return 0


def _began(pid: int) -> str | None:
    """Tells a process from a later one with its number. Empty for one that has ended, and None if it is hidden."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return "" if state == b"Z" else fields[18].decode()

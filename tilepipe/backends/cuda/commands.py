"""What the back end asks of the current stream, and recordings of that, which spare a repeated call its planning."""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import cupy
import numpy as np

from tilepipe.backends.cuda.variant import Variant

# A call that needs more keeps the device busy for longer than its planning takes.
_MOST_RECORDED = 8
_ADDRESS = struct.Struct("Q")


class JobFormat:
    """A kernel's one parameter, in `struct`'s codes: 8 bytes each, and P for an address on the device."""

    def __init__(self, codes: str) -> None:
        fields = "".join(code * int(count or 1) for count, code in re.findall(r"(\d*)(\w)", codes))
        self.pack = struct.Struct(fields.replace("P", "Q")).pack
        self.addresses = [8 * number for number, code in enumerate(fields) if code == "P"]
        # CuPy passes a NumPy array of one element by value.
        self.dtype = np.dtype([("job", np.uint64, len(fields))])


class _Launch(NamedTuple):
    function: Any
    variant: Variant
    blocks: int
    job: bytes
    dtype: np.dtype[Any]
    # The place of an address in the job, the memory that it points into, and how far.
    addresses: Sequence[tuple[int, int, int]] = ()

    def start(self, bases: Sequence[int]) -> None:
        job = bytearray(self.job)
        for place, memory, offset in self.addresses:
            _ADDRESS.pack_into(job, place, bases[memory] + offset)
        parameter = np.frombuffer(job, self.dtype)
        self.function((self.blocks,), (self.variant.threads,), (parameter,), shared_mem=self.variant.shared_bytes)


class Recording:
    """The launches of one call. They can be repeated on other arrays of the same layout, on any stream."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.is_whole = True
        self._launches: list[_Launch] = []
        self._allocations: list[tuple[int, bool]] = []
        self._extents = [(array.data.ptr, array.nbytes) for array in arrays]
        self._held: list[Any] = []  # so that no address is used twice

    def replay(self, *arrays: Any) -> None:
        memories = [allocate(size, zeroed=zeroed) for size, zeroed in self._allocations]
        bases = [array.data.ptr for array in arrays] + [memory.ptr for memory in memories]
        for each in self._launches:
            each.start(bases)

    def _note_allocation(self, memory: Any, size: int, zeroed: bool) -> None:
        self._allocations.append((size, zeroed))
        self._extents.append((memory.ptr, size))
        self._held.append(memory)

    def _note_launch(self, launch: _Launch, places: Sequence[int]) -> None:
        addresses = [
            (place, memory, offset)
            for place in places
            for memory, (start, size) in enumerate(self._extents)
            if 0 <= (offset := _ADDRESS.unpack_from(launch.job, place)[0] - start) < size
        ]
        self._launches.append(launch._replace(addresses=addresses))
        if len(self._launches) > _MOST_RECORDED:
            forgo_recording()


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording_on(*arrays: Any) -> Iterator[Recording]:
    """The arrays are contiguous."""
    recording = Recording(arrays)
    token = _recording.set(recording)
    try:
        yield recording
    finally:
        _recording.reset(token)
        recording._held.clear()


def forgo_recording() -> None:
    """For work that does not pass through this module, and so could not be repeated."""
    if (recording := _recording.get()) is not None:
        recording.is_whole = False
        recording._held.clear()
        _recording.set(None)


def allocate(size: int, *, zeroed: bool = False) -> Any:
    """The pool hands freed memory only to later work on the same stream, so this may be dropped after a launch."""
    memory = cupy.cuda.alloc(size)
    if zeroed:
        memory.memset_async(0, size)
    if (recording := _recording.get()) is not None:
        recording._note_allocation(memory, size, zeroed)
    return memory


def start(function: Callable[..., None], variant: Variant, blocks: int, form: JobFormat, job: bytes) -> None:
    launch = _Launch(function, variant, blocks, job, form.dtype)
    launch.start(())
    if (recording := _recording.get()) is not None:
        recording._note_launch(launch, form.addresses)

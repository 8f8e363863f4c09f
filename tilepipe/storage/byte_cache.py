"""What this process has fetched last. Neighbouring tiles want the same chunks for their halos, often at once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

MOST_BYTES = 2**27
_ENTRY_BYTES = 2**11

_Key = TypeVar("_Key", bound=Hashable)
_lock = threading.Lock()
_entries = OrderedDict[Hashable, tuple[Future[Any], int]]()
_size = 0


def kept(keys: Sequence[_Key], load: Callable[[list[_Key]], Sequence[tuple[Any, int]]]) -> list[Any]:
    """`load` gives a value and its size for each of the keys that no thread has loaded or is loading."""
    global _size
    own = dict[_Key, Future[Any]]()
    try:
        with _lock:
            for key in keys:
                if key not in _entries:
                    _entries[key] = own.setdefault(key, Future()), 0
                _entries.move_to_end(key)
            futures = [_entries[key][0] for key in keys]
        loaded = load(list(own)) if own else ()
    except BaseException as error:
        with _lock:
            for key, future in own.items():
                _size -= _entries.pop(key, (None, 0))[1]
                future.set_exception(error)
        raise
    with _lock:
        for (key, future), (value, size) in zip(own.items(), loaded, strict=True):
            future.set_result(value)
            if _entries.get(key, (None,))[0] is future:
                _entries[key], _size = (future, size + _ENTRY_BYTES), _size + size + _ENTRY_BYTES
        while _size > MOST_BYTES:
            _size -= _entries.popitem(last=False)[1][1]
    return [future.result() for future in futures]


def peek(key: Hashable) -> Any:
    """None unless it is at hand."""
    future, size = _entries.get(key, (None, 0))
    return future.result() if future is not None and size else None

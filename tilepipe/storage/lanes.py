"""Has many requests under way at once."""

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_lanes(action: Callable[[_Item], _Result], items: Iterable[_Item], lanes: int = 64) -> list[_Result]:
    """In order. After a failure no more are begun. The threads are this call's own, so an action may call it too."""
    listed = list(items)
    if min(len(listed), lanes) < 2:
        return list(map(action, listed))
    results, waiting = dict[int, _Result](), list(range(len(listed)))[::-1]

    def work() -> None:
        try:
            while True:
                try:
                    number = waiting.pop()
                except IndexError:
                    return
                results[number] = action(listed[number])
        finally:
            waiting.clear()

    with ThreadPoolExecutor(lanes, "tilepipe-request") as pool:
        try:
            for lane in [pool.submit(contextvars.copy_context().run, work) for _ in listed[:lanes]]:
                lane.result()
        finally:
            waiting.clear()
    return [results[number] for number in range(len(listed))]

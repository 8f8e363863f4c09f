"""Reductions of whole axes, from pieces of any size, in a state whose size does not depend on their length.

A piece has a column for each result. Only what NumPy and CuPy both have is used on it, and values are ordered by their
keys (see keys.py). Ranks and majorities take several rounds over the pieces, unless one piece holds everything.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilepipe.backends.base import Backend
from tilepipe.backends.keys import bits_type, key_format, missing_bits
from tilepipe.errors import RunError
from tilepipe.graph.ops import Pixels, Reduction
from tilepipe.ops.rank import RankRule

# Arrays with an entry or a row for each column. A seed is what one round tells the next.
State = tuple[Any, ...]
Seed = State

MOST_ROUNDS = 1024
_SORTED_AT_ONCE = 2**20


@dataclass(frozen=True)
class Reducer(ABC):
    op: Reduction
    pixels: Pixels  # of the operand
    bits: int = 0  # of a key that one round settles; 0 if a single piece holds all

    @abstractmethod
    def add(self, backend: Backend, state: State | None, piece: Any, seed: Seed | None) -> State:
        """This may change `state`. The first round has no seed."""

    @abstractmethod
    def merged(self, first: State, second: State) -> State: ...

    @abstractmethod
    def finish(self, state: State, seed: Seed | None) -> tuple[Any, Seed | None]:
        """The results; or else None, and the seed of another round."""

    def _present(self, piece: Any) -> Any:
        """None if all are."""
        (dtype, missing), bits = self.pixels, piece.view(bits_type(piece.dtype))
        present = None if dtype.kind != "f" else piece == piece
        if missing.nodata is not None and missing.nodata == missing.nodata:
            mask, value, _ = map(bits.dtype.type, missing_bits(dtype, missing))
            is_other = (bits if dtype.kind != "f" else bits & mask) != value
            present = is_other if present is None else present & is_other
        return None if present is None or present.all() else present

    def _keys(self, piece: Any) -> Any:
        dtype, bits = self.pixels.dtype, piece.view(bits_type(piece.dtype))
        flip, negative_flip, _ = map(bits.dtype.type, key_format(dtype))
        if dtype.kind != "f":
            return (bits != 0).view(np.uint8) if dtype.kind == "b" else bits ^ flip if flip else bits
        bits = np.where(bits == flip, flip ^ flip, bits) if self.op.name == "majority" else bits  # -0 counts as +0
        signs = (bits.view(f"i{dtype.itemsize}") >> 8 * dtype.itemsize - 1).view(bits.dtype)
        return bits ^ ((signs & negative_flip) | flip)

    def _values(self, keys: Any, is_any: Any) -> Any:
        dtype, missing = self.pixels
        flip, negative_flip, _ = map(keys.dtype.type, key_format(dtype))
        bits = np.where(keys & flip, keys ^ flip, keys ^ flip ^ negative_flip)
        return np.where(is_any, bits, keys.dtype.type(missing_bits(dtype, missing).sentinel)).view(dtype)


def _counts(piece: Any, present: Any) -> Any:
    return np.full_like(piece[0], len(piece), np.int64) if present is None else present.sum(0, np.int64)


def _ranks(rule: RankRule, counts: Any) -> Any:
    return np.maximum(0, np.minimum(counts - 1, ((counts * rule.times - rule.minus) / rule.over).astype(np.int64)))


def _top(keys: Any) -> Any:
    return keys.dtype.type(np.iinfo(keys.dtype).max)


class _Extreme(Reducer):
    def add(self, backend: Backend, state: State | None, piece: Any, seed: Seed | None) -> State:
        keys, present, is_least = self._keys(piece), self._present(piece), self.op.name == "min"
        if present is not None:
            keys = np.where(present, keys, _top(keys) if is_least else keys.dtype.type(0))
        found = keys.min(0) if is_least else keys.max(0), _counts(piece, present)
        return found if state is None else self.merged(state, found)

    def merged(self, first: State, second: State) -> State:
        return (np.minimum if self.op.name == "min" else np.maximum)(first[0], second[0]), first[1] + second[1]

    def finish(self, state: State, seed: Seed | None) -> tuple[Any, Seed | None]:
        return self._values(state[0], state[1] > 0), None


class _Moments(Reducer):
    """The count, the sum and the squares around the mean, merged as Chan, Golub and LeVeque do."""

    def add(self, backend: Backend, state: State | None, piece: Any, seed: Seed | None) -> State:
        present = self._present(piece)
        values = self._keys(piece) if piece.dtype == bool else piece
        values = values if present is None else np.where(present, values, values.dtype.type(0))
        counts, total = _counts(piece, present), values.sum(0, np.float64)
        found: State = counts, total
        if self.op.name == "std":
            away = values - total / np.maximum(counts, 1)
            if present is not None:
                away *= present
            found += (np.square(away, out=away).sum(0),)
        return found if state is None else self.merged(state, found)

    def merged(self, first: State, second: State) -> State:
        (one, total, *squares), (other, more, *more_squares) = first, second
        if squares:
            gap = total / np.maximum(one, 1) - more / np.maximum(other, 1)
            squares = [squares[0] + more_squares[0] + gap**2 * (one / np.maximum(one + other, 1) * other)]
        return one + other, total + more, *squares

    def finish(self, state: State, seed: Seed | None) -> tuple[Any, Seed | None]:
        result = state[1] if self.op.name == "sum" else state[-1] / np.maximum(state[0], 1)
        result = np.sqrt(result) if self.op.name == "std" else result
        return np.where(state[0] > 0, result, np.nan).astype(self.op.pixels.dtype), None


class _Sorted(Reducer):
    def add(self, backend: Backend, state: State | None, piece: Any, seed: Seed | None) -> State:
        assert state is None
        step = max(1, _SORTED_AT_ONCE // len(piece))
        parts = [self._of(backend, piece[:, first : first + step]) for first in range(0, piece.shape[1], step)]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def _of(self, backend: Backend, piece: Any) -> State:
        keys, present = self._keys(piece), self._present(piece)
        # NumPy has its fastest sort for no fewer bits.
        wide = np.promote_types(keys.dtype, np.uint32)
        lines = (keys if present is None else np.where(present, keys, _top(keys))).T.astype(wide, order="C")
        lines.sort(axis=1)
        counts = _counts(piece, present)
        if self.op.rule is not None:
            places = _ranks(self.op.rule, counts)
        else:
            is_past, is_first = backend.from_host(np.arange(len(piece))) >= counts[:, None], np.ones_like(lines, bool)
            is_first[:, 1:] = (lines[:, 1:] != lines[:, :-1]) | is_past[:, 1:]
            starts, lengths = np.flatnonzero(is_first), np.zeros_like(lines, np.int64)
            lengths.ravel()[starts] = np.diff(starts, append=lines.size)
            places = (lengths * ~is_past).argmax(1)
        return np.take_along_axis(lines, places[:, None], 1)[:, 0].astype(keys.dtype), counts

    def merged(self, first: State, second: State) -> State:
        raise NotImplementedError

    def finish(self, state: State, seed: Seed | None) -> tuple[Any, Seed | None]:
        return self._values(state[0], state[1] > 0), None


class _Tallied(Reducer):
    """Each round counts a stretch of keys into 2^bits bins. A seed starts with the lowest key of that stretch."""

    def _tally(self, backend: Backend, state: State | None, keys: Any, present: Any, lows: Any, shift: int) -> Any:
        if state is None:
            dtype = np.uint32 if np.prod(self.op.lengths, dtype=float) < 2**32 else np.uint64
            state = (np.zeros_like(keys, dtype, "C", shape=(keys.shape[1], 2**self.bits)),)
        backend.tally(keys, present, lows, shift, state[0])
        return state[0]


class _Selection(_Tallied):
    """Finds the key's bits from the top. A seed also has the rank within its stretch, the count, and the bits left."""

    def add(self, backend: Backend, state: State | None, piece: Any, seed: Seed | None) -> State:
        keys = self._keys(piece)
        lows = np.zeros_like(keys[0], order="C") if seed is None else seed[0]
        return (self._tally(backend, state, keys, self._present(piece), lows, self._shift(seed)),)

    def merged(self, first: State, second: State) -> State:
        return (np.add(first[0], second[0], out=first[0]),)

    def finish(self, state: State, seed: Seed | None) -> tuple[Any, Seed | None]:
        assert self.op.rule is not None
        totals, shift, dtype = (
            np.cumsum(state[0], axis=1, out=state[0]),
            self._shift(seed),
            bits_type(self.pixels.dtype),
        )
        counts = totals[:, -1].astype(np.int64) if seed is None else seed[2]
        ranks = _ranks(self.op.rule, counts) if seed is None else seed[1]
        digits = (totals > ranks.astype(totals.dtype)[:, None]).argmax(1)
        below = np.take_along_axis(totals, np.maximum(digits - 1, 0)[:, None], 1)[:, 0].astype(np.int64) * (digits > 0)
        lows = digits.astype(dtype) << dtype.type(shift)
        lows = lows if seed is None else seed[0] + lows
        return (None, (lows, ranks - below, counts, shift)) if shift else (self._values(lows, counts > 0), None)

    def _shift(self, seed: Seed | None) -> int:
        return max(0, (8 * self.pixels.dtype.itemsize if seed is None else int(seed[3])) - self.bits)


class _Sweep(_Tallied):
    """Goes up through the keys that occur. A seed also has the commonest so far, its count, and the rounds done."""

    def add(self, backend: Backend, state: State | None, piece: Any, seed: Seed | None) -> State:
        keys, present = self._keys(piece), self._present(piece)
        lows = np.zeros_like(keys[0], order="C") if seed is None else seed[0]
        is_above = (keys >= lows) & (keys - lows > 2**self.bits - 1)
        is_above = is_above if present is None else is_above & present
        above = np.where(is_above, keys, _top(keys)).min(0), is_above.sum(0, np.int64)
        above = above if state is None else (np.minimum(above[0], state[1]), above[1] + state[2])
        return self._tally(backend, state, keys, present, lows, 0), *above

    def merged(self, first: State, second: State) -> State:
        return np.add(first[0], second[0], out=first[0]), np.minimum(first[1], second[1]), first[2] + second[2]

    def finish(self, state: State, seed: Seed | None) -> tuple[Any, Seed | None]:
        counts, following, left = state
        best, most = counts.argmax(1).astype(following.dtype), counts.max(1).astype(np.int64)
        if seed is not None:
            best, most = np.where(most > seed[2], seed[0] + best, seed[1]), np.maximum(most, seed[2])
        if not (left > most).any():
            return self._values(best, most > 0), None
        if (rounds := 1 if seed is None else seed[3] + 1) >= MOST_ROUNDS:
            raise RunError("the majority is among too many different values for so long an axis; round them to classes")
        return None, (following, best, most, rounds)


def reducer_for(op: Reduction, pixels: Pixels, bits: int = 0) -> Reducer:
    if not op.needs_order:
        return (_Extreme if op.name in ("min", "max") else _Moments)(op, pixels)
    bits = min(bits, 8 * pixels.dtype.itemsize)
    return (_Sorted if not bits else _Sweep if op.rule is None else _Selection)(op, pixels, bits)


def columns_of(array: Any, along: tuple[int, ...]) -> Any:
    """As a piece."""
    moved = np.moveaxis(array.view(bits_type(array.dtype)), along, range(len(along)))
    return moved.reshape(np.prod(moved.shape[: len(along)]), -1).view(array.dtype)

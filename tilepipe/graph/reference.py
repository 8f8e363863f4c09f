"""One pixel of a graph's result, worked out from the images window by window, with no tiles, halos or kernels."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RequestError
from tilepipe.expressions.conversions import working_float
from tilepipe.geometry.edges import Reader
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region, Shape
from tilepipe.geometry.silence import silenced
from tilepipe.graph import arithmetic_twin
from tilepipe.graph.graph import Graph
from tilepipe.graph.language import Call
from tilepipe.graph.ops import Arithmetic, Blend, Constant, Filter, Function, Op, Pick, Pixels, Read, Reduction
from tilepipe.ops.passes import is_python
from tilepipe.ops.twins import Seen, UndecidedError, Value

# Along each axis, in rising order. They stand for all their combinations.
Indices = Sequence[NDArray[np.int64]]

# On one core: for a window, and for each of its pixels.
_WINDOW_SECONDS, _PIXEL_SECONDS = 4e-5, 2e-8
# Enough that a tie, which each may leave as it is, is all but sure to show.
_JITTERS = 32
_MOST_HELD_PIXELS = 2**25
_FUNCTION_MARGIN = 16  # beyond its halo, since many refuse a tiny image
# Of a result, in last places: for arithmetic, and for a function of tiles, which may sum in another order.
_ARITHMETIC_ERROR, _FUNCTION_ERROR = 32, 1000


class Expected(NamedTuple):
    """`number` is None for a missing pixel. An `error` of None asks for the same bits."""

    number: Any
    error: float | None


class Reference:
    def __init__(self, graph: Graph, result: str, readers: Mapping[str, Reader]) -> None:
        self.graph, self.result, self.readers = graph, result, readers
        self.pixels = graph.ops[result].pixels
        # The last that each reduction has given, which for an image's mean serves every pixel.
        self.reduced: dict[str, tuple[list[bytes], list[Value | None]]] = {}

    def seconds(self, reading: Callable[[str, Region], float]) -> tuple[float, float]:
        """About how long the first pixel takes, and each further one. `reading` says that of a part of an image."""
        ops, shape = self.graph.ops, self.graph.ops[self.result].shape
        middle = Region.at([length // 2 for length in shape], [1] * len(shape))
        lasting = {key: op for key, op in self.graph.of_kind(Reduction).items() if math.prod(op.shape) <= 4}
        totals = []
        for graph in (
            self.graph,
            self.graph.changed(
                lambda key, op: Op(shape=op.shape, pixels=op.pixels, record={}) if key in lasting else op
            ),
        ):
            totals.append(0.0)
            for key, need in graph.needs({self.result: middle}).items():
                size = math.prod(map(min, need.shape, ops[key].shape))
                if size > _MOST_HELD_PIXELS:
                    raise RequestError(f"one pixel rests on {size:,} others, which are too many to recompute at once")
                values = math.prod(op.step.window.shape) if isinstance(op := graph.ops[key], Filter) else 5
                totals[-1] += size * (_WINDOW_SECONDS * isinstance(op, Filter | Reduction) + _PIXEL_SECONDS * values)
                totals[-1] += reading(op.image, need.intersect(Region.whole(op.shape))) if isinstance(op, Read) else 0
        return totals[0], totals[1]

    def judge(self, place: Shape, stored: Any) -> tuple[bool | None, Any]:
        """Whether `stored` is right, or None if rounding may decide that; and what was expected. None is missing."""
        with silenced():
            try:
                evaluation = _Evaluation(self, place, None)
                expected = evaluation.result()
                if _agrees(stored, expected):
                    return True, expected.number
                if evaluation.has_rounded and self._is_sensitive(place, stored, expected):
                    return None, expected.number
            except UndecidedError:
                return None, None
        return False, expected.number

    def _is_sensitive(self, place: Shape, stored: Any, expected: Expected) -> bool:
        """Whether the result moves as far when the rounding within the graph falls otherwise."""
        for seed in range(_JITTERS):
            moved = _Evaluation(self, place, np.random.default_rng(seed), is_coarse=not seed).result()
            if _agrees(stored, moved) or (moved.number is None) != (expected.number is None):
                return True
            if expected.number is not None and (distance := abs(float(moved.number) - float(expected.number))):
                is_step = self.pixels.dtype.kind != "f" or distance > 0.01 * abs(float(expected.number))
                if is_step or not math.isfinite(distance) or _agrees(stored, Expected(expected.number, 8 * distance)):
                    return True
        return False


class _Evaluation:
    """With `random`, every rounded value is moved within its tolerance; or, if `is_coarse`, made equal to its like."""

    def __init__(self, reference: Reference, place: Shape, random: Any, *, is_coarse: bool = False) -> None:
        self._reference, self._place, self._random, self._is_coarse = reference, place, random, is_coarse
        self.has_rounded = False
        self._ops = reference.graph.ops
        self._error: float | None = None
        # Those whose pixel is the result itself.
        self._last, waiting = set[str](), [reference.result]
        while waiting:
            self._last.add(key := waiting.pop())
            waiting += self._ops[key].operands if isinstance(self._ops[key], Pick | Blend) else ()

    def result(self) -> Expected:
        reference = self._reference
        pixel = self._at(reference.result, [np.array([each]) for each in self._place]).flat[0]
        is_missing = missing_among(np.asarray(pixel), reference.pixels.missing.nodata)
        return Expected(None if is_missing else pixel, self._error)

    def _at(self, wanted: str, indices: Indices) -> NDArray[Any]:
        """A reduction fetches its own operand, if it has to."""
        needed, found = {wanted: indices}, dict[str, NDArray[Any]]()
        for key, op in reversed(list(self._ops.items())):
            for operand, its in self._taken(op, needed[key]) if key in needed and not isinstance(op, Reduction) else ():
                needed[operand] = list(map(np.union1d, its, needed.get(operand, its)))
        for key, op in ((key, op) for key, op in self._ops.items() if key in needed):
            operands = [
                found[operand][np.ix_(*map(np.searchsorted, needed[operand], its))]
                for operand, its in (() if isinstance(op, Reduction) else self._taken(op, needed[key]))
            ]
            found[key] = self._computed(key, op, needed[key], operands)
        return found[wanted]

    def _taken(self, op: Op, indices: Indices) -> list[tuple[str, Indices]]:
        taken = list(indices)
        if isinstance(op, Filter):
            taken = [np.unique(each[each >= 0]) for each in _under_windows(op, indices)[0]]
        elif isinstance(op, Function):
            for axis in op.taken:
                reach = op.shape[axis] if axis in op.entire else op.halo[axis] + _FUNCTION_MARGIN
                taken[axis] = np.arange(
                    max(0, taken[axis][0] - reach), min(op.shape[axis], taken[axis][-1] + reach + 1)
                )
        elif isinstance(op, Pick):
            taken[op.axis] = np.array([op.index])
        elif isinstance(op, Reduction):
            taken = [
                np.arange(op.lengths[op.along.index(axis)]) if axis in op.along else each
                for axis, each in enumerate(taken)
            ]
        operands = op.operands
        if isinstance(op, Blend) and len(set(_part(op.chosen, indices).flat)) == 1:
            operands = operands[:1] if _part(op.chosen, indices).all() else operands[1:]
        return [
            (
                key,
                [
                    each if length > 1 else np.zeros(1, int)
                    for each, length in zip(taken, self._ops[key].shape, strict=True)
                ],
            )
            for key in operands
        ]

    def _computed(self, key: str, op: Op, indices: Indices, operands: list[NDArray[Any]]) -> NDArray[Any]:
        is_last = key in self._last
        if isinstance(op, Read):
            return self._read(op, indices)
        if isinstance(op, Constant):
            return _part(op.values, indices)
        if isinstance(op, Filter):
            return self._filtered(op, indices, operands[0], is_last=is_last)
        if isinstance(op, Reduction):
            return self._reduced(key, op, indices, is_last=is_last)
        if isinstance(op, Arithmetic):
            return self._calculated(op, operands, is_last=is_last)
        if isinstance(op, Function):
            return self._called(op, indices, operands[0], is_last=is_last)
        return np.where(_part(op.chosen, indices), *operands) if isinstance(op, Blend) and operands[1:] else operands[0]

    def _filtered(self, op: Filter, indices: Indices, operand: NDArray[Any], *, is_last: bool) -> NDArray[Any]:
        step, missing, (under, fits) = op.step, op.missing, _under_windows(op, indices)
        window, footprint = step.window, step.window.footprint
        # One more along each axis holds the constant.
        block = np.full([length + 1 for length in operand.shape], step.cval, operand.dtype)
        block[(slice(-1),) * operand.ndim] = operand
        picks = [np.where(each < 0, -1, np.searchsorted(np.unique(each[each >= 0]), each)) for each in under]
        is_missing, float_type = missing_among(block, missing.nodata), working_float(missing.true_type(operand.dtype))
        result = np.empty(list(map(len, indices)), op.pixels.dtype)
        for index in np.ndindex(result.shape):
            if not all(fit[each] for fit, each in zip(fits, index, strict=True)):
                result[index] = step.blank
                continue
            box = np.ix_(*(pick[each] for pick, each in zip(picks, index, strict=True)))
            values, present = op.axes.to_planes(block[box])[0], ~op.axes.to_planes(is_missing[box])[0]
            center = values[window.before], bool(present[window.before])
            seen = Seen(values[footprint], present[footprint], *center, float_type, missing.nodata)
            is_hole = not seen.is_center_present and (missing.holes == "keep" or step.name == "convert")
            if is_hole or not seen.present.any():
                result[index] = _sentinel(op.pixels)
            else:
                assert step.twin is not None
                value = step.twin(self._shaken(seen) if is_python(step) else seen)
                result[index] = self._stored(value, op.pixels, is_last=is_last)
        return result

    def _reduced(self, key: str, op: Reduction, indices: Indices, *, is_last: bool) -> NDArray[Any]:
        place, reduced = [each.tobytes() for each in indices], self._reference.reduced
        if reduced.get(key, (None,))[0] != place:
            ((operand, taken),), plain = self._taken(op, indices), _Evaluation(self._reference, self._place, None)
            pixels, missing = self._ops[operand].pixels, self._ops[operand].pixels.missing
            lines = np.moveaxis(plain._at(operand, taken), op.along, range(-len(op.along), 0))
            found: list[Value | None] = []
            for line in lines.reshape(-1, math.prod(op.lengths)):
                seen = Seen(
                    line,
                    ~missing_among(line, missing.nodata),
                    0,
                    False,
                    working_float(pixels.true_type),
                    missing.nodata,
                )
                value = op.twin(seen) if seen.present.any() else None
                if (
                    value is not None and plain.has_rounded
                ):  # on the way here, which shows in a pixel that is picked too
                    is_float = pixels.dtype.kind == "f"
                    share = _ARITHMETIC_ERROR * float(np.finfo(seen.float_type).eps)
                    spread = share * float(np.abs(seen.wide()).max()) if is_float else 0
                    value = Value(value.number, (value.error or 0) + spread)
                found.append(value)
            reduced[key] = place, found
        stored = [
            _sentinel(op.pixels) if each is None else self._stored(each, op.pixels, is_last=is_last)
            for each in reduced[key][1]
        ]
        return np.array(stored, op.pixels.dtype).reshape(list(map(len, indices)))

    def _calculated(self, op: Arithmetic, operands: list[NDArray[Any]], *, is_last: bool) -> NDArray[Any]:
        given = [
            arithmetic_twin.Masked(each.astype(pixels.true_type), missing_among(each, pixels.missing.nodata))
            for each, pixels in zip(operands, (self._ops[key].pixels for key in op.operands), strict=True)
        ]
        if isinstance(op.tree, Call) and op.tree.name == "patched":
            is_filled, result = given[0].missing & ~given[1].missing, operands[0].copy()
            if is_filled.any():
                result[is_filled] = self._array(given[1].values[is_filled], op.pixels, _ARITHMETIC_ERROR * is_last)
            return result
        values, missing = np.broadcast_arrays(
            *arithmetic_twin.evaluate(op.tree, given, self._shaken_floats), *operands
        )[:2]
        result = np.empty(values.shape, op.pixels.dtype)
        result[~missing] = self._array(values[~missing], op.pixels, _ARITHMETIC_ERROR * is_last)
        if missing.any():
            result[missing] = _sentinel(op.pixels)
        return result

    def _called(self, op: Function, indices: Indices, operand: NDArray[Any], *, is_last: bool) -> NDArray[Any]:
        ((_, taken),), result = self._taken(op, indices), np.empty(operand.shape, op.pixels.dtype)
        for index in np.ndindex(*(1 if axis in op.taken else length for axis, length in enumerate(operand.shape))):
            tile = tuple(slice(None) if axis in op.taken else each for axis, each in enumerate(index))
            made = op.function(op.function.array(operand[tile]))
            result[tile] = made.get() if hasattr(made, "get") else made
        result = result[np.ix_(*map(np.searchsorted, taken, indices))]
        if result.dtype.kind != "f":
            return result
        return self._array(self._shaken_floats(result, _FUNCTION_ERROR), op.pixels, _FUNCTION_ERROR * is_last)

    def _shaken_floats(self, values: NDArray[Any], places: int = 2) -> NDArray[Any]:
        self.has_rounded = True
        if self._random is None or self._is_coarse:
            return values
        factors = 1 + np.finfo(values.dtype).eps * self._random.integers(-places, places + 1, values.shape)
        return np.asarray(values * factors, values.dtype)

    def _array(self, values: NDArray[Any], pixels: Pixels, places: int) -> NDArray[Any]:
        """As `pixels`. If they are the result, it may be off by so many last `places`."""
        dtype = pixels.true_type
        if dtype.kind == "f" and places and values.size:
            info, largest = np.finfo(dtype), abs(float(values.flat[0]))
            self._error = places * float(info.eps) * (largest if math.isfinite(largest) else 0) + float(
                info.smallest_normal
            )
        if dtype.kind == "f":
            limit = float(np.finfo(dtype).max)
            return np.where(np.isinf(values), values, np.clip(values.astype(float), -limit, limit)).astype(dtype)
        return np.array([_converted(each, dtype, pixels.missing.nodata) for each in values], pixels.dtype)

    def _shaken(self, seen: Seen) -> Seen:
        """A function's own arithmetic may round otherwise in its kernel."""
        self.has_rounded = True
        if self._random is None or self._is_coarse:
            return seen
        # Separate errors cancel in a long sum, while on a plateau every term rounds the same way.
        count = len(seen.values) if self._random.integers(2) else 1
        factors = 1 + np.finfo(seen.float_type).eps * self._random.integers(-2, 3, count)
        return seen._replace(values=(seen.values * factors).astype(seen.float_type))

    def _stored(self, value: Value, pixels: Pixels, *, is_last: bool) -> Any:
        (number, error), (dtype, result_missing) = value, pixels
        if number != number:
            return _sentinel(pixels)
        if error and math.isfinite(number) and (not is_last or dtype.kind != "f"):
            self.has_rounded = True
            if self._is_coarse:
                number = np.round(number / (unit := 2.0 ** math.floor(math.log2(error)))) * unit
            elif self._random is not None:
                number = number + error * self._random.uniform(-1, 1)
        if is_last and error is not None and dtype.kind == "f":
            info = np.finfo(dtype)
            rounding = float(info.eps) * abs(float(number)) if math.isfinite(number) else 0
            self._error = (error if math.isfinite(error) else 0) + rounding + float(info.smallest_normal)
        dtype = result_missing.true_type(dtype)
        if error is None and number.dtype == dtype:
            return number
        return _converted(number, dtype, result_missing.nodata)

    def _read(self, op: Read, indices: Indices) -> NDArray[Any]:
        read, block = self._reference.readers[op.image], np.empty(list(map(len, indices)), op.pixels.dtype)
        runs = [np.split(np.arange(len(each)), np.flatnonzero(np.diff(each) > 1) + 1) for each in indices]
        for run in itertools.product(*runs):
            start = [int(along[part[0]]) for along, part in zip(indices, run, strict=True)]
            block[np.ix_(*run)] = read(Region.at(start, list(map(len, run))))
        return block


def _part(table: NDArray[Any], indices: Indices) -> NDArray[Any]:
    return table[np.ix_(*(each * (length > 1) for each, length in zip(indices, table.shape, strict=True)))]


def _under_windows(op: Filter, indices: Indices) -> tuple[list[NDArray[np.int64]], list[NDArray[np.bool_]]]:
    """For each axis: the pixels under each index's window, and whether its result is no blank."""
    window, under, fits = op.step.window, [], []
    boxes = zip(op.axes.spread(window.before, 0), op.axes.spread(window.shape, 1), strict=True)
    for centers, (before, side), length, mode in zip(indices, boxes, op.shape, op.modes, strict=True):
        wanted = centers[:, None] - before + np.arange(side)
        fits.append((wanted[:, 0] >= 0) & (wanted[:, -1] < length) | (mode != "interior"))
        under.append(_extended(wanted, length, mode))
    return under, fits


def _extended(positions: NDArray[np.int64], length: int, mode: str) -> NDArray[np.int64]:
    """The pixel that stands at each position, or -1 for the constant."""
    folds: dict[str, Callable[[NDArray[np.int64]], NDArray[np.int64]]] = {
        "reflect": lambda each: np.where(each < 0, -1 - each, 2 * length - 1 - each),
        "mirror": lambda each: np.where(each < 0, -each, 2 * length - 2 - each) * (length > 1),
        "nearest": lambda each: each.clip(0, length - 1),
        "wrap": lambda each: each % length,
    }
    while (is_outside := (positions < 0) | (positions >= length)).any():
        if mode not in folds:
            return np.where(is_outside, -1, positions)
        positions = np.where(is_outside, folds[mode](positions), positions)
    return positions


def _sentinel(pixels: Pixels) -> Any:
    dtype, result_missing = pixels
    if result_missing.nodata is None and dtype.kind != "f":
        raise UndecidedError
    return math.nan if result_missing.nodata is None else result_missing.nodata


def _converted(number: Any, dtype: np.dtype[Any], nodata: Any) -> Any:
    """Rounded and saturated, and kept off the sentinel of missing pixels."""
    if dtype.kind == "f":
        limit = float(np.finfo(dtype).max)
        return dtype.type(np.clip(np.longdouble(number), -limit, limit) if math.isfinite(number) else number)
    low, high = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    is_whole = isinstance(number, int | np.integer | np.bool_)
    whole = int(number) if is_whole else int(np.rint(number)) if math.isfinite(number) else high if number > 0 else low
    whole = min(max(whole, low), high)
    return whole if whole != nodata else whole - 1 if whole == high else whole + 1


def _agrees(stored: Any, expected: Expected) -> bool:
    if stored is None or expected.number is None:
        return stored is None and expected.number is None
    if expected.error is None:
        return bool(stored == expected.number and np.signbit(stored) == np.signbit(expected.number))
    limit = float(np.finfo(stored.dtype).max) if stored.dtype.kind == "f" else math.inf
    one, other = (min(max(float(each), -limit), limit) for each in (stored, expected.number))
    return abs(one - other) <= expected.error

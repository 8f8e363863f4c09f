"""Turns a tree of functions of single pixels into a program, with its type and its rule for missing pixels."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilepipe.expressions.conversions import cast, computable, saturate, working_float
from tilepipe.expressions.graph import DType, Node
from tilepipe.expressions.operations import (
    BOOL,
    FALSE,
    FLOAT32,
    FLOAT64,
    both,
    constant,
    either,
    equal,
    is_nan,
    less,
    maximum,
    minimum,
    negate,
    outside_input,
    reinterpret,
    subtract,
    where,
)
from tilepipe.geometry.pixels import as_pixel
from tilepipe.graph.language import Call, ExpressionError, Name, Number, Tree
from tilepipe.graph.ops import Pixels
from tilepipe.ops.missing import MissingPolicy
from tilepipe.tracing.ufuncs import UFUNCS

BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")
_COMPARISONS = ("less", "less_equal", "equal", "not_equal", "greater", "greater_equal")
_INT64, _UINT64 = np.dtype("i8"), np.dtype("u8")


class Term(NamedTuple):
    """Where `missing` is true, `value` means nothing. A plain number has not been given a type yet."""

    value: Node | bool | int | float
    missing: Node = FALSE


def term_of(tree: Tree, operands: Sequence[Pixels]) -> Term:
    if isinstance(tree, Number):
        return Term(tree.value)
    if isinstance(tree, Name):
        pixels = operands[int(tree.name)]
        raw, nodata = outside_input(int(tree.name), pixels.dtype), pixels.missing.nodata
        is_nodata = FALSE if nodata is None or math.isnan(nodata) else equal(computable(raw), nodata)
        return Term(cast(raw, pixels.true_type), either(is_nan(raw), is_nodata))
    terms = [term_of(each, operands) for each in tree.arguments]
    if tree.name in BITWISE:
        return _bitwise(tree, terms)
    if tree.name == "where":
        return _where(*terms)
    if tree.name == "difference":
        return _difference(*terms)
    if tree.name == "masked":  # the first, with the holes of both
        return Term(terms[0].value, either(terms[0].missing, terms[1].missing))
    if tree.name == "negative" and type(terms[0].value) is int:
        return Term(-terms[0].value)
    if tree.name in _COMPARISONS and _are_long_integers(terms):
        return _compared(tree.name, terms)
    dtype, is_plain = _float_type(terms), not any(isinstance(each.value, Node) for each in terms)
    result = _on_floats(tree.name, [_typed(each, FLOAT64 if is_plain else dtype) for each in terms])
    if not is_plain:
        return result
    assert isinstance(result.value, Node)
    value = math.nan if result.missing != FALSE else result.value.values.item()
    if not math.isfinite(value) and all(map(math.isfinite, (each.value for each in terms))):  # type: ignore[arg-type]
        raise ExpressionError("this number is too large, or undefined", tree.column)
    is_whole = all(isinstance(each.value, int) for each in terms) and abs(value) < 2**53 and value == int(value)
    return Term(int(value) if is_whole and not isinstance(value, bool) else value)


def _are_long_integers(terms: Sequence[Term]) -> bool:
    types = [each.value.dtype for each in terms if isinstance(each.value, Node)]
    are_whole = all(each.kind != "f" for each in types) and not any(isinstance(each.value, float) for each in terms)
    return are_whole and any(each.itemsize == 8 for each in types)


def _compared(name: str, terms: Sequence[Term]) -> Term:
    """Exactly, since no float tells 64-bit labels apart. The signs decide, or else the bits."""
    signs, bits = [], []
    for value, _ in terms:
        if isinstance(value, Node):
            signs.append(cast(less(value, 0), FLOAT32) if value.dtype.kind == "i" else constant(0, FLOAT32))
            bits.append(reinterpret(cast(value, _INT64), _UINT64) if value.dtype.kind == "i" else cast(value, _UINT64))
        else:
            signs.append(constant(min(max(-(int(value) >> 64), -1), 2), FLOAT32))
            bits.append(constant(int(value) % 2**64, _UINT64))
    compare = UFUNCS[getattr(np, name)]
    result = where(equal(*signs), compare(*bits), compare(*signs[::-1]))
    return Term(result, either(terms[0].missing, terms[1].missing))


def _float_type(terms: Sequence[Term]) -> DType:
    def is_wide(value: Node | float) -> bool:
        if isinstance(value, Node):
            return working_float(value.dtype) == FLOAT64
        return math.isfinite(value) and bool(value) and not 1e-37 < abs(value) < 1e38

    return FLOAT64 if any(is_wide(each.value) for each in terms) else FLOAT32


def _typed(term: Term, dtype: DType) -> tuple[Node, Node]:
    if isinstance(term.value, Node):
        return cast(term.value, dtype), term.missing
    return constant(term.value, dtype), constant(math.isnan(term.value), BOOL)


def _on_floats(name: str, terms: Sequence[tuple[Node, Node]]) -> Term:
    values, absences = zip(*terms, strict=True)
    if name == "missing":
        return Term(absences[0])
    if name == "isfinite":
        return Term(both(negate(absences[0]), UFUNCS[np.isfinite](*values)))
    if name in ("fmin", "fmax"):
        return Term(UFUNCS[getattr(np, name)](*(where(gap, np.nan, each) for each, gap in terms)), both(*absences))
    result = minimum(maximum(*values[:2]), values[2]) if name == "clip" else UFUNCS[getattr(np, name)](*values)
    can_give_nan = name not in _NEVER_NAN and not (name in _NAN_OF_INFINITIES and all(map(_is_finite, values)))
    return Term(result, functools.reduce(either, absences, is_nan(result) if can_give_nan else FALSE))


_NEVER_NAN = {
    *(
        "negative",
        "positive",
        "absolute",
        "fabs",
        "sign",
        "square",
        "cbrt",
        "exp",
        "exp2",
        "expm1",
        "hypot",
        "copysign",
    ),
    *("arctan", "arctan2", "tanh", "sinh", "cosh", "arcsinh", "degrees", "radians"),
    *("floor", "ceil", "trunc", "rint", "minimum", "maximum", "clip"),
}
_NAN_OF_INFINITIES = frozenset({"add", "subtract", "multiply"})


def _is_finite(node: Node) -> bool:
    """Surely, as what is made of an integer is."""
    if node.op == "constant":
        return bool(np.isfinite(node.values))
    return node.op == "cast" and node.operands[0].dtype.kind != "f"


def _where(condition: Term, *sides: Term) -> Term:
    is_truth = [
        each.value.dtype == BOOL if isinstance(each.value, Node) else type(each.value) is bool for each in sides
    ]
    (test, is_unknown), dtype = _typed(condition, BOOL), BOOL if all(is_truth) else _float_type(sides)
    (first, first_gap), (second, second_gap) = (_typed(each, dtype) for each in sides)
    # So that filling the holes leaves none, as far as the type can tell.
    first_gap = FALSE if first_gap == negate(test) else first_gap
    second_gap = FALSE if second_gap == test else second_gap
    return Term(where(test, first, second), either(is_unknown, where(test, first_gap, second_gap)))


def _bitwise(tree: Call, terms: Sequence[Term]) -> Term:
    numbers = [each.value for each in terms if not isinstance(each.value, Node)]
    types = [each.value.dtype for each in terms if isinstance(each.value, Node)]
    kinds = {each.kind for each in types} | {{bool: "b", int: "i"}.get(type(each), "f") for each in numbers}
    dtype = np.result_type(*types) if types else np.dtype("?" if kinds == {"b"} else "i8")
    if "f" in kinds or dtype.kind == "f" or ("b" in kinds and (len(kinds) > 1 or "shift" in tree.name)):
        raise ExpressionError(
            "this takes comparisons, as in (a > 0) & (b > 0), or else integers with no scale, as in (flags & 8) != 0",
            tree.column,
        )
    for number in numbers:
        if as_pixel(number, dtype) is None:
            raise ExpressionError(f"{number} does not fit the image's type, {dtype}", tree.column)
    if tree.name == "left_shift" and not types:  # which would wrap round, as no other number does
        number, places = map(int, numbers)
        if not 0 <= places < 64:
            raise ExpressionError("this number is too large, or undefined", tree.column)
        return Term(number << places)
    values, absences = zip(*(_typed(each, dtype) for each in terms), strict=True)
    result = UFUNCS[getattr(np, tree.name)](*values)
    return Term(result if types else result.values.item(), functools.reduce(either, absences))


def _difference(first: Term, second: Term) -> Term:
    """Exact for every type of integer; only built-ins have it."""
    assert isinstance(first.value, Node) and isinstance(second.value, Node)
    dtype = first.value.dtype
    if dtype.kind == "f" or dtype.itemsize < 8:
        return _on_floats("subtract", [_typed(each, working_float(dtype)) for each in (first, second)])
    result = subtract(first.value, second.value)
    result = where(less(first.value, second.value), 0, result) if dtype.kind == "u" else result
    return Term(result, either(first.missing, second.missing))


def value_of(term: Term) -> tuple[Node, Node]:
    """With its type."""
    if isinstance(term.value, Node):
        return term.value, term.missing
    return _typed(term, BOOL if isinstance(term.value, bool) else _float_type([term]))


def marked(
    value: Node, missing: Node, dtype: DType, *, is_declared: bool, marker: int | None = None, is_marked: bool = False
) -> tuple[Node, Pixels]:
    """As pixels of `dtype`. Integers that may be missing are held in a wider type, unless they have a `marker`.

    `is_marked` asks for that though none can be missing.
    """
    value = saturate(value, dtype)
    if dtype.kind == "f":
        return where(missing, np.nan, value), Pixels(dtype, MissingPolicy(math.nan if is_declared else None))
    if missing == FALSE and marker is None and not is_marked:
        return value, Pixels(dtype, MissingPolicy())
    if marker is None and dtype.itemsize < 8:
        wide = np.dtype(f"i{2 * dtype.itemsize}")
        marker = int(np.iinfo(wide).min)
        return where(missing, marker, cast(value, wide)), Pixels(wide, MissingPolicy(marker, masked_type=dtype))
    marker = int(np.iinfo(dtype).min or np.iinfo(dtype).max) if marker is None else marker
    return where(missing, marker, _kept_off(value, marker)), Pixels(dtype, MissingPolicy(marker))


def patched(operands: Sequence[Pixels]) -> Node:
    """The first operand, bit for bit, with the second's pixels in its holes."""
    own, fills = (term_of(Name(number), operands) for number in range(2))
    pixels, raw = operands[0], outside_input(0, operands[0].dtype)
    value = cast(saturate(value_of(fills)[0], pixels.true_type), pixels.dtype)
    if (nodata := pixels.missing.nodata) is not None and not math.isnan(nodata):
        value = _kept_off(value, nodata)
    return where(both(own.missing, negate(fills.missing)), value, raw)


def _kept_off(value: Node, nodata: float) -> Node:
    return where(equal(computable(value), nodata), constant(neighbour_of(nodata, value.dtype), value.dtype), value)


def neighbour_of(nodata: float, dtype: DType) -> float:
    """What a present pixel becomes that would equal `nodata`. GDAL takes floats that are near nodata for it."""
    if dtype.kind == "f":
        info = np.finfo(dtype)
        share = max(2**-18, 2 * float(info.eps))
        return float(np.clip(nodata * (1 - share), info.min, info.max)) if nodata else float(info.smallest_normal)
    return 1 - nodata if dtype.kind == "b" else nodata - 1 if nodata == np.iinfo(dtype).max else nodata + 1

"""Leaves and element-by-element operations. Operands have one type, which a plain number takes on; nothing promotes.

Integers wrap around. Operations on constants are done at once, so that what cannot happen for a given image, such as
a missing pixel, leaves nothing in the kernel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilepipe.expressions.graph import DType, Node, vectors_under

BOOL, INT32, INT64, UINT16, UINT32, UINT64 = map(np.dtype, ("bool", "i4", "i8", "u2", "u4", "u8"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("f2", "f4", "f8"))

Operand = Node | int | float

# By their names in C, each with its NumPy function.
MATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "hypot")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "fmod")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "fabs", "copysign")},
    "pow": np.power,
}
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **MATH_FUNCTIONS,
    **{name: getattr(np, name) for name in (*COMPARISONS, "add", "subtract", "multiply", "divide", "negative")},
    # As in NumPy, the first two pass NaN on and the others ignore it.
    **{name: getattr(np, name) for name in ("minimum", "maximum", "fmin", "fmax")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    # For less than the type's width.
    "left_shift": np.left_shift,
    "right_shift": np.right_shift,
    # Of integers, towards zero. The divisor must not be 0, nor -1 for the type's least value.
    "quotient": lambda first, second: (first - np.fmod(first, second)) // second,
}
ELEMENTWISE = frozenset({*_IN_NUMPY, "cast", "reinterpret", "where"})


def constant(value: ArrayLike, dtype: DType) -> Node:
    data = np.array(value, dtype).ravel()
    bits = data.view(f"u{dtype.itemsize}")
    if not len(data) or (bits == bits[0]).all():
        data = np.array(data[0] if len(data) else 0, dtype)
    return Node("constant", dtype, data=data)


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


def pixels(positions: ArrayLike, dtype: DType, can_be_nan: bool, plane: int = 0) -> Node:
    data = np.array(positions, np.int32).ravel()
    return Node("pixel", dtype, (), (can_be_nan, plane), data[0, ...] if (data == data[0]).all() else data)


def outside_input(number: int, dtype: DType) -> Node:
    return Node("input", dtype, (), (number,))


def part(node: Node, number: int, dtype: DType) -> Node:
    return Node("part", dtype, [node], (number,))


def apply(op: str, *given: Operand) -> Node:
    dtype = next(each.dtype for each in given if isinstance(each, Node))
    operands = [_as_node(each, dtype) for each in given]
    assert dtype != FLOAT16, "kernels hold float16 only as bits"
    result_type = BOOL if op in COMPARISONS else dtype
    if all(operand.op == "constant" for operand in operands):
        with np.errstate(all="ignore"):
            return constant(_IN_NUMPY[op](*(operand.values for operand in operands)), result_type)
    if dtype == BOOL and op in ("and", "or"):
        deciding, neutral = (FALSE, TRUE) if op == "and" else (TRUE, FALSE)
        if deciding in operands or neutral in operands or operands[0] == operands[1]:
            return deciding if deciding in operands else operands[operands[0] == neutral]
    return Node(op, result_type, operands)


add, subtract, multiply, divide = (partial(apply, op) for op in ("add", "subtract", "multiply", "divide"))
less, less_equal, equal, not_equal = (partial(apply, op) for op in COMPARISONS)
minimum, maximum, both, either = (partial(apply, op) for op in ("minimum", "maximum", "and", "or"))


def negate(condition: Node) -> Node:
    if condition.op == "xor" and condition.operands[1] == TRUE:
        return condition.operands[0]
    return apply("xor", condition, TRUE)


def is_nan(node: Node) -> Node:
    while node.op == "cast" and node.dtype.kind == "f":
        node = node.operands[0]
    if node.dtype.kind != "f" or (node.op == "pixel" and not node.detail[0]):
        return FALSE
    if node.dtype == FLOAT16:
        return less(0x7C00, both(reinterpret(node, UINT16), 0x7FFF))
    return not_equal(node, node)


def where(condition: Node, first: Operand, second: Operand) -> Node:
    dtype = next(each.dtype for each in (first, second) if isinstance(each, Node))
    chosen, other = _as_node(first, dtype), _as_node(second, dtype)
    if condition in (TRUE, FALSE) or chosen == other:
        return chosen if condition == TRUE else other
    if condition.op == "constant" and _are_like_leaves([chosen, other]):
        return _like_leaf(chosen, np.where(condition.values, chosen.values, other.values))
    return Node("where", dtype, [condition, chosen, other])


def convert(node: Node, dtype: DType) -> Node:
    """As in C. A float must fit the integer that it becomes; `cast` in conversions.py has no such limits."""
    if node.dtype == dtype:
        return node
    if dtype == BOOL:
        return not_equal(node, 0)
    if node.op == "constant":
        with np.errstate(all="ignore"):
            return constant(node.values.astype(dtype), dtype)
    if node.op == "cast" and node.operands[0].dtype == BOOL:
        return convert(node.operands[0], dtype)
    return Node("cast", dtype, [node])


def reinterpret(node: Node, dtype: DType) -> Node:
    assert node.dtype.itemsize == dtype.itemsize and BOOL not in (node.dtype, dtype)
    if node.op == "constant":
        return constant(node.values.view(dtype), dtype)
    node = node.operands[0] if node.op == "reinterpret" else node
    return node if node.dtype == dtype else Node("reinterpret", dtype, [node])


def stack(numbers: Sequence[Node]) -> Node:
    first = numbers[0]
    if all(number == first for number in numbers):
        return first
    if _are_like_leaves(numbers):
        return _like_leaf(first, np.array([number.values for number in numbers]))
    return Node("stack", first.dtype, numbers)


def gather(node: Node, indices: NDArray[Any]) -> Node:
    """The elements of `node` at `indices`. Indexing moves down to the leaves, so it costs the kernel nothing."""
    indices = indices.ravel()
    if node.length is None or (len(indices) == node.length and (indices == np.arange(node.length)).all()):
        return node
    if not len(indices):
        return constant(0, node.dtype)
    done: dict[Node, Node] = {}
    for vector in vectors_under([node]):
        operands = [done.get(operand, operand) for operand in vector.operands]
        if vector.op == "stack":
            done[vector] = stack([operands[index] for index in indices.tolist()])
        elif vector.data is not None:
            done[vector] = _like_leaf(vector, vector.data[indices])
        else:
            done[vector] = where(*operands) if vector.op == "where" else vector.with_operands(operands)
    return done[node]


def limits(dtype: DType) -> tuple[Node, Node]:
    """The least and the greatest value."""
    if dtype.kind in "bf":
        return (FALSE, TRUE) if dtype == BOOL else (constant(-np.inf, dtype), constant(np.inf, dtype))
    return constant(np.iinfo(dtype).min, dtype), constant(np.iinfo(dtype).max, dtype)


def _are_like_leaves(nodes: Sequence[Node]) -> bool:
    kind = nodes[0].op, nodes[0].detail
    return kind[0] in ("constant", "pixel") and all((node.op, node.detail) == kind for node in nodes)


def _like_leaf(leaf: Node, data: NDArray[Any]) -> Node:
    return constant(data, leaf.dtype) if leaf.op == "constant" else pixels(data, leaf.dtype, *leaf.detail)


def _as_node(operand: Operand, dtype: DType) -> Node:
    node = operand if isinstance(operand, Node) else constant(operand, dtype)
    assert node.dtype == dtype, f"{node.dtype} beside {dtype}"
    return node

"""The nodes of a graph, and the ways to walk, rewrite and store one.

A node stands for one number, or for a vector of `length` numbers that no kernel ever stores: a reduction's loop
computes them one at a time. A number broadcasts against any vector. The kinds of node are:

    constant   `data`
    pixel      the window's pixels at `data`, which counts through its z, y, x box in row-major order; the detail
               says whether one can be NaN, and which of a kernel's staged planes they come from
    input      a value from outside, such as the result of another kernel
    stack      a vector of the operands, which are numbers
    part       one result of an operand that has several
    reduce, order, nth, ranked, separable   see reductions.py
    distinct, entry                         see classes.py
    fold, repeat, argument                  see loops.py
    call       the user's CUDA function, on the pixels of its operand
    others     element by element; see operations.py
"""

import hashlib
import pickle
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]
LOOPS = ("fold", "repeat")
_GIVE_NUMBERS = frozenset({"reduce", "order", "nth", "ranked", "separable", "distinct", "call", *LOOPS})


class Node:
    """Immutable. Nodes that compute the same are equal, so common subexpressions need no pass of their own."""

    __slots__ = ("data", "detail", "dtype", "key", "length", "op", "operands", "scopes")

    def __init__(
        self,
        op: str,
        dtype: DType,
        operands: Sequence["Node"] = (),
        detail: tuple[Any, ...] = (),
        data: NDArray[Any] | None = None,
    ) -> None:
        self.op, self.dtype, self.operands, self.detail, self.data = op, dtype, tuple(operands), detail, data
        content = hashlib.blake2b(f"{op} {dtype.name} {detail!r}".encode(), digest_size=16)
        if data is not None:
            content.update(data.tobytes())
        content.update(b"".join(operand.key for operand in operands))
        self.key: bytes = content.digest()

        self.length: int | None = None
        if op == "stack":
            self.length = len(operands)
        elif op not in _GIVE_NUMBERS:
            lengths = (operand.length for operand in operands if operand.length is not None)
            self.length = len(data) if data is not None and data.ndim else next(lengths, None)
        # The loops on whose state this node depends.
        self.scopes: frozenset[str] = frozenset().union(*(operand.scopes for operand in operands))
        if op == "argument":
            self.scopes = frozenset(detail[:1])
        elif op in LOOPS:
            self.scopes -= {detail[0]}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def values(self) -> NDArray[Any]:
        assert self.data is not None
        return self.data

    def with_operands(self, operands: Sequence["Node"]) -> "Node":
        return self if tuple(operands) == self.operands else Node(self.op, self.dtype, operands, self.detail, self.data)


def walk(roots: Iterable[Node], below: Callable[[Node], Iterable[Node]] = lambda node: node.operands) -> list[Node]:
    """Each node once, after those below it. No recursion: a user's Python loop makes a deep graph."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    waiting = [(root, False) for root in reversed(list(roots))]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            waiting.append((node, True))
            waiting.extend((operand, False) for operand in reversed(list(below(node))))
    return ordered


def vectors_under(roots: Iterable[Node]) -> list[Node]:
    """The vectors among `roots`, and those from which they are computed element by element."""
    nodes = walk(roots, lambda node: () if node.length is None else node.operands)
    return [node for node in nodes if node.length is not None]


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> tuple[Node, ...]:
    done = dict(replacements)
    for node in walk(roots, lambda node: () if node in replacements else node.operands):
        if node not in done:
            done[node] = node.with_operands([done[operand] for operand in node.operands])
    return tuple(done[root] for root in roots)


def rewrite(roots: Sequence[Node], change: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Passes each node through `change`, after its operands."""
    done: dict[Node, Node] = {}
    for node in walk(roots):
        done[node] = change(node.with_operands([done[operand] for operand in node.operands]))
    return tuple(done[root] for root in roots)


def pack(roots: Sequence[Node]) -> bytes:
    """Flat and small, for the way to a worker. Positions mostly rise in even steps, so their differences compress."""
    places = {node: place for place, node in enumerate(walk(roots))}
    rows = [
        (
            node.op,
            node.dtype.str,
            [places[operand] for operand in node.operands],
            node.detail,
            np.diff(node.values, prepend=np.int32(0)) if _holds_positions(node.op, node.data) else node.data,
        )
        for node in places
    ]
    return zlib.compress(pickle.dumps((rows, [places[root] for root in roots])), 1)


def unpack(packed: bytes) -> tuple[Node, ...]:
    rows, roots = pickle.loads(zlib.decompress(packed))
    nodes: list[Node] = []
    for op, dtype, operands, detail, data in rows:
        values = np.cumsum(data, dtype=np.int32) if _holds_positions(op, data) else data
        nodes.append(Node(op, np.dtype(dtype), [nodes[place] for place in operands], detail, values))
    return tuple(nodes[place] for place in roots)


def _holds_positions(op: str, data: NDArray[Any] | None) -> bool:
    return op in ("pixel", "ranked") and data is not None and data.ndim == 1

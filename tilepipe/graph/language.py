"""Parses an expression into a tree of calls. Python's parser reads it, and nothing evaluates it."""

import ast
import contextlib
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from tilepipe.errors import RequestError, suggestion

MOST_CHARACTERS, MOST_DEPTH = 20_000, 100
CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
PICKS = ("channel", "band")

_OF_ONE = (
    "negative positive absolute fabs sign sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh degrees radians floor ceil trunc rint signbit isinf "
    "isfinite invert logical_not missing"
)
_OF_TWO = (
    "add subtract multiply divide floor_divide remainder fmod power minimum maximum fmin fmax hypot arctan2 copysign "
    "heaviside logaddexp less less_equal greater greater_equal equal not_equal bitwise_and bitwise_or bitwise_xor "
    "left_shift right_shift logical_and logical_or logical_xor"
)
# By their counts of arguments.
ELEMENTWISE = {**dict.fromkeys(_OF_ONE.split(), 1), **dict.fromkeys(_OF_TWO.split(), 2), "where": 3, "clip": 3}
_SYNONYMS = {
    **{"abs": "absolute", "round": "rint", "pow": "power", "mod": "remainder", "true_divide": "divide"},
    **{"isnan": "missing", "rad2deg": "degrees", "deg2rad": "radians", "bitwise_not": "invert"},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_OPERATORS: dict[type, tuple[str, str]] = {
    **{ast.Add: ("add", "+"), ast.Sub: ("subtract", "-"), ast.Mult: ("multiply", "*"), ast.Div: ("divide", "/")},
    **{ast.FloorDiv: ("floor_divide", "//"), ast.Mod: ("remainder", "%"), ast.Pow: ("power", "**")},
    **{ast.BitAnd: ("bitwise_and", "&"), ast.BitOr: ("bitwise_or", "|"), ast.Invert: ("invert", "~")},
    **{ast.LShift: ("left_shift", "<<"), ast.RShift: ("right_shift", ">>")},
    **{ast.Lt: ("less", "<"), ast.LtE: ("less_equal", "<="), ast.Eq: ("equal", "==")},
    **{ast.Gt: ("greater", ">"), ast.GtE: ("greater_equal", ">="), ast.NotEq: ("not_equal", "!=")},
    **{ast.USub: ("negative", "-"), ast.UAdd: ("positive", "+")},
}
_SYMBOLS = dict(_OPERATORS.values())
_REFUSALS: dict[type, str] = {
    ast.Attribute: "there are no attributes or modules; write sqrt(x), not np.sqrt(x)",
    ast.Subscript: "there is no indexing; channel(x, 0) and band(x, 1) pick a channel",
    ast.BoolOp: "'and' and 'or' do not work on images; write (a > 0) & (b > 0), or use |",
    ast.Not: "'not' does not work on images; write ~(a > 0)",
    ast.IfExp: "'if' does not work on images; write where(condition, a, b)",
    ast.BitXor: "^ is neither a power nor an exclusive or here; use ** or bitwise_xor",
}


class Number(NamedTuple):
    value: bool | int | float
    column: int = 0


class Name(NamedTuple):
    """Of an image or a step; or the number of an operand."""

    name: str | int
    column: int = 0


class Call(NamedTuple):
    """`keywords` are None for a function of single pixels."""

    name: str
    arguments: tuple["Tree", ...]
    column: int = 0
    keywords: Mapping[str, Any] | None = None


Tree = Number | Name | Call


class ExpressionError(RequestError):
    """Its `column` counts from 0."""

    def __init__(self, message: str, column: int = 0) -> None:
        super().__init__(message)
        self.column = column


@contextlib.contextmanager
def pointing_into(text: str) -> Iterator[None]:
    try:
        yield
    except ExpressionError as error:
        first = max(0, error.column - 60)
        shown = "".join(each if each.isprintable() else " " for each in text[first : first + 110])
        raise RequestError(
            f"column {error.column + 1} of the expression: {error}\n    {shown}\n    {' ' * (error.column - first)}^"
        ) from None


@contextlib.contextmanager
def blaming(tree: Tree) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ExpressionError(str(error), getattr(error, "column", tree.column)) from error


def parse(text: object, names: Collection[str] | None, filters: Mapping[str, str | None]) -> Tree:
    """With no `names`, any will do. Each of `filters` has the name of its parameter, if it needs one."""
    if not isinstance(text, str) or not text.strip():
        raise RequestError('the expression must be text, such as "input - median(input, size=51)"')
    if len(text) > MOST_CHARACTERS:
        raise RequestError(f"the expression has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
    with pointing_into(text):
        return _Parser(text, names, filters).whole()


def walk(tree: Tree) -> Iterator[Tree]:
    yield tree
    for argument in tree.arguments if isinstance(tree, Call) else ():
        yield from walk(argument)


def printed(tree: Tree, names: Mapping[Any, str] | None = None, *, is_inner: bool = False) -> str:
    """Records hold this, so it must not change. An operand with no name is #0, #1 and so on."""
    if not isinstance(tree, Call):
        if isinstance(tree, Name):
            return (names or {}).get(tree.name, f"#{tree.name}")
        return f"({tree.value!r})" if is_inner and str(tree.value).startswith("-") else repr(tree.value)
    parts = [printed(each, names, is_inner=tree.name in _SYMBOLS) for each in tree.arguments]
    if (symbol := _SYMBOLS.get(tree.name)) is None:
        return f"{tree.name}({', '.join(parts)})"
    text = f" {symbol} ".join(parts) if len(parts) > 1 else symbol + parts[0]
    return f"({text})" if is_inner else text


class _Parser:
    def __init__(self, text: str, names: Collection[str] | None, filters: Mapping[str, str | None]) -> None:
        line = "".join(" " if each.isspace() else each for each in text)
        self._line, self._indent = line.strip(), len(line) - len(line.lstrip())
        self._names, self._filters, self._bytes = names, filters, self._line.encode(errors="replace")

    def whole(self) -> Tree:
        try:
            with warnings.catch_warnings(action="ignore"):
                root = ast.parse(self._line, mode="eval").body
        except (RecursionError, MemoryError):
            raise ExpressionError(f"it is nested more than {MOST_DEPTH} deep") from None
        except SyntaxError as error:
            hint = "; put a length in quotes, as in size='25um'" * ("decimal literal" in error.msg)
            column = min((error.offset or len(self._line) + 1) - 1, len(self._line))
            raise ExpressionError(error.msg.split(". ")[0][:100] + hint, self._indent + column) from None
        except ValueError:
            raise ExpressionError("it holds a character that is no text") from None
        last = max(getattr(each, "end_col_offset", 0) for each in ast.walk(root))
        if b"#" in self._bytes[last:]:
            raise ExpressionError("an expression has no comments", self._column(self._bytes.index(b"#", last)))
        return self._tree(root, 0)

    def _column(self, offset: int) -> int:
        return self._indent + len(self._bytes[:offset].decode(errors="replace"))

    def _mistake(self, node: ast.expr | ast.keyword, message: str) -> ExpressionError:
        return ExpressionError(message, self._column(node.col_offset))

    def _tree(self, node: ast.expr, depth: int) -> Tree:
        if depth > MOST_DEPTH:
            raise self._mistake(node, f"it is nested more than {MOST_DEPTH} deep; split it into steps")
        column = self._column(node.col_offset)
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            if abs(node.value) >= 2**1023:
                raise self._mistake(node, "this number is too large")
            return Number(node.value, column)
        if isinstance(node, ast.Name):
            return self._name(node)
        if isinstance(node, ast.Call):
            return self._call(node, depth)
        if isinstance(node, ast.Compare):
            return self._comparison(node, depth)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return self._operation(node.op, node.left, node.right, depth)
        if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
            return Call(_OPERATORS[type(node.op)][0], (self._tree(node.operand, depth + 1),), column)
        refusal = _REFUSALS.get(type(node)) or _REFUSALS.get(type(getattr(node, "op", None)))
        raise self._mistake(
            node, refusal or "only numbers, names, arithmetic, comparisons and functions may stand here"
        )

    def _operation(self, operator: ast.AST, left: ast.expr, right: ast.expr, depth: int) -> Call:
        name, symbol = _OPERATORS[type(operator)]
        column = self._column(self._bytes.index(symbol.encode(), left.end_col_offset))
        return Call(name, (self._tree(left, depth + 1), self._tree(right, depth + 1)), column)

    def _comparison(self, node: ast.Compare, depth: int) -> Tree:
        sides = [node.left, *node.comparators]
        if len(node.ops) > 2 or any(type(each) not in _OPERATORS for each in node.ops):
            raise self._mistake(node, "compare with < <= == != >= or >, and join comparisons as (a > 0) & (b > 0)")
        # In a > 1 & b > 2, Python takes 1 & b first.
        for side in sides[1:]:
            if isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr):
                is_enclosed = self._bytes[: side.col_offset].rstrip().endswith(b"(")
                if not is_enclosed or len(sides) > 2:
                    raise self._mistake(side, "& and | bind before a comparison; write (a > 0) & (b > 0)")
        if len(sides) > 2 and any(isinstance(each, ast.Compare) for each in ast.walk(sides[1])):
            raise self._mistake(node, "this is ambiguous; join comparisons as (a > 0) & (b > 0)")
        first, *rest = (self._operation(*each, depth) for each in zip(node.ops, sides, sides[1:], strict=False))
        return Call("bitwise_and", (first, *rest), first.column) if rest else first

    def _name(self, node: ast.Name) -> Tree:
        column, names = self._column(node.col_offset), self._names
        if node.id in CONSTANTS:
            return Number(CONSTANTS[node.id], column)
        if names is not None and node.id not in names:
            hint = suggestion(node.id, [*names, *CONSTANTS])
            raise self._mistake(node, f"{node.id!r} is no image or earlier step; {hint}use one of: {', '.join(names)}")
        return Name(node.id, column)

    def _call(self, node: ast.Call, depth: int) -> Tree:
        if not isinstance(node.func, ast.Name):
            raise self._mistake(node, _REFUSALS.get(type(node.func), "only a function's name can be called"))
        name, column, given = _SYNONYMS.get(node.func.id, node.func.id), self._column(node.col_offset), node.args
        if name in ELEMENTWISE:
            if node.keywords or len(given) != ELEMENTWISE[name]:
                count = ("one argument", "two arguments", "three arguments")[ELEMENTWISE[name] - 1]
                raise self._mistake(node, f"{node.func.id} takes {count}, and no keywords")
            return Call(name, tuple(self._tree(each, depth + 1) for each in given), column)
        if name not in self._filters and name not in PICKS:
            hint = suggestion(name, [*self._filters, *ELEMENTWISE, *_SYNONYMS, *PICKS])
            raise self._mistake(node, f"there is no function {name!r}; {hint}see docs/expressions.md for the list")
        parameter = "which" if name in PICKS else self._filters[name]
        if name in PICKS and (len(given) != 2 or node.keywords):
            raise self._mistake(node, f"{name} takes an image and a number or a name, as in {name}(input, 1)")
        if name in ("min", "max") and len(given) > 1:
            raise self._mistake(
                node, f"{name} is a filter, as in {name}(a, size=5); of two images use {name}imum(a, b)"
            )
        if not 1 <= len(given) <= 1 + bool(parameter):
            example = f"{parameter}=..." if parameter else "size=5"
            raise self._mistake(node, f"{name} takes one image, and then keywords, as in {name}(input, {example})")
        keywords = {str(parameter): self._literal(each) for each in given[1:]}
        for keyword in node.keywords:
            if keyword.arg is None or keyword.arg in keywords:
                raise self._mistake(keyword, "each keyword must be written out, and only once")
            keywords[keyword.arg] = self._literal(keyword.value)
        return Call(name, (self._tree(given[0], depth + 1),), column, keywords)

    def _literal(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            if node.id not in CONSTANTS:
                raise self._mistake(node, f"put a word in quotes, as in {node.id!r}")
            return CONSTANTS[node.id]
        with contextlib.suppress(ValueError, TypeError, RecursionError, MemoryError):
            if not (isinstance(value := ast.literal_eval(node), str) and value.endswith(".npy")):
                return value
        raise self._mistake(node, "this must be a number, a text in quotes, or a list of them, and no file")

"""Rewrites a function's source, so that its branches and lookups go through joins.py.

Only code that has no effect but on variables and traced arrays is run on both sides. Any other branch stays as it is,
for paths.py to follow.
"""

import ast
import copy
import itertools
import linecache
import math
import types
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from tilepipe.geometry.silence import silenced

# Names that no user has, and that a class does not mangle.
JOINS, LOCALS, _SIDE = "__tilepipe__", "__tilepipe_locals__", "__tilepipe_side__"

_PURE_CALLS = frozenset(
    {*np.__all__, *dir(np.ndarray), *dir(math), "norm", "len", "int", "float", "range", "sorted", "zip", "enumerate"}
) - {"sort", "partition", "fill", "put", "resize", "insert", "load", "save", "savetxt", "copyto", "putmask", "place"}
_NUMPY = "np", "xp", "numpy"
_STATEMENTS = ast.Assign, ast.AugAssign, ast.If, ast.For, ast.Pass
_IMPURE = ast.NamedExpr, ast.Lambda, ast.Yield, ast.YieldFrom, ast.Await


def rewritten(code: types.CodeType) -> types.CodeType:
    """`code` itself if its source is lost, or has changed since."""
    linecache.checkcache(code.co_filename)
    return _rewritten(code, code.co_filename, "".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=64)
def _rewritten(code: types.CodeType, filename: str, source: str) -> types.CodeType:
    def functions(body: list[ast.stmt]) -> list[types.CodeType]:
        return list(_functions_in(compile(ast.Module(body, []), filename, "exec", dont_inherit=True)))

    try:
        with silenced():
            whole = ast.parse(source).body
            _mark_helpers(whole)
            own = next((each for each in whole if (each.end_lineno or 0) >= code.co_firstlineno), None)
            # A notebook compiles each statement alone, which gives other code than a module does.
            for others in ([each for each in whole if each.lineno < own.lineno], []) if own else ():
                assert own is not None
                if code in (plain := functions([*others, own])):
                    changed = ast.fix_missing_locations(_Rewriter().visit(copy.deepcopy(own)))
                    break
            else:
                return code
            found = functions([*others, changed])
    except SyntaxError:
        return code
    result = found[plain.index(code)] if len(found) == len(plain) else code
    return result if (result.co_name, result.co_freevars) == (code.co_name, code.co_freevars) else code


def _mark_helpers(module: list[ast.stmt]) -> None:
    """A call of the user's own `mean` may do anything."""
    defined = {each.name for each in _walk(module) if isinstance(each, ast.FunctionDef)}
    for call in (each for each in _walk(module) if isinstance(each, ast.Call)):
        is_numpys = getattr(getattr(call.func, "value", None), "id", None) in _NUMPY
        vars(call)["is_helper"] = not is_numpys and getattr(call.func, "id", getattr(call.func, "attr", "")) in defined


def _functions_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        if _SIDE not in inner.co_varnames:
            yield inner
        yield from _functions_in(inner)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers, self._shares_names = itertools.count(), True

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer = self._shares_names
        self._shares_names = any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(node))
        self.generic_visit(node)
        self._shares_names = outer
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        node.body = _without_continue(node.body)
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> Any:
        sides = [*node.body, *node.orelse]
        is_joined, names = not self._shares_names and _is_pure(sides), sorted(set(_assigned(sides)))
        node.test = _as_test(node.test)
        self.generic_visit(node)
        if not is_joined:
            return node
        branch, targets = f"{JOINS}{next(self._numbers)}__", ", ".join(names)
        statements: Any = ast.parse(
            f"{branch} = {JOINS}.Branch(None, *{names})\n"
            f"if {branch}.enter_first({LOCALS}()): pass\n"
            f"if {branch}.is_split: [{targets}] = {branch}.rewound({LOCALS}())\n"
            f"if {branch}.enter_second(): pass\n"
            f"if {branch}.is_split: [{targets}] = {branch}.joined({LOCALS}())\n"
        ).body
        for each in _walk(statements):
            ast.copy_location(each, node.test)
        statements[0].value.args[0] = node.test
        statements[1].body, statements[3].body = node.body, node.orelse or statements[3].body
        return statements

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or self._shares_names:
            return node
        return [ast.copy_location(ast.Expr(_call("changed", node, ast.Name(node.target.id, ast.Load()))), node), node]

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _call("Table" if isinstance(node.ctx, ast.Load) else "changed", node, node.value)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        is_joined, node.test = _is_pure([node.body, node.orelse]), _as_test(node.test)
        self.generic_visit(node)
        return _call("choose", node, node.test, _side(node.body), _side(node.orelse)) if is_joined else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        is_joined = _is_pure(node.values[1:])
        self.generic_visit(node)
        *others, result = node.values
        for value in reversed(others):
            result = _call("conjunction" if isinstance(node.op, ast.And) else "disjunction", node, value, _side(result))
        return result if is_joined else node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node.subject = _call("settled", node, node.subject)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        sides = node.left, node.comparators[0]
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot) and not any(map(_is_none, sides)):
            node.left, node.comparators[0] = (_call("settled", node, each) for each in sides)
        if len(node.ops) == 1 or not _is_pure(node.comparators):
            return self.generic_visit(node)
        pairs = zip(itertools.pairwise([node.left, *node.comparators]), node.ops, strict=True)
        links: list[ast.expr] = [
            ast.copy_location(ast.Compare(copy.deepcopy(left), [op], [right]), node) for (left, right), op in pairs
        ]
        return self.visit(ast.copy_location(ast.BoolOp(ast.And(), links), node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """What a comprehension's `if` leaves out adds nothing to its sum, or to its length."""
        name, items = getattr(node.func, "id", None), node.args[0] if len(node.args) == 1 else None
        if name not in ("sum", "len") or node.keywords or not isinstance(items, ast.GeneratorExp | ast.ListComp):
            return self.generic_visit(node)
        if (last := items.generators[-1]).ifs and _is_pure([items.elt]):
            items.elt = items.elt if name == "sum" else ast.Constant(1)
            for test in reversed(last.ifs):
                items.elt = ast.copy_location(ast.IfExp(test, items.elt, ast.Constant(0)), test)
            last.ifs, node.func = [], ast.Name("sum", ast.Load())
        return self.generic_visit(node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _call("negation", node, self.visit(_as_test(node.operand)))


def _as_test(node: ast.expr) -> ast.expr:
    """Only the truth of its parts counts, so their types need not agree."""
    if isinstance(node, ast.BoolOp):
        node.values = [_call("truth", each, _as_test(each)) for each in node.values]
    return node


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _without_continue(body: list[ast.stmt]) -> list[ast.stmt]:
    for number, each in enumerate(body):
        if isinstance(each, ast.If) and not each.orelse and isinstance(each.body[-1], ast.Continue):
            each.body[-1] = ast.copy_location(ast.Pass(), each.body[-1])
            each.orelse = _without_continue(body[number + 1 :])
            return body[: number + 1]
    return body


def _is_pure(nodes: Iterable[ast.AST]) -> bool:
    for node in _walk(nodes):
        if isinstance(node, _IMPURE) or (isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS)):
            return False
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(node, ast.Call) and not _is_pure_call(node):
            return False
    return True


def _is_pure_call(node: ast.Call) -> bool:
    owner, name = getattr(getattr(node.func, "value", None), "id", None), getattr(node.func, "attr", None)
    if isinstance(node.func, ast.Name):
        name = node.func.id
    # A list's `append` has the name of a function of NumPy's.
    is_pure = owner == JOINS or (name in _PURE_CALLS and (name != "append" or owner in _NUMPY))
    return is_pure and not vars(node).get("is_helper") and all(each.arg != "out" for each in node.keywords)


def _assigned(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.comprehension):
            yield from _assigned(ast.iter_child_nodes(node))


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (each for node in nodes for each in ast.walk(node))


def _call(name: str, place: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(JOINS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


def _side(value: ast.expr) -> ast.expr:
    """Its parameter tells it from the user's own lambdas."""
    return ast.copy_location(ast.Lambda(ast.arguments([], [], ast.arg(_SIDE), [], [], None, []), value), value)

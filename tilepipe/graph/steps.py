"""From the steps that users write to a graph."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilepipe import values
from tilepipe.errors import RequestError, suggestion
from tilepipe.graph import language
from tilepipe.graph.builder import Builder, Value
from tilepipe.graph.catalogue import FILTERS, PARAMETERS
from tilepipe.graph.channels import blended, picked
from tilepipe.graph.composites.composite import Composite
from tilepipe.graph.function_steps import FUNCTION_KEYS, through_function
from tilepipe.graph.graph import INPUT
from tilepipe.graph.language import Call, Name, Tree
from tilepipe.graph.ops import Pixels
from tilepipe.graph.reduction_steps import reduced
from tilepipe.graph.scene import Image, NeedsImageError, Scene
from tilepipe.graph.step_work import DEFAULTS, StepWork
from tilepipe.ops.catalogue import check_name, define
from tilepipe.ops.formula import Definition
from tilepipe.ops.missing import MissingPolicy

StepSpec = Mapping[str, Any]

KINDS = ("filter", "calc", "function")
LINKS = ("name", "from")
_CALC_KEYS = ("calc", "dtype", "channels")


def kind_of(spec: StepSpec) -> str:
    if len(kinds := [kind for kind in KINDS if spec.get(kind) is not None]) != 1:
        raise RequestError(
            f"a step has one of filter, calc and function, not {' and '.join(kinds)}"
            if kinds
            else "the step names no filter; add one, as in 'filter: median', or else calc or function"
        )
    return kinds[0]


def keys_of(spec: StepSpec) -> tuple[str, ...]:
    """All that such a step may have."""
    if (kind := kind_of(spec)) != "filter":
        return *(_CALC_KEYS if kind == "calc" else FUNCTION_KEYS), *LINKS
    declared = FILTERS.get(check_name(spec["filter"], FILTERS))
    return "filter", *(declared.parameters() if declared else ()), *DEFAULTS, *LINKS


def check_keys(spec: StepSpec) -> None:
    known, kind = keys_of(spec), kind_of(spec)
    for key in (key for key in spec if key not in known and key not in KINDS):
        what = f"the {getattr(spec[kind], '__name__', spec[kind])} filter" if kind == "filter" else f"a {kind} step"
        listed = ", ".join(each for each in known if each not in (kind, *LINKS))
        hint = suggestion(key, known).replace("Otherwise ", "")
        raise RequestError(f"{what} takes no {key!r}; {hint}it takes: {listed}")
    if not isinstance(args := spec.get("args", {}), Mapping) or not all(isinstance(key, str) for key in args):
        raise RequestError(f"args {args!r} must be a mapping from names to values")


def applied(step: StepWork, image: Value, named: Mapping[str, Value], tree: Tree | None = None) -> Value:
    """`image` is what a filter or a function works on. An expression has its `tree`, and takes `named` values."""
    builder, spec, dtype = step.builder, step.spec, step.dtype
    channels = None if spec.get("channels") is None else values.words("channels", spec["channels"])
    if tree is not None:
        with language.pointing_into(spec["calc"]), language.blaming(tree):
            result = _Expression(step, named).whole(tree, dtype)
    else:
        is_for_holes = step.holes == "only" and spec.get("along") is None
        inner = replace(step.with_keys(dtype=None), wanted=dtype)
        if spec.get("function") is not None:
            result = through_function(inner, image)
        else:
            result = _filtered(replace(inner, widens=False) if is_for_holes else step, image, is_for_holes)
        if is_for_holes:
            result = _in_holes(step, builder.converted(image, dtype), result)
        result = builder.converted(result, dtype)
    if channels is None:
        return result
    image = builder.real(image) if tree is not None else image
    return blended(builder, result, builder.converted(image, dtype), channels)


def check_step(spec: StepSpec, names: Sequence[str] | None) -> None:
    """Finds every mistake that shows without an image. `names` are those of the images and the steps before it."""
    check_keys(spec)
    if spec.get("calc") is not None:
        tree = language.parse(spec["calc"], names, PARAMETERS)
        for call in (each for each in language.walk(tree) if isinstance(each, Call) and each.name in FILTERS):
            with language.pointing_into(spec["calc"]), language.blaming(call):
                check_step(_spec_of(call), None)
        return
    # Its type holds any cval.
    scene = Scene(tuple("tczyx"), {INPUT: Image((64,) * 5, Pixels(np.dtype("f8"), MissingPolicy()))}, is_stand_in=True)
    builder = Builder(replace(scene, spacing=dict.fromkeys(range(5), 1.0)))
    with contextlib.suppress(NeedsImageError):
        applied(StepWork(builder, spec), builder.image(INPUT), {})


def _in_holes(step: StepWork, image: Value, fills: Value) -> Value:
    if not image.pixels.can_be_missing:
        step.builder.notes.append("the image has no nodata value or mask, so with holes only it stays as it is")
        return image
    return step.builder.patched(image, fills)


def _filtered(step: StepWork, image: Value, is_for_holes: bool) -> Value:
    function, arguments = step.spec["filter"], dict(step.given["args"])
    declared = FILTERS.get(name := check_name(function, FILTERS))
    for key in (key for key in (declared.parameters() if declared else ()) if key in step.spec):
        if key in arguments:
            raise RequestError(f"{key} is given twice")
        arguments[key] = step.spec[key]
    inner = replace(step.with_keys(dtype=None), wanted=step.dtype)
    if step.given["along"] is not None:
        return reduced(inner, name, arguments, image)
    if declared is None:
        if Definition not in step.known:
            step.known[Definition] = define(function, arguments)
        return step.filter(step.known[Definition], image, is_for_holes=is_for_holes)
    frame, arguments = step.in_pixels(arguments) if declared.takes_lengths else (None, arguments)
    if isinstance(made := declared.of(arguments), Composite):
        return made.compose(inner, image, frame)
    assert isinstance(made, Definition)
    return step.filter(made, image, frame, is_for_holes=is_for_holes)


def _spec_of(call: Call) -> StepSpec:
    for key in (key for key in call.keywords or {} if key in (*KINDS, *LINKS, "args")):
        raise RequestError(f"{call.name} takes no {key!r} in an expression")
    check_keys(spec := {"filter": call.name, **(call.keywords or {})})
    return spec


class _Expression:
    """Filters and picks become operations of their own, and all that lies between them one."""

    def __init__(self, step: StepWork, named: Mapping[str, Value]) -> None:
        self._step, self._builder, self._named = step, step.builder, named

    def whole(self, tree: Tree, dtype: Any = None) -> Value:
        if isinstance(tree, Name) or (isinstance(tree, Call) and tree.keywords is not None):
            return self._builder.converted(self._builder.real(self._stored(tree)), dtype)
        operands: dict[str, Value] = {}
        rest = self._rest(tree, operands)
        if not operands:
            raise RequestError("the expression uses no image; call the input 'input'")
        with language.blaming(tree):
            return self._builder.arithmetic(rest, list(operands.values()), dtype, counts=True)

    def _stored(self, tree: Tree) -> Value:
        """Perhaps still without its scale, so that only the channels which are picked are given theirs."""
        if isinstance(tree, Name):
            return self._named[str(tree.name)]
        if not isinstance(tree, Call) or tree.keywords is None:
            return self.whole(tree)
        with language.blaming(tree):
            if tree.name in language.PICKS:
                first = language.PICKS.index(tree.name)
                return picked(self._builder, self._stored(tree.arguments[0]), tree.keywords["which"], first)
            result = applied(StepWork(self._builder, _spec_of(tree), widens=True), self.whole(tree.arguments[0]), {})
            return replace(result, label=tree.name)

    def _rest(self, tree: Tree, operands: dict[str, Value]) -> Tree:
        if isinstance(tree, Call) and tree.keywords is None:
            return tree._replace(arguments=tuple(self._rest(each, operands) for each in tree.arguments))
        if not isinstance(tree, Name | Call):
            return tree
        value = self.whole(tree)
        operands.setdefault(value.key, value)
        return Name(list(operands).index(value.key), tree.column)

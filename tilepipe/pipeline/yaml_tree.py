"""YAML as plain values that know their lines. PyYAML only composes the nodes, so no tag can build an object."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tilepipe.errors import RequestError, first_line

_MOST_BYTES = 10**6
_MOST_LEVELS = 16
_TOO_DEEP = f"values are nested past the limit of {_MOST_LEVELS} levels"
# With every alias written out.
_MOST_VALUES = 200_000
# YAML 1.2's words and numbers. PyYAML follows 1.1, in which 010 is eight, 1e3 is text and a folder called no is false.
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d{1,30}", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.inf|\.nan", re.ASCII | re.IGNORECASE)


class Item(NamedTuple):
    """`value` is a scalar, a list of items, or a dict of them. A scalar also has the `text` that spelled it.

    In a dict, an item's line is that of its key.
    """

    value: Any
    line: int
    text: str | None = None

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value


class MistakeError(RequestError):
    """Becomes a message with the file's name."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class _Loader(yaml.BaseLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        """YAML lets an anchor's name be used again, and PyYAML does not."""
        if not self.check_event(yaml.AliasEvent):
            self.anchors.pop(self.peek_event().anchor, None)
        return super().compose_node(parent, index)


def read_tree(path: Path) -> Item:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise RequestError(f"cannot read the pipeline {path}: {first_line(error)}") from error
    if len(content) > _MOST_BYTES:
        raise RequestError(f"{path} is past a pipeline file's limit of {_MOST_BYTES:,} bytes; use patterns for inputs")
    try:
        loader, roots = _Loader(content), []
        while loader.check_node():
            roots.append(_item(loader.get_node(), itertools.count(), 0))
            if len(roots) > 1 and roots[-1].text != "":
                raise MistakeError(roots[-1].line, "a second document begins; a pipeline file holds one")
        return roots[0] if roots else Item(None, 1)
    except RecursionError:
        raise MistakeError(loader.line + 1, _TOO_DEEP) from None
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise MistakeError(line, f"the file is not plain text ({error.reason}); save it as UTF-8") from error
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, content) from error


def _syntax_mistake(error: yaml.MarkedYAMLError, content: bytes) -> MistakeError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    text = b"".join(content.splitlines()[line - 1 : line])
    # It looks like a space, but joins the words around it, and so is noticed only on the next line.
    for number, each in list(enumerate(content.splitlines()[:line], 1))[-2:]:
        if re.search(rb"(^|[-:]) *\xc2\xa0", each.partition(b"#")[0]):
            return MistakeError(number, "this has a no-break space, as text from a web page may; type a plain one")
    # An unclosed bracket or quote is noticed only further down.
    if error.context_mark and re.search("flow|quoted|simple key", error.context or ""):
        line = error.context_mark.line + 1
    hint = "; put a value that starts with * or { in quotes" if re.search(rb"[-:\[,] *[*{]", text) else ""
    hint = "; indent with spaces" if b"\t" in text else hint
    return MistakeError(
        line, f"this is not valid YAML ({', '.join(filter(None, [error.context, error.problem]))}){hint}"
    )


def _item(node: Any, counter: Iterator[int], depth: int) -> Item:
    """An alias is written out anew, so it counts against the limits each time."""
    line = node.start_mark.line + 1
    if node.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "seq", "map"):
        raise MistakeError(line, f"the tag {node.tag} is not allowed; write plain values")
    if next(counter) > _MOST_VALUES:
        raise MistakeError(line, f"with its aliases, the file holds more than the limit of {_MOST_VALUES:,} values")
    if isinstance(node, yaml.ScalarNode):
        return Item(node.value if node.style else _scalar(node.value), line, node.value)
    if depth >= _MOST_LEVELS:
        raise MistakeError(line, _TOO_DEEP)
    is_list = isinstance(node, yaml.SequenceNode)
    children = [_item(each, counter, depth + 1) for each in (node.value if is_list else itertools.chain(*node.value))]
    return Item(children if is_list else _mapping(children), line)


def _mapping(children: list[Item]) -> dict[str, Item]:
    items: dict[str, Item] = {}
    for key, item in zip(children[::2], children[1::2], strict=True):
        if key.text is None:
            raise MistakeError(key.line, "a key must be a word; put a value that starts with { in quotes")
        if key.text in items:
            raise MistakeError(key.line, f"{key.text} is given twice, here and on line {items[key.text].line}")
        items[key.text] = item._replace(line=key.line)
    shared = items.pop("<<", None)
    if shared is not None and not isinstance(shared.value, dict):
        raise MistakeError(shared.line, "<< takes one mapping, as in <<: *defaults")
    return items if shared is None else {**shared.value, **items}


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(re.sub(r"\.(?=[inIN])", "", text)) if _FLOAT.fullmatch(text) else text

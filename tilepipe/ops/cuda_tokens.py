"""CUDA C++ without its comments and spacing, which are no part of what it computes."""

import hashlib
import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""
    (?P<gap> (?: [ \t\f\v] | //[^\n]* | /\*.*?\*/ )+ )
    | (?:u8|[uUL])? R"(?P<delimiter>[^(\s]*)\(.*?\)(?P=delimiter)"
    | (?:u8|[uUL])? (?: "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' )
    | \.?\d (?: [eEpP][+-] | '?\w | \. )*
    | \w+
    | <<=? | >>=? | ->\*? | \.\.\. | \.\* | :: | \#\# | \+\+ | -- | && | \|\| | [-+*/%^&|<>=!]=
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


def code_hash(text: str) -> str:
    """The same for two texts that differ only in comments and spacing."""
    tokens = list(_tokens("\n".join(re.split(r"\r\n?|\n", text)).replace("\\\n", "") + "\n"))
    return hashlib.blake2b(repr(text if "__LINE__" in tokens else tokens).encode(), digest_size=16).hexdigest()


def _tokens(text: str) -> Iterator[str]:
    """A directive ends with its line, and a space before a bracket decides whether a macro has parameters."""
    is_directive = follows_gap = False
    for match in _TOKEN.finditer(text):
        token = match[0]
        is_directive |= token == "#"
        if not match["gap"] and (is_directive or token != "\n"):
            yield " (" if is_directive and follows_gap and token == "(" else token
        is_directive &= token != "\n"
        follows_gap = bool(match["gap"])

"""Names a bucket or a web server, in a form that tasks may carry: with no key, token or query in it."""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tilepipe.errors import AccessError

CLOUDS, WEB = ("s3", "gs", "az"), ("http", "https")

Signing = Literal["always", "if possible", "never"]


class Secrets(NamedTuple):
    """The parts of a web address that may grant access."""

    user: str = ""  # with the password
    query: str = ""


# By their handles. They stay in this process, but for the workers that it starts itself.
known_secrets: dict[str, Secrets] = {}
_handles: dict[Secrets, str] = {}


@dataclass(frozen=True, order=True)
class Bucket:
    scheme: str
    name: str  # or host
    handle: str = ""  # of its secrets
    signing: Signing = field(default="always", compare=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}"

    @property
    def is_web(self) -> bool:
        """It cannot then be listed or written."""
        return self.scheme in WEB

    @property
    def secrets(self) -> Secrets:
        if self.handle and self.handle not in known_secrets:
            raise AccessError(f"a URL of {self} has a query or a password, which is not sent to another process")
        return known_secrets.get(self.handle, Secrets())


def handle_of(secrets: Secrets) -> str:
    if not any(secrets):
        return ""
    known_secrets[handle := _handles.setdefault(secrets, os.urandom(8).hex())] = secrets
    return handle

"""The key of a local cluster. Any user of the machine can reach loopback, so its nodes ask for one."""

import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

from distributed import Security


class _Socket(ssl.SSLSocket):
    """Python 3.15 leaves a system call's error in OpenSSL's queue, and then blames it on the thread's next socket."""

    def send(self, *arguments: Any) -> int:
        with _errors_cleared():
            return super().send(*arguments)

    def recv_into(self, *arguments: Any) -> int:  # type: ignore[override]
        with _errors_cleared():
            return super().recv_into(*arguments)

    def do_handshake(self, block: bool = False) -> None:
        with _errors_cleared():
            super().do_handshake(block)


@contextlib.contextmanager
def _errors_cleared() -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        with contextlib.suppress(ssl.SSLError):  # raising that empties the queue
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
        raise


class _Credentials(Security):  # type: ignore[misc]
    def get_connection_args(self, role: str) -> Any:
        return _with_our_sockets(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> Any:
        return _with_our_sockets(super().get_listen_args(role))


def _with_our_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _Socket
    return arguments


def new_credentials() -> Any:
    """For mutual TLS within one cluster. They reach a worker through a pipe, and take none of the user's settings."""
    return _Credentials.temporary(tls_min_version=ssl.TLSVersion.TLSv1_3, tls_max_version=None, tls_ciphers=None)

"""A proxy on loopback that makes a server on loopback slow and unreliable, and counts what passes."""

import contextlib
import http.client
import random
import select
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.servers import LoopbackServer, QuietHandler

FAULTS = "503", "reset", "cut", "lost"
_REFUSALS = {"503": "SlowDown", "429": "TooManyRequests", "403": "AccessDenied", "301": "PermanentRedirect"}


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]  # by their names in lower case
    fetched: int = 0  # bytes of the reply's body


class Proxy(LoopbackServer):
    """`watch` sees each request before it is passed on. It may hold it back, or give a fault for it."""

    def __init__(self, upstream: int, *, delay: float = 0, failing: float = 0, seed: int = 0) -> None:
        self.upstream, self.delay, self.failing = upstream, delay, failing
        self.watch: Callable[[Request], str | None] = lambda request: None
        self.requests: list[Request] = []
        self.faults = Counter[str]()
        self._random, self._lock = random.Random(seed), threading.Lock()
        super().__init__(_Handler)

    def fault_for(self, request: Request) -> str | None:
        fault = self.watch(request) or None
        with self._lock:
            if fault is None and self._random.random() < self.failing:
                fault = self._random.choice(FAULTS)
            self.faults.update(filter(None, [fault]))
        return fault

    def exchange(
        self, connection: http.client.HTTPConnection, request: Request, body: bytes
    ) -> tuple[int, bytes, dict[str, str]]:
        if connection.sock is not None:
            (poll := select.poll()).register(connection.sock, select.POLLIN)
            if poll.poll(0):
                connection.close()  # the server has
        connection.request(request.method, request.path, body or None, request.headers)
        response = connection.getresponse()
        headers = {name.lower(): value for name, value in response.getheaders()}
        headers = {name: value for name, value in headers.items() if name not in ("transfer-encoding", "connection")}
        content = response.read()
        if response.status == 412:
            connection.close()  # MinIO is about to, and does not say so
        return response.status, content, headers


class _Handler(QuietHandler):
    def handle(self) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as self._upstream:
            super().handle()

    def do_GET(self) -> None:
        proxy, length = self.server, int(self.headers["content-length"] or 0)
        if len(body := self.rfile.read(length)) < length:
            return self._reset()
        request = Request(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        fault = proxy.fault_for(request)
        time.sleep(proxy.delay)
        if fault == "reset" or fault in _REFUSALS:
            proxy.requests.append(request)
            body = f"<Error><Code>{_REFUSALS.get(fault)}</Code></Error>".encode()
            return self._reset() if fault == "reset" else self.reply(int(fault), body)
        status, content, headers = proxy.exchange(self._upstream, request, body)
        proxy.requests.append(request._replace(fetched=len(content)))
        if fault == "lost" or (fault == "cut" and not content):
            return self._reset()
        self.reply(status, content, headers, len(content) // 2 if fault == "cut" else None)
        self.close_connection = fault == "cut"
        return None

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

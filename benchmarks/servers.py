"""Object stores and a file server on loopback, for the tests and the benchmarks."""

import base64
import contextlib
import datetime
import email.utils
import hmac
import http.client
import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote, urlsplit

KEY, SECRET = "tilepipe-test-key", "tilepipe-test-secret-0123456789"
ACCOUNT, ACCOUNT_KEY = "tilepipe", base64.b64encode(SECRET.encode()).decode()
_START_SECONDS = 120
NO_CREDENTIALS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull),
}
# Those of the clouds' libraries, which could lead away from loopback.
_VARIABLES = re.compile(
    r"(AWS|AZURE|AZURITE|GOOGLE|CLOUDSDK|BOTO)_.*|STORAGE_EMULATOR_HOST|(HTTPS?|ALL)_PROXY", re.IGNORECASE
)


def cloud_variables() -> list[str]:
    return list(filter(_VARIABLES.fullmatch, os.environ))


def s3_environment(port: int) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        **NO_CREDENTIALS,
    }


def azure_environment(port: int) -> dict[str, str]:
    parts = f"AccountName={ACCOUNT}", f"AccountKey={ACCOUNT_KEY}", f"BlobEndpoint=http://127.0.0.1:{port}/{ACCOUNT}"
    return {"AZURE_STORAGE_CONNECTION_STRING": ";".join(parts), **NO_CREDENTIALS}


def s3_client(port: int) -> Any:
    """Another client than the one that tilepipe has."""
    import botocore.session

    settings = {"profile": (None, None, None, None), "config_file": (None, None, os.devnull, None)}
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return botocore.session.Session(settings).create_client(
        "s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys
    )


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Gives its port."""
    port, switches = _free_port(), dict.fromkeys(["MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"], "off")
    command = ["minio", "server", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs", folder / "data"]
    with _serving(command, {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, **switches}) as process:
        _wait_for(process, port, "/minio/health/cluster", 200)
        yield port


@contextlib.contextmanager
def azurite(folder: Path) -> Iterator[int]:
    port, switches = _free_port(), ["--silent", "--disableTelemetry", "--skipApiVersionCheck", "--location", folder]
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, *switches]
    with _serving(command, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}) as process:
        _wait_for(process, port, "/", 400)
        yield port


def create_container(port: int, name: str) -> None:
    """Signed as Azure's "Authorize with Shared Key" describes."""
    now = email.utils.format_datetime(datetime.datetime.now(datetime.UTC), usegmt=True)
    headers = {"x-ms-date": now, "x-ms-version": "2023-11-03"}
    signed = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{ACCOUNT}/{ACCOUNT}/{name}", "restype:container"]
    signature = base64.b64encode(hmac.digest(SECRET.encode(), "\n".join(signed).encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
    assert _status(port, "PUT", f"/{ACCOUNT}/{name}?restype=container", headers) == 201


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Clients are killed, and hang up."""


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Any

    def reply(self, status: int, body: bytes = b"", headers: Any = (), sent: int | None = None) -> None:
        """Only `sent` bytes of the body go out."""
        self.send_response_only(status)
        for name, value in {"content-length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])

    def log_message(self, *_: object) -> None:
        pass


class FileServer(LoopbackServer):
    """Serves a folder as a web server does. If it has a `query`, it refuses a request that lacks it."""

    def __init__(self, folder: Path, *, has_ranges: bool = True, has_tags: bool = True, query: str = "") -> None:
        self.folder, self.has_ranges, self.has_tags, self.query = folder, has_ranges, has_tags, query
        self.requests: list[str] = []
        super().__init__(_FileHandler)


class _FileHandler(QuietHandler):
    page: ClassVar = b"<html>An index</html>", {"content-type": "text/html"}

    def do_GET(self) -> None:
        server, url = self.server, urlsplit(self.path)
        server.requests.append(url.path)
        path = server.folder / unquote(url.path).lstrip("/")
        if url.query != server.query:
            return self.reply(403, f"{self.path} is denied".encode())
        if not path.is_file():
            return self.reply(200, *self.page) if path.is_dir() else self.reply(404)
        with path.open("rb") as file:
            size, time = (status := os.fstat(file.fileno())).st_size, status.st_mtime_ns
            headers = {"last-modified": email.utils.formatdate(time / 1e9, usegmt=True)}
            headers |= {"etag": f'"{time:x}-{size:x}"'} if server.has_tags else {}
            if not (server.has_ranges and (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["range"] or ""))):
                return self.reply(200, file.read(), headers)
            start = int(asked[1] or max(0, size - int(asked[2])))
            stop = min(size, int(asked[2]) + 1) if asked[1] and asked[2] else size
            if start >= size:
                return self.reply(416)
            headers["content-range"] = f"bytes {start}-{stop - 1}/{size}"
            return self.reply(206, os.pread(file.fileno(), stop - start, start), headers)

    do_HEAD = do_GET


@contextlib.contextmanager
def _serving(command: Sequence[object], environment: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=os.environ | environment, **quiet) as process:
        try:
            yield process
        finally:
            process.kill()


def _wait_for(process: subprocess.Popen[bytes], port: int, path: str, status: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if _status(port, "GET", path, {}) == status:
                return
        time.sleep(0.1)
    raise RuntimeError(f"{process.args} did not start")


def _status(port: int, method: str, path: str, headers: dict[str, str]) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]

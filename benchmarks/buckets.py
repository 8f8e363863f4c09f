"""A new bucket behind a proxy, and a way into it that is not tilepipe's."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.commands import temporary_folder
from benchmarks.proxy import Proxy
from benchmarks.servers import cloud_variables, minio, s3_client, s3_environment


class S3Bucket:
    scheme = "s3"

    def __init__(self, port: int, proxy: Proxy) -> None:
        self.name, self.proxy = f"b{uuid.uuid4().hex[:12]}", proxy
        self.url, self._client = f"{self.scheme}://{self.name}", self._created(port)

    @property
    def environment(self) -> dict[str, str]:
        """For tilepipe, whose requests then pass the proxy."""
        return s3_environment(self.proxy.port)

    def put(self, key: str, content: bytes) -> None:
        self._client.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key: str) -> bytes:
        return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self.name, Key=key)

    def names(self, prefix: str = "") -> list[str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix.rstrip("."))
        return [each["Key"] for page in pages for each in page.get("Contents", ()) if each["Key"].startswith(prefix)]

    def allow_anyone(self, *actions: str) -> None:
        resources = [f"arn:aws:s3:::{self.name}{rest}" for rest in ("", "/*")]
        allowed = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": actions, "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
        self._client.put_bucket_policy(Bucket=self.name, Policy=policy)

    def signed_url(self, key: str) -> str:
        return self._client.generate_presigned_url("get_object", {"Bucket": self.name, "Key": key})

    def upload(self, path: Path, key: str | None = None) -> str:
        """A file or a folder. Gives its URL."""
        key = key or path.name
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self.put(str(key / file.relative_to(path)), file.read_bytes())
        return f"{self.url}/{key}"

    def contents(self, key: str) -> dict[str, bytes]:
        """Of an object or a folder."""
        return {name: self.get(name) for name in self.names(key) if name == key or name.startswith(f"{key}/")}

    def download(self, key: str, folder: Path) -> Path:
        """Into a folder of its own."""
        folder /= uuid.uuid4().hex
        for name, content in self.contents(key).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder / key

    def _created(self, port: int) -> Any:
        (client := s3_client(port)).create_bucket(Bucket=self.name)
        return client


@contextlib.contextmanager
def own_bucket() -> Iterator[tuple[S3Bucket, Path]]:
    """On a MinIO of its own, which this process and its children then use; and a temporary folder."""
    with temporary_folder() as folder, mock.patch.dict(os.environ), minio(folder) as port, Proxy(port) as proxy:
        for name in cloud_variables():
            del os.environ[name]
        os.environ.update((bucket := S3Bucket(port, proxy)).environment)
        yield bucket, folder

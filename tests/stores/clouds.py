"""Buckets of the other two clouds, with the interface of the one for S3."""

import re

import obstore
from obstore.store import AzureStore

from benchmarks.buckets import S3Bucket
from benchmarks.proxy import Proxy
from benchmarks.servers import ACCOUNT, ACCOUNT_KEY, SECRET, azure_environment, create_container


class AzureBucket(S3Bucket):
    scheme = "az"

    @property
    def environment(self):
        return azure_environment(self.proxy.port)

    def put(self, key, content):
        obstore.put(self._client, key, content)

    def get(self, key):
        return bytes(obstore.get(self._client, key).bytes())

    def delete(self, key):
        obstore.delete(self._client, key)

    def names(self, prefix=""):
        return [each["path"] for each in obstore.list(self._client).collect() if each["path"].startswith(prefix)]

    def _created(self, port):
        create_container(port, self.name)
        keys = {"account_name": ACCOUNT, "account_key": ACCOUNT_KEY, "endpoint": f"http://127.0.0.1:{port}/{ACCOUNT}"}
        return AzureStore(self.name, client_options={"allow_http": True}, **keys)


class GoogleBucket(S3Bucket):
    scheme = "gs"

    def __init__(self, port, proxy):
        super().__init__(port, proxy)
        self.allow_anyone("s3:*")

    @property
    def environment(self):
        return {"STORAGE_EMULATOR_HOST": self.proxy.url, "GOOGLE_BEARER_TOKEN": SECRET}


class GoogleProxy(Proxy):
    """A stand-in for the XML API of GCS: it turns its token, generations and copies into what MinIO knows."""

    def exchange(self, connection, request, body):
        headers = dict(request.headers)
        if headers.pop("authorization", None) != f"Bearer {SECRET}":
            return 401, b"<Error><Code>AuthenticationRequired</Code></Error>", {}
        if (generation := headers.pop("x-goog-if-generation-match", None)) is not None:
            headers |= {"if-none-match": "*"} if generation == "0" else {"if-match": f'"{int(generation):032x}"'}
        if (source := headers.pop("x-goog-copy-source", None)) is not None:
            headers["x-amz-copy-source"] = source
        status, content, told = super().exchange(connection, request._replace(headers=headers), body)
        if tag := re.match(r'"([0-9a-f]{32})', told.get("etag", "")):
            told["x-goog-generation"] = str(int(tag[1], 16))
        return status, content, told

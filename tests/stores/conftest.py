import contextlib
import os
import shutil

import pytest

from benchmarks import servers
from benchmarks.buckets import S3Bucket
from benchmarks.proxy import Proxy
from tests.stores.clouds import AzureBucket, GoogleBucket, GoogleProxy
from tilepipe.storage import lease


def serving(program, start, tmp_path_factory):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("TILEPIPE_REQUIRE_STORES") else pytest.skip)(f"{program} is not on the path")
    with start(tmp_path_factory.mktemp(program)) as port:
        yield port


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    yield from serving("minio", servers.minio, tmp_path_factory)


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    yield from serving("azurite-blob", servers.azurite, tmp_path_factory)


@pytest.fixture
def new_bucket(request, monkeypatch):
    """Gives a function that makes one of a kind, and points tilepipe at it."""
    with contextlib.ExitStack() as stack:

        def make(scheme):
            kind = {"s3": S3Bucket, "gs": GoogleBucket, "az": AzureBucket}[scheme]
            port = request.getfixturevalue("azurite" if scheme == "az" else "minio")
            bucket = kind(port, stack.enter_context((GoogleProxy if scheme == "gs" else Proxy)(port)))
            for name, value in bucket.environment.items():
                monkeypatch.setenv(name, value)
            return bucket

        yield make


@pytest.fixture
def bucket(new_bucket):
    return new_bucket("s3")


@pytest.fixture(params=["s3", "gs", pytest.param("az", marks=pytest.mark.slow)])
def any_bucket(request, new_bucket):
    return new_bucket(request.param)


@pytest.fixture
def web(tmp_path):
    with servers.FileServer(tmp_path) as server:
        yield server


@pytest.fixture
def brief_leases(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)

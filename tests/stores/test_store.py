"""One suite for every store. What is in it is put there, and looked at, by other means."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilepipe import RequestError
from tilepipe.errors import InputChangedError
from tilepipe.storage import object_store, snapshots
from tilepipe.storage.disk_store import DiskStore
from tilepipe.storage.paths import locate
from tilepipe.storage.ranges import fetch_once
from tilepipe.storage.store import ConflictError

CONTENT = random.Random(0).randbytes(300_000)
WRITABLE = ["disk", "s3", "gs", pytest.param("az", marks=pytest.mark.slow)]


class Subject(NamedTuple):
    store: Any
    put: Any
    get: Any


@pytest.fixture(params=[*WRITABLE, "http"])
def subject(request, tmp_path, web, new_bucket):
    if request.param in ("disk", "http"):
        store = DiskStore(tmp_path) if request.param == "disk" else locate(web.url).store
        return Subject(
            store, lambda key, data: (tmp_path / key).write_bytes(data), lambda key: (tmp_path / key).read_bytes()
        )
    bucket = new_bucket(request.param)
    return Subject(locate(bucket.url).store, bucket.put, bucket.get)


writable = pytest.mark.parametrize("subject", WRITABLE, indirect=True)


def test_any_range_is_read(subject):
    subject.put("a b+é.bin", CONTENT)
    for start, stop in (
        (0, None),
        (0, 1),
        (7, 70_000),
        (299_990, 400_000),
        (250_000, None),
        (-20, None),
        (-(10**6), None),
    ):
        content, status = subject.store.get("a b+é.bin", start, stop)
        assert (content, status.st_size) == (CONTENT[start:stop], len(CONTENT))


def test_an_object_may_be_empty_or_absent(subject):
    subject.put("empty", b"")
    assert subject.store.get("empty", 0, 100)[0] == b""
    with pytest.raises(FileNotFoundError):
        subject.store.get("absent")


def test_the_tag_follows_the_content(subject):
    subject.put("a", b"one")
    first, again = (subject.store.get("a")[1].tag for _ in range(2))
    subject.put("a", b"other")
    assert first == again != subject.store.get("a")[1].tag


@writable
def test_a_write_keeps_to_its_condition(subject):
    store = subject.store
    first = store.put("a", b"first", "absent")
    assert first.tag == store.get("a")[1].tag
    second = store.put("a", b"2nd", store.get("a")[1])
    for condition in "absent", first:
        with pytest.raises(ConflictError):
            store.put("a", b"late", condition)
    assert subject.get("a") == b"2nd"
    store.put("a", b"third", second)
    assert subject.get("a") == b"third"
    store.put("a", b"any")
    assert subject.get("a") == b"any"


@writable
def test_of_many_that_create_an_object_one_succeeds(subject):
    def create(number):
        try:
            return subject.store.put("a", b"%d" % number, "absent") and b"%d" % number
        except ConflictError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert list(filter(None, pool.map(create, range(8)))) == [subject.get("a")]


@writable
def test_deleting_passes_over_what_is_absent(subject):
    for key in "abc":
        subject.put(key, b"x")
    subject.store.delete(["absent", "a", "b"])
    for key in "ab":
        with pytest.raises(FileNotFoundError):
            subject.store.get(key)
    assert subject.get("c") == b"x"


def test_a_web_server_is_neither_written_nor_listed(web):
    with pytest.raises(RequestError, match="can only be read"):
        locate(f"{web.url}/a").write_bytes(b"x")
    with pytest.raises(RequestError, match="cannot be listed"):
        locate(f"{web.url}/a").entries()


def test_an_upload_appears_whole_or_not_at_all(any_bucket):
    url, pieces = locate(f"{any_bucket.url}/a"), [CONTENT * 10] * 3

    def failing():
        yield from pieces
        raise KeyError("ours")

    any_bucket.put("a", b"old")
    with pytest.raises(KeyError, match="ours"):
        url.upload(9 * 10**6, failing)
    assert any_bucket.get("a") == b"old"
    if any_bucket.scheme != "gs":  # MinIO takes no parts from a client that has not signed for them
        url.upload(9 * 10**6, lambda: iter(pieces))
        url.copy_to(url.with_name("b"))
        assert any_bucket.get("b") == b"".join(pieces)


def test_a_snapshot_answers_as_the_keys_do_whatever_its_pages(any_bucket, monkeypatch):
    keys = [
        "a.tif",
        "a.tif.aux.xml",
        "a.zarr/c/0",
        "a.zarr/c/1",
        "a.zarr/zarr.json",
        "a-b",
        "a0/x",
        "ab/.z",
        "ab/c/d",
        "b",
    ]
    for key in keys:
        any_bucket.put(key, key.encode())
    folders = {key[:place] for key in keys for place, letter in enumerate(key) if letter == "/"}
    names, top = (
        st.sampled_from([*keys, *sorted(folders), "a", "a.tif/x", "a.zarr/.zarray", "ab/c/e", "c"]),
        locate(any_bucket.url),
    )

    @given(st.integers(1, 11), st.booleans(), st.lists(st.tuples(st.integers(0, 3), names), min_size=4, max_size=8))
    def check(page, is_wide, questions):
        monkeypatch.setattr(object_store, "PAGE", page)
        with snapshots.snapshot():
            if is_wide:
                top.list_widely()
            for kind, name in questions:
                url, under = top / name, sorted(key[len(name) + 1 :] for key in keys if key.startswith(f"{name}/"))
                if kind == 0:
                    assert (url.is_file() and url.stat().st_size) == (name in keys and len(name))
                elif kind == 1:
                    assert url.is_dir() == (name in folders)
                elif kind == 2:
                    assert list(url.tree()) == under
                else:
                    assert sorted(url.entries()) == sorted({each.partition("/")[0] for each in under})

    check()


def test_ranges_are_merged_and_of_one_version(tmp_path, web):
    (tmp_path / "a").write_bytes(content := CONTENT * 8)
    pinned = locate(f"{web.url}/a").pinned()

    @given(st.lists(st.tuples(st.integers(0, len(content) + 9), st.integers(0, 200_000)), max_size=12))
    def check(ranges):
        assert fetch_once([(pinned, *each) for each in ranges]) == [content[at : at + length] for at, length in ranges]

    check()
    web.requests.clear()
    fetch_once(
        [(pinned, start, 992) for first in (1_100_000, 2_000_000) for start in range(first, first + 10**5, 1000)]
    )
    assert len(web.requests) == 2
    (tmp_path / "a").write_bytes(content[::-1])
    with pytest.raises(InputChangedError):
        fetch_once([(pinned, 2_000_000, 10)])

"""Credentials, secrets, refusals and outages."""

import os
import time
from types import SimpleNamespace
from urllib.parse import quote

import cloudpickle
import numpy as np
import pytest
import zarr
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from benchmarks.faults import pixels_at
from benchmarks.servers import ACCOUNT, ACCOUNT_KEY, KEY, SECRET, FileServer
from tests.helpers import ROOT, files_in, median, noise, read_zarr, run_cli, workers_in
from tests.runtime.test_users_clusters import started
from tilepipe import RequestError
from tilepipe.errors import AccessError, StoreError, redacted
from tilepipe.runtime import executors
from tilepipe.storage import outages, ranges
from tilepipe.storage.buckets import Bucket
from tilepipe.storage.paths import locate, spelled
from tilepipe.storage.services import service_of

IMAGE = noise((100, 120))
EXPECTED = ndimage.median_filter(IMAGE, 3)
SIGNATURE, PASSWORD = "sIgNaTuRe0123456789", "pAsSwOrD0123456789"


def run(source, output, **options):
    return tilepipe.process(source, output, median(3), **{"backend": "cpu", "tile": 64} | options)


def drop_keys(monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)


def test_a_wrong_key_or_bucket_fails_at_once_and_says_which(any_bucket, small_tiff, tmp_path, monkeypatch):
    source = any_bucket.upload(small_tiff)
    monkeypatch.setattr(outages, "time", None)  # no waiting
    elsewhere = (f"{any_bucket.url}x/in.tif", tmp_path / "out.zarr"), (small_tiff, f"{any_bucket.url}x/out.zarr")
    for arguments in elsewhere * (any_bucket.scheme != "gs"):  # behind its stand-in, MinIO would not tell
        with pytest.raises(AccessError, match=f"the bucket {any_bucket.url}x does not exist"):
            run(*arguments)
    for name, value in any_bucket.environment.items():
        monkeypatch.setenv(name, value.replace(SECRET, "wrong").replace(ACCOUNT_KEY, "d3Jvbmc="))
    with pytest.raises(
        AccessError, match=r"(credentials are refused|access is denied) \(40[13].*; check [A-Z_]{9}"
    ) as caught:
        run(source, tmp_path / "out.zarr")
    assert caught.value.exit_status == 2


@pytest.mark.parametrize(
    ("name", "value"), [("AWS_ENDPOINT_URL", "127.0.0.1:1"), ("AWS_ACCESS_KEY_ID", f"{KEY}\r"), ("AWS_REGION", "a b")]
)
def test_a_setting_that_no_request_can_carry_is_refused(bucket, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(AccessError, match=r"is no address|stray character"):
        tilepipe.open(f"{bucket.url}/in.tif")


@pytest.mark.parametrize(
    ("scheme", "name"),
    [("gs", "GOOGLE_BEARER_TOKEN"), ("az", "AZURE_STORAGE_TOKEN"), ("az", "AZURE_STORAGE_SAS_TOKEN")],
)
def test_a_token_with_a_lines_end_is_refused(monkeypatch, scheme, name):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", ACCOUNT), monkeypatch.setenv(name, f"{SECRET}\r")
    with pytest.raises(AccessError, match="stray character"):
        service_of(Bucket(scheme, "bucket"))  # no store is made


def test_another_region_is_named(bucket):
    bucket.proxy.watch = lambda request: "301"
    with pytest.raises(AccessError, match="lies in another region"):
        tilepipe.open(f"{bucket.url}/in.tif")


@pytest.mark.parametrize(
    ("scheme", "partly"),
    [
        *((scheme, {}) for scheme in ("s3", "gs", "az")),
        ("az", {"AZURE_USE_AZURE_CLI": "false"}),
        ("az", {"AZURE_CLIENT_ID": "a", "AZURE_CLIENT_SECRET": "b"}),
        ("az", {"AZURE_TENANT_ID": "a", "AZURE_FEDERATED_TOKEN_FILE": "b"}),
        ("az", {"AZURE_STORAGE_TOKEN": "a", "AZURE_CREDENTIAL_TYPE": "managed_identity"}),
    ],
)
def test_with_no_credentials_nothing_is_asked(web, tmp_path, monkeypatch, scheme, partly):
    for name, value in partly.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path)), monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", ACCOUNT)
    for name in "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "AZURE_STORAGE_ENDPOINT":
        monkeypatch.setenv(name, web.url)
    for name in "S3Store", "GCSStore", "AzureStore":
        monkeypatch.setattr(f"tilepipe.storage.services.{name}", lambda *_, **__: pytest.fail("a store is made"))
    with pytest.raises(AccessError, match=r"there are no credentials.*--anonymous"):
        tilepipe.open(f"{scheme}://bucket/in.tif")


def test_gclouds_login_is_handed_to_the_library(tmp_path, monkeypatch):
    (login := tmp_path / "application_default_credentials.json").touch()
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    settings = service_of(Bucket("gs", "bucket")).connect.keywords  # no store is made
    assert settings == {"application_credentials": str(login), "skip_signature": False}


def test_an_address_is_found_where_the_clouds_tools_put_it(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[default]\nservices = own\n[services own]\ns3 =\n  endpoint_url = http://127.0.0.1:1"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", "BlobEndpoint=https://lab.blob.invalid/;SharedAccessSignature=sig=1"
    )
    s3, azure = (
        service_of(Bucket(each, "b", signing="never")).connect.keywords for each in ("s3", "az")
    )  # no store is made
    assert (s3["endpoint"], azure["account_name"], azure["sas_key"]) == ("http://127.0.0.1:1", "lab", "sig=1")


def test_a_profile_gives_keys_region_and_endpoint(bucket, small_tiff, tmp_path, monkeypatch):
    drop_keys(monkeypatch), monkeypatch.delenv("AWS_REGION"), monkeypatch.delenv("AWS_ENDPOINT_URL")
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}"
    (tmp_path / "config").write_text(f"[profile lab]\nregion = eu-north-1\nendpoint_url = {bucket.proxy.url}\n{keys}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config")), monkeypatch.setenv("AWS_PROFILE", "lab")
    source = bucket.upload(small_tiff)
    assert dict(locate(source).store._client.config)["endpoint"] == bucket.proxy.url  # before any request
    np.testing.assert_array_equal(tilepipe.open(source).compute(), IMAGE)
    assert "/eu-north-1/" in bucket.proxy.requests[0].headers["authorization"]
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(AccessError, match="absent"):
        tilepipe.open(source)


@pytest.mark.slow
def test_azures_variables_stand_for_a_connection_string(new_bucket, small_tiff, monkeypatch):
    bucket = new_bucket("az")
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    endpoint = f"{bucket.proxy.url}/{ACCOUNT}"
    for name, value in {"ACCOUNT_NAME": ACCOUNT, "ACCOUNT_KEY": ACCOUNT_KEY, "ENDPOINT": endpoint}.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    np.testing.assert_array_equal(tilepipe.open(bucket.upload(small_tiff)).compute(), IMAGE)


def test_anonymous_reads_are_unsigned_and_need_no_listing(bucket, small_tiff, tmp_path, monkeypatch):
    source, out = bucket.upload(small_tiff), f"{bucket.url}/out.zarr"
    with pytest.raises(AccessError, match="access is denied"):
        tilepipe.open(source, anonymous=True)
    bucket.allow_anyone("s3:GetObject")
    run(source, out, anonymous=True)
    assert {"authorization" in each.headers for each in bucket.proxy.requests if each.path.endswith("in.tif")} == {
        False
    }
    drop_keys(monkeypatch)
    np.testing.assert_array_equal(tilepipe.open(out, anonymous=True).compute(), EXPECTED)
    assert tilepipe.verify(out, anonymous=True)["status"] == "verified"
    with pytest.raises(AccessError, match="access is denied"):
        run(source, f"{bucket.url}/other.zarr", anonymous=True)


def test_a_right_to_list_may_hold_for_one_folder_alone(bucket, tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE, chunks=(50, 60))
    source, out = bucket.upload(tmp_path / "in.zarr", "team/in.zarr"), f"{bucket.url}/team/out.zarr"
    bucket.proxy.watch = lambda request: "list-type" in request.path and "prefix=team" not in request.path and "403"
    assert [run(source, out)["status"] for _ in range(2)] == ["finished", "up to date"]
    np.testing.assert_array_equal(pixels_at(bucket, "team/out.zarr", tmp_path), EXPECTED)
    bucket.delete("team/in.zarr/c/1/1")
    with pytest.raises(RequestError, match="has changed since"):
        run(source, out)


def test_a_signed_url_of_a_bucket_is_read(bucket, small_tiff, tmp_path):
    bucket.upload(small_tiff)
    assert run(bucket.signed_url("in.tif"), tmp_path / "out.zarr")["input"].endswith("/in.tif")
    np.testing.assert_array_equal(read_zarr(tmp_path / "out.zarr"), EXPECTED)
    assert tilepipe.verify(tmp_path / "out.zarr")["status"] == "intact"
    assert tilepipe.verify(tmp_path / "out.zarr", input=bucket.signed_url("in.tif"))["status"] == "verified"


@pytest.mark.parametrize("fault", ["503", "429", "reset"])
def test_an_outage_is_waited_out_with_ever_longer_pauses(bucket, small_tiff, tmp_path, monkeypatch, fault):
    source, pauses, failures = bucket.upload(small_tiff), [], iter(range(12))
    monkeypatch.setattr(outages, "time", SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic))
    bucket.proxy.watch = lambda request: bucket.proxy.requests and next(failures, None) is not None and fault
    run(source, tmp_path / "out.zarr")
    np.testing.assert_array_equal(read_zarr(tmp_path / "out.zarr"), EXPECTED)
    assert (len(pauses), pauses[0] < 0.1, 5 <= pauses[-1] <= 10) == (12, True, True)


@pytest.mark.slow
def test_an_outage_past_the_limit_fails_the_run_and_is_never_taken_for_damage(bucket, small_tiff, monkeypatch):
    monkeypatch.setattr(outages, "OUTAGE_SECONDS", 0.3), monkeypatch.setattr(ranges, "_BLOCK_BYTES", 64)
    source, out = bucket.upload(small_tiff), f"{bucket.url}/out.zarr"
    bucket.proxy.watch = lambda request: request.method == "PUT" and request.path.endswith("c/1/1") and "503"
    with pytest.raises(StoreError, match=r"cannot write .*c/1/1: the server answers 503 SlowDown") as caught:
        run(source, out)
    assert caught.value.exit_status == 1
    bucket.proxy.watch = lambda request: None
    assert run(source, out)["tiles_kept"] == 3
    bucket.proxy.watch = lambda request: request.path.endswith("c/1/1") and "reset"
    with pytest.raises(StoreError, match="cannot read"):
        tilepipe.verify(out)


def test_an_address_that_never_answers_is_soon_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(outages, "FIRST_CONTACT_SECONDS", 0.2)
    with FileServer(tmp_path) as gone:
        pass
    with pytest.raises(StoreError, match=r"connection refused.*check the address"):
        tilepipe.open(f"{gone.url}/in.tif")


@given(*[st.text(st.characters(codec="ascii", categories=["L", "N", "P", "S"]), min_size=1, max_size=8)] * 3)
def test_a_urls_text_has_neither_its_password_nor_its_query(password, value, words):
    password, value = quote(f"{password}{PASSWORD}", ""), quote(f"{SIGNATURE}{value}", "/")
    url = f"https://user:{password}@127.0.0.1:1/a@b/in.tif?x=1&sig={value}"
    assert (str(locate(url)), spelled(locate(url))) == ("https://127.0.0.1:1/a@b/in.tif", url)
    for text in repr(locate(url)), redacted(f"{words} ({url}) {words}"):
        assert PASSWORD not in text and SIGNATURE not in text


@pytest.mark.parametrize(
    "form",
    [
        "{}/my scan.tif?sig=SIG",
        "{}/a.tif?name=UTF-8''a; b=c&sig=SIG",
        *(f"u:PASS{each}PASS@{{}}/a.tif" for each in "/?#"),
    ],
)
def test_an_odd_url_keeps_its_secrets_too(web, tmp_path, form):
    address = form.replace("SIG", SIGNATURE).replace("PASS", PASSWORD).format(web.url.removeprefix("http://"))
    with pytest.raises(tilepipe.TilepipeError) as caught:
        run(f"http://{address}", tmp_path / "out.zarr")
    assert not any(each in f"{caught.value} {caught.value.report}" for each in (PASSWORD, SIGNATURE))


@pytest.mark.parametrize("url", [f"s3://key:a/{PASSWORD}@bucket/in.tif", f"az://container/in.tif?sv=1&sig={SIGNATURE}"])
def test_a_buckets_url_takes_no_credentials(url, tmp_path):
    with pytest.raises(RequestError, match="credentials come from") as caught:
        run(url, tmp_path / "out.zarr")
    assert not any(each in f"{caught.value} {caught.value.report}" for each in (PASSWORD, SIGNATURE))


@pytest.mark.slow
def test_nothing_that_runs_write_or_print_holds_a_secret(bucket, small_tiff, tmp_path):
    (folder := tmp_path / "work").mkdir()
    printed, told = [], ("--debug", "--backend=cpu", "--report")
    bucket.upload(small_tiff)
    with FileServer(tmp_path, query=f"sig={SIGNATURE}") as web:
        signed = f"{web.url}/in.tif?sig={SIGNATURE}".replace("://", f"://user:{PASSWORD}@")
        steps = "steps: [{calc: 'input + flat'}]"
        (tmp_path / "p.yaml").write_text(
            f"version: 1\ninputs: ['{signed}', '{signed.replace('in.tif', 'absent.tif')}']\n"
            f"with: {{flat: '{signed}'}}\noutput: '{bucket.url}/batch/{{stem}}.tif'\n{steps}"
        )
        for status, *arguments in [
            (
                0,
                "median",
                signed,
                f"{bucket.url}/out.zarr",
                "--size=3",
                "--workers=1",
                "--trace=t.json",
                *told,
                "a.json",
            ),
            (1, "run", tmp_path / "p.yaml", *told, "b.json"),
            (2, "median", f"{signed}x", "out.zarr", "--size=3", *told, "c.json"),
            (2, "median", signed, "out.zarr", signed, *told, "d.json"),
            (1, "verify", f"{bucket.url}/out.zarr", signed, *told, "e.json"),
            (0, "info", signed, "--json"),
        ]:
            done = run_cli(*arguments, cwd=folder)
            assert done.returncode == status, done.stderr
            printed += [done.stdout, done.stderr]
    # The server's refusal repeats the key's name.
    wrong = {"AWS_SECRET_ACCESS_KEY": f"{SECRET}x", "AWS_SESSION_TOKEN": SIGNATURE}
    done = run_cli(
        "median", f"{bucket.url}/in.tif", "out.zarr", "--size=3", *told, "f.json", cwd=folder, env=os.environ | wrong
    )
    assert (done.returncode, "Traceback" in done.stderr) == (2, True)
    written = [*files_in(folder).values(), *map(bucket.get, bucket.names()), *map(str.encode, [*printed, done.stderr])]
    assert len(files_in(folder)) == 7
    for secret in SIGNATURE, PASSWORD, SECRET, KEY:
        assert not [each for each in written if secret.encode() in each]


@pytest.mark.slow
def test_workers_with_no_folder_in_common_go_from_bucket_to_bucket(new_bucket, write_tiff, tmp_path, monkeypatch):
    """Each has a region of its own in its environment, by which its signatures are told."""
    bucket, other = new_bucket("s3"), new_bucket("gs")
    source = other.upload(write_tiff(IMAGE, tile=(32, 32)))
    sent, submit = [], executors.ClusterExecutor.submit
    monkeypatch.setattr(
        executors.ClusterExecutor,
        "submit",
        lambda self, graph, listener: (sent.append(cloudpickle.dumps(graph.tasks)), submit(self, graph, listener)),
    )
    with started(tmp_path) as start:
        start("scheduler", "--port", "0")
        for name in "ab":
            (home := tmp_path / name).mkdir()
            with monkeypatch.context() as own:
                own.chdir(home), own.setenv("HOME", str(home)), own.setenv("TMPDIR", str(home))
                own.setenv("PYTHONPATH", str(ROOT)), own.setenv("AWS_REGION", f"worker-{name}")
                start("worker", "--nthreads", "1", "--no-nanny")
        with Client(scheduler_file=str(tmp_path / "scheduler.json"), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            for name in "out.zarr", "out.tif":
                options = {"tile": 16, "chunk": 16, "batch": 2, "layout": "ome", "pyramid": True}
                run(source, f"{bucket.url}/{name}", scheduler=client, trace=tmp_path / "trace.json", **options)
                np.testing.assert_array_equal(pixels_at(bucket, name, tmp_path), EXPECTED)
                assert workers_in(tmp_path / "trace.json") == 2
            assert tilepipe.verify(f"{bucket.url}/out.zarr", scheduler=client)["status"] == "verified"
            with (
                FileServer(tmp_path, query="sig=1") as signing,
                pytest.raises(RequestError, match="never sent to the workers"),
            ):
                run(f"{signing.url}/in.tif?sig=1", f"{bucket.url}/more.zarr", scheduler=client)
            client.run(exec, "import os; del os.environ['AWS_ACCESS_KEY_ID'], os.environ['AWS_SECRET_ACCESS_KEY']")
            with pytest.raises(AccessError, match=r"on the worker .*there are no credentials"):
                run(source, f"{bucket.url}/more.zarr", scheduler=client)
    signers = {
        each.headers["authorization"].split("/")[2]
        for each in bucket.proxy.requests
        if each.method == "PUT" and "/c/" in each.path and "x-amz-copy-source" not in each.headers
    }
    assert signers == {"worker-a", "worker-b"}
    assert sent and not [each for each in sent if SECRET.encode() in each or KEY.encode() in each]
    assert not bucket.names(".")

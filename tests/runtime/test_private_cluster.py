"""Who gets into the cluster that tilepipe starts. Every address here belongs to a cluster of the test's own."""

import asyncio
import contextlib
import http.client
import os
import ssl
import stat
import tempfile
import time
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Client, Security
from distributed.core import rpc

import tilepipe
from tests import oracle
from tests.helpers import command, median, noise, read_zarr, run_cli
from tilepipe.options import ClusterOptions
from tilepipe.planner.resources import local_resources
from tilepipe.runtime.cluster import start_cluster

EXPECTED = oracle.rank_filter(noise((100, 120)), 3)
# As for another cluster of the user's, on a day when its files are not mounted.
USERS_SETTINGS = {
    "distributed.comm.require-encryption": False,
    "distributed.comm.tls.ca-file": "/absent/ca.pem",
    "distributed.comm.tls.ciphers": "none of ours",
    "distributed.comm.tls.max-version": 1.2,
    "distributed.scheduler.dashboard.tls.cert": "/absent/own.pem",
    **{f"distributed.comm.tls.{role}.cert": "/absent/own.pem" for role in ("client", "scheduler", "worker")},
}

# NVML as on a GPU that is split by MIG: the whole device does not tell its memory.
NVML_UNDER_MIG = """
import os

class NVMLError(Exception): pass
class NVMLError_NoPermission(NVMLError): pass
class NVMLError_NotSupported(NVMLError): pass
NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = NVMLError_Unknown = NVMLError_NotSupported
started_in = None

def nvmlInit():
    global started_in
    started_in = os.getpid()

def answer(value):
    def ask(*arguments):
        if started_in != os.getpid():
            raise NVMLError("Uninitialized")
        return value
    return ask

def nvmlDeviceGetMemoryInfo(handle):
    raise NVMLError_NoPermission("Insufficient Permissions")

nvmlDeviceGetCount, nvmlDeviceGetIndex, nvmlDeviceGetUUID = answer(1), answer(0), answer("GPU-0")
nvmlDeviceGetHandleByIndex = nvmlDeviceGetHandleByUUID = answer("whole")
nvmlDeviceIsMigDeviceHandle, nvmlDeviceGetCpuAffinity = answer(False), answer([2**64 - 1] * 16)
"""


def family_of(process):
    return [process, *process.children(recursive=True)]


def ports_of(process):
    return {link.laddr for each in family_of(process) for link in each.net_connections() if link.status == "LISTEN"}


def addresses_of(client):
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [client.scheduler.address, *workers, *(each["nanny"] for each in workers.values())]


@pytest.fixture(scope="module")
def cluster(backend, tmp_path_factory):
    """Two workers, on one GPU if any, of which one has been killed and replaced."""
    earlier, devices = ports_of(psutil.Process()), 0 if backend == "cuda" else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask.config.set(USERS_SETTINGS))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        scratch = tmp_path_factory.mktemp("scratch")
        patch.setenv("TMPDIR", str(scratch))
        patch.setattr(tempfile, "tempdir", None)
        client = stack.enter_context(
            start_cluster(local_resources(ClusterOptions(backend=backend, workers=2, streams=2, devices=devices))[0])
        )
        address, pid = client.run(os.getpid).popitem()
        psutil.Process(pid).kill()
        deadline = time.monotonic() + 120
        while len(client.nthreads().keys() - {address}) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        client.ports, client.scratch = ports_of(psutil.Process()) - earlier, scratch
        yield client


def identity_at(address, **connection):
    async def ask():
        async with rpc(address, connection_args=connection, timeout=5) as node:
            return (await asyncio.wait_for(node.identity(), 10))["type"]

    return asyncio.run(ask())


def test_the_runs_own_client_is_served(cluster, backend, small_tiff, tmp_path):
    own = cluster.security.get_connection_args("client")
    kinds = [identity_at(address, **own) for address in addresses_of(cluster)]
    assert [kind.removeprefix("Private").removeprefix("Cuda") for kind in kinds] == [
        "Scheduler",
        *["Worker"] * 2,
        *["Nanny"] * 2,
    ]
    tilepipe.process(small_tiff, tmp_path / "out.zarr", median(3), tile=32, backend=backend, scheduler=cluster)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)


def credentials(kind, cluster):
    """Each trusts the cluster's certificate, which is public, so that it is the cluster that says no."""
    if kind == "plain TCP":
        return "tcp", None
    if kind == "no certificate":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
    else:
        context = Security.temporary(tls_ciphers=None, tls_max_version=None).get_connection_args("client")[
            "ssl_context"
        ]
    context.load_verify_locations(cadata=cluster.security.tls_ca_file)
    return "tls", context


@pytest.mark.parametrize("kind", ["plain TCP", "no certificate", "its own certificate"])
def test_a_second_client_is_refused(cluster, kind):
    protocol, context = credentials(kind, cluster)
    addresses = [address.replace("tls", protocol) for address in addresses_of(cluster)]
    for address in addresses:
        with pytest.raises(OSError):
            identity_at(address, ssl_context=context)

    class Given(Security):
        def get_connection_args(self, role):
            return {"ssl_context": context}

    with pytest.raises(OSError):
        Client(addresses[0], security=Given(), timeout=2, set_as_default=False)
    assert len(cluster.nthreads()) == 2


def test_there_is_no_port_for_http(cluster):
    assert {f"tls://{ip}:{port}" for ip, port in cluster.ports} == set(addresses_of(cluster))
    for ip, port in cluster.ports:
        assert ip == "127.0.0.1"
        with contextlib.closing(http.client.HTTPConnection(ip, port, timeout=10)) as connection:
            connection.request("GET", "/health")
            with pytest.raises(ConnectionError):
                connection.getresponse()


def test_dask_heeds_the_settings_that_make_it_fast(cluster):
    """It would say nothing of a key that it no longer knows."""

    def hindrances(dask_worker):
        is_trimming, monitor = "MALLOC_TRIM_THRESHOLD_" in os.environ, dask_worker.monitor
        return is_trimming, "profile" in dask_worker.periodic_callbacks, monitor.monitor_gil_contention

    assert set(cluster.run(hindrances).values()) == {(False, False, False)}
    assert cluster.run_on_scheduler(lambda dask_scheduler: dask_scheduler.WORKER_SATURATION) == 2


def test_the_key_is_in_no_file_command_line_or_environment(cluster):
    piece = cluster.security.tls_worker_key.splitlines()[2]
    for process in family_of(psutil.Process()):
        assert piece not in f"{process.cmdline()} {process.environ()}"
    assert piece not in f"{cluster.run(lambda: (dict(os.environ), dask.config.config))} {os.environ}"
    assert not [path for path in cluster.scratch.rglob("*") if path.is_file() and piece.encode() in path.read_bytes()]


@pytest.mark.slow
def test_the_commands_fork_server_and_workers_are_private_too(backend, small_tiff, tmp_path):
    arguments = "median", small_tiff, tmp_path / "out.zarr", "--size", 3, "--tile", 8, "--backend", backend
    running = psutil.Popen(command(*arguments, "--workers", 1, "--memory-limit", "8GB"))
    while not any(tmp_path.glob("out.zarr/*/c")):
        assert running.poll() is None
        time.sleep(0.01)
    running.suspend()
    try:
        ports = ports_of(running)
        names = {link.laddr for each in family_of(running) for link in each.net_connections("unix")}
        names -= {"", *(name for name in names if backend == "cuda" and name.startswith("@"))}  # the driver's own
        modes = [stat.S_IMODE(Path(name).parent.stat().st_mode) for name in names]
    finally:
        running.resume()
    assert (running.wait(120), len(ports), modes) == (0, 3, [0o700])


@pytest.mark.slow
def test_workers_start_with_a_stand_in_for_nvml_under_mig(backend, small_tiff, tmp_path):
    """This shows what tilepipe asks of NVML, and not how a real slice of a GPU behaves."""
    (tmp_path / "pynvml.py").write_text(NVML_UNDER_MIG)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    arguments = "median", small_tiff, tmp_path / "out.zarr", "--size", 3, "--backend", backend, "--workers", 1, "-q"
    result = run_cli(*arguments, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), EXPECTED)

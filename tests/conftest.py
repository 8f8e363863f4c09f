import os
from collections import defaultdict

import pytest
import tifffile
from hypothesis import HealthCheck, settings

from benchmarks.servers import NO_CREDENTIALS, cloud_variables
from tests.helpers import noise, read_zarr
from tilepipe import process
from tilepipe.backends.choice import choose_backend

QUICK_EXAMPLES = 2


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no slow tests, and one case of each other one")


def pytest_configure(config):
    # With no keys and no way to ask for any, a URL that names no test's server fails before it is sent a request.
    for name in cloud_variables():
        del os.environ[name]
    os.environ.update(NO_CREDENTIALS)
    # A new window compiles a kernel, so no example has a deadline. TILEPIPE_EXAMPLES asks for a longer search.
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=int(os.environ.get("TILEPIPE_EXAMPLES", QUICK_EXAMPLES if config.getoption("quick") else 25)),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        cases = defaultdict(list)
        for item in items:
            if not item.get_closest_marker("slow"):
                cases[item.function, bool(item.get_closest_marker("gpu"))].append(item)
        kept = {each[0] for each in cases.values()}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        name, reason = choose_backend("auto")
        if name != "cuda":
            (pytest.fail if os.environ.get("TILEPIPE_REQUIRE_GPU") else pytest.skip)(reason)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def placement(backend):
    """Keywords for `process`."""
    return {"backend": backend}


@pytest.fixture
def filtered(placement, tmp_path):
    """Runs a job on each back end, and reads its output back with zarr-python."""

    def run(source, steps, **options):
        process(source, tmp_path / "out.zarr", steps, overwrite=True, **placement, **{"layout": "array"} | options)
        return read_zarr(tmp_path / "out.zarr")

    return run


@pytest.fixture
def write_tiff(tmp_path):
    def write(image, name="in.tif", **options):
        tifffile.imwrite(tmp_path / name, image, **options)
        return tmp_path / name

    return write


@pytest.fixture
def small_tiff(write_tiff):
    return write_tiff(noise((100, 120)), tile=(32, 32), compression="zlib")

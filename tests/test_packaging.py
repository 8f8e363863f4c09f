"""What ships: the wheel, and the examples."""

import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import oracle
from tests.helpers import ROOT, noise, read_zarr


@pytest.mark.slow
def test_the_wheel_holds_the_kernels_and_runs_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        kernels = {str(path.relative_to(ROOT)) for path in ROOT.glob("tilepipe/**/*.cu*")}
        assert kernels
        assert kernels <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    code = "import tilepipe; print(tilepipe.__file__, tilepipe.median_filter([1, 9, 2], 3))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert printed == f"{tmp_path}/site/tilepipe/__init__.py [1 2 2]\n"


def test_what_the_package_imports_is_installed_with_it():
    """The tests' own libraries would otherwise hide one that users lack."""
    import grimp

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed, waiting = set(), list(map(Requirement, project["dependencies"]))
    while waiting:
        wanted = waiting.pop()
        if (name := canonicalize_name(wanted.name)) not in needed:
            needed.add(name)
            own = map(Requirement, metadata.requires(name) or ())
            waiting += [each for each in own if not each.marker or each.marker.evaluate({"extra": ""})]
    graph = grimp.build_graph(
        "tilepipe", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    with_cuda = {"cuda", "cupy", "dask_cuda", "pynvml"}
    imported = {name for name in graph.modules if "." not in name} - {"tilepipe", *with_cuda, *sys.stdlib_module_names}
    providers = metadata.packages_distributions()
    assert "numpy" in imported
    assert {name for name in imported if needed.isdisjoint(map(canonicalize_name, providers.get(name, ())))} == set()


def test_the_denoising_example(small_tiff, tmp_path):
    subprocess.run([sys.executable, ROOT / "pipelines" / "denoise.py", small_tiff, tmp_path / "out.zarr"], check=True)
    disk = ((np.indices((9, 9)) - 4) ** 2).sum(axis=0) <= 16
    expected = oracle.rank_filter(oracle.rank_filter(noise((100, 120)), 3), footprint=disk)
    oracle.assert_same_bits(read_zarr(tmp_path / "out.zarr"), expected)

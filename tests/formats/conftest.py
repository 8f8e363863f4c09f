import pytest

import tilepipe
from tests.helpers import median


@pytest.fixture
def filter_to(tmp_path):
    """Runs a job on the CPU in small tiles, and gives its output's path."""

    def run(source, steps=None, name="out.zarr", **options):
        options = {"backend": "cpu", "tile": 16, "overwrite": True, **options}
        tilepipe.process(source, tmp_path / name, steps or median(3), **options)
        return tmp_path / name

    return run

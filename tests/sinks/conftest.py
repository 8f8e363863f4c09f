import pytest

import tilepipe
from tests.helpers import median


@pytest.fixture
def filter_to(tmp_path, placement):
    """Runs a job on each back end in small tiles, and gives its output's path."""

    def run(source, name="out.tif", steps=None, **options):
        options = {"tile": 32, "chunk": 16, "overwrite": True, **placement, **options}
        tilepipe.process(source, tmp_path / name, steps or median(3), **options)
        return tmp_path / name

    return run

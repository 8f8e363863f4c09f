import numpy as np
import pytest
import zarr

import tilepipe
from tests.graph.plain import as_floats
from tilepipe.formats.inputs import open_image
from tilepipe.options import ImageOptions


@pytest.fixture
def store(tmp_path):
    def write(array, axes="yx", name="in.zarr", chunks="auto", **attributes):
        options = {"dimension_names": list(axes), "attributes": attributes, "chunks": chunks, "overwrite": True}
        zarr.create_array(tmp_path / name, data=np.asarray(array), **options)
        return tmp_path / name

    return write


@pytest.fixture
def calculated(tmp_path, placement):
    """Runs an expression or some steps, has `verify` recompute pixels, and gives floats with NaN for the missing."""

    def run(steps, source, name="out.zarr", samples=12, functions=(), **options):
        steps, run.path = {"calc": steps} if isinstance(steps, str) else steps, tmp_path / name
        options = {"layout": "array", "overwrite": True, **options}
        run.report = tilepipe.process(source, run.path, steps, **placement, **options)
        verified = tilepipe.verify(run.path, samples=samples, functions=functions, backend="cpu")
        assert verified["status"] == ("verified" if samples else "intact"), verified
        run.source = open_image(run.path, ImageOptions())
        return as_floats(run.path)

    return run

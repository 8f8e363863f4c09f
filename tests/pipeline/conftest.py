import pytest

from tests.helpers import noise, write_settled


@pytest.fixture
def pipeline(tmp_path):
    """Writes a pipeline file whose folder has a name that looks like a pattern, and three inputs beside it."""
    folder = tmp_path / "run [1]"
    for seed, name in enumerate(["a1", "a2", "a10"]):
        write_settled(folder / "raw" / f"{name}.tif", noise((40, 50), seed=seed))

    def write(more="", inputs="raw/*.tif", output="clean/{stem}.zarr", steps="[{filter: median, size: 3}]"):
        (folder / "p.yaml").write_text(f"version: 1\ninputs: {inputs}\noutput: {output}\nsteps: {steps}\n{more}")
        return folder / "p.yaml"

    write.folder = folder
    return write

"""Reading a pipeline file."""

import unicodedata

import numpy as np
import pytest
import yaml
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests import oracle
from tests.helpers import noise, read_zarr, write_settled
from tilepipe import RequestError
from tilepipe.pipeline.file import load_pipeline
from tilepipe.pipeline.yaml_tree import read_tree

GOOD = """\
version: 1
inputs:
  - raw/*.tif
output: clean/{stem}.zarr
holes: fill
steps:
  - filter: median
    size: 3
    mode: mirror
  - filter: percentile
    percentile: 20
    size: 5,3
storage:
  codec: zstd
cluster:
  memory-limit: 4GB
"""
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(12)
)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("inputs", "input", 2, "did you mean 'inputs'"),
        ("median", "meidan", 7, "did you mean 'median'"),
        ("filter: percentile", "filter: Percentile", 10, "did you mean 'percentile'"),
        ("mode: mirror", "dtype: uint61", 9, "did you mean 'uint16'"),
        ("size: 3", "szie: 3", 8, "did you mean 'size'"),
        ("mirror", "mirorr", 9, "did you mean 'mirror'"),
        ("fill", "fil", 5, "did you mean 'fill'"),
        ("zstd", "zsdt", 14, "did you mean 'zstd'"),
        ("{stem}", "{stme}", 4, "did you mean 'stem'"),
        ("{stem}", "{stem.__class__}", 4, "no field"),
        ("mode: mirror", "footprint: disc", 9, "did you mean 'disk'"),
        ("holes: fill", "codec: zstd", 5, "belongs under 'storage:'"),
        ("size: 3", "size: 0", 8, "size 0 is out of range"),
        ("size: 3", "size: true", 8, "whole number"),
        ("size: 3", "size: []", 8, "empty list"),
        ("size: 3", "size: {y: 3.5}", 8, "whole number"),
        ("size: 3", "size: 3.5", 8, "whole number"),
        ("mode: mirror", "size: 5", 9, "given twice, here and on line 8"),
        ("mode: mirror", "cval: 5", 9, "needs mode constant"),
        ("percentile: 20", "percentile: 120", 11, "out of range"),
        ("    percentile: 20\n", "", 10, "as in percentile: 10"),
        ("filter: median", "filter: absent.py:f", 7, "cannot read"),
        ("4GB", "lots", 16, "not a size"),
        ("version: 1", "version: 2\nnovelty: 1", 1, "reads version 1"),
        ("version: 1\n", "", 1, "version is missing"),
        ("raw/*.tif", "*.tif", 3, "in quotes"),
        ("clean/{stem}", "{stem}", 4, "in quotes"),
        ("    size: 3", "\tsize: 3", 8, "indent with spaces"),
        ("size: 3", "size: [3, 3", 8, "not valid YAML"),
        ("version: 1", "version:\N{NO-BREAK SPACE}1", 1, "no-break space"),
        ("holes: fill", "holes: !!python/object/apply:os.getcwd []", 5, "is not allowed"),
        ("holes: fill", "holes: " + "[" * 5000 + "]" * 5000, 5, "nested past the limit"),
        ("holes: fill", BOMB, 5, "more than the limit"),
        ("holes: fill", "holes: &own [*own]", 5, "nested past the limit"),
        ("4GB\n", "4GB\n---\nversion: 1\n", 18, "second document"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_names_its_line(tmp_path, old, new, line, message):
    (tmp_path / "p.yaml").write_text(GOOD.replace(old, new))
    with pytest.raises(RequestError) as caught:
        tilepipe.run_pipeline(tmp_path / "p.yaml")
    assert str(caught.value).startswith(f"{tmp_path / 'p.yaml'}, line {line}: ")
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"#" * 10**6 + b"\n", "limit of 1,000,000 bytes"), (b"", "is a mapping"), (b"a: 1\nb: \xe9\n", "line 2.*UTF-8")],
    ids=["long", "empty", "latin"],
)
def test_files_that_are_no_pipelines(tmp_path, content, message):
    (tmp_path / "p.yaml").write_bytes(content)
    with pytest.raises(RequestError, match=message):
        load_pipeline(tmp_path / "p.yaml")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: unicodedata.normalize("NFD", text).encode(),
    ],
    ids=["clean", "mark", "windows", "utf-16", "decomposed"],
)
def test_however_it_was_saved(tmp_path, saved):
    write_settled(tmp_path / "Größe" / "细胞 é.TIF", noise((40, 50)))
    (tmp_path / "pïpe.yaml").write_bytes(saved(GOOD.replace("raw/*", "Größe/*é")))
    assert tilepipe.run_pipeline(tmp_path / "pïpe.yaml", backend="cpu")["counts"] == {"finished": 1}
    expected = oracle.rank_filter(oracle.rank_filter(noise((40, 50)), 3, mode="mirror"), (5, 3), percentile=20)
    oracle.assert_same_bits(read_zarr(tmp_path / "clean" / "细胞 é.zarr"), expected)


def test_words_and_numbers_mean_what_they_seem(tmp_path):
    (tmp_path / "p.yaml").write_text("a: &a {b: 010, c: 1e3, d: no, e: '7', f: -.inf, g: 1:30}\nh: {<<: *a, b: ~}")
    own = {"b": 10, "c": 1000.0, "d": "no", "e": "7", "f": -np.inf, "g": "1:30"}
    assert read_tree(tmp_path / "p.yaml").plain() == {"a": own, "h": own | {"b": None}}


def test_an_alias_means_the_latest_anchor_of_its_name(tmp_path):
    (tmp_path / "p.yaml").write_text("[&a 3, *a, &a 5, *a]")
    assert read_tree(tmp_path / "p.yaml").plain() == [3, 3, 5, 5]


KEYS = st.sampled_from(
    ["size", "mode", "args", "dtype", "footprint", "origin", "cval", "nodata", "axes", "inputs", "x"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.tuples(KEYS, VALUES, st.booleans()), min_size=10, max_size=10))
def test_any_value_is_taken_or_refused_with_its_line(tmp_path, changes):
    for key, value, is_in_step in changes:
        content = yaml.safe_load(GOOD)
        (content["steps"][0] if is_in_step else content)[key] = value
        (tmp_path / "p.yaml").write_text(yaml.safe_dump(content))
        try:
            outcome = len(load_pipeline(tmp_path / "p.yaml").steps) == 2
        except RequestError as error:
            outcome = ", line " in str(error)
        assert outcome


def test_paths_are_relative_to_the_file_and_flags_override_it(pipeline, tmp_path, monkeypatch):
    np.save(pipeline.folder / "shape.npy", np.eye(3))
    (pipeline.folder / "own.py").write_text("def f(window, by): return window.max() * by[0, 0]")
    steps = "[{filter: 'own.py:f', footprint: shape.npy, args: {by: shape.npy}}]"
    path = pipeline("storage: {zarr_format: 2, chunk: 8}\ncluster: {backend: cuda, scheduler: x}", steps=steps)
    monkeypatch.chdir(tmp_path)
    options = {"inputs": "run [1]/raw/a2.tif", "output": "{parent}/{name}.zarr", "backend": "cpu", "streams": 2}
    assert tilepipe.run_pipeline(path, chunk=16, **options)["status"] == "finished"
    array = zarr.open_array(tmp_path / "raw" / "a2.tif.zarr", mode="r")
    assert (array.metadata.zarr_format, array.chunks) == (2, (16, 16))
    np.testing.assert_array_equal(array, oracle.rank_filter(noise((40, 50), seed=1), footprint=np.eye(3) > 0, rank=-1))
    with pytest.raises(RequestError, match="did you mean 'geo'"):
        tilepipe.run_pipeline(path, layout="goe")


def test_a_number_may_be_in_quotes(pipeline):
    settings = load_pipeline(pipeline("settle: '0.5'\nlevel: '1'\ncluster: {workers: '2'}")).settings
    assert settings == {"settle": 0.5, "level": 1, "workers": 2}

import json
import os
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests import oracle
from tests.formats.readers import write_geotiff
from tests.helpers import InterruptionError, files_in, median, noise, read_zarr, run_cli, stop_after
from tests.strategies import chains, images, shapes
from tilepipe import InputError, OutputBusyError, RequestError
from tilepipe.formats.layouts.layout import Layout
from tilepipe.formats.sinks.sink import held

WEIGHTS = np.array([[1, 0, 2.5], [0, 3, 1]])
STEPS = [
    median((4, 5), even="mean", origin=(-1, 2)),
    median(5, footprint="disk", dtype="f8"),
    {"filter": "percentile", "percentile": 30, "size": 4, "anchor": "corner"},
    {"filter": "rank", "rank": -2, "footprint": np.array([[1, 0, 1], [0, 0, 1]])},
    *({"filter": name, "size": (3, 4)} for name in ("min", "max", "range", "sum", "mean", "std", "stability")),
    {"filter": "majority", "size": 3},
    {"filter": "despike", "size": 3, "threshold": 2},
    {"filter": "gaussian", "sigma": (0.6, 1)},
    {"filter": "convolve", "weights": WEIGHTS},
    {"filter": "convolve", "args": {"weights": [[1, -1], [2, 0]]}},
    {"filter": "mean", "size": 3, "dtype": "i2"},
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def make(out):
    def make(source, steps, **options):
        tilepipe.process(source, out, steps, **{"backend": "cpu", "tile": 16, "overwrite": True} | options)

    return make


def terraces(seed=0):
    """Few levels, so that ties abound; with holes."""
    image = (noise((30, 40), "u1", seed) // 40).astype("i2") - 2
    image[noise((30, 40), "u1", seed + 1) < 20] = image[8:15, 10:20] = -99
    return image


def spoiling(monkeypatch, change):
    """As a faulty kernel would: the checksums are then those of the wrong pixels."""
    own = Layout.write_tile
    monkeypatch.setattr(
        Layout,
        "write_tile",
        lambda self, folder, index, pixels, *rest: own(self, folder, index, change(pixels.copy()), *rest),
    )


@pytest.mark.parametrize("number", range(len(STEPS)), ids=lambda number: f"{number}-{STEPS[number]['filter']}")
def test_each_filter_agrees_with_its_recomputation_unless_it_is_wrong(
    make, write_tiff, out, monkeypatch, placement, number
):
    source, step = write_tiff(terraces()), {**STEPS[number], "mode": oracle.MODES[number % 6]}
    options = {"nodata": -99, "holes": ["keep", "fill"][number % 2]}
    make(source, step, **options, **placement)
    report = tilepipe.verify(out)
    assert (report["status"], report["problems"], report["windows"]) == ("verified", [], 200)
    spoiling(monkeypatch, lambda pixels: pixels * 1.001 if pixels.dtype.kind == "f" else pixels + 1)
    make(source, step, **options)
    assert tilepipe.verify(out, samples=30)["status"] == "damaged"


@given(
    image=st.sampled_from(["u1", "i8", "f4"]).flatmap(lambda dtype: images(np.dtype(dtype), shapes(19, 19))),
    steps=chains([(4, 4)], even=st.sampled_from(["upper", "mean"])),
    holes=st.sampled_from(["keep", "fill"]),
)
def test_chains_of_order_statistics_on_awkward_values(make, write_tiff, out, image, steps, holes):
    make(write_tiff(image), [median(**step, cval=1) for step in steps], tile=8, holes=holes)
    report = tilepipe.verify(out, samples=12)
    assert (report["status"], report["windows_undecided"]) == ("verified", 0), report["problems"]


def test_rounding_between_steps_raises_no_false_alarm(make, write_tiff, out, placement):
    steps = [{"filter": "mean", "size": 3}, {"filter": "stability", "size": 3}]
    make(write_tiff(terraces().clip(0, 1) * 0.1), steps, **placement)
    report = tilepipe.verify(out)
    assert (report["status"], report["windows"] > report["windows_undecided"]) == ("verified", True)


@pytest.mark.slow
def test_seams_are_among_the_samples(make, write_tiff, out, monkeypatch):
    def seamed(pixels):
        pixels[0] += 1
        return pixels

    spoiling(monkeypatch, seamed)
    make(write_tiff(noise((1000, 1000))), median(3), tile=250)
    assert len(tilepipe.verify(out, samples=50)["problems"]) > 4
    monkeypatch.undo()
    assert tilepipe.verify(out, samples=1000, repair=True)["status"] == "repaired"
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(noise((1000, 1000)), 3))


def masked_tiff(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(noise((2, 40, 50), "u1"), planarconfig="separate", metadata=None)
        writer.write(noise((40, 50), "u1", 1) > 60, subfiletype=4, photometric="mask", metadata=None)


SOURCES = {
    "plain": (lambda path: tifffile.imwrite(path, noise((40, 50))), {}),
    "v2 with odd NaN": (
        lambda path: tifffile.imwrite(path, np.where(np.indices((40, 50))[0] < 20, -np.float32("nan"), 1).astype("f4")),
        {"zarr_format": 2, "chunk": 8, "nodata": np.nan, "codec": "none"},
    ),
    "ome of colours": (
        lambda path: tifffile.imwrite(path, noise((2, 40, 50, 3), "u1"), photometric="rgb"),
        {"layout": "ome", "pyramid": True, "axes": "cyxs", "tile": 32},
    ),
    "masked geo": (masked_tiff, {"layout": "geo", "pyramid": True, "tile": 32}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_damage_to_any_file_is_found_and_repaired(make, tmp_path, out, placement, kind):
    write, options = SOURCES[kind]
    write(tmp_path / "in.tif")
    make(tmp_path / "in.tif", median(3), **options)
    assert tilepipe.verify(out)["status"] == "verified"
    whole = files_in(out)
    names = [name for name in whole if "/" in name and "manifest" not in name]
    harms = [os.remove, lambda path: os.truncate(path, 1), lambda path: path.write_bytes(b"\1" * path.stat().st_size)]
    for first in range(3):
        for number, name in enumerate(names[first::3]):
            harms[number % 3](out / name)
        damaged = files_in(out)
        assert (tilepipe.verify(out, samples=5)["status"], files_in(out)) == ("damaged", damaged)
        report = tilepipe.verify(out, samples=5, repair=True, **placement)
        assert (report["status"], files_in(out)) == ("repaired", whole), report["problems"]


def test_a_lower_level_is_not_repaired_from_one_that_could_not_be_checked(make, write_tiff, out):
    make(write_tiff(noise((40, 50))), median(3), pyramid=True, tile=32)
    whole = files_in(out)
    for name in "0/zarr.json", "0/c/0/0", "1/c/0/0":
        (out / name).unlink()
    assert tilepipe.verify(out, repair=True)["status"] == "repaired"
    assert files_in(out) == whole


def test_a_repair_restores_coordinates_and_keeps_what_the_user_added(make, tmp_path, out):
    make(write_geotiff(tmp_path / "in.tif", noise((1, 40, 50))), median(3))
    zarr.open_array(out / "data", mode="r+").attrs["note"] = "mine"
    zarr.create_array(out / "labels", data=noise((4, 4)), zarr_format=2)
    whole = files_in(out)
    for name in "x/0", "data/1/1":
        (out / name).unlink()
    assert len(tilepipe.verify(out, repair=True)["repaired"]) == 2
    assert files_in(out) == whole


def test_a_repaired_tile_that_differs_renews_the_pyramid(make, write_tiff, out, monkeypatch):
    source = write_tiff(noise((40, 50)))
    make(source, median(3), pyramid=True)
    whole = files_in(out)
    spoiling(monkeypatch, lambda pixels: pixels // 2)
    make(source, median(3), pyramid=True)
    monkeypatch.undo()
    assert tilepipe.verify(out, repair=True)["status"] == "repaired"
    assert files_in(out) | {"zarr.json": b""} == whole | {"zarr.json": b""}  # that has the range to display


def test_without_the_input_it_says_what_it_did_not_check(make, small_tiff, out, tmp_path):
    make(small_tiff, median(3))
    moved = small_tiff.rename(tmp_path / "moved.tif")
    report = tilepipe.verify(out)
    assert (report["status"], "--input" in report["unchecked"]) == ("intact", True)
    assert tilepipe.verify(out, input=moved)["status"] == "verified"
    tifffile.imwrite(small_tiff, noise((100, 120), seed=1))
    with pytest.raises(InputError, match="not the input as it was read"):
        tilepipe.verify(out, samples=10)
    (out / "c" / "0" / "0").unlink()
    with pytest.raises(InputError, match="not the input as it was read"):
        tilepipe.verify(out, repair=True)
    with held(out), pytest.raises(OutputBusyError):
        tilepipe.verify(out, repair=True, input=moved)


def test_a_function_runs_only_when_it_is_named(make, write_tiff, out, tmp_path):
    script, ran = tmp_path / "own.py", tmp_path / "ran"
    code = f"import numpy as np\nopen({str(ran)!r}, 'w')\ndef f(w, by): return np.nanmax(w * by) - w[1, 1]\n"
    script.write_text(code)
    make(write_tiff(terraces()), {"filter": f"{script}:f", "size": 3, "args": {"by": np.eye(3)}}, nodata=-99)
    ran.unlink()
    manifest = out / "tilepipe-manifest.json"
    manifest.write_text(manifest.read_text().replace('"own.py:f"', json.dumps(f"{script}:f")))
    assert (tilepipe.verify(out)["status"], ran.exists()) == ("intact", False)
    manifest.write_text(manifest.read_text().replace(json.dumps(f"{script}:f"), '"own.py:f"'))
    assert "--function FOLDER/own.py" in tilepipe.verify(out)["summary"]
    assert tilepipe.verify(out, functions=script)["status"] == "verified"
    script.write_text(code.replace("- w", "+ w"))
    with pytest.raises(RequestError, match="has changed"):
        tilepipe.verify(out, functions=script)


@pytest.mark.slow
def test_the_command(make, small_tiff, out, tmp_path):
    with pytest.raises(InterruptionError):
        make(small_tiff, median(3), progress=stop_after(1))
    assert "is unfinished, with 56 of 56 tiles done" in tilepipe.verify(out)["summary"]
    make(small_tiff, median(3))
    shutil.copy(out / "c" / "0" / "0", out / "c" / "1" / "2")
    result = run_cli("verify", out, "-q", "--report", tmp_path / "r.json")
    assert (result.returncode, result.stderr.splitlines()[0]) == (
        1,
        "the tile [16:32, 32:48] does not match its checksum",
    )
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "damaged"
    result = run_cli("verify", out, "--repair", "--backend", "cpu")
    assert (result.returncode, "is repaired: all 56 tiles" in result.stdout) == (0, True), result.stderr
    (out / "tilepipe-manifest.json").write_text("{")
    assert "--overwrite" in tilepipe.verify(out, repair=True)["summary"]
    with pytest.raises(InputError, match="no output of tilepipe"):
        tilepipe.verify(small_tiff)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_emptied_or_altered_metadata_is_damage_but_added_attributes_are_not(make, tmp_path, out, zarr_format):
    make(write_geotiff(tmp_path / "in.tif", noise((1, 40, 50))), median(3), zarr_format=zarr_format)
    for name in "", "data", "x", "spatial_ref":
        zarr.open(out / name, mode="r+", use_consolidated=False).attrs["note"] = "mine"
    assert tilepipe.verify(out, samples=0)["problems"] == []
    names = ["x/.zarray", "spatial_ref/.zattrs", ".zmetadata"] if zarr_format == 2 else ["x/zarr.json", "y/zarr.json"]
    (out / names[0]).write_text((out / names[0]).read_text().replace("<f8", "<i8").replace("float64", "int64"))
    for name in names[1:]:
        (out / name).write_text("{}")
    assert sorted(tilepipe.verify(out, repair=True)["repaired"]) == sorted(f"{name} is damaged" for name in names)
    coordinate = zarr.open_array(out / "x", mode="r")
    assert (coordinate.dtype, coordinate.attrs["note"]) == ("f8", "mine")

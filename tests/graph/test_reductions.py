import numpy as np
import pytest
import zarr

import tilepipe
from tests.graph import plain
from tests.helpers import TYPES, InterruptionError, awkward_values, noise, read_zarr, stop_after
from tilepipe import RequestError
from tilepipe.graph.reduction_steps import REDUCTIONS
from tilepipe.planner import division, reduction_passes
from tilepipe.runtime import reduction

IMAGE, FLOATS = plain.holed((70, 9, 11), share=0.2, levels=3000)
IMAGE[:, 0, 0], FLOATS[:, 0, 0] = -1, np.nan
IMAGE[:, 1], FLOATS[:, 1] = IMAGE[:, 1] // 500, FLOATS[:, 1] // 500


@pytest.fixture(params=["gathered", "in rounds", "in many tiles"])
def way(request, monkeypatch):
    """As for an axis that is far too long for memory."""
    if request.param != "gathered":
        limits = {"_PIECE_PIXELS": 256, "_LEAST_PIECE_PIXELS": 16, "_MOST_SORTED": 0, "_TASK_PIXELS": 0}
        for name, value in limits.items():
            monkeypatch.setattr(reduction_passes, name, value)
        monkeypatch.setattr(reduction, "_SEGMENT_PIXELS", 2000)
    return (1, 3, 4) if request.param == "in many tiles" else (4, 9, 11)


@pytest.mark.parametrize("along", ["t", "yx", "tx"])
def test_all_of_them_from_one_pass(along, way, store, tmp_path, placement):
    steps = [{"name": name, "filter": name, "along": list(along), "from": "input"} for name in REDUCTIONS]
    steps[REDUCTIONS.index("percentile")]["percentile"] = 20
    outputs = {name: tmp_path / f"{name}.zarr" for name in REDUCTIONS}
    source = store(IMAGE[:30], "tyx", chunks=way, nodata=-1)
    tilepipe.process(source, outputs, steps, **placement)
    for name, path in outputs.items():
        more = {"percentile": 20} if name == "percentile" else {}
        expected = plain.reduced(name, FLOATS[:30], tuple(map("tyx".index, along)), **more)
        np.testing.assert_allclose(plain.as_floats(path), expected[0] if "t" in along else expected, 1e-7, err_msg=name)
        assert read_zarr(path).dtype == ("f4" if name in ("sum", "mean", "std") else "i2")
        assert tilepipe.verify(path, samples=2, backend="cpu")["status"] == "verified"


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("way", ["gathered", "in rounds"], indirect=True)
def test_ranks_are_exact_in_every_type(dtype, way, store, tmp_path, placement):
    image = noise((21, 3, 4), dtype)
    image[:, 0] = np.random.default_rng(0).choice(awkward_values(dtype), (21, 4))
    steps = [{"name": name, "filter": name, "along": "t", "from": "input"} for name in ("min", "median", "max")]
    outputs = {step["name"]: tmp_path / f"{step['name']}.zarr" for step in steps}
    tilepipe.process(store(image, "tyx", chunks=(8, 3, 4)), outputs, steps, **placement)
    np.testing.assert_array_equal([read_zarr(path) for path in outputs.values()], np.sort(image, 0)[::10], strict=True)


def test_the_mean_of_two_middles_is_numpys_median(calculated, store):
    found = calculated("median(input, along='t', even='mean')", store(FLOATS[:, 1:].astype("f4"), "tyx"))
    np.testing.assert_array_equal(found, np.nanmedian(FLOATS[:, 1:], 0))


def test_one_reduction_after_another_and_a_region(way, calculated, store):
    text = "max(median(input - mean(input, along=('y', 'x')), size=3, mode='wrap'), along='t')"
    level = FLOATS - plain.reduced("mean", FLOATS, (1, 2))
    expected = plain.reduced("max", plain.windowed("median", level, (1, 3, 3), "wrap"), (0,))[0]
    found = calculated(text, store(IMAGE, "tyx", chunks=way, nodata=-1), region="0:4,5:9", samples=1)
    np.testing.assert_allclose(found, expected[:4, 5:9], atol=1e-3)
    with pytest.raises(RequestError, match="no axis t"):
        calculated(text, store(IMAGE, "tyx"), region="t=0:3")


def test_reductions_of_one_pass_that_are_needed_in_different_regions(calculated, store, monkeypatch):
    monkeypatch.setattr(division, "_MOST_SPANNED_PIXELS", 0)
    image = noise((4, 3, 20, 24)).astype("f4")
    wide, narrow = "max(input - min(input, along='z'), along='t')", "max(input - min(input, along='t'), along='t')"
    found = calculated(f"max({wide}, size=5) + {narrow}", store(image, "tzyx"), region="5:12,6:15", samples=1)
    expected = plain.windowed("max", (image - image.min(1, keepdims=True)).max(0), (1, 5, 5)) + np.ptp(image, axis=0)
    np.testing.assert_array_equal(found, expected[:, 5:12, 6:15])


def test_a_pass_is_kept_for_a_resume_and_made_again_for_a_repair(store, tmp_path, monkeypatch):
    image, passes, own = noise((40, 50)), [], reduction._segment
    monkeypatch.setattr(reduction, "_segment", lambda *arguments: passes.append(1) or own(*arguments))
    job = store(image), (out := tmp_path / "out.zarr"), {"calc": "input - median(input, along=('y', 'x'))"}
    with pytest.raises(InterruptionError):
        tilepipe.process(*job, tile=16, backend="cpu", progress=stop_after(0.6))
    assert tilepipe.process(*job, backend="cpu")["tiles_kept"]
    assert len(passes) == 1
    assert {each.name for each in out.iterdir() if each.is_dir()} == {"c"}
    (out / "c" / "1" / "1").write_bytes(b"")
    assert tilepipe.verify(out, repair=True, backend="cpu")["status"] == "repaired"
    np.testing.assert_array_equal(read_zarr(out), image.astype(float) - np.sort(image, None)[1000])


def test_the_projected_memory_does_not_grow_with_the_axis(tmp_path):
    def projected(frames):
        shape, path = (frames, 512, 512), tmp_path / f"{frames}.zarr"
        zarr.create_array(path, shape=shape, chunks=(1, 512, 512), dtype="u2", dimension_names=list("tyx"))
        step, options = {"calc": "median(input, along='t')"}, {"memory_limit": "2GB", "backend": "cpu"}
        plan = tilepipe.process(path, tmp_path / "out.zarr", step, dry_run=True, **options)["plan"]
        return next(line for line in plan.splitlines() if line.startswith("memory"))

    assert projected(20_000) == projected(200_000)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"filter": "gaussian", "sigma": 1, "along": "t"}, "not for gaussian"),
        ({"filter": "max", "size": 3, "along": "t"}, "takes no size"),
        ({"filter": "max", "along": "z"}, "axis 'z'"),
    ],
)
def test_refusals(step, message, calculated, store):
    with pytest.raises(RequestError, match=message):
        calculated(step, store(IMAGE, "tyx"))

"""Seeded graphs, with missing pixels, all edge modes and any tiling, against NumPy on the whole image."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tilepipe
from tests.graph import plain

AXES, SHAPE = "tcyx", (5, 2, 13, 17)
MODES = ["reflect", "mirror", "nearest", "wrap", "constant", "interior"]
# Few, since each is a kernel to compile.
WINDOWS = [("median", {"y": 3, "x": 3}), ("median", {"t": 3}), ("max", {"y": 2, "x": 5}), ("min", {"t": 2, "x": 3})]
EXPRESSIONS = {
    "{a} - {b}": lambda a, b: a - b,
    "where({a} > 9, {a}, {b})": lambda a, b: np.where(np.isnan(a), np.nan, np.where(a > 9, a, b)),
    "where(missing({a}), {b}, {a})": lambda a, b: np.where(np.isnan(a), b, a),
}


@st.composite
def graphs(draw):
    """Its steps, and each one's result with the axes that it lacks."""
    steps = []
    values = {"input": (plain.holed(SHAPE)[1], ""), "flat": (plain.holed(SHAPE[2:], seed=1)[1][None, None], "tc")}
    for number in range(draw(st.integers(2, 6))):
        # Mostly from the later steps, so that paths are long.
        first, second = (draw(st.sampled_from([*values][::-1])) for _ in range(2))
        (image, lacks), kind = values[first], draw(st.sampled_from(["filter"] * 3 + ["calc"] * 2 + ["along", "pick"]))
        if kind == "filter":
            name, size = draw(
                st.sampled_from([each for each in WINDOWS if not set(each[1]) & set(lacks)] or [(None, {})])
            )
        if kind == "filter" and name:
            mode, holes = draw(st.sampled_from(MODES)), draw(st.sampled_from(["keep", "fill", "only"]))
            step = {"filter": name, "size": size, "mode": mode, "cval": 3, "holes": holes, "from": first}
            result = plain.windowed(name, image, [size.get(axis, 1) for axis in AXES], mode, holes)
            if "c" not in lacks and draw(st.booleans()):
                step["channels"], result = [1], np.concatenate([image[:, :1], result[:, 1:]], 1)
        elif kind == "along" and (choices := [each for each in ("t", "c", "yx") if not set(each) & set(lacks)]):
            name, along = draw(st.sampled_from(["max", "median", "majority"])), draw(st.sampled_from(choices))
            step, lacks = {"filter": name, "along": list(along), "from": first}, lacks + along
            result = plain.reduced(name, image, tuple(map(AXES.index, along)))
        elif kind == "pick" and "c" not in lacks:
            index = draw(st.integers(0, 1))
            step, result, lacks = {"calc": f"channel({first}, {index})"}, image[:, index : index + 1], lacks + "c"
        else:
            text = draw(st.sampled_from(list(EXPRESSIONS)))
            step, result = {"calc": text.format(a=first, b=second)}, EXPRESSIONS[text](image, values[second][0])
            lacks = "".join(set(lacks) & set(values[second][1]))
        steps.append({"name": f"step{number}", **step})
        values[f"step{number}"] = result, lacks
    return steps, values


@given(graphs(), st.data())
def test_they_equal_numpy(store, tmp_path, placement, graph, data):
    steps, values = graph
    chunks = data.draw(st.tuples(st.sampled_from([1, 5]), st.integers(1, 2), st.just(4), st.sampled_from([6, 17])))
    source = store(plain.holed(SHAPE)[0], AXES, chunks=chunks, nodata=-1)
    flat = store(plain.holed(SHAPE[2:], seed=1)[0].T, "xy", "flat.zarr", nodata=-1)
    names = {steps[-1]["name"], *data.draw(st.lists(st.sampled_from([step["name"] for step in steps]), max_size=2))}
    outputs = {name: tmp_path / f"{name}.zarr" for name in sorted(names)}
    tiling = {
        "tile": data.draw(st.tuples(st.integers(3, 14), st.integers(4, 18))),
        "batch": data.draw(st.integers(1, 3)),
    }
    tilepipe.process(source, outputs, steps, with_={"flat": flat}, overwrite=True, **tiling, **placement)
    for name, path in outputs.items():
        expected, lacks = values[name]
        expected = expected[tuple(0 if axis in lacks and axis in "tc" else slice(None) for axis in AXES)]
        np.testing.assert_array_equal(plain.as_floats(path), expected, strict=True)
        report = tilepipe.verify(path, samples=3, backend="cpu")
        assert (report["status"], report["windows_undecided"]) == ("verified", 0), report

import time

import numpy as np
import pytest

import tilepipe
from tests.formats.readers import gdal_open, write_geotiff
from tests.graph import plain
from tests.helpers import noise, read_zarr, run_cli
from tilepipe import RequestError, RunError
from tilepipe.graph.language import ELEMENTWISE

A, B = noise((20, 30)), noise((20, 30), seed=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("imput + 1", r"column 1 .* did you mean 'input'"),
        ("input - medain(input, size=3)", r"column 9 .* did you mean 'median'"),
        ("input + median(input, sise=3)", r"column 9 .* did you mean 'size'"),
        ("'µµ' and input", "column 1 .* use |"),
        ("channel(input, 'µµ') + imput", "column 24 "),
        ("max(input, input)", "maximum"),
        ("median(input, size=25um)", "in quotes"),
        ("median(input, size=3, mode=wrap)", "'wrap'"),
        ("median(input)", "needs a size"),
        ("input +", "column 8 .* syntax"),
        ("input ^ 2", r"use \*\*"),
        ("input > 1 & input < 5", "bind before"),
        ("input / 2 & 1", "takes comparisons"),
        ("input & 70000", "does not fit"),
        ("input # + 1", "no comments"),
        ("1 + 2", "uses no image"),
        ("convolve(input, 'w.npy')", "no file"),
        ("input.__class__", "no attributes"),
        ("np.sqrt(input)", "not np.sqrt"),
        ("__import__('os').system('true')", "no attributes"),
        ("__import__('os')", "no function '__import__'"),
        ("(lambda: input)()", "only a function's name"),
        ("[each for each in input]", "only numbers"),
        ("median(input, size=open('x'))", "must be a number"),
        ("median(input, **{'size': 3})", "written out"),
        ("input + 9**9**9**9", "too large"),
        ("input + (1 << 10**9) * 1" + "0" * 400, "too large"),
        ("input + " + "9" * 5000, "column|too large"),
        ("(" * 10_000 + "input" + ")" * 10_000, "limit is"),
        ("(" * 5_000 + "input" + ")" * 5_000, "nested"),
        ("-" * 10_000 + "input", "nested"),
        ("input" + "+1" * 5_000, "nested"),
        ("input\0", "text|null"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_refused_at_once_with_its_place(text, message, store, tmp_path):
    source, started = store(A), time.process_time()
    with pytest.raises(RequestError, match=message):
        tilepipe.process(source, tmp_path / "out.zarr", {"calc": text}, backend="cpu")
    assert time.process_time() - started < 5
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.slow
def test_every_function_is_numpys():
    a, b = (np.random.default_rng(seed).uniform(0.1, 0.9, (3, 40)) for seed in range(2))
    a[0], b[1] = -a[0], 3 * b[1]
    names = [
        name
        for name in ELEMENTWISE
        if hasattr(np, name) and not any(each in name for each in ("bit", "shift", "invert"))
    ]
    # Many to a kernel, each for a row of its own.
    for some in np.array_split(names, 4):
        text, expected = "nan", []
        for number, name in enumerate(some):
            count = ELEMENTWISE[name]
            text = f"where(row == {number}, {name}({', '.join(['a', 'b', 'b + 1'][:count])}), {text})"
            with np.errstate(all="ignore"):
                expected.append(getattr(np, name)(*[a, b, b + 1][:count]).astype(float))
        rows = np.arange(len(some)).reshape(-1, 1, 1)
        for name, found, wanted in zip(some, tilepipe.calc(text, a=a, b=b, row=rows), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-13, err_msg=name)


def test_unsigned_differences_do_not_wrap_and_comparisons_give_bool(calculated, store):
    others = {"with_": {"b": store(B, name="b.zarr")}, "tile": 16}
    np.testing.assert_array_equal(calculated("input - b", store(A), **others), A.astype(float) - B)
    assert calculated.source.dtype == "f4"
    found = calculated("((input & 8) != 0) & ~(1000 < b <= 30000)", store(A), **others)
    np.testing.assert_array_equal(found, (A & 8 != 0) & ~((B > 1000) & (B <= 30000)))
    assert (calculated.source.dtype, calculated.source.has_mask) == (bool, False)


def test_a_result_is_missing_where_an_operand_that_it_uses_is(calculated, store):
    (a, floats_a), (b, floats_b) = plain.holed((20, 30), share=0.3), plain.holed((20, 30), share=0.3, seed=1)
    source, others = store(a, nodata=-1), {"with_": {"b": store(b, name="b.zarr", nodata=-1)}}
    gaps = np.where(np.isnan(floats_a + floats_b), np.nan, 0)
    np.testing.assert_array_equal(calculated("input ** 0 + hypot(b, inf) > 0", source, **others), 1 + gaps)
    np.testing.assert_array_equal(calculated("fmax(input, b)", source, **others), np.fmax(floats_a, floats_b))
    # The input's nodata value is an ordinary result here.
    found = calculated({"calc": "input - b", "dtype": "int16"}, source, **others)
    np.testing.assert_array_equal(found, floats_a - floats_b)
    assert (found == -1).any()


def test_an_integer_result_fails_only_if_a_pixel_is_nan(calculated, store):
    step, image = {"calc": "100 * input / input", "dtype": "uint16"}, np.maximum(A, 1)
    assert (calculated(step, store(image)) == 100).all()
    assert not calculated.source.has_mask
    image[3, 4] = 0
    with pytest.raises(RunError, match="--out-nodata"):
        calculated(step, store(image))
    assert np.argwhere(np.isnan(calculated(step, store(image), out_nodata=0))).tolist() == [[3, 4]]


def test_names_stand_for_real_values(tmp_path, placement):
    bands, described = np.stack([A, B, A // 2]), {"scales": (0.5, -2, 1), "offsets": (10, 3, 0)}
    source = write_geotiff(tmp_path / "in.tif", bands, described=described | {"descriptions": ("red", "nir", "x")})
    step = {"calc": "band(input, 1) - min(band(input, 'nir'), size=3)"}
    report = tilepipe.process(source, tmp_path / "out.tif", step, **placement)
    assert "band 1 (red)" in report["plan"]
    with gdal_open(tmp_path / "out.tif") as result, gdal_open(source) as given:
        assert (result.scales, result.descriptions, result.transform) == ((1,), (None,), given.transform)
        np.testing.assert_array_equal(result.read(1), A * 0.5 + 10 - plain.windowed("min", B * -2.0 + 3, (3, 3)))
    assert tilepipe.verify(tmp_path / "out.tif", samples=10)["status"] == "verified"


@pytest.mark.parametrize(
    "step",
    [
        {"calc": "input / 65535"},
        {"calc": "-input - 1"},
        {"calc": "(input - max(input, size=3)) / (input + max(input, size=3))"},
        {"filter": "stability", "size": 3},
    ],
    ids=str,
)
def test_a_cast_that_would_ruin_the_result_is_refused(step, store, tmp_path):
    with pytest.raises(RequestError, match=r"almost nothing|saturate"):
        tilepipe.process(store(A), tmp_path / "out.zarr", {**step, "dtype": "uint8"}, backend="cpu")


def test_saturated_pixels_are_counted_once(calculated, store):
    steps = [{"calc": "input / 128 - 20", "dtype": "uint8"}, {"filter": "median", "size": 3}]
    calculated(steps, store(A), tile=8)
    values = np.rint(A / 128 - 20)
    assert calculated.report["saturated"] == ((values < 0) | (values > 255)).sum()
    assert "saturated" in calculated.report["notes"][-1]
    calculated({"filter": "median", "size": 3, "dtype": "int16"}, store(A), tile=8)
    assert calculated.report["saturated"] == (plain.windowed("median", A.astype(float), (3, 3)) > 32767).sum()
    calculated({"filter": "median", "size": 3, "dtype": "uint8"}, store(A / 65536), tile=8)
    assert "between -1 and 1" in calculated.report["notes"][-1]


def test_saturated_pixels_are_counted_in_any_band_and_region(calculated, store):
    calculated({"calc": "band(input, 2) - 1", "dtype": "uint8"}, store([A, B], "cyx", chunks=(1, 8, 8)), tile=8)
    assert calculated.report["saturated"] == ((B == 0) | (B > 256)).sum()
    steps = [{"calc": "b - 1", "dtype": "uint8", "name": "low"}, {"calc": "input - low"}]
    calculated(steps, store([A] * 4, "tyx", chunks=(1, 8, 8)), with_={"b": store(B, name="b.zarr")}, region="t=1:3")
    assert calculated.report["saturated"] == ((B == 0) | (B > 256)).sum()


def test_arithmetic_joins_the_kernel_before_it(calculated, store):
    steps = [{"filter": "mean", "size": 3, "name": "m"}, {"calc": "input - m", "name": "d"}, {"calc": "abs(d)"}]
    expected = abs(A - plain.windowed("mean", A.astype(float), (3, 3)))
    np.testing.assert_allclose(calculated(steps, store(A), tile=8), expected, atol=0.01)
    assert calculated.report["plan"].count("in one kernel") == 2


@pytest.mark.slow
def test_the_command(write_tiff, tmp_path):
    paths = write_tiff(A), tmp_path / "out.zarr", "--with", f"flat={write_tiff(B | 1, 'flat.tif')}"
    result = run_cli("calc", "input / flat * mean(flat, along=('y', 'x'))", *paths, "--backend", "cpu")
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(read_zarr(paths[1]), A / (B | 1) * (B | 1).mean(), 1e-6)
    result = run_cli("calc", "input / flot", *paths)
    assert (result.returncode, result.stderr.splitlines()[1:]) == (2, ["    input / flot", "            ^"])


@pytest.mark.parametrize(
    "text",
    [
        "input == 864691135000000001",
        "input >= b",
        "-864691135000000001 < b",
        "input < 18446744073709551616",
        "b != 1 << 63",
        "b > -36893488147419103232",
    ],
)
def test_long_integers_are_compared_exactly(text, calculated, store):
    label = 864691135000000001
    a = np.array([[label, label + 1, 2**64 - 1, 0, 2**63]], "u8")
    b = np.array([[label + 1, -label, -1, 1 - label, -(2**63)]], "i8")
    found = calculated(text, store(a), with_={"b": store(b, name="b.zarr")})
    np.testing.assert_array_equal(found, eval(text, {"input": a.astype(object), "b": b.astype(object)}))


def test_numbers_that_would_lose_digits_are_told_of(calculated, store):
    with pytest.raises(RequestError, match="too large"):
        calculated("input * (1 << 70)", store(A))
    calculated({"calc": "where(input > 9, input, 0)", "dtype": "uint64"}, store(A.astype("u8")))
    assert "past 2^53" in calculated.report["notes"][0]

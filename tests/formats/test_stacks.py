"""Folders of planes: their order, and each file's own mask and sidecars."""

import datetime
import itertools
import logging
import pickle
import time
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.formats.gdal_oracle import missing_in_gdal, nodata_element, read_in_pieces, write_sidecar
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import median, noise
from tilepipe import InputError, RequestError
from tilepipe.formats import progress
from tilepipe.formats.inputs import open_source
from tilepipe.formats.tiff.file_order import order_of
from tilepipe.geometry.regions import Region


def write_named(folder, stems, **options):
    for number, stem in enumerate(stems):
        tifffile.imwrite(folder / f"{stem}.tif", np.full((2, 2), number, "u1"), **options)
    return folder


def ordered(stems):
    return [name[:-4] for name in order_of(Path("planes"), [f"{stem}.tif" for stem in stems]).names]


@pytest.mark.parametrize(
    ("stems", "reading"),
    [
        ("run2.8|run2.9|run2.10|run2.11", 2),
        ("run2.9|run2.10", 2),
        ("s0.8|s0.9|s0.10|s0.12", 2),
        ("a1.5|a1.8|a1.11|a1.14", 2),
        ("run2.08|run2.09|run2.10", 1),
        ("z0.25|z0.5", 1),
        ("z1.25|z1.5|z1.75", 1),
        ("z1.05|z1.1|z1.7", 1),
        ("z0.0|z0.5|z1.0|z1.5", 1),
        ("z0.5|z1|z10.25", 1),
        ("z0,25|z0,5|z0,75", 2),
        ("c5e-3|c1e-2|c2e-1", 2),
        ("z-1|z-2|z-10", 1),
        ("z_-30|z_-20|z_-10", 1),
        ("z=-3|z=-2|z=-1", 1),
        ("z_-1|z_0|z_1", 1),
        ("z_-1|z_+0|z_+1", 1),
        ("-2|-1|0|1", 2),
        ("31-01-2020|01-02-2020|15-01-2021", 2),
        ("01.31.2020|02.01.2020|01.15.2021", 2),
        ("01-02-2020|02-02-2020|03-02-2020", 1),
        ("2020-01-17_0059|2020-01-17_0060", 1),
        ("20191231|20200101|20200215", 1),
        ("n_2019-11|n_2019-12|n_2020-01", 1),
        ("n_002_2019|n_033_2019|n_305_2019", 1),
        ("A2012017|A2022001", 1),
        ("17Jan2020|05Jan2021", 2),
        ("Dec 30, 2019|January 2, 2020|Feb 1, 2020", 2),
        ("2019_nov|2019_dec|2020_jan", 2),
        ("12.30 PM|01.15 PM", 2),
        ("2020-01-05 at 11.59.00 AM|2020-01-05 at 1.00.00 PM|2020-01-06 at 12.10.00 AM", 2),
        ("2020-01-05_11am|2020-01-05_12pm|2020-01-05_1pm", 2),
        ("p\u0669|p\u0661\u0660|p\uff11\uff11", 1),
    ],
)
def test_the_order_of_planes(tmp_path, stems, reading):
    source = open_source(write_named(tmp_path, stems.split("|")))
    assert source.read(Region.whole(source.shape))[:, 0, 0].tolist() == list(range(stems.count("|") + 1))
    assert source.reading == reading


@pytest.mark.parametrize(
    ("stems", "cause"),
    [
        ("a1.5|a1.25", "ambiguous.*counters.*decimals.*rename"),
        ("scan_-1|scan_-2|scan_-3", "ambiguous.*negative"),
        ("01-02-2020|02-01-2020", "ambiguous.*day or the month"),
        ("30-12-19|31-12-19|01-01-20", "ambiguous.*dates"),
        ("31012020|01022020", "ambiguous.*dates"),
        ("12_2019|01_2020", "ambiguous.*dates"),
        ("n_305_2019|n_336_2019|n_002_2020", "ambiguous.*dates"),
        ("3052019|0022020", "ambiguous.*dates"),
        ("31-01|01-02", "ambiguous.*dates"),
        ("17Jan20|05Jan21", "ambiguous"),
        ("w1.1|w1.2|w2.1|w2.2", "not numbered along one axis"),
        ("w1.9|w1.10|w2.1", "not numbered along one axis"),
        ("2020-01-01_c1|2020-01-01_c2|2020-01-02_c1", "not numbered along one axis"),
        ("z1|z01", "not numbered along one axis"),
    ],
)
def test_names_with_two_orders_are_refused(stems, cause):
    with pytest.raises(RequestError, match=cause):
        ordered(stems.split("|"))


@given(
    st.sampled_from(["{}", "z{:04}", "run2.{}", "0.5um_{}", "img-{}", "2020-01-17_{:04}", "s_{:06}_c1", "v1.2.{}"]),
    st.integers(0, 1200),
    st.integers(3, 130),
)
def test_a_counter_is_always_in_order(form, start, count):
    stems = [form.format(number) for number in range(start, start + count)]
    assert ordered(stems) == stems


@given(
    st.sampled_from(
        ["%Y-%m-%d", "%Y%m%d", "%d-%m-%Y", "%m_%d_%Y", "%d.%m.%y", "%d%m%Y", "%m%d%y", "%d%b%Y", "%B %d %Y"]
    ),
    st.sampled_from(["", "_%H%M%S", " %I.%M.%S %p"]),
    st.lists(
        st.datetimes(datetime.datetime(2018, 1, 1), datetime.datetime(2021, 1, 1)),
        min_size=2,
        max_size=6,
        unique_by=datetime.datetime.date,
    ),
)
def test_dates_are_in_order_or_refused(date, clock, moments):
    stems = [moment.strftime(f"scene_{date}{clock}") for moment in sorted(moments)]
    try:
        assert ordered(stems) == stems
    except RequestError:
        assert not date.startswith("%Y") and "b" not in date.lower()


@pytest.mark.parametrize(
    ("stems", "has_gap"),
    [
        ("1|2|4|5", True),
        ("0|5|10|20", True),
        ("1|2|3", False),
        ("115950|115955|120000|120005", False),
        ("0058|0059|0100|0101", False),
        ("58|59|100|101", True),
        ("120000|120005|120010|120020", True),
        ("405|488|561", False),
        ("20200130|20200131|20200201", False),
    ],
)
def test_a_jump_in_a_counter_drops_the_spacing(tmp_path, stems, has_gap):
    source = open_source(write_named(tmp_path, stems.split("|"), ome=True, metadata={"PhysicalSizeZ": 0.25}))
    assert any("jump" in note for note in source.notes) == has_gap
    assert (0 in source.metadata.spacings, source.reading) == (not has_gap, 1 + has_gap)


def test_no_window_reaches_across_a_jump_unasked(tmp_path, filtered):
    (tmp_path / "in").mkdir()
    folder, pixels = write_named(tmp_path / "in", "1245"), np.arange(4, dtype="u1").repeat(4).reshape(4, 2, 2)
    with pytest.raises(RequestError, match=r"jump from 2.tif to 4.tif.*--axes"):
        filtered(folder, median((3, 1, 1)))
    oracle.assert_same_bits(filtered(folder, median(3)), pixels)
    oracle.assert_same_bits(filtered(folder, median((3, 1, 1)), axes="zyx"), oracle.rank_filter(pixels, (3, 1, 1)))


def test_ordering_takes_time_in_proportion():
    def seconds(count):
        stems, start = [f"run2.{number}" for number in range(count)], time.process_time()
        assert ordered(stems) == stems
        return time.process_time() - start

    assert seconds(20_000) < 40 * seconds(2_000)


def write_masked(folder):
    """A file with no mask, then one with each kind."""
    pixels = noise((5, 4, 9, 20), "u1") % 4
    for number, bands in enumerate(pixels):
        mask = noise((9, 20), "?", seed=number) if number in (1, 2) else None
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=number == 1):
            alpha = "yes" if number == 3 else "unspecified"
            write_geotiff(folder / f"{number}.tif", bands, mask=mask, photometric="rgb", alpha=alpha, interleave="band")
    write_sidecar(folder / "4.tif", "", nodata_element(1))
    is_missing = []
    for number in range(5):
        with gdal_open(folder / f"{number}.tif") as image:
            is_missing.append(missing_in_gdal(image))
    assert [each.any() for each in is_missing] == [False, True, True, True, True]
    return pixels, np.stack(is_missing)


def test_each_file_has_its_own_mask(tmp_path):
    pixels, is_missing = write_masked(tmp_path)
    source = pickle.loads(pickle.dumps(open_source(tmp_path)))
    for side in None, 7:
        np.testing.assert_array_equal(read_in_pieces(source, side), (pixels, is_missing))
    assert [path.name for path in source.pixel_files()] == ["0.tif", "1.tif", "2.tif", "2.tif.msk", "3.tif", "4.tif"]
    assert source.reading == 2


def test_a_job_on_a_masked_stack(tmp_path, filtered):
    (tmp_path / "in").mkdir()
    pixels, is_missing = write_masked(tmp_path / "in")
    expected = oracle.rank_filter(np.where(is_missing, np.nan, pixels), (1, 1, 3, 3))
    np.testing.assert_array_equal(filtered(tmp_path / "in", median(3, dtype="f4"), tile=16), expected)


def test_a_later_files_sidecars_count(tmp_path):
    before = open_source(write_named(tmp_path, "123"))
    with gdal_open(tmp_path / "2.tif") as image:
        image.stats()
    assert before.sidecar_content() == b""
    write_sidecar(tmp_path / "2.tif", nodata_element(1))
    with pytest.raises(InputError, match=r"2.tif is .* with nodata 1"):
        open_source(tmp_path)
    contents = {b"", before.sidecar_content()}
    (tmp_path / "2.tif.aux.xml").rename(tmp_path / "3.tif.aux.xml")
    assert len(contents | {before.sidecar_content()}) == 3
    for name in "12":
        write_sidecar(tmp_path / f"{name}.tif", nodata_element(1))
    assert (open_source(tmp_path).nodata, open_source(tmp_path).reading) == (1, 1)
    assert open_source(tmp_path).fingerprint() == before.fingerprint()
    (tmp_path / "3.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    with pytest.raises(InputError, match=r"3.tif and 1.tif differ in georeference"):
        open_source(tmp_path)


def test_a_slow_opening_reports_progress(tmp_path, monkeypatch, caplog):
    write_named(tmp_path, "12345")
    with caplog.at_level(logging.INFO, "tilepipe"):
        monkeypatch.setattr(progress, "monotonic", lambda: 0)
        open_source(tmp_path)
        assert not caplog.messages
        monkeypatch.setattr(progress, "monotonic", itertools.count().__next__)
        open_source(tmp_path)
    assert caplog.messages[0] == f"opening {tmp_path}: 1 of 5 files"


def test_files_with_other_pixel_sizes_or_orders_of_bands_are_no_stack(tmp_path):
    for number, size in enumerate([0.5, 0.501, 1]):
        write_named(tmp_path, [f"p{number}"], imagej=True, resolution=(1 / size,) * 2, metadata={"unit": "um"})
    for number, bands in enumerate([("red", "nir"), ("red 2", "nir 2"), ("nir", "red")]):
        with gdal_open(write_geotiff(tmp_path / f"b{number}.tif", noise((2, 4, 4))), "r+") as image:
            image.descriptions = bands
    for stem, cause in ("p", "differ in pixel size"), ("b", "in another order"):
        assert open_source(tmp_path / f"{stem}[01].tif").shape[0] == 2
        with pytest.raises(InputError, match=f"{stem}2.tif .*{cause}"):
            open_source(tmp_path / f"{stem}*.tif")

"""netCDF and HDF5, against what was written and against rasterio."""

import gc
import os
import pickle
import sys
from importlib import import_module

import numpy as np
import pytest
import rasterio
import xarray
from scipy import ndimage

import tilepipe
from tests.formats.gdal_files import convert, read_whole, source_element, write_netcdf, write_vrt
from tests.formats.gdal_oracle import assert_read_like_gdal, missing_in_gdal, read_in_pieces
from tests.formats.readers import gdal_open, xarray_data
from tests.helpers import median, noise, run_cli
from tilepipe.errors import InputError, RequestError
from tilepipe.formats.inputs import open_source

CUBE = noise((3, 2, 20, 30), "i2")


@pytest.fixture
def h5py():
    if sys.version_info >= (3, 15):  # as in pyproject.toml
        return pytest.importorskip("h5py")
    return import_module("h5py")


def on_the_globe(rows):
    return {"time": [0, 31, 60], "level": [850, 500], "lat": rows, "lon": 200 + np.arange(30) / 4}


@pytest.mark.parametrize("step", [0.5, -0.5])
def test_axes_are_kept_and_north_is_up(tmp_path, placement, step):
    rows = 10 + step * np.arange(20)
    path = write_netcdf(tmp_path / "a.nc", {"t": CUBE}, on_the_globe(rows), scale_factor=0.5, units="K")
    source = open_source(path)
    with gdal_open(path) as image:
        np.testing.assert_array_equal(read_in_pieces(source, 7)[0], image.read().reshape(CUBE.shape))
        assert source.metadata.georeference.transform == image.transform[:6]
    assert (source.axis_names, source.metadata.scalings) == (("time", "level", "lat", "lon"), ((0.5, 0),))
    tilepipe.process(path, tmp_path / "out.zarr", median(3), nodata="none", tile=16, pyramid=True, **placement)
    result = xarray_data(tmp_path / "out.zarr")
    np.testing.assert_array_equal(result.sel(lat=rows), ndimage.median_filter(CUBE, (1, 1, 3, 3)) / 2)
    assert (str(result.time.values[2])[:10], result.level.values.tolist()) == ("2000-03-01", [850, 500])
    assert result.units == "K"


@pytest.mark.parametrize("options", [{}, {"write_bottomup": "NO"}, {"format": "NC4", "compress": "DEFLATE"}])
@pytest.mark.parametrize(("dtype", "nodata"), [("u1", 200), ("f4", -9999)])
def test_gdals_own_files(tmp_path, options, dtype, nodata):
    pixels = np.where(noise((1, 20, 30), "?"), noise((1, 20, 30), "u1"), np.array(nodata, dtype))
    source = assert_read_like_gdal(convert(tmp_path / "a.nc", "netCDF", pixels, options, nodata=nodata))
    np.testing.assert_array_equal(read_whole(source), pixels[0])


@pytest.mark.parametrize("order", [("lon", "lat", "level"), ("lat", "lon", "level"), ("level", "lon", "lat")])
@pytest.mark.parametrize("is_even", [True, False])
def test_each_value_keeps_its_coordinates(tmp_path, placement, order, is_even):
    places = {"lat": np.arange(9.0) ** (1 if is_even else 2), "lon": np.arange(12) / 2, "level": [1, 2]}
    coordinates = {name: places[name] for name in order}
    pixels = noise(tuple(map(len, coordinates.values())), "u1").astype("i2")
    path = write_netcdf(tmp_path / "a.nc", {"t": pixels}, coordinates)
    tilepipe.process(path, tmp_path / "out.zarr", median(1), pyramid=True, **placement)
    np.testing.assert_array_equal(xarray_data(tmp_path / "out.zarr").sel(coordinates).transpose(*order), pixels)


@pytest.mark.parametrize("cut", [slice(None), slice(5, 15), slice(None, None, -2)])
def test_coordinates_overrule_a_transform_that_xarray_left_behind(tmp_path, cut):
    import rioxarray  # noqa: F401  # adds `rio`

    image = xarray.DataArray(CUBE[0, 0], {"y": 4e6 - 2 * np.arange(20), "x": 5e5 + 2 * np.arange(30)}, name="t")
    image = image.rio.write_crs(32633).rio.write_transform()[cut, 3:]
    image.to_netcdf(tmp_path / "a.nc", engine="scipy")
    source = open_source(tmp_path / "a.nc")
    x, y = np.reshape(source.metadata.georeference.transform, (2, 3)) @ (0.5, 0.5, 1)
    assert (read_whole(source)[0, 0], source.metadata.georeference.code) == (image.sel(x=x, y=y), "EPSG:32633")


@pytest.mark.parametrize("options", [{}, {"write_bottomup": "NO"}])
def test_a_rotated_raster_has_no_coordinates_to_go_by(tmp_path, options):
    place = {"transform": rasterio.Affine(2, 0.5, 5e5, 0.5, -2, 4e6)}
    assert_read_like_gdal(convert(tmp_path / "a.nc", "netCDF", CUBE[0, :1], options, **place))


def test_rows_without_a_place_stay_as_stored(tmp_path):
    source = open_source(write_netcdf(tmp_path / "a.nc", {"t": CUBE[0, 0]}, {"a": 20, "b": 30}))
    np.testing.assert_array_equal(read_whole(source), CUBE[0, 0])
    assert source.metadata.georeference is None


@pytest.mark.parametrize(
    ("values", "attributes", "missing"),
    [
        (np.int16([1, 2, 3, -32767]), {}, [3]),
        (np.int16([1, 2, 3, 4]), {"_FillValue": np.int16(1), "valid_range": np.int16([0, 3])}, [0, 3]),
        (np.float32([1, -9999, -9999.001, np.nan]), {"missing_value": np.float32(-9999)}, [1, 2, 3]),
        (np.int8([1, -1, -2, 4]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, [1]),
    ],
)
def test_missing_pixels_are_gdals(tmp_path, values, attributes, missing):
    coordinates = {"lat": [1, 0], "lon": range(4)}
    path = write_netcdf(tmp_path / "a.nc", {"t": np.stack([values] * 2)}, coordinates, **attributes)
    pixels, is_missing = read_in_pieces(open_source(path))
    assert np.flatnonzero(is_missing[0]).tolist() == missing
    with gdal_open(path) as image:
        np.testing.assert_array_equal(is_missing, missing_in_gdal(image)[0])
        np.testing.assert_array_equal(pixels[~is_missing], image.read(1)[~is_missing])


@pytest.mark.parametrize("bounds", [(150, 350), (150.25, 349.75)])
def test_a_range_of_floats_over_packed_integers_is_of_the_real_values(tmp_path, bounds):
    packing = {"scale_factor": np.float32(0.01), "add_offset": np.float32(400), "valid_range": np.float32(bounds)}
    stored = CUBE[0, 0] // 100 * 100 + 1
    path = write_netcdf(tmp_path / "a.nc", {"t": stored}, {"a": 20, "b": 30}, **packing)
    real = stored * 0.01 + 400
    np.testing.assert_array_equal(read_in_pieces(open_source(path))[1], (real < bounds[0]) | (real > bounds[1]))


def test_a_range_that_xarray_left_behind_hides_nothing_unasked(tmp_path, filtered):
    real = CUBE[0, 0] / np.float32(100)
    xarray.DataArray(real, name="t", attrs={"valid_range": np.int16([0, 100])}).to_netcdf(
        path := tmp_path / "a.nc", engine="scipy"
    )
    with pytest.raises(RequestError, match=r"valid_range.*after unpacking"):
        filtered(path, median(3))
    np.testing.assert_array_equal(filtered(path, median(3), nodata="none"), ndimage.median_filter(real, 3))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("names", ["t", "tu"])
def test_a_classic_file_that_is_cut_short_is_refused(tmp_path, version, names):
    path = write_netcdf(tmp_path / "a.nc", dict.fromkeys(names, CUBE), on_the_globe(range(20)), version)
    assert open_source(path, array="t").shape == CUBE.shape
    for size in path.stat().st_size - 1, 100, 10:
        os.truncate(path, size)
        with pytest.raises(InputError, match="cut short"):
            open_source(path, array="t")


@pytest.mark.parametrize(("dtype", "fill"), [("i8", -9223372036854775806), ("u8", 18446744073709551614)])
def test_the_default_fill_value_of_wide_integers_is_exact(h5py, tmp_path, dtype, fill):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_group("inner").create_dataset("t", (4, 5), dtype, fillvalue=fill)[:2] = 7
    assert read_in_pieces(open_source(tmp_path / "a.nc"))[1][:, 0].tolist() == [False, False, True, True]


def test_several_variables_are_listed(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", {"rain": CUBE, "wind": CUBE // 2}, on_the_globe(range(20, 0, -1)))
    with pytest.raises(RequestError, match=r"2 images; pick one with --array \(rain: 3 x 2 x 20 x 30 int16; wind"):
        open_source(path)
    with pytest.raises(RequestError, match="did you mean 'wind'"):
        open_source(path, array="wnid")
    np.testing.assert_array_equal(tilepipe.open(path, array="wind").compute(scheduler="threads"), CUBE // 2)
    write_netcdf(path, {"rain": CUBE, "height": CUBE}, on_the_globe(range(20)), coordinates="height")
    assert open_source(path).choice["array"] == "rain"


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((20, 30), "i8", {}),
        ((20, 30, 3), "u1", {}),
        ((6, 20, 30), ">u2", {"chunks": (4, 8, 8), "compression": "gzip", "shuffle": True}),
        ((2, 2, 3, 20, 30), "f4", {"chunks": (1, 2, 1, 20, 30)}),
    ],
)
def test_hdf5(h5py, tmp_path, shape, dtype, options):
    pixels = noise(shape, dtype)
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file.create_dataset("scan 1/raw data", data=pixels, **options).attrs["exposure"] = 0.25
        file["notes"], file["times"] = np.array([[b"a"]]), [1, 2]
    source = open_source(tmp_path / "a.h5")
    np.testing.assert_array_equal(read_whole(pickle.loads(pickle.dumps(source))), pixels)
    assert (source.chunk_shape == options["chunks"]) if options else source.is_raw
    assert (source.choice["array"], source.nodata) == ("scan 1/raw data", None)
    assert source.metadata.attributes == {"exposure": 0.25}


def test_a_job_on_hdf5_sees_a_new_version_and_lets_go_of_the_file(h5py, tmp_path, filtered, request):
    gc.disable()  # which would close it sooner or later
    request.addfinalizer(gc.enable)
    path, kept = tmp_path / "a.h5", []
    for seed in range(3):
        with h5py.File(tmp_path / "new.h5" if seed == 2 else path, "w") as file:
            file.create_dataset("a", data=(pixels := noise((5, 20, 30), seed=seed)), chunks=(2, 8, 8))
        if seed == 2:
            read_whole(kept.append(open_source(path)) or kept[0])
            (tmp_path / "new.h5").rename(path)
        np.testing.assert_array_equal(filtered(path, median([3, 3, 3]), tile=16), ndimage.median_filter(pixels, 3))


def test_hdf5_gives_no_pixels_that_it_does_not_hold(h5py, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        layout = h5py.VirtualLayout((4, 5), "u2")
        layout[:] = h5py.VirtualSource("gone.h5", "a", (4, 5))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("lzf", data=np.ones((40, 50)), compression="lzf")
        start = file.create_dataset("gzip", data=CUBE, compression="gzip").id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(20), start + 50)
    for name, cause in ("virtual", "lie in other files"), ("lzf", "compressed in a way"), ("gzip", "damaged"):
        with pytest.raises(InputError, match=cause):
            read_whole(open_source(path, array=name))
    with pytest.raises(InputError, match="lie in other files"):
        open_source(write_vrt(tmp_path / "a.vrt", (4, 5), source_element('HDF5:"a.h5"://virtual')))
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(InputError):
        open_source(path, array="gzip")


def test_attributes_that_gdal_misreads_are_left_out(h5py, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for holder in file, file.create_dataset("scan/a", data=CUBE):
            holder.attrs.update(affine=np.eye(3), scale_factor=h5py.Empty("f8"), column=[[1], [2]], one=3)
    source = open_source(path)
    assert source.metadata.attributes == source.metadata.group_attributes == {"column": [1, 2], "one": 3}
    assert not source.metadata.scalings
    assert "attribute affine" in source.notes[0]


@pytest.mark.parametrize("has_shape", [False, True])
def test_an_attribute_that_crashes_gdal_is_named(h5py, tmp_path, has_shape):
    empty = np.array([], h5py.string_dtype()) if has_shape else h5py.Empty(h5py.string_dtype())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"], file.create_group("table").attrs["columns"] = CUBE[0, 0], empty
    for path in tmp_path / "a.h5", write_vrt(tmp_path / "a.vrt", (20, 30), source_element('HDF5:"a.h5"://a')):
        with pytest.raises(InputError, match="'columns' of /table"):
            open_source(path)


@pytest.mark.slow
def test_hdf5_prints_nothing_about_an_error(h5py, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("lzf", data=np.ones((40, 50), "u1"), compression="lzf")
    result = run_cli("median", tmp_path / "a.h5", tmp_path / "out.zarr", "--size", "3", "--backend", "cpu", "-q")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)

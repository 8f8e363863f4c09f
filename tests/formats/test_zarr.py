import numcodecs
import numpy as np
import pytest
import zarr

import tilepipe
from tests.formats.readers import write_geotiff
from tests.helpers import noise, sample
from tests.oracle import assert_same_bits
from tilepipe import InputError, RequestError
from tilepipe.formats.inputs import open_source
from tilepipe.geometry.regions import Region


def read(path, **options):
    return tilepipe.open(path, **options).compute(scheduler="threads")


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u2", {"zarr_format": 2}),
        (">i4", {"zarr_format": 2, "order": "F"}),
        ("u2", {"zarr_format": 2, "filters": [numcodecs.Delta("u2")]}),
        ("f2", {"zarr_format": 3}),
        ("?", {"zarr_format": 3, "shards": (2, 32, 32)}),
    ],
    ids=str,
)
def test_versions_codecs_and_orders(tmp_path, dtype, options):
    image = noise((2, 45, 70), dtype)
    zarr.create_array(tmp_path / "in put é.zarr", data=image, chunks=(1, 16, 16), **options)
    assert_same_bits(read(tmp_path / "in put é.zarr"), image)


@pytest.mark.parametrize("version", [2, 3])
def test_unwritten_chunks_hold_the_fill_value_which_is_not_nodata(tmp_path, version):
    zarr.create_array(tmp_path / "in.zarr", shape=(9, 9), dtype="u1", fill_value=7, zarr_format=version)
    assert (read(tmp_path / "in.zarr") == 7).all()
    assert open_source(tmp_path / "in.zarr").nodata is None


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "fill_value": -9999.0, "attributes": {"_ARRAY_DIMENSIONS": ["y", "x"]}},
        {"attributes": {"_FillValue": "AAAAAICHw8A="}},
        {"attributes": {"missing_value": [-9999]}},
    ],
)
def test_declared_nodata(tmp_path, options):
    zarr.create_array(tmp_path / "in.zarr", shape=(9, 9), dtype="f4", **options)
    assert open_source(tmp_path / "in.zarr").nodata == -9999


def test_a_group_gives_its_one_image_or_lists_them(tmp_path):
    group = zarr.create_group(tmp_path / "in.zarr")
    group.create_array("x", data=np.arange(9))
    group.create_array("height", data=noise((9, 9)))
    assert_same_bits(read(tmp_path / "in.zarr"), noise((9, 9)))
    group.create_array("slope", data=noise((5, 5)))
    with pytest.raises(RequestError, match=r"--array \(height, slope\)"):
        read(tmp_path / "in.zarr")
    assert_same_bits(read(tmp_path / "in.zarr", array="slope"), noise((5, 5)))


def test_real_ome_zarr():
    path = sample("omezarr05_tczyx.ome.zarr")
    assert open_source(path).axis_names == tuple("tczyx")
    assert_same_bits(read(path, level=1), zarr.open_group(path, mode="r")["1"][...])


def test_damage_is_reported(tmp_path):
    path = tmp_path / "in.zarr"
    zarr.create_array(path, data=noise((9, 9)))
    (path / "c/0/0").write_bytes(b"torn")
    with pytest.raises(InputError, match="may be damaged"):
        read(path)
    (path / "zarr.json").write_text("{")
    with pytest.raises(InputError, match="metadata"):
        read(path)


def test_zeros_of_ome_zarr_are_real_despite_the_xarray_attribute(tmp_path):
    pyramid = {"multiscales": [{"axes": ["y", "x"], "datasets": [{"path": "0"}]}]}
    group = zarr.create_group(tmp_path / "in.zarr", zarr_format=2, attributes=pyramid)
    group.create_array("0", shape=(9, 9), dtype="u2", fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["y", "x"]})
    assert open_source(tmp_path / "in.zarr").nodata is None
    assert open_source(tmp_path / "in.zarr" / "0").nodata is None


def test_what_is_not_read_is_named(tmp_path):
    attributes = {"missing_value": "n/a", "scale_factor": 0.1}
    zarr.create_array(tmp_path / "bare" / "inner", shape=(9, 9), dtype="i2", attributes=attributes)
    source = open_source(tmp_path / "bare", array="inner")
    assert "n/a" in source.unread_missing
    with pytest.raises(RequestError, match="--nodata VALUE"):
        tilepipe.process(source.array_path, tmp_path / "out.zarr", {"filter": "min", "size": 3})
    assert open_source(tmp_path / "bare").choice == {"array": "inner"}
    (tmp_path / "empty" / "inner").mkdir(parents=True)
    with pytest.raises(InputError, match="no Zarr store"):
        open_source(tmp_path / "empty")


def test_a_small_region_across_many_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("tilepipe.formats.source._SPARE_PIXELS", 0)
    image = noise((6, 40, 40))
    zarr.create_array(tmp_path / "in.zarr", data=image, chunks=(1, 20, 40))
    region = Region((1, 18, 3), (5, 23, 9))
    assert_same_bits(open_source(tmp_path / "in.zarr").read(region), image[region.slices])


def test_signed_storage_of_unsigned_values(tmp_path):
    image = noise((9, 9), "u1")
    zarr.create_array(tmp_path / "in.zarr", data=image.view("i1"), attributes={"_Unsigned": "true", "_FillValue": -1})
    assert_same_bits(read(tmp_path / "in.zarr"), image)
    assert open_source(tmp_path / "in.zarr").nodata == 255


@pytest.mark.parametrize("nodata", [None, 7])
@pytest.mark.parametrize("version", [2, 3])
def test_gdals_own_stores(tmp_path, version, nodata):
    import rasterio.shutil

    path = write_geotiff(tmp_path / "in.tif", noise((1, 20, 30)), nodata=nodata)
    rasterio.shutil.copy(path, tmp_path / "in.zarr", driver="Zarr", FORMAT=f"ZARR_V{version}")
    source = open_source(tmp_path / "in.zarr")
    assert_same_bits(read(tmp_path / "in.zarr"), noise((20, 30)))
    assert source.nodata == nodata
    np.testing.assert_allclose(
        source.metadata.georeference.transform, open_source(path).metadata.georeference.transform
    )


def test_axes_that_do_not_match_the_array_cost_only_the_metadata(tmp_path, filter_to):
    scale = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2] * 5}]}
    group = zarr.create_group(
        tmp_path / "in.zarr", attributes={"multiscales": [{"axes": list("tczyx"), "datasets": [scale]}]}
    )
    group.create_array("0", data=noise((9, 9)))
    assert "5 axes for an array of 2" in open_source(tmp_path / "in.zarr").notes[0]
    assert read(filter_to(tmp_path / "in.zarr")).shape == (9, 9)

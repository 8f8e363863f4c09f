"""Replacing a store never destroys what is not the store's own."""

import shutil

import pytest
import tifffile
import zarr

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import files_in, median, noise, read_zarr
from tilepipe import RequestError

LAYOUTS = [("array", 3), ("array", 2), ("ome", 3), ("ome", 2), ("geo", 2), ("geo", 3)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def run(tmp_path, out):
    source = write_geotiff(tmp_path / "in.tif", noise((1, 40, 50)), mask=noise((40, 50), "u1") > 60)
    return lambda mode="reflect", **options: tilepipe.process(
        source, out, median(3, mode=mode), backend="cpu", tile=32, **options
    )


def write_text(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("years of work")


def assert_spared(run, out, named, **options):
    before = files_in(out)
    for flag in "overwrite", "update":
        with pytest.raises(RequestError, match=f"is not replaced, since .*{named}"):
            run("nearest", **{flag: True}, **options)
    assert files_in(out) == before


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize(("layout", "version"), LAYOUTS)
def test_an_output_is_replaced_only_without_additions(run, out, layout, version, has_manifest):
    options = {"layout": layout, "zarr_format": version, "pyramid": layout != "array"}
    run(**options)
    pixels = out / {"array": "", "ome": "0", "geo": "data"}[layout]
    if not has_manifest:
        (pixels / "tilepipe-manifest.json").unlink()
    chunks = pixels / ("c" if version == 3 else "")
    for path in out / "2024", out / "2024.01", pixels / "7", pixels / "c1", chunks / "0" / "2024", chunks / "0" / "00":
        write_text(path)
        assert_spared(run, out, path.name, **options)
        path.unlink()
    zarr.create_array(out / "labels", data=noise((4, 4)), zarr_format=version)
    assert_spared(run, out, "labels was added", **options)
    shutil.rmtree(out / "labels")
    (out / "raw").symlink_to(out.parent)
    assert_spared(run, out, "raw", **options)
    (out / "raw").unlink()
    write_text(out / ".DS_Store")
    assert run("nearest", update=True, **options)["status"] == "finished"


@pytest.mark.parametrize(("node", "version"), [("", 3), ("0", 3), ("", 2), ("0", 2)])
def test_an_added_attribute_is_spared(run, out, node, version):
    run(layout="ome", zarr_format=version)
    zarr.open(out / node, mode="r+").attrs["reviewed"] = "yes"
    assert_spared(run, out, "'reviewed' was added", layout="ome", zarr_format=version)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_what_readers_leave_does_not_hold_a_replacement_up(run, out):
    run()
    with gdal_open(out) as written:
        written.stats()
    assert list(out.rglob("*.aux.xml"))
    run(overwrite=True, layout="ome")
    zarr.consolidate_metadata(out)
    assert run(overwrite=True)["status"] == "finished"


def test_labels_that_are_added_during_the_replacement_are_spared(run, out):
    def annotate(done, total):
        if not (out / "labels").exists():
            zarr.create_array(out / "labels", data=noise((4, 4)))

    run(layout="ome")
    with pytest.raises(RequestError, match="labels"):
        run("nearest", layout="ome", update=True, progress=annotate)
    (out / "labels").rename(out.with_name("labels"))
    assert run("nearest", layout="ome", update=True)["tiles_computed"] == 0
    assert zarr.open_group(out).attrs["tilepipe"]["steps"][0]["mode"] == "nearest"


def test_overwrite_spares_other_folders_files_and_the_input(out, tmp_path):
    write_text(out / "thesis.txt")
    store = tmp_path / "group.zarr"
    zarr.create_group(store).create_array("image", data=noise((9, 9)))
    for source, target in (store, out), (store, out / "thesis.txt"), (store, store), (store / "image", store):
        with pytest.raises(RequestError):
            tilepipe.process(source, target, median(3), backend="cpu", overwrite=True)
    assert (out / "thesis.txt").read_text() == "years of work"
    oracle.assert_same_bits(read_zarr(store / "image"), noise((9, 9)))


@pytest.mark.parametrize("version", [2, 3])
def test_overwrite_takes_the_place_of_a_strangers_store_but_not_of_files_in_it(out, tmp_path, version):
    def run():
        tilepipe.process(tmp_path / "in.tif", out, median(3), backend="cpu", overwrite=True)

    tifffile.imwrite(tmp_path / "in.tif", noise((9, 9)))
    write_text(out / "raw" / "thesis.txt")
    group = zarr.open_group(out, zarr_format=version)  # as a careless look does
    with pytest.raises(RequestError, match="raw is no part of a Zarr store"):
        run()
    shutil.rmtree(out / "raw")
    group.create_group("labels").create_array("cells", data=noise((9, 9)), chunks=(4, 4))
    group.create_array("scalar", data=noise((1,)).reshape(()))
    for name in "2024", "labels/cells/2024.01", "labels/cells/2024/thesis.txt":
        write_text(out / name)
        with pytest.raises(RequestError, match=f"{name} is no part of a Zarr store"):
            run()
        (out / name).unlink()
    (out / "labels/cells/2024").rmdir()
    run()
    oracle.assert_same_bits(read_zarr(out), oracle.rank_filter(noise((9, 9)), 3))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("layout", "version"), [("geo", 2), ("geo", 3), ("ome", 3)])
def test_an_array_is_spared_after_xarray_has_dropped_the_record(run, out, layout, version):
    import xarray

    run(layout=layout, zarr_format=version)
    xarray.DataArray(noise((4, 4)), dims=("a", "b"), name="water").to_zarr(out, mode="a", zarr_format=version)
    assert "tilepipe" not in zarr.open_group(out, mode="r").attrs
    with pytest.raises(RequestError, match="water was added"):
        run(overwrite=True)
    shutil.rmtree(out / "water")
    assert run(overwrite=True)["status"] == "finished"


def test_what_is_added_inside_the_ome_attribute_is_spared(run, out):
    run(layout="ome", zarr_format=3)
    group = zarr.open_group(out, mode="r+")
    group.attrs["ome"] = {**group.attrs["ome"], "image-label": {}}
    assert_spared(run, out, "'image-label' was added")


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda image: image.set_band_description(1, "my height"), "my height"),
        (lambda image: image.update_tags(1, checked="yes"), "checked"),
        (lambda image: image.write_colormap(1, {0: (1, 2, 3, 255)}), "ColorTable"),
    ],
)
def test_what_is_added_through_gdal_is_spared(run, out, tmp_path, edit, named):
    with gdal_open(tmp_path / "in.tif", "r+") as image:
        image.descriptions, image.units, image.scales = ["height"], ["m"], [0.5]
        image.update_tags(source="survey")
    run()
    with gdal_open(out) as image:
        image.stats()
    assert run(overwrite=True)["status"] == "finished"
    with gdal_open(out, "r+") as image:
        edit(image)
    assert_spared(run, out, f"'{named}' was added")


@pytest.mark.parametrize("layout", ["ome", "geo"])
def test_an_outputs_own_labels_and_colours_are_no_addition(tmp_path, filter_to, layout):
    with gdal_open(source := write_geotiff(tmp_path / "in.tif", noise((1, 9, 9), "u1")), "r+") as image:
        image.write_colormap(1, {0: (1, 2, 3, 255)})
        image.update_tags(1, LAYER_TYPE="thematic")
    before = files_in(filter_to(source, layout=layout))
    assert any(b"image-label" in each or b"ColorTable" in each for each in before.values())
    assert files_in(filter_to(source, median(1), layout=layout)) != before


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_output_verifies_after_xarray_has_rewritten_its_grid_mapping(run, out):
    import xarray

    run()
    dataset = xarray.open_zarr(out).load()
    dataset.assign(water=dataset["data"] > 100)[["water"]].to_zarr(out, mode="a")
    assert not (out / "spatial_ref/0").exists()
    assert tilepipe.verify(out)["status"] == "verified"

"""Cloud-optimized GeoTIFFs, as GDAL and rio-cogeo see them."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests.formats.gdal_oracle import assert_read_like_gdal, nodata_element, write_sidecar
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import median, noise
from tilepipe import RequestError

rasterio = pytest.importorskip("rasterio")
ColorInterp, COPY = rasterio.enums.ColorInterp, median(1)
TABLE = (
    "<CategoryNames><Category/><Category>Wald &amp; Hain</Category><Category>\N{SNOWFLAKE}"
    '</Category></CategoryNames><GDALRasterAttributeTable tableType="thematic"><FieldDefn index="0"><Name>value</Name>'
    '<Type>0</Type><Usage>5</Usage></FieldDefn><FieldDefn index="1"><Name>share</Name><Type>1</Type><Usage>0</Usage>'
    '</FieldDefn><Row index="0"><F>1</F><F>0.1</F></Row></GDALRasterAttributeTable>'
)


def assert_valid_cog(path):
    from rio_cogeo import cog_validate

    assert cog_validate(path, strict=True, quiet=True) == (True, [], [])
    with gdal_open(path) as image:
        assert image.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
    content = path.read_bytes()
    with tifffile.TiffFile(path) as file:
        for page in file.pages:
            for start, length in zip(page.dataoffsets, page.databytecounts, strict=True):
                assert int.from_bytes(content[start - 4 : start], "little") == length
                assert content[start + length - 4 : start + length] == content[start + length : start + length + 4]


def assert_same_in_gdal(source, out):
    with gdal_open(source) as before, gdal_open(out) as after:
        is_present = before.read_masks() > 0
        np.testing.assert_array_equal(after.read()[is_present], before.read()[is_present])
        if "alpha" not in [flag.name for flag in before.mask_flag_enums[0]]:
            np.testing.assert_array_equal(after.read_masks() > 0, is_present)
        np.testing.assert_array_equal(after.dataset_mask() > 0, before.dataset_mask() > 0)
        for name in "crs", "transform", "dtypes", "scales", "offsets", "units", "descriptions", "colorinterp", "rpcs":
            assert getattr(after, name) == getattr(before, name), name
        assert [each.asdict() for each in after.gcps[0]] == [each.asdict() for each in before.gcps[0]]
        assert after.gcps[1] == before.gcps[1]


def test_a_geotiff_gives_a_cog_with_overviews_by_default(tmp_path, placement):
    image = noise((1, 700, 1100)) >> 6
    source, out = write_geotiff(tmp_path / "in.tif", image), tmp_path / "out.tif"
    tilepipe.process(source, out, median(3), **placement)
    assert_valid_cog(out)
    with gdal_open(out) as written, gdal_open(out, overview_level=0) as half:
        assert (written.block_shapes, written.compression.name, written.overviews(1)) == (
            [(512, 512)],
            "zstd",
            [2, 4, 8],
        )
        np.testing.assert_array_equal(written.read(1), expected := ndimage.median_filter(image[0], 3))
        np.testing.assert_array_equal(half.read(1), np.rint(expected.reshape(350, 2, 550, 2).mean((1, 3))))


@given(
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8"]),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 70), st.integers(2, 300)),
    hiding=st.sampled_from([None, "nodata", "mask", "each band"]),
    interleave=st.sampled_from(["pixel", "band"]),
    codec=st.sampled_from(["zstd", "deflate", "lzw", "none"]),
    tile=st.sampled_from([16, 50, 128]),
)
def test_gdal_reads_the_inputs_pixels_masks_and_place_and_the_zarrs_levels(
    tmp_path_factory, placement, dtype, shape, hiding, interleave, codec, tile
):
    folder, image = tmp_path_factory.mktemp("cog"), (noise(shape, "u1") // 32 * 9).astype(dtype)
    hiding = None if dtype == "i8" and hiding != "nodata" else hiding
    hidden = {"nodata": {"nodata": 9}, "mask": {"mask": noise(shape[1:], "u1", 1) > 60}}.get(hiding, {})
    source = write_geotiff(folder / "in.tif", image, interleave=interleave, photometric="minisblack", **hidden)
    if hiding == "each band":
        write_sidecar(source, *(nodata_element(9 * band) for band in range(shape[0])))
    options = {"pyramid": True, "chunk": (16, 32), "tile": tile, **placement}
    tilepipe.process(source, out := folder / "out.tif", COPY, codec=codec, **options)
    assert_valid_cog(out)
    assert_same_in_gdal(source, out)
    tilepipe.process(source, folder / "out.zarr", COPY, **options)
    for level in range(1, len(assert_read_like_gdal(out, side=None).levels)):
        with gdal_open(out, overview_level=level - 1) as ours, gdal_open(folder / f"out.zarr/{level}") as theirs:
            np.testing.assert_array_equal(ours.read(masked=True).filled(1), theirs.read(masked=True).filled(1))
    assert tilepipe.verify(out, samples=0)["status"] == "intact"


def test_a_mask_that_all_bands_share_is_the_datasets(tmp_path, filter_to):
    mask = noise((40, 50), "u1") > 40
    out = filter_to(write_geotiff(tmp_path / "in.tif", noise((3, 40, 50), "u1"), mask=mask), pyramid=True)
    with gdal_open(out) as image:
        assert [flag.name for flag in image.mask_flag_enums[2]] == ["per_dataset"]
        np.testing.assert_array_equal(image.dataset_mask() > 0, mask)
    assert b"MASK_INTERLEAVED_WITH_IMAGERY=YES" in out.read_bytes()[:300]
    assert tilepipe.verify(out)["status"] == "verified"


def _rpcs():
    numbers = {f"{name}_{kind}": 2.5 for name in ("height", "lat", "long", "line", "samp") for kind in ("off", "scale")}
    terms = {f"{axis}_{part}_coeff": [1.0] + [0.25] * 19 for axis in ("line", "samp") for part in ("num", "den")}
    return rasterio.rpc.RPC(**numbers, **terms, err_bias=1.0, err_rand=2.0)


POLE = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=39.25 +lon_0=18 +R=6371229"
CARRIED = {
    "rotated": lambda: {"transform": rasterio.Affine(0.3, 0.1, 5e5, 0.2, -0.7, 4e6)},
    "a CRS that no key holds": lambda: {"crs": POLE},
    "rgba": lambda: {"photometric": "rgb", "alpha": "yes"},
    "south up": lambda: {"transform": rasterio.Affine(0.3, 0, 5e5, 0, 0.7, 4e6), "crs": "EPSG:32633+5773"},
    "bgr": lambda: {
        "described": {"colorinterp": [ColorInterp.blue, ColorInterp.green, ColorInterp.red, ColorInterp.undefined]}
    },
    "rgb and more": lambda: {
        "described": {"colorinterp": [ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.cyan]}
    },
    "units by band": lambda: {"described": {"units": ("K", "m/s", "", "K")}},
    "rpcs": lambda: {"rpcs": _rpcs()},
    "control points": lambda: {
        "transform": None,
        "gcps": [rasterio.control.GroundControlPoint(n, 2 * n, n + 0.5, 9.25 * n, 1) for n in range(3)],
    },
    "bands": lambda: {
        "described": {
            "scales": (1, 2, 0.5, 4),
            "offsets": (0, -1, 2, 3),
            "units": ("K",) * 4,
            "descriptions": ("<a> & b", "\N{GREEK SMALL LETTER LAMDA}", None, "d"),
        }
    },
}


@pytest.mark.parametrize("kind", CARRIED)
def test_what_gdal_knows_of_the_input_is_carried(kind, tmp_path, filter_to):
    source = write_geotiff(
        tmp_path / "in.tif", noise((4, 40, 50), "u1"), **{"photometric": "minisblack"} | CARRIED[kind]()
    )
    with gdal_open(source, "r+") as image:
        image.update_tags(AREA_OR_POINT="Point", note='a "b" <c>')
        image.update_tags(2, wavelength="842")
    assert_same_in_gdal(source, out := filter_to(source, steps=COPY))
    assert_valid_cog(out)
    with gdal_open(out) as image:
        assert (image.tags()["note"], image.tags(2)) == ('a "b" <c>', {"wavelength": "842"})
        assert image.tags().get("AREA_OR_POINT") == "Point" or kind in ("control points", "a CRS that no key holds")
    assert tilepipe.verify(out, samples=0)["status"] == "intact"


@pytest.fixture
def classes(tmp_path):
    source = write_geotiff(tmp_path / "in.tif", noise((1, 40, 50), "u1") % 3)
    with gdal_open(source, "r+") as image:
        image.descriptions = ["cover"]
        image.write_colormap(1, {0: (0, 0, 0), 1: (10, 200, 30), 2: (255, 128, 1)})
    write_sidecar(source, TABLE)
    return source


def _as_vrt(path):
    import rasterio.shutil

    rasterio.shutil.copy(path, path.with_suffix(".vrt"), driver="VRT")
    band = ElementTree.parse(path.with_suffix(".vrt")).find("VRTRasterBand")
    return [ElementTree.tostring(band.find(tag)) for tag in ("CategoryNames", "GDALRasterAttributeTable", "ColorTable")]


def test_classes_keep_their_colours_names_and_table(classes, filter_to):
    out = filter_to(classes)
    assert _as_vrt(out) == _as_vrt(classes)
    Path(f"{out}.aux.xml").unlink()
    assert tilepipe.verify(out, repair=True)["repaired"] == ["out.tif.aux.xml is missing or damaged"]
    assert _as_vrt(out) == _as_vrt(classes)


def test_a_replacement_drops_what_gdal_derived_from_the_old_pixels(classes, filter_to):
    out = filter_to(classes)
    with gdal_open(out) as image:
        image.stats()
    assert "STATISTICS_" in Path(f"{out}.aux.xml").read_text()
    Path(f"{out}.ovr").write_bytes(classes.read_bytes())
    filter_to(classes, steps={"filter": "mean", "size": 3})
    assert [each.name for each in out.parent.glob("out*")] == ["out.tif"]


@pytest.mark.parametrize("addition", ["sidecar", "mask", "in place"])
def test_what_a_user_added_is_never_replaced(addition, classes, filter_to):
    out = filter_to(classes)
    if addition == "in place":
        with gdal_open(out, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as image:
            image.update_tags(checked="yes")
        assert tilepipe.verify(out)["status"] == "verified"
    elif addition == "mask":
        Path(f"{out}.msk").write_bytes(classes.read_bytes())
    else:
        (sidecar := Path(f"{out}.aux.xml")).write_text(sidecar.read_text().replace("Hain", "Wiese"))
    before = out.read_bytes()
    with pytest.raises(RequestError, match=r"edited it|GDAL would apply"):
        filter_to(classes, steps=median(5))
    assert out.read_bytes() == before


def test_planes_along_several_axes_become_bands(tmp_path, filter_to):
    image = noise((2, 3, 20, 40))
    zarr.create_array(tmp_path / "in.zarr", data=image, dimension_names=("time", "band", "y", "x"))
    out = filter_to(tmp_path / "in.zarr", layout="geo")
    with gdal_open(out) as written:
        np.testing.assert_array_equal(written.read(), ndimage.median_filter(image, (1, 1, 3, 3)).reshape(6, 20, 40))
    assert tilepipe.verify(out)["status"] == "verified"


@pytest.mark.parametrize("shape", [(2048, 1024), (1100, 512), (2100, 80), (1, 600)])
def test_a_tall_or_thin_image_is_valid_too(shape, tmp_path, filter_to):
    source = write_geotiff(tmp_path / "in.tif", np.ones((1, *shape), "u2"))
    assert_valid_cog(filter_to(source, chunk=None, tile=None))


def test_a_tables_pixel_counts_are_dropped(classes, filter_to):
    write_sidecar(classes, TABLE.replace("<Usage>0<", "<Usage>1<"))
    table = ElementTree.fromstring(_as_vrt(filter_to(classes))[1])
    assert [each.text for each in (*table.iter("Name"), *table.iter("F"))] == ["value", "1"]

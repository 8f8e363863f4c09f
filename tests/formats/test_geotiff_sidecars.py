"""What a GeoTIFF and the files beside it say of its place, its classes and its values."""

import numpy as np
import pytest
import rasterio
import tifffile
from rasterio.rpc import RPC

from tests.formats.gdal_oracle import assert_read_like_gdal, nodata_element, write_sidecar
from tests.formats.readers import gdal_open, write_geotiff
from tests.helpers import noise
from tilepipe.formats.inputs import open_source


@pytest.fixture
def plain(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", noise((20, 30), "u1"), metadata=None)
    return tmp_path / "in.tif"


@pytest.mark.parametrize("name", ["in.aux", "in.AUX", "in.tif.aux"])
def test_erdas_files_beside_it(plain, name):
    before = open_source(plain).fingerprint()
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 100, 0, -2, 200), "nodata": 3}
    gdal_open(
        plain.with_name(name), "w", "HFA", 30, 20, 1, dtype="uint8", aux=True, dependent_file="in.tif", **place
    ).close()
    source = assert_read_like_gdal(plain)
    assert (source.nodata, source.metadata.georeference.code, source.reading) == (3, "EPSG:32633", 2)
    assert (source.fingerprint(), source.sidecar_content()) == (before, plain.with_name(name).read_bytes())


def test_only_xml_with_a_crs_counts(plain):
    plain.with_suffix(".xml").write_text("<scan><laser>488</laser></scan>")
    assert (open_source(plain).reading, open_source(plain).sidecar_content()) == (1, b"")
    system = '<refSysInfo><RefSystem><refSysID><identCode code="25833"/></refSysID></RefSystem></refSysInfo>'
    plain.with_suffix(".xml").write_text(f'<?xml version="1.0"?><metadata>{system}</metadata>')
    source = assert_read_like_gdal(plain)
    assert (source.metadata.georeference.code, source.reading) == ("EPSG:25833", 2)


def test_rpcs_beside_it_and_at_an_overview(tmp_path):
    from rasterio.transform import RPCTransformer

    numbers = {f"{name}_{part}": 2.5 for name in ("height", "lat", "long", "line", "samp") for part in ("off", "scale")}
    one, along, across = np.eye(20)[:3].tolist()
    rpcs = RPC(**numbers, line_num_coeff=across, line_den_coeff=one, samp_num_coeff=along, samp_den_coeff=one)
    path = write_geotiff(
        tmp_path / "in.tif", noise((1, 20, 30)), crs=None, transform=None, rpcs=rpcs, profile="baseline"
    )
    with gdal_open(path, "r+") as image:
        image.build_overviews([2])
    assert path.with_suffix(".RPB").exists()
    with (
        RPCTransformer(rpcs) as fine,
        RPCTransformer(RPC(**open_source(path, level=1).metadata.georeference.rpcs)) as coarse,
    ):
        np.testing.assert_allclose(coarse.xy(3, 4, offset="ul"), fine.xy(6, 8, offset="ul"))


@pytest.mark.parametrize(
    ("band", "has_classes"),
    [
        ("<CategoryNames><Category>water</Category></CategoryNames>", True),
        ('<GDALRasterAttributeTable tableType="thematic"><Row index="0"/></GDALRasterAttributeTable>', True),
        ('<Metadata><MDI key="LAYER_TYPE">thematic</MDI></Metadata>', True),
        ('<Metadata><MDI key="RepresentationType">THEMATIC</MDI></Metadata>', True),
        ('<GDALRasterAttributeTable tableType="athematic"><Row index="0"/></GDALRasterAttributeTable>', False),
        ('<Metadata><MDI key="LAYER_TYPE">athematic</MDI></Metadata>', False),
    ],
)
def test_classes_in_a_sidecar(plain, band, has_classes):
    write_sidecar(plain, band)
    source = open_source(plain)
    assert (source.metadata.labels, source.reading) == (({}, 2) if has_classes else (None, 1))


def test_classes_in_the_file_or_in_a_table_beside_it(tmp_path, plain):
    with gdal_open(path := write_geotiff(tmp_path / "cover.tif", noise((1, 9, 9))), "r+") as image:
        image.update_tags(1, LAYER_TYPE="thematic")
    (tmp_path / "in.tif.vat.dbf").write_bytes(b"\3" + bytes(31))
    assert [(source.metadata.labels, source.reading) for source in map(open_source, (path, plain))] == [({}, 2)] * 2


def test_items_about_the_old_pixels_are_dropped(tmp_path):
    outdated = ["STATISTICS_MEAN", "actual_range", "sst#valid_range", "valid_max", "MAXIMUM", "_FillValue", "data_min"]
    items = dict.fromkeys([*outdated, "MEAN_SUN_ANGLE", "sensor"], "7")
    with gdal_open(path := write_geotiff(tmp_path / "in.tif", noise((1, 9, 9))), "r+") as image:
        image.update_tags(**items)
        image.update_tags(1, **items)
    kept, source = {"MEAN_SUN_ANGLE": "7", "sensor": "7"}, open_source(path)
    assert source.metadata.attributes == {**kept, "AREA_OR_POINT": "Area", "band_metadata": [kept]}
    assert source.reading == 1


def test_all_in_a_sidecar_counts_but_what_looking_adds(plain):
    def content(band="", rest=""):
        write_sidecar(plain, band, rest=rest)
        return open_source(plain).sidecar_content()

    with gdal_open(plain) as image:
        image.stats()
    assert open_source(plain).sidecar_content() == b""
    assert content("<Histograms><HistItem><HistMin>0</HistMin></HistItem></Histograms>") == b""
    item = '<Metadata domain="{}"><MDI key="{}">1</MDI></Metadata>'.format
    different = [
        *map(
            content, ["", nodata_element(1), "<UnitType>m</UnitType>", "<ColorInterp>Red</ColorInterp>", item("", "a")]
        ),
        content('<ColorTable><Entry c1="1" c2="0" c3="0"/></ColorTable>'),
        content(rest='<PAMRasterBand band="2"><NoDataValue>1</NoDataValue></PAMRasterBand>'),
        content(rest=item("", "NODATA_VALUES")),
        content(rest=item("", "other")),
    ]
    assert len(set(different)) == len(different)
    before = content("<UnitType>m</UnitType>")
    with gdal_open(plain) as image:
        image.stats()
    assert b"STATISTICS" in plain.with_name("in.tif.aux.xml").read_bytes()
    assert open_source(plain).sidecar_content() == before


@pytest.mark.parametrize(("name", "world"), [("a.btf", "a.bfw"), ("a.tf8", "a.tf8w"), ("B.tif", "b.tfw")])
def test_world_files_of_other_names(plain, name, world):
    before = open_source(path := plain.rename(plain.with_name(name))).fingerprint()
    path.with_name(world).write_text("2\n0.5\n0.25\n-2\n101\n199\n")
    source = open_source(path)
    with gdal_open(path) as image:
        assert source.metadata.georeference.transform == image.transform[:6]
    assert (source.reading, source.fingerprint()) == (2, before)

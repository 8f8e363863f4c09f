"""OME-TIFFs, as OME's schema and Bio-Formats see them."""

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tilepipe
from tests.formats.readers import write_geotiff
from tests.helpers import median, noise
from tests.sinks.bio_formats import assert_valid_ome_xml, read_with_bio_formats
from tilepipe import RequestError
from tilepipe.formats.inputs import open_source

MICRONS = "\N{MICRO SIGN}m"
ACQUIRED = """<?xml version="1.0" encoding="UTF-8"?>
<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/{schema}" UUID="urn:uuid:0e3c0d1c-0000-4000-8000-000000000001">
<Dataset ID="Dataset:0"><ImageRef ID="Image:0"/><ImageRef ID="Image:1"/></Dataset>
<Instrument ID="Instrument:0"><Objective ID="Objective:0" LensNA="1.4" Model="Plan &lt;Apo&gt;"/></Instrument>
<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" SizeX="50" SizeY="40" SizeZ="1" SizeC="1"
 SizeT="1"><TiffData IFD="0" PlaneCount="1"/></Pixels></Image>
<Image ID="Image:1" Name="well B2"><AcquisitionDate>2024-01-02T03:04:05</AcquisitionDate>
<InstrumentRef ID="Instrument:0"/><ObjectiveSettings ID="Objective:0"/>
<Pixels ID="Pixels:1" DimensionOrder="XYCZT" Type="uint16" SizeX="50" SizeY="40" SizeZ="2" SizeC="2" SizeT="1"
 PhysicalSizeX="0.65" PhysicalSizeY="0.65">
<Channel ID="Channel:1:0" Name="nuclei" EmissionWavelength="461" PinholeSize="2.5"/>
<Channel ID="Channel:1:1" Name="GFP"/>
<TiffData IFD="1" PlaneCount="4"/>
<Plane TheZ="1" TheT="0" TheC="0" ExposureTime="0.25" PositionX="12.5" PositionXUnit="mm"/>
</Pixels></Image></OME>"""


def acquisition(path, schema="2016-06"):
    planes = noise((5, 40, 50))
    tifffile.imwrite(path, planes, description=ACQUIRED.format(schema=schema), metadata=None)
    return planes[1:].reshape(2, 2, 40, 50)


@pytest.mark.slow
@given(
    dtype=st.sampled_from(["?", "u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"]),
    planes=st.tuples(*[st.integers(1, 3)] * 3),
    plane=st.tuples(st.integers(2, 70), st.integers(2, 300)),
    order=st.permutations("TCZ"),
    codec=st.sampled_from(["zstd", "deflate", "lzw", "none"]),
)
def test_bio_formats_reads_the_pixels_and_the_zarrs_levels(
    tmp_path_factory, placement, dtype, planes, plane, order, codec
):
    folder, image = tmp_path_factory.mktemp("ome"), noise((*planes, *plane), dtype)
    stored = image.transpose(*map("TCZ".index, order), 3, 4)
    zarr.create_array(folder / "in.zarr", data=stored, dimension_names=[*map(str.lower, order), "y", "x"])
    options = {"pyramid": True, "chunk": 32, "tile": 64, **placement}
    tilepipe.process(folder / "in.zarr", out := folder / "out.ome.tif", median(1), codec=codec, **options)
    tilepipe.process(folder / "in.zarr", folder / "out.ome.zarr", median(1), **options)
    assert_valid_ome_xml(out)
    read, group = read_with_bio_formats(out), zarr.open_group(folder / "out.ome.zarr", mode="r")
    assert read.format == "OME-TIFF" and len(read.images) == 1 and len(read.images[0]) == len(group)
    np.testing.assert_array_equal(read.images[0][0][..., 0], image)
    for level, pixels in enumerate(read.images[0]):
        np.testing.assert_array_equal(pixels[..., 0], group[str(level)][...])
        np.testing.assert_array_equal(tifffile.imread(out, level=level).ravel(), pixels.ravel())
    assert tilepipe.verify(out, samples=0)["status"] == "intact"


@pytest.mark.slow
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_a_slide_stays_rgb(planar, write_tiff, filter_to):
    image = noise((90, 300, 3), "u1")
    stored = image if planar == "contig" else np.moveaxis(image, 2, 0)
    out = filter_to(write_tiff(stored, photometric="rgb", planarconfig=planar), "out.ome.tif", pyramid=True)
    assert_valid_ome_xml(out)
    finest, half = read_with_bio_formats(out).images[0]
    np.testing.assert_array_equal(finest[0, 0, 0], ndimage.median_filter(image, (3, 3, 1)))
    assert half.shape == (1, 1, 1, 45, 150, 3)
    assert tilepipe.verify(out)["status"] == "verified"


@pytest.mark.slow
def test_bio_formats_reads_sizes_names_and_colours(write_tiff, filter_to):
    labels = ["DAPI", "<b> & \N{GREEK SMALL LETTER ALPHA}", "mCherry"]
    described = {"axes": "TZCYX", "unit": "um", "spacing": 2.5, "finterval": 0.5, "Labels": labels * 4}
    source = write_tiff(noise((2, 2, 3, 40, 50)), imagej=True, resolution=(4, 4), metadata=described)
    assert_valid_ome_xml(out := filter_to(source))
    (pixels,) = read_with_bio_formats(out).xml.findall("{*}Image/{*}Pixels")
    sizes = [pixels.get(key) for key in ("PhysicalSizeX", "PhysicalSizeZ", "PhysicalSizeZUnit", "TimeIncrement")]
    assert sizes == ["0.25", "2.5", MICRONS, "0.5"]
    assert [each.get("Name") for each in pixels.iterfind("{*}Channel")] == labels
    assert [int(each.get("Color")) % 2**32 >> 8 for each in pixels.iterfind("{*}Channel")] == [0xFF, 0xFF00, 0xFF0000]


@pytest.mark.slow
def test_the_inputs_instruments_and_stage_positions_are_carried(tmp_path, filter_to):
    image = acquisition(tmp_path / "in.ome.tif")
    out = filter_to(tmp_path / "in.ome.tif", steps={"filter": "mean", "size": 1}, series=1)
    assert_valid_ome_xml(out)
    read = read_with_bio_formats(out)
    np.testing.assert_array_equal(read.images[0][0][0, ..., 0], image.swapaxes(0, 1))
    assert read.xml.find("{*}Instrument/{*}Objective").get("Model") == "Plan <Apo>"
    (found,) = read.xml.findall("{*}Image")
    assert (found.get("Name"), found.findtext("{*}AcquisitionDate")) == ("well B2", "2024-01-02T03:04:05")
    assert found.find(".//{*}Channel").get("PinholeSize") == "2.5"
    assert found.find(".//{*}Plane[@TheZ='1'][@TheC='0']").get("PositionX") == "12.5"
    assert [each.color for each in open_source(out).metadata.channels] == ["0000FF", "00FF00"]


def test_xml_of_an_older_schema_is_kept_whole_as_an_annotation(tmp_path, filter_to):
    acquisition(tmp_path / "in.ome.tif", "2013-06")
    root = assert_valid_ome_xml(filter_to(tmp_path / "in.ome.tif", series=1))
    assert root.findtext(".//{*}CommentAnnotation/{*}Value") == ACQUIRED.format(schema="2013-06")
    assert [each.get("Name") for each in root.iterfind(".//{*}Channel")] == ["nuclei", "GFP"]


def test_nodata_and_a_georeference_come_back(tmp_path, filter_to):
    source = write_geotiff(tmp_path / "in.tif", noise((2, 40, 50), "i2"), nodata=-7)
    before, after = open_source(source), open_source(filter_to(source, "out.ome.tif"))
    assert (after.nodata, after.metadata.georeference) == (-7, before.metadata.georeference)


def test_what_it_cannot_hold_is_refused(tmp_path, write_tiff, filter_to):
    with pytest.raises(RequestError, match="OME-TIFF and its readers have no int64; give --dtype"):
        filter_to(write_tiff(noise((20, 20), "i8")), "out.ome.tif")
    with pytest.raises(RequestError, match=r"no place for the input's mask.*--out-nodata"):
        filter_to(write_geotiff(tmp_path / "in.tif", noise((1, 20, 20)), mask=noise((20, 20), "?")), "out.ome.tif")
    assert [each.name for each in tmp_path.iterdir()] == ["in.tif"]


def test_a_region_keeps_its_own_channels_and_planes(tmp_path, filter_to):
    acquisition(tmp_path / "in.ome.tif")
    root = assert_valid_ome_xml(filter_to(tmp_path / "in.ome.tif", series=1, region="z=1:2,c=0:1,x=20:50"))
    (channel,), (plane,) = root.findall(".//{*}Channel"), root.findall(".//{*}Plane")
    assert (channel.get("PinholeSize"), plane.get("TheZ"), plane.get("ExposureTime")) == ("2.5", "0", "0.25")
    assert float(plane.get("PositionX")) == pytest.approx(12.5 + 20 * 0.65e-3)


def test_a_region_finds_channels_that_have_no_names(write_tiff, filter_to):
    described = {"axes": "CYX", "Channel": {"PinholeSize": [1, 2]}, "Plane": {"ExposureTime": [0.5, 0.75]}}
    root = assert_valid_ome_xml(filter_to(write_tiff(noise((2, 20, 30)), ome=True, metadata=described), region="c=1:2"))
    assert (root.find(".//{*}Channel").get("PinholeSize"), root.find(".//{*}Plane").get("ExposureTime")) == (
        "2",
        "0.75",
    )

"""Plates, series and labels."""

import json
import os
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import tilepipe
from tests.helpers import InterruptionError, files_in, median, noise, run_cli, stop_after
from tests.sinks.bio_formats import assert_valid_ome_xml, read_with_bio_formats
from tests.sinks.plates import CELLS, FIELDS, write_image, write_labels, write_plate
from tests.sinks.test_ome_tiff import acquisition
from tilepipe import InputError, RequestError
from tilepipe.formats.display import channel_colors
from tilepipe.formats.metadata import Channel, Metadata
from tilepipe.formats.tiff.directories import Directories
from tilepipe.inspection.info import describe
from tilepipe.options import ImageOptions


def filtered(image):
    return ndimage.median_filter(image, 3, axes=(-2, -1))


@pytest.fixture
def plate(tmp_path):
    return write_plate(tmp_path / "plate.zarr")


@pytest.fixture
def run(placement, tmp_path):
    return lambda source, name, size=3, **options: tilepipe.process(
        source, tmp_path / "results" / name, median(size), **placement, **options
    )


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_a_plate_gives_a_plate(plate, run, zarr_format, tmp_path):
    models = pytest.importorskip(f"ome_zarr_models.v0{zarr_format + 2}")
    assert run(plate, "out.zarr", dry_run=True)["status"] == "planned" and not (tmp_path / "results").exists()
    report, out = run(plate, "out.zarr", zarr_format=zarr_format), tmp_path / "results/out.zarr"
    assert (report["status"], report["pixels"], len(report["images"])) == ("finished", 12000, 3)
    group = zarr.open_group(out, mode="r")
    found = models.HCS.from_zarr(group)
    described = (found.ome_attributes if zarr_format == 3 else found.attributes).plate
    assert (described.name, [each.path for each in described.wells]) == ("screen", ["A/1", "B/3"])
    for name, pixels in FIELDS.items():
        models.Image.from_zarr(group[name])
        np.testing.assert_array_equal(group[name]["0"], filtered(pixels))
    np.testing.assert_array_equal(group["B/3/0/labels/cells/0"], CELLS)
    before = files_in(out.parent)
    assert run(plate, "out.zarr", zarr_format=zarr_format)["status"] == "up to date"
    assert files_in(out.parent) == before and list(out.parent.iterdir()) == [out]
    assert tilepipe.verify(out, samples=5)["windows"] == 20


@pytest.mark.parametrize("name", ["out.zarr", "out.ome.tif"])
def test_several_images_resume_and_are_replaced_as_one(plate, run, name, tmp_path):
    out = tmp_path / "results" / name
    with pytest.raises(InterruptionError):
        run(plate, name, progress=stop_after(0.9))
    assert not out.exists() and tilepipe.verify(out)["status"] == "unfinished"
    with pytest.raises(RequestError, match="unfinished output of another job"):
        run(plate, name, 5)
    assert run(plate, name)["tiles_computed"] < 3
    zarr.open_array(plate / "A/1/1/0")[:] = 7
    with pytest.raises(RequestError, match="has changed since; add --overwrite or --update"):
        run(plate, name)
    with pytest.raises(InterruptionError):
        run(plate, name, update=True, progress=stop_after(0.9))
    assert tilepipe.verify(out, samples=0)["status"] == "intact"
    run(plate, name, update=True)
    assert (tilepipe.open(out, **{"series": 1} if out.is_file() else {"array": "A/1/1"}) == 7).all()
    assert list(out.parent.iterdir()) == [out]
    picked = ImageOptions(series=2) if out.is_file() else ImageOptions(array="B/3/0")
    assert describe(out, picked)["record"]["input"]["array"] == "B/3/0/0"


@pytest.mark.parametrize("name", ["out.zarr", "out.ome.tif"])
def test_one_of_several_images_is_repaired(plate, run, name, tmp_path):
    run(plate, name)
    path, place = tmp_path / "results" / name / "A/1/1/0/c/0/0/0", 40
    if (out := tmp_path / "results" / name).is_file():
        with tifffile.TiffFile(out) as file:
            path, place = out, file.pages[3].dataoffsets[0] + 40
    whole = path.read_bytes()
    path.write_bytes(whole[:place] + b"damage" + whole[place + 6 :])
    assert [each.split(": ")[0] for each in tilepipe.verify(out, samples=0)["problems"]] in (["A/1/1"], ["image 1"])
    assert tilepipe.verify(out, repair=True, samples=5)["status"] == "repaired"
    assert tilepipe.verify(out, samples=0)["status"] == "intact"


@pytest.mark.parametrize("addition", ["tables", "A/1/0/labels", "B/3/0/labels/mine", "paint"])
def test_what_a_user_added_to_a_plate_is_never_replaced(plate, run, addition, tmp_path):
    run(plate, "out.zarr")
    out = tmp_path / "results/out.zarr"
    if addition == "paint":
        zarr.open_array(out / "B/3/0/labels/cells/0")[3, 4] = 99
    else:
        zarr.create_group(out / addition)
    for options in {}, {"array": "A/1/0"}:
        with pytest.raises(RequestError, match=r"is not replaced, since .* (was added|has been edited)"):
            run(plate, "out.zarr", 5, overwrite=True, **options)


def test_a_repair_leaves_painted_labels_and_an_update_follows_the_inputs(plate, run, tmp_path):
    run(plate, "out.zarr")
    cells = zarr.open_array(tmp_path / "results/out.zarr/B/3/0/labels/cells/0")
    cells[3, 4] = 99
    assert (
        "unless you have edited it" in tilepipe.verify(tmp_path / "results/out.zarr", repair=True, samples=0)["summary"]
    )
    assert cells[3, 4] == 99
    cells[3, 4], zarr.open_array(plate / "B/3/0/labels/cells/0")[0, 0] = CELLS[3, 4], 77
    assert run(plate, "out.zarr", update=True)["status"] == "finished" and cells[0, 0] == 77
    write_labels(zarr.open_group(plate / "A/1/0"))
    run(plate, "out.zarr", update=True)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "results/out.zarr/A/1/0/labels/cells/0"), CELLS)


def test_a_series_never_takes_an_inputs_place(placement, tmp_path):
    acquisition(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "a_1.tif", CELLS)
    (file := tmp_path / "batch.yaml").write_text(
        "version: 1\ninputs: '*.tif'\noutput: '{stem}_{series}.tif'\nsteps: [{filter: median, size: 3}]"
    )
    assert (
        "part of this batch" in tilepipe.run_pipeline(file, settle=0, overwrite=True, **placement)["files"][0]["error"]
    )
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a_1.tif"), CELLS)


def test_a_file_is_not_parsed_again_for_each_of_its_images(run, tmp_path, monkeypatch):
    with tifffile.TiffWriter(source := tmp_path / "in.ome.tif") as writer:
        for value in range(12):
            writer.write(np.full((9, 9), value, "u2"))
    walked, walk = [], Directories.walk
    monkeypatch.setattr(Directories, "walk", lambda self: (walked.append(self), walk(self)))
    run(source, "out.tif", series="all")
    assert tilepipe.verify(tmp_path / "results/out.tif", samples=1)["status"] == "verified"
    assert len(walked) <= 6 and all(each.file.filehandle.closed for each in walked)
    assert [tifffile.imread(tmp_path / "results/out.tif", series=each)[4, 4] for each in range(12)] == list(range(12))


def test_a_bad_field_fails_the_plate_and_costs_no_other(plate, run, tmp_path):
    chunk = next((plate / "A/1/0/0").glob("0*"))
    chunk.write_bytes(chunk.read_bytes()[:50])
    with pytest.raises(InputError, match="A/1/0"):
        run(plate, "out.zarr")
    assert not (tmp_path / "results/out.zarr").exists()
    shutil.rmtree(plate / "B/3")
    with pytest.raises(InputError, match="lists the well B/3, which is missing"):
        run(plate, "other.zarr")


def test_a_plates_paths_cannot_leave_the_output(plate, run):
    attributes = json.loads((plate / "A/1/.zattrs").read_text())
    attributes["well"]["images"][0]["path"] = "../../../x"
    (plate / "A/1/.zattrs").write_text(json.dumps(attributes))
    with pytest.raises(InputError, match="no path inside it"):
        run(plate, "out.zarr")


@pytest.mark.slow
def test_bio_formats_reads_a_plate_and_a_series_from_one_tiff(plate, run, tmp_path):
    run(plate, "plate.ome.tif", pyramid=True)
    assert len(assert_valid_ome_xml(tmp_path / "results/plate.ome.tif").findall(".//{*}WellSample")) == 3
    read = read_with_bio_formats(tmp_path / "results/plate.ome.tif")
    for (finest, half), pixels in zip(read.images, FIELDS.values(), strict=True):
        np.testing.assert_array_equal(finest[0, :, 0, ..., 0], filtered(pixels))
        assert half.shape[-3:-1] == (20, 25)

    second = acquisition(tmp_path / "in.ome.tif")
    run(tmp_path / "in.ome.tif", "series.tif", series="all")
    root = assert_valid_ome_xml(tmp_path / "results/series.tif")
    assert len(root.findall("{*}Dataset/{*}ImageRef")) == 2 and root.find("{*}Instrument") is not None
    read = read_with_bio_formats(tmp_path / "results/series.tif")
    np.testing.assert_array_equal(read.images[1][0][0, ..., 0], filtered(second).swapaxes(0, 1))


@pytest.mark.slow
def test_all_series_go_into_one_store_or_an_output_each(run, tmp_path):
    second = filtered(acquisition(source := tmp_path / "in.ome.tif"))
    run(source, "all.zarr", series="all")
    np.testing.assert_array_equal(tilepipe.open(tmp_path / "results/all.zarr", series=1), second.swapaxes(0, 1))
    assert_valid_ome_xml(tmp_path / "results/all.zarr/OME/METADATA.ome.xml")
    assert run(tmp_path / "results/all.zarr", "again_{series}.tif", 1, series="all")["status"] == "finished"
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "results/again_1.tif"), second.swapaxes(0, 1))
    assert sorted(os.listdir(tmp_path / "results")) == ["again_0.tif", "again_1.tif", "all.zarr"]  # noqa: PTH208
    with pytest.raises(RequestError, match="only --layout ome holds several"):
        run(source, "flat.zarr", series="all", layout="array")
    assert "needs one image" in run_cli("info", source, "--series", "all").stderr


def test_labels_follow_their_image(run, tmp_path):
    write_image(image := zarr.create_group(source := tmp_path / "in.zarr", zarr_format=2), FIELDS["A/1/0"])
    write_labels(image)
    run(source, "out.zarr", pyramid=True)
    shutil.rmtree(tmp_path / "results/out.zarr/labels")  # as a run that was killed leaves it
    assert tilepipe.verify(tmp_path / "results/out.zarr", samples=0)["status"] == "damaged"
    assert run(source, "out.zarr", pyramid=True)["status"] == "finished"
    run(source, "out.zarr", 5, pyramid=True, update=True)
    labels = zarr.open_group(tmp_path / "results/out.zarr/labels", mode="r")
    assert labels.attrs["ome"] == {"version": "0.5", "labels": ["cells"]}
    assert labels["cells"].attrs["ome"]["image-label"]["colors"][0]["rgba"] == [9, 8, 7, 255]
    np.testing.assert_array_equal(labels["cells/0"], CELLS)
    blocks = CELLS.reshape(20, 2, 25, 2)
    assert (blocks == labels["cells/1"][...][:, None, :, None]).any((1, 3)).all()
    assert "labels are carried only" in run(source, "out.ome.tif")["notes"][0]


def test_a_batch_does_each_image_once(plate, placement, tmp_path):
    uuids = [f"urn:uuid:0e3c0d1c-0000-4000-8000-00000000000{n}" for n in range(4)]
    planes = "".join(
        f'<TiffData FirstZ="{n}" PlaneCount="1"><UUID FileName="z{n}.ome.tif">{uuid}</UUID></TiffData>'
        for n, uuid in enumerate(uuids)
    )
    sizes, volume = 'SizeX="50" SizeY="40" SizeZ="4" SizeC="1" SizeT="1"', noise((4, 40, 50))
    for n, uuid in enumerate(uuids):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid}">'
            f'<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" {sizes}>{planes}'
            "</Pixels></Image></OME>"
        )
        tifffile.imwrite(tmp_path / f"z{n}.ome.tif", volume[n], description=xml, metadata=None)
    with pytest.raises(RequestError, match="is the input itself"):
        tilepipe.process(tmp_path / "z0.ome.tif", tmp_path / "z1.ome.tif", median(3), series="all", overwrite=True)
    (file := tmp_path / "batch.yaml").write_text(
        "version: 1\ninputs: ['*.tif', plate.zarr]\noutput: '{stem}_{series}.tif'\nsteps: [{filter: median, size: 3}]"
    )
    for status in "finished", "up to date":
        report = tilepipe.run_pipeline(file, settle=0, **placement)
        assert [each["status"] for each in report["files"]] == [status] * 2
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "z0_0.tif"), filtered(volume))
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "plate_B_3_0.tif"), filtered(FIELDS["B/3/0"]))


@pytest.mark.parametrize(
    ("names", "colors"),
    [
        (["DAPI", "eGFP", "mCherry", "Cy5"], ["0000FF", "00FF00", "FF0000", "FF00FF"]),
        (["Alexa Fluor 647", "w1_Hoechst33342", "AF488", "far red"], ["FF00FF", "0000FF", "00FF00", "FF00FF"]),
        (["filtered", "GFP", "well 14880"], ["FF00FF", "00FF00", "00FFFF"]),
    ],
)
def test_channels_get_the_colours_of_their_dyes(names, colors):
    assert channel_colors(Metadata(channels=tuple(map(Channel, names))), len(names)) == colors

"""The codecs, packings and collections of files that TIFF input comes in."""

import os
import resource

import numpy as np
import pytest
import tifffile

import tilepipe
from tests import oracle
from tests.formats.readers import gdal_open, main_array, write_geotiff
from tests.helpers import median, noise, run_cli
from tilepipe import InputError, RequestError
from tilepipe.formats.inputs import open_source


def read(path, **options):
    return tilepipe.open(path, **options).compute(scheduler="threads")


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u2", {"compress": "lzma"}),
        ("i4", {"compress": "packbits"}),
        ("i2", {"compress": "deflate", "predictor": 2, "endianness": "big"}),
        ("f4", {"compress": "lzw", "predictor": 2}),
        ("f8", {"compress": "zstd", "predictor": 3, "endianness": "big"}),
        ("u2", {"compress": "lerc_zstd"}),
        ("f4", {"compress": "lerc"}),
        *(("u1" if bits <= 8 else "u2", {"nbits": bits}) for bits in (1, 2, 3, 7, 10, 14)),
        ("u2", {"nbits": 12, "compress": "deflate", "endianness": "big"}),
    ],
    ids=str,
)
def test_what_gdal_writes(tmp_path, dtype, options, interleave):
    image = np.random.default_rng(0).integers(0, 2 ** options.get("nbits", 15), (3, 45, 71)).astype(dtype)
    if image.dtype.kind == "f":
        image[:, 5:9, 30:40] = np.nan
    for blocks in {"tiled": True, "blockxsize": 32, "blockysize": 16}, {"blockysize": 7}:
        path = write_geotiff(tmp_path / "in.tif", image, interleave=interleave, **blocks, **options)
        pixels = tilepipe.open(path).rechunk(20).compute(scheduler="threads")
        np.testing.assert_array_equal(pixels if interleave == "band" else np.moveaxis(pixels, -1, 0), image)


@pytest.mark.parametrize("codec", ["jpeg2000", "jpegxl", "png", "webp"])
def test_lossless_image_codecs(write_tiff, codec):
    image = noise((45, 70, 3), "u1")
    oracle.assert_same_bits(read(write_tiff(image, compression=codec, tile=(32, 32))), image)


@pytest.mark.parametrize("codec", ["ccittfax3", "ccittfax4"])
def test_fax_codecs(tmp_path, codec):
    image = noise((1, 45, 70), "?")
    path = write_geotiff(tmp_path / "in.tif", image.astype("u1"), nbits=1, compress=codec, blockysize=8)
    oracle.assert_same_bits(read(path), image[0])


def test_ycbcr_outside_jpeg_becomes_rgb(write_tiff):
    path = write_tiff(noise((40, 50, 3), "u1"), photometric="ycbcr", subsampling=(1, 1), rowsperstrip=8)
    with gdal_open(path) as image:
        oracle.assert_same_bits(read(path), np.moveaxis(image.read(), 0, -1))


@pytest.mark.parametrize("codec", ["deflate", "lerc"])
def test_sparse_tiles_are_nodata(tmp_path, codec):
    image = noise((1, 64, 64), "i2")
    image[:, :32, 16:] = -5
    options = {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": True, "nodata": -5, "compress": codec}
    oracle.assert_same_bits(read(write_geotiff(tmp_path / "in.tif", image, **options)), image[0])


def write_planes(folder, image, name="plane {}.tif", numbers=None):
    folder.mkdir(exist_ok=True)
    for number, plane in zip(numbers or range(len(image)), image, strict=True):
        tifffile.imwrite(folder / name.format(number), plane, compression="zlib" if number % 2 else None)
    return folder


def test_a_folder_is_a_stack_in_natural_order(tmp_path, filtered):
    image = noise((12, 20, 30))
    folder = write_planes(tmp_path / "Größe [1] é", image, "coupe n°{}.TIF")
    (folder / "notes.txt").write_text("not a plane")
    (folder / "._coupe n°1.TIF").write_text("a file manager's")
    oracle.assert_same_bits(filtered(folder, median((3, 3, 3)), tile=(5, 8, 16)), oracle.rank_filter(image, 3))
    oracle.assert_same_bits(read(folder / "coupe n°1*.tif"), image[[1, 10, 11]])


def test_names_that_are_not_one_run_need_a_pattern(tmp_path):
    image = noise((2, 3, 8, 9))
    for channel in 0, 1:
        write_planes(tmp_path / "in", image[channel], f"z{{}}_c{channel}.tif")
    with pytest.raises(RequestError, match=r"z0_c0.tif and z0_c1.tif.*pattern"):
        read(tmp_path / "in")
    oracle.assert_same_bits(read(tmp_path / "in" / "*_c1.tif"), image[1])
    tifffile.imwrite(tmp_path / "in" / "overview_c1.tif", image[0, 0])
    with pytest.raises(RequestError, match=r"differ in more than their numbers.*pattern"):
        read(tmp_path / "in" / "*_c1.tif")
    with pytest.raises(InputError, match="matches no TIFF"):
        read(tmp_path / "in" / "*_c7.tif")


def test_a_gap_is_named_and_an_odd_plane_refused(tmp_path):
    folder = write_planes(tmp_path / "in", noise((4, 8, 9)), numbers=[1, 2, 4, 5])
    assert any("from plane 2.tif to plane 4.tif" in note for note in open_source(folder).notes)
    before = open_source(folder).fingerprint()
    tifffile.imwrite(folder / "plane 3.tif", noise((8, 9)))
    assert open_source(folder).fingerprint() != before
    tifffile.imwrite(folder / "plane 3.tif", noise((8, 9), "u1"))
    with pytest.raises(InputError, match=r"plane 3.tif is 8 x 9 uint8"):
        open_source(folder)


@pytest.mark.slow
def test_a_stack_of_more_files_than_may_be_open(tmp_path):
    image = noise((150, 4, 5))
    folder = write_planes(tmp_path / "in", image)
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))  # noqa: E731
    result = run_cli("median", folder, tmp_path / "out.zarr", "--size", 3, "--backend", "cpu", preexec_fn=limit)
    assert result.returncode == 0, result.stderr
    oracle.assert_same_bits(main_array(tmp_path / "out.zarr")[...], oracle.rank_filter(image, (1, 3, 3)))


def ome_xml(uuid, body):
    namespace = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
    return f'<?xml version="1.0" encoding="UTF-8"?><OME xmlns="{namespace}" UUID="urn:uuid:{uuid}">{body}</OME>'


def write_spread(folder, image, *, has_companion):
    """A file for each channel."""
    count, depth, height, width = image.shape
    planes = "".join(
        f'<Channel Name="dye {c}"/><TiffData FirstC="{c}" PlaneCount="{depth}">'
        f'<UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(count)
    )
    body = (
        f'<Image><Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="{width}" SizeY="{height}" SizeC="{count}" '
        f'SizeZ="{depth}" SizeT="1" PhysicalSizeX="0.25">{planes}</Pixels></Image>'
    )
    folder.mkdir()
    if has_companion:
        (folder / "all.companion.ome").write_text(ome_xml("all", body))
        body = '<BinaryOnly MetadataFile="all.companion.ome" UUID="urn:uuid:all"/>'
    for c in range(count):
        tifffile.imwrite(folder / f"c{c}.ome.tif", image[c], description=ome_xml(c, body), metadata=None)
    return folder


@pytest.mark.parametrize("has_companion", [False, True])
def test_an_ome_tiff_over_several_files(tmp_path, has_companion):
    image = noise((3, 2, 8, 9))
    folder = write_spread(tmp_path / "in", image, has_companion=has_companion)
    for path in folder, *folder.iterdir():
        oracle.assert_same_bits(read(path), image)
        assert [channel.name for channel in open_source(path).metadata.channels] == ["dye 0", "dye 1", "dye 2"]
    for name in ["c2.ome.tif", "all.companion.ome"][: 1 + has_companion]:
        before = open_source(folder / "c1.ome.tif").fingerprint()
        os.utime(folder / name, (0, 0))
        assert open_source(folder / "c1.ome.tif").fingerprint() != before
        kept = (folder / name).rename(tmp_path / name)
        with pytest.raises(InputError, match=f"companion file {name}, which is missing"):
            open_source(folder / "c1.ome.tif")
        kept.rename(folder / name)


@pytest.mark.parametrize(
    "description",
    [
        *(
            ome_xml(
                0,
                f'<Image><Pixels DimensionOrder="XYZCT" Type="uint16" SizeC="1" SizeT="1" {sizes}>'
                "<TiffData/></Pixels></Image>",
            )
            for sizes in (
                'SizeX="9" SizeY="8" SizeZ="4000000000"',
                'SizeX="2000000000" SizeY="2000000000" SizeZ="2"',
            )
        ),
        ome_xml(0, "<Image><Pixels"),
        "ImageJ=1.53\nimages=4000000000\nslices=4000000000\n",
        '{"shape": [4000000000, 8, 9]}',
    ],
    ids=lambda text: text[-90:-30] or text,
)
def test_a_description_that_claims_more_than_there_is(write_tiff, description):
    with pytest.raises(InputError, match="damaged"):
        open_source(write_tiff(noise((2, 8, 9)), description=description, metadata=None))


@pytest.mark.parametrize(
    ("options", "is_rechunked"),
    [
        ({"batch": 8}, False),
        ({"tile": 100}, True),
        ({"tile": (3, 3001), "batch": 1}, True),
        ({"tile": (3, 1500), "batch": 1}, True),
    ],
)
def test_each_strip_is_decoded_about_once(write_tiff, tmp_path, monkeypatch, options, is_rechunked):
    image = noise((300, 3001))
    path = write_tiff(image, compression="zlib", rowsperstrip=3)
    offsets, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: offsets.append(arguments[2]) or pread(*arguments))
    report = tilepipe.process(path, tmp_path / "out.zarr", median(3), backend="cpu", **options)
    assert ("copied into small chunks" in report["plan"]) == is_rechunked
    assert len(set(offsets)) == 100 <= len(offsets) <= 110
    oracle.assert_same_bits(main_array(tmp_path / "out.zarr")[...], oracle.rank_filter(image, 3))
    assert sorted(each.name for each in (tmp_path / "out.zarr").iterdir()) == [
        "c",
        "tilepipe-manifest.json",
        "zarr.json",
    ]


def test_a_damaged_strip_leaves_nothing_staged(write_tiff, tmp_path):
    path = write_tiff(noise((60, 900)), compression="zlib", rowsperstrip=3)
    path.write_bytes(path.read_bytes()[:-40000] + bytes(40000))
    with pytest.raises(InputError, match="tile or strip"):
        tilepipe.process(path, tmp_path / "out.zarr", median(3), backend="cpu", tile=100)
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize(
    "odd", [{"compression": "lzw"}, {"data": noise((8, 9), "f4")}, {"data": noise((5, 9))}], ids=list
)
def test_one_odd_page_among_many_is_not_decoded_like_the_rest(tmp_path, odd):
    with tifffile.TiffWriter(tmp_path / "in.tif") as writer:
        for page in range(20):
            writer.write(**{"data": noise((8, 9), seed=page), "metadata": None} | (odd if page == 3 else {}))
    with pytest.raises(RequestError, match="2 images"):
        read(tmp_path / "in.tif")
    oracle.assert_same_bits(read(tmp_path / "in.tif", series=1), odd.get("data", noise((8, 9), seed=3)))


def test_a_rewritten_companion_is_not_read_at_its_old_offsets(tmp_path):
    folder = write_spread(tmp_path / "in", image := noise((2, 2, 8, 9)), has_companion=False)
    oracle.assert_same_bits(read(folder / "c0.ome.tif"), image)
    description = tifffile.tiffcomment(folder / "c1.ome.tif")
    tifffile.imwrite(folder / "c1.ome.tif", image[1], description=description, metadata=None, software="long" * 20)
    oracle.assert_same_bits(read(folder / "c0.ome.tif"), image)


def test_files_of_an_ome_tiff_that_differ_in_codec_are_refused(tmp_path):
    folder = write_spread(tmp_path / "in", noise((2, 2, 8, 9)), has_companion=False)
    description = tifffile.tiffcomment(folder / "c1.ome.tif")
    tifffile.imwrite(folder / "c1.ome.tif", noise((2, 8, 9)), description=description, metadata=None, byteorder=">")
    with pytest.raises(InputError, match="differ in codec, byte order"):
        read(folder / "c0.ome.tif")


@pytest.mark.parametrize("options", [{"photometric": "minisblack"}, {"interleave": "band"}], ids=str)
def test_jpeg_bands_that_are_not_ycbcr(tmp_path, options):
    image = np.broadcast_to(np.array([20, 120, 240], "u1")[:, None, None], (3, 32, 48))
    pixels = read(write_geotiff(tmp_path / "in.tif", image, compress="jpeg", **options))
    np.testing.assert_allclose(pixels if "interleave" in options else np.moveaxis(pixels, -1, 0), image, atol=1)


def test_ome_xml_that_does_not_parse_can_be_set_aside(write_tiff):
    path = write_tiff(noise((8, 9)), description=ome_xml(0, "<Image Name='a & b'/>"), metadata=None)
    with pytest.raises(InputError, match="--series 0"):
        read(path)
    oracle.assert_same_bits(read(path, series=0), noise((8, 9)))


@pytest.mark.parametrize(
    ("text", "nodata"), [("-1.#INF", "-inf"), ("1.#QNAN", "nan"), ("-9999,5", "-9999.5"), ("n/a", "None")]
)
def test_spellings_of_nodata(write_tiff, text, nodata):
    source = open_source(write_tiff(noise((8, 9), "f4"), extratags=[(42113, "s", 0, text, True)]))
    assert (str(source.nodata), source.unread_missing is None) == (nodata, nodata != "None")


def test_only_slides_have_pictures_that_are_passed_over(tmp_path):
    with tifffile.TiffWriter(tmp_path / "in.tif", ome=True) as writer:
        for name in "cells", "Overview":
            writer.write(noise((8, 9)), metadata={"Name": name})
    with pytest.raises(RequestError, match=r"1: 8 x 9 uint16 Overview"):
        read(tmp_path / "in.tif")


@pytest.mark.parametrize(
    "numbers", [("-1.5", "-1", "0.25", "0.5", "10"), ("2019-12-31", "2020-01-01", "2020-01-17", "2020-02-02T0915")]
)
def test_positions_and_dates_order_a_stack(tmp_path, numbers):
    image = noise((len(numbers), 8, 9))
    for number, plane in zip(numbers, image, strict=True):
        tifffile.imwrite(tmp_path / f"at_{number}.tif", plane, ome=True, metadata={"PhysicalSizeZ": 0.25})
    oracle.assert_same_bits(read(tmp_path), image)
    assert open_source(tmp_path).metadata.spacings == {0: (0.25, "micrometer", 0)}


@pytest.mark.parametrize("other", [{"crs": "EPSG:32634"}, {"described": {"scales": [2]}}], ids=list)
def test_maps_of_other_places_or_scales_are_no_stack(tmp_path, other):
    for number, options in enumerate([{}, other]):
        write_geotiff(tmp_path / f"{number}.tif", noise((1, 8, 9)), **options)
    with pytest.raises(InputError, match="georeference or scale"):
        read(tmp_path)


def test_overviews_of_any_factor(tmp_path):
    with gdal_open(write_geotiff(tmp_path / "in.tif", noise((1, 200, 300))), "r+") as image:
        image.build_overviews([5, 50])
    with gdal_open(tmp_path / "in.tif", overview_level=1) as image:
        oracle.assert_same_bits(read(tmp_path / "in.tif", level=2), image.read(1))
        assert open_source(tmp_path / "in.tif", level=2).metadata.georeference.transform == image.transform[:6]


def test_a_link_keeps_the_sidecars_beside_it(write_tiff, tmp_path):
    (tmp_path / "map.tif").symlink_to(write_tiff(noise((8, 9))))
    (tmp_path / "map.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert open_source(tmp_path / "map.tif").metadata.georeference.transform == (2, 0, 100, 0, -2, 200)

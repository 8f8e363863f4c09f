"""Stores what a release writes in tests/releases/COMMIT.tar.xz, which every later version must still take.

Usage: python scripts/pin_release.py COMMIT

The archive holds inputs, outputs in every state, pipeline files, reports, and jobs.json, which says what made each.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import warnings
from pathlib import Path

import numpy as np
import rasterio
import tifffile
import xarray
import zarr

REPOSITORY = Path(__file__).resolve().parent.parent
# Records hold their input's path, so it is one that says nothing of the machine.
PLACE = Path("/tmp/tilepipe-release")
WRITTEN = 1_700_000_000
MEDIAN, MEAN = {"filter": "median", "size": 3}, {"filter": "mean", "size": 3}
CHAIN = [{"filter": "despike", "size": 3, "threshold": 20}, MEDIAN, {"filter": "gaussian", "sigma": 1, "dtype": "u2"}]
TRACED = {"filter": "own.py:rise", "size": 3, "args": {"gain": 2}}
FUNCTION = "import numpy as np\n\n\ndef rise(window, gain):\n    return gain * (np.nanmax(window) - window[1, 1])\n"
PIPELINE = """version: 1
inputs: [plain.tif, cells.ome.tif]
output: batch/{stem}.zarr
settle: 0
steps:
  - {filter: median, size: 3}
storage: {codec: zstd, update: true}
cluster: {backend: cpu, tile: 16}
"""

# By output: the input, the steps and the options.
FINISHED = {
    **{
        f"{layout}-v{version}.zarr": (source, MEDIAN, {"layout": layout, "zarr_format": version})
        for layout, source in {"array": "plain.tif", "ome": "cells.ome.tif", "geo": "dem.tif"}.items()
        for version in (2, 3)
    },
    "defaults.zarr": ("cells.ome.tif", MEDIAN, {}),
    "named.ome.zarr": ("plain.tif", MEDIAN, {}),
    "ome-pyramid.zarr": ("cells.ome.tif", MEDIAN, {"pyramid": True, "chunk": 8, "codec": "gzip"}),
    "geo-pyramid.zarr": ("dem.tif", MEDIAN, {"pyramid": True, "holes": "fill"}),
    "geo-mask.zarr": ("masked.tif", MEDIAN, {"pyramid": True}),
    "ome-mask.zarr": ("masked.tif", MEDIAN, {"layout": "ome"}),
    "geo-fill.zarr": ("plain.tif", MEDIAN, {"layout": "geo", "zarr_format": 3}),
    "chain.zarr": ("plain.tif", CHAIN, {}),
    "traced.zarr": ("dem.tif", TRACED, {}),
    "folder.zarr": ("planes", MEDIAN, {"axes": "zyx"}),
    "from-xarray.zarr": ("cube.zarr", MEDIAN, {}),
}
HALF_DONE = {
    "half.zarr": ("cells.ome.tif", MEDIAN, {"pyramid": True}),
    "half-named.ome.zarr": ("plain.tif", MEDIAN, {}),
    "half-mask.zarr": ("masked.tif", MEDIAN, {}),
    "half-traced.zarr": ("dem.tif", TRACED, {}),
}
HALF_REPLACED = {"replaced.zarr": ("plain.tif", CHAIN, {"update": True})}
# Of inputs that 02bf236 took for something else than they are.
MISREAD = {
    "misread-rounded.zarr": ("rounded.tif", MEDIAN, {}),
    "misread-sidecar.zarr": ("sidecar.tif", MEDIAN, {}),
    "misread-alpha.zarr": ("collar.tif", MEDIAN, {}),
    "misread-range.zarr": ("ranged.zarr", MEDIAN, {}),
    "misread-kilometres.zarr": ("kilometres.zarr", MEDIAN, {}),
    "misread-separator.zarr": ("nested.zarr", MEDIAN, {}),
    "misread-gel.zarr": ("roots.gel", MEAN, {}),
    "misread-print.zarr": ("print.tif", MEDIAN, {}),
    "misread-electron.zarr": ("electron.tif", MEDIAN, {}),
    "misread-count.zarr": ("uncounted.tif", MEDIAN, {}),
    "misread-frames.zarr": ("scanimage.tif", MEDIAN, {}),
    "misread-pages.zarr": ("appended.tif", MEDIAN, {}),
    "misread-level.zarr": ("levels.tif", MEDIAN, {"level": 1}),
}


def noise(*shape, dtype="u2"):
    return np.random.default_rng(sum(shape)).integers(1, 250, shape).astype(dtype)


def write_geotiff(name, bands, mask=None, **profile):
    count, height, width = bands.shape
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    with rasterio.open(name, "w", "GTiff", width, height, count, dtype=bands.dtype, **place, **profile) as file:
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)


def write_cube(name, values, unit=1, **attributes):
    steps = {"y": 3_999_995 - 10.0 * np.arange(24), "x": 500_005 + 10.0 * np.arange(40)}
    coordinates = {axis: (axis, along / unit, {"units": "m" if unit == 1 else "km"}) for axis, along in steps.items()}
    crs = (), 0, {"crs_wkt": rasterio.CRS.from_epsg(32633).to_wkt()}
    rain = ("time", "y", "x"), values, {"grid_mapping": "crs", **attributes}
    xarray.Dataset({"rain": rain, "crs": crs}, {"time": [0, 1], **coordinates}).to_zarr(name, zarr_format=2)


def write_inputs():
    holes = noise(24, 40) < 60
    tifffile.imwrite("plain.tif", noise(24, 40), tile=(16, 16), compression="zlib")
    described = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite("cells.ome.tif", noise(2, 24, 40), metadata=described)
    write_geotiff("dem.tif", np.where(holes, -9999, noise(1, 24, 40, dtype="f4")), nodata=-9999)
    write_geotiff("masked.tif", noise(1, 24, 40), ~holes)
    Path("planes").mkdir()
    for number, plane in enumerate(noise(3, 24, 40), 9):
        tifffile.imwrite(f"planes/z{number}.tif", plane)
    write_cube("cube.zarr", noise(2, 24, 40))
    Path("own.py").write_text(FUNCTION)
    Path("pipeline.yaml").write_text(PIPELINE)

    lowest = np.where(holes, np.finfo("f4").min, noise(24, 40, dtype="f4"))
    tifffile.imwrite("rounded.tif", lowest, metadata=None, extratags=[(42113, "s", 0, "-3.40282e+38")])
    write_geotiff("sidecar.tif", np.where(holes, 7, noise(1, 24, 40)), nodata=9)
    band = '<PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
    Path("sidecar.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    write_geotiff("collar.tif", noise(4, 24, 40, dtype="u1") * ~holes, photometric="RGB", alpha="YES")
    write_cube("ranged.zarr", noise(2, 24, 40), valid_range=[50, 200])
    write_cube("kilometres.zarr", noise(2, 24, 40), 1000)
    nested = {"name": "v2", "separator": "/"}
    zarr.create_array("nested.zarr", data=noise(24, 40), chunks=(8, 8), zarr_format=2, chunk_key_encoding=nested)
    Path("nested.zarr/.zarray").write_text(Path("nested.zarr/.zarray").read_text().replace('"/"', '"."'))
    tifffile.imwrite("roots.gel", noise(24, 40), metadata=None, extratags=[(33445, 4, 1, 2), (33446, 5, 1, (1, 40))])
    tifffile.imwrite("print.tif", noise(24, 40), metadata=None, resolution=(300, 300), resolutionunit="inch")
    tifffile.imwrite("electron.tif", noise(8, 12), extratags=[(34682, "s", 0, "[Scan]\r\nPixelWidth=2e-009\r\n")])
    tifffile.imwrite("uncounted.tif", noise(8, 12), metadata=None)
    with tifffile.TiffFile("uncounted.tif", mode="r+") as file:
        file.pages.first.tags["StripByteCounts"].overwrite(0)
    with tifffile.TiffWriter("scanimage.tif") as writer:
        for number, frame in enumerate(noise(12, 8, 12)):
            writer.write(frame, description="state.acq.frame=" + "1" * (1 + 32 * (number > 7)), metadata=None)
    tifffile.imwrite("appended.tif", noise(5, 8, 12), description="ImageJ=1.53\nimages=2\nslices=2\n", metadata=None)
    with tifffile.TiffWriter("levels.tif") as writer:
        writer.write(noise(2, 16, 24), subifds=1)
        writer.write(noise(2, 8, 12), subfiletype=1)
    for path in Path().rglob("*"):
        os.utime(path, (WRITTEN, WRITTEN))


def write_outputs():
    import tilepipe

    def run(output, source, steps, options, progress=None):
        tilepipe.process(source, output, steps, backend="cpu", tile=16, progress=progress, **options)

    def stop(done, total):
        if done:
            raise InterruptedError

    for output, job in (FINISHED | MISREAD).items():
        run(output, *job)
    for output, (source, *_) in HALF_REPLACED.items():
        run(output, source, MEDIAN, {})
    for output, job in (HALF_DONE | HALF_REPLACED).items():
        with contextlib.suppress(tilepipe.RunError):
            run(output, *job, stop)
    for line in (
        "run pipeline.yaml --report run.json",
        "median plain.tif command.zarr --size 3 --backend cpu --report median.json",
        "verify command.zarr --report verify.json",
    ):
        subprocess.run([sys.executable, "-m", "tilepipe", *line.split(), "--quiet"], check=True)
    jobs = {"finished": FINISHED, "half done": HALF_DONE, "half replaced": HALF_REPLACED, "misread": MISREAD}
    Path("jobs.json").write_text(json.dumps({"place": str(PLACE), **jobs}, indent=1))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(commit):
    code = PLACE.with_name(f"{PLACE.name}-code")
    archive = subprocess.run(["git", "archive", commit, "tilepipe"], cwd=REPOSITORY, check=True, capture_output=True)
    with contextlib.ExitStack() as stack:
        for folder in PLACE, code:
            folder.mkdir()
            stack.callback(shutil.rmtree, folder)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
        sys.path.insert(0, str(code))
        os.environ.update(PYTHONPATH=str(code), PYTHONDONTWRITEBYTECODE="1")
        with contextlib.chdir(PLACE), warnings.catch_warnings(action="ignore"):
            write_inputs()
            write_outputs()
        with tarfile.open(REPOSITORY / "tests" / "releases" / f"{commit}.tar.xz", "w:xz") as pinned:
            pinned.add(PLACE, ".", filter=without_owner)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)

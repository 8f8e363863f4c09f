"""Writes files in the formats that GDAL reads."""

import contextlib
import sqlite3
import struct
from xml.sax.saxutils import escape

import numpy as np
import rasterio
import rasterio.shutil
from scipy.io import netcdf_file

from tests.formats.readers import gdal_open, write_geotiff
from tilepipe.geometry.regions import Region

LOSSLESS = {"reversible": "YES", "quality": 100}
UNITS = {"time": "days since 2000-01-01", "level": "hPa", "lat": "degrees_north", "lon": "degrees_east"}


def convert(path, driver, pixels, options=None, **profile):
    """Through a GeoTIFF, since most drivers only copy."""
    original = write_geotiff(path.with_name(".original.tif"), pixels, **profile)
    rasterio.shutil.copy(original, path, driver=driver, **options or {})
    original.unlink()
    return path


def write_tile(path, pixels, row, column, **profile):
    """On a grid of 2 m."""
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"transform": rasterio.Affine(2, 0, 500000 + 2 * column, 0, -2, 4000000 - 2 * row)}
    return write_geotiff(path, pixels if pixels.ndim == 3 else pixels[None], **place | profile)


def source_element(name, place=None, *, band=1, relative=1, size=None):
    """`place` is the row, column, height and width that it is given, and `size` the height and width that it has."""
    rectangles = ""
    if place:
        (row, column, height, width), (rows, columns) = place, size or place[2:]
        rectangles = (
            f'<SrcRect xOff="0" yOff="0" xSize="{columns}" ySize="{rows}"/>'
            f'<DstRect xOff="{column}" yOff="{row}" xSize="{width}" ySize="{height}"/>'
        )
    return (
        f'<SimpleSource><SourceFilename relativeToVRT="{relative}">{escape(str(name))}</SourceFilename>'
        f"<SourceBand>{band}</SourceBand>{rectangles}</SimpleSource>"
    )


def write_vrt(path, shape, *bands, kind="UInt16", attributes=""):
    """`bands` is the XML inside each band's element."""
    listed = "".join(
        f'<VRTRasterBand dataType="{kind}" band="{number}" {attributes}>{band}</VRTRasterBand>'
        for number, band in enumerate(bands, 1)
    )
    path.write_text(f'<VRTDataset rasterXSize="{shape[1]}" rasterYSize="{shape[0]}">{listed}</VRTDataset>')
    return path


def write_tile_index(path, tiles):
    """A GeoPackage. `tiles` maps each location to the file that gives its bounds."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript("""
            PRAGMA application_id = 1196444487; PRAGMA user_version = 10200;
            CREATE TABLE gpkg_spatial_ref_sys (srs_name, srs_id INTEGER PRIMARY KEY, organization,
                organization_coordsys_id, definition, description);
            CREATE TABLE gpkg_contents (table_name TEXT PRIMARY KEY, data_type, identifier, description, last_change,
                min_x, min_y, max_x, max_y, srs_id);
            CREATE TABLE gpkg_geometry_columns (table_name, column_name, geometry_type_name, srs_id, z, m);
            CREATE TABLE tiles (fid INTEGER PRIMARY KEY, geom POLYGON, location TEXT);
            INSERT INTO gpkg_contents (table_name, data_type, srs_id) VALUES ('tiles', 'features', 32633);
            INSERT INTO gpkg_geometry_columns VALUES ('tiles', 'geom', 'POLYGON', 32633, 0, 0);
        """)
        wkt = rasterio.CRS.from_epsg(32633).to_wkt()
        database.execute("INSERT INTO gpkg_spatial_ref_sys VALUES ('UTM', 32633, 'EPSG', 32633, ?, '')", [wkt])
        for location, tile in tiles.items():
            with gdal_open(tile) as image:
                west, south, east, north = image.bounds
            ring = west, south, east, south, east, north, west, north, west, south
            polygon = struct.pack("<2sBBiBIII10d", b"GP", 0, 1, 32633, 1, 3, 1, 5, *ring)
            database.execute("INSERT INTO tiles (geom, location) VALUES (?, ?)", [polygon, location])
    return path


def write_netcdf(path, variables, coordinates, /, version=1, **attributes):
    """A classic file, by SciPy. `coordinates` has the values along each dimension, or its length."""
    with netcdf_file(path, "w", version=version) as file:
        for name, values in coordinates.items():
            file.createDimension(name, None if name == "time" else values if np.isscalar(values) else len(values))
            if not np.isscalar(values):
                file.createVariable(name, "d", [name])[:] = values
                file.variables[name].units = UNITS.get(name, "m")
        for name, pixels in variables.items():
            file.createVariable(name, pixels.dtype, list(coordinates))[:] = pixels
            for key, value in attributes.items():
                setattr(file.variables[name], key, value)
    return path


def read_whole(source):
    return source.read(Region.whole(source.shape))

"""The formats that GDAL reads for us. rasterio is imported only once a file has turned out to be one of them."""

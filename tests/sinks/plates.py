"""A small OME-Zarr 0.4 plate, one of whose fields has labels."""

import zarr

from tests.helpers import noise

FIELDS = {name: noise((2, 40, 50), seed=seed) for seed, name in enumerate(["A/1/0", "A/1/1", "B/3/0"])}
CELLS = noise((40, 50), "u4") % 5


def write_image(group, pixels, **attributes):
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space"} for name in "yx")][-pixels.ndim :]
    dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1.0] * pixels.ndim}]}
    group.attrs.update({"multiscales": [{"version": "0.4", "axes": axes, "datasets": [dataset]}], **attributes})
    group.create_array("0", data=pixels)


def write_labels(image):
    labels = image.create_group("labels", attributes={"labels": ["cells"]})
    described = {"version": "0.4", "colors": [{"label-value": 1, "rgba": [9, 8, 7, 255]}]}
    write_image(labels.create_group("cells"), CELLS, **{"image-label": described})


def write_plate(path):
    wells = [{"path": "A/1", "rowIndex": 0, "columnIndex": 0}, {"path": "B/3", "rowIndex": 1, "columnIndex": 1}]
    names = {"rows": [{"name": "A"}, {"name": "B"}], "columns": [{"name": "1"}, {"name": "3"}]}
    described = {"version": "0.4", "name": "screen", "wells": wells, "acquisitions": [{"id": 7}], **names}
    root = zarr.create_group(path, zarr_format=2, attributes={"plate": described})
    for well in "A/1", "B/3":
        images = [{"path": name[4:], "acquisition": 7} for name in FIELDS if name.startswith(well)]
        root.create_group(well, attributes={"well": {"version": "0.4", "images": images}})
    for name, pixels in FIELDS.items():
        write_image(root.create_group(name), pixels)
    write_labels(root["B/3/0"])
    return path

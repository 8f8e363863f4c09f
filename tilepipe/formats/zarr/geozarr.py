"""GeoZarr's pyramids, and what an array inherits from the groups above it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilepipe.formats.metadata import Affine
from tilepipe.formats.zarr.nodes import Node, is_node, open_node
from tilepipe.geometry.axis_names import role_of
from tilepipe.storage import paths
from tilepipe.storage.urls import Location

Attributes = Mapping[str, Any]


def layout_of(group: Node) -> dict[Location, Attributes]:
    """What it says of each of its levels, which is an array or a group of them."""
    pyramid = group.attributes.get("multiscales")
    return {
        group.folder / asset: level
        for level in (pyramid.get("layout", ()) if isinstance(pyramid, dict) else ())
        if isinstance(asset := level.get("asset"), str) and Path(asset).parts and ".." not in asset
    }


def inherited(array: Node) -> list[Attributes]:
    """Its attributes, and then those that they overrule, from the nearest."""
    group = array.group
    if (found := _pyramid_of(array)) is None:
        return [array.attributes, *([group.attributes] if group else [])]
    pyramid, level = found
    between = [group.attributes] if group and group.folder != pyramid.folder else []
    return [array.attributes, *between, layout_of(pyramid)[level], pyramid.attributes]


def first_of(layers: list[Attributes], key: str) -> Any:
    return next((layer[key] for layer in layers if layer.get(key) is not None), None)


def stated_transform(array: Node, names: tuple[str | None, ...]) -> Affine | None:
    """That of a pyramid's group is for its first level. `names` are those of the array's axes."""
    layers, found = inherited(array), _pyramid_of(array)
    transform = next(filter(None, map(transform_in, layers[:-1] if found else layers)), None)
    if transform is None and found:
        transform = _derived(*found, paths.relative(array.folder, found[1]), names)
    return transform and at_corners(transform, first_of(layers, "spatial:registration"))


def at_corners(transform: Affine, registration: object) -> Affine:
    """Under the registration "node" it leads to the pixels' middles."""
    a, b, c, d, e, f = transform
    shift = 0.5 if registration == "node" else 0
    return a, b, c - shift * (a + b), d, e, f - shift * (d + e)


def _pyramid_of(array: Node) -> tuple[Node, Location] | None:
    """With the level that the array is, or lies in."""
    for group in map(open_node, filter(is_node, array.folder.parents[:3])):
        for level in array.folder, array.folder.parent:
            if level in layout_of(group):
                return group, level
    return None


def transform_in(attributes: Attributes) -> Affine | None:
    """The second name is STAC's."""
    if not (numbers := attributes.get("spatial:transform") or attributes.get("proj:transform")):
        return None
    a, b, c, d, e, f = map(float, numbers[:6])
    return a, b, c, d, e, f


def _derived(pyramid: Node, level: Location, inner: Path, names: tuple[str | None, ...]) -> Affine | None:
    """From the level that this one was made of. `inner` leads from a level to its array."""
    layout = layout_of(pyramid)
    entry, first = layout[level], next(iter(layout))
    of_level = [open_node(folder).attributes for folder in (level / inner, level) if is_node(folder)]
    stated = next(filter(None, map(transform_in, [*of_level, entry, *[pyramid.attributes] * (level == first)])), None)
    if stated or level == first:
        return stated
    above = pyramid.folder / entry["derived_from"] if entry.get("derived_from") else first
    if (transform := _derived(pyramid, above, inner, names)) is None:
        return None
    relative = entry.get("transform") or {}
    # A scale is relative to a named level. Without one, the levels cover the same ground.
    scale = relative.get("scale") if entry.get("derived_from") else None
    if scale is None:
        shapes = (open_node(each / inner).shape for each in (above, level))
        scale = [whole / part for whole, part in zip(*shapes, strict=True)]
    (rows, columns), (down, across) = (_yx(each, names) for each in (scale, relative.get("translation") or (0, 0)))
    a, b, c, d, e, f = transform
    return a * columns, b * rows, c + across, d * columns, e * rows, f + down


def _yx(values: Any, names: tuple[str | None, ...]) -> tuple[float, float]:
    """Of values for each axis, or for just those two."""
    roles = [role_of(name) if name else None for name in names]
    y, x = map(roles.index, "yx") if len(values) == len(names) and {"y", "x"} <= set(roles) else (-2, -1)
    return values[y], values[x]

"""Expressions on arrays, and the filters that are graphs."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilepipe.arrays import labels
from tilepipe.arrays.coordinates import check_one_crs, placement_of
from tilepipe.arrays.eager import as_array, is_cupy, is_instance, is_lazy
from tilepipe.arrays.graphs import computed
from tilepipe.arrays.request import Arguments, checked_axes
from tilepipe.errors import RequestError
from tilepipe.geometry.pixels import native_type
from tilepipe.geometry.regions import format_shape
from tilepipe.graph.catalogue import FILTERS, PARAMETERS
from tilepipe.graph.graph import INPUT
from tilepipe.graph.language import PICKS, Call, parse, walk
from tilepipe.graph.ops import Pick, Pixels
from tilepipe.graph.recipes import Built, Recipe
from tilepipe.graph.scene import Image, Scene
from tilepipe.ops.missing import make_missing_policy
from tilepipe.values import identifier, whole_numbers

# For arrays without names, by their number of axes: the first that suits the expression counts.
_UNNAMED_AXES: dict[int, list[Sequence[str]]] = {
    2: ["yx"],
    3: ["zyx", "tyx", "cyx"],
    4: ["czyx", "tzyx", "tcyx"],
    5: ["tczyx"],
}


def calc(expression: str, /, **arrays: Any) -> Any:
    """The value of an expression such as "a - median(a, size=51)", in which the keywords are the images' names.

    NumPy arrays give a NumPy array, CuPy arrays stay on their device, and a Dask array makes the result lazy. They
    are matched from their last axes, which are y and x. DataArrays are matched by their dimensions and give a
    DataArray; their nodata values, scales and coordinates are honoured.
    """
    if not arrays:
        raise RequestError('calc needs its images as keywords, as in calc("a - b", a=first, b=second)')
    others = [identifier("the name", name) for name in arrays if name != INPUT]
    recipe = Recipe({"calc": expression}).part(None, others)
    labelled = [each for each in arrays.values() if is_instance(each, "xarray", "DataArray")]
    if labelled:
        return _of_labelled(recipe, arrays, labelled)
    arrays = {name: as_array(each) for name, each in arrays.items()}
    ndim, errors = max(each.ndim for each in arrays.values()), []
    count = max(2, ndim)
    choices = _UNNAMED_AXES.get(count) or [(*(f"dim_{axis}" for axis in range(count - 2)), "y", "x")]
    # Without a channel axis, the first channel would be the whole array.
    if count > 2 and _names_channels(expression):
        choices = [names for names in choices if "c" in names]
        if not choices:
            raise RequestError(f"which of {count} axes holds the channels is unknown; pass DataArrays, which name them")
    for names in choices:
        try:
            places = {name: range(count - each.ndim, count) for name, each in arrays.items()}
            built, aligned = _built(recipe, Scene(tuple(names), {}), arrays, places, {})
        except RequestError as error:
            errors.append(error)
        else:
            return _without(computed(built.graph, built.result.key, aligned, "auto"), built)
    raise errors[0]


def _names_channels(expression: str) -> bool:
    calls = (each for each in walk(parse(expression, None, PARAMETERS)) if isinstance(each, Call))
    return any(each.name in PICKS or "channels" in (each.keywords or {}) for each in calls)


def filter_as_graph(array: Any, arguments: Arguments, backend: str) -> tuple[Any, Built]:
    """For a built-in of several operations, and for `holes="only"`. What is left at its default is unsaid."""
    count, filtered = max(2, array.ndim), checked_axes(arguments.axes, array.ndim)
    names = (*(f"dim_{axis}" for axis in range(count - 2)), "y", "x")
    along = [names[axis + count - array.ndim] for axis in filtered]

    def by_axis(given: Any) -> dict[str, Any]:
        listed = given if np.ndim(given) else [given] * len(along)
        if len(listed) != len(along):
            raise RequestError(f"{given!r} has {len(listed)} values for {len(along)} axes; give one, or one an axis")
        return dict(zip(along, listed, strict=True))

    declared = FILTERS.get(arguments.function) if isinstance(arguments.function, str) else None
    footprint: Any = arguments.footprint
    spec: dict[str, Any] = {"filter": arguments.function, "holes": arguments.holes, "dtype": arguments.dtype}
    spec["args"] = {
        key: by_axis(each) if declared and declared.takes_lengths else each for key, each in arguments.parameters
    }
    size = arguments.size if footprint is None or isinstance(footprint, str) else np.shape(footprint)
    if size is not None:
        spec["size"] = by_axis(whole_numbers("size", size, len(along)))
    if footprint is not None:
        spec["footprint"] = footprint if isinstance(footprint, str) else np.transpose(footprint, np.argsort(filtered))
    for key in "origin", "anchor", "mode", "cval", "even":
        if repr(given := getattr(arguments, key)) != repr(Arguments._field_defaults[key]):
            spec[key] = by_axis(given) if key in ("origin", "mode") else given
    spacing = dict(zip((axis + count - array.ndim for axis in filtered), arguments.spacing or (), strict=False))
    scene, places = (
        Scene(names, {}, spacing=spacing, pinned=arguments.pinned),
        {INPUT: range(count - array.ndim, count)},
    )
    built, aligned = _built(Recipe(spec), scene, {INPUT: array}, places, {INPUT: (arguments.nodata, ())})
    return computed(built.graph, built.result.key, aligned, backend).reshape(array.shape), built


def _built(
    recipe: Recipe,
    scene: Scene,
    arrays: Mapping[str, Any],
    places: Mapping[str, Sequence[int]],
    told: Mapping[str, Any],
) -> tuple[Built, dict[str, Any]]:
    """`places` are those of each array's axes among the scene's. Some are `told` with a nodata value and scalings."""
    count, images, aligned = len(scene.names), {}, {}
    for name, array in arrays.items():
        if not all(length > 0 for length in array.shape):
            raise RequestError(f"{name} is empty, or its chunk sizes are unknown")
        lacks = tuple(axis for axis in range(count) if axis not in places[name])
        ordered = array.transpose(np.argsort(places[name]).tolist()) if array.ndim else array
        aligned[name] = ordered[tuple(None if axis in lacks else slice(None) for axis in range(count))]
        (nodata, scalings, *channels), dtype = told.get(name, (None, ())), native_type(array.dtype)
        pixels = Pixels(dtype, make_missing_policy(dtype, nodata, "keep"))
        images[name] = Image(aligned[name].shape, pixels, lacks, scalings, *channels)
    try:
        np.broadcast_shapes(*(each.shape for each in images.values()))
    except ValueError:
        shapes = ", ".join(f"{name} is {format_shape(each.shape)}" for name, each in arrays.items())
        raise RequestError(f"the arrays' lengths differ: {shapes}") from None
    if len({is_cupy(each) for each in arrays.values() if not is_lazy(each) and each.ndim}) > 1:
        raise RequestError("some arrays are CuPy's and some NumPy's; move them all to one place")
    return recipe.build(replace(scene, images=images), holds_mask=None), aligned


def _without(result: Any, built: Built) -> Any:
    """The axes that it lacks."""
    result = result[tuple(0 if axis in built.result.lacks else slice(None) for axis in range(result.ndim))]
    # A channel that is only picked would otherwise be a view of the input.
    return result.copy() if isinstance(built.graph.ops[built.result.key], Pick) else result


def _of_labelled(recipe: Recipe, arrays: Mapping[str, Any], labelled: Sequence[Any]) -> Any:
    xarray, first = (
        sys.modules["xarray"],
        arrays[INPUT] if any(arrays.get(INPUT) is each for each in labelled) else labelled[0],
    )
    try:
        xarray.align(*labelled, join="exact", copy=False)
    except ValueError as error:
        raise RequestError(f"the DataArrays do not lie on one grid: {error}") from error
    check_one_crs(labelled)
    # Where no names tell y and x, they are the last dimensions of an image, and not those of its weights.
    widest = max((first, *labelled), key=lambda each: each.ndim)
    placed = first if set(widest.dims[-2:]) <= set(first.dims) else widest
    dimensions = list(placed.dims)
    for each in labelled:
        dimensions[:0] = [name for name in each.dims if name not in dimensions]
    dimensions[:0] = ["_y", "_x"][: max(0, 2 - len(dimensions))]
    names, lengths, ground = placement_of(placed, dimensions)
    values, places, told = {}, {}, {}
    sizes = {name: length for each in labelled for name, length in each.sizes.items()}
    for name, array in arrays.items():
        if is_instance(array, "xarray", "DataArray"):
            data, *told[name] = labels.meaning_of(array)
            values[name], places[name] = as_array(data), [dimensions.index(each) for each in array.dims]
        else:
            values[name] = as_array(array)
            places[name] = list(range(len(dimensions) - values[name].ndim, len(dimensions)))
            whole = [sizes[each] for each in dimensions if each in sizes]
            pairs = zip(values[name].shape[::-1], whole[::-1], strict=False)
            if values[name].ndim > len(whole) or any(own not in (1, its) for own, its in pairs):
                raise RequestError(
                    f"{name} is {format_shape(values[name].shape)}, which does not fit into the DataArrays' "
                    f"{format_shape(whole)}; make it a DataArray too"
                )
    built, aligned = _built(recipe, Scene(names, {}, lengths=lengths, ground=ground), values, places, told)
    kept = [name for axis, name in enumerate(dimensions) if axis not in built.result.lacks]
    coordinates = {
        name: each for array in (*labelled, first) for name, each in array.coords.items() if set(each.dims) <= set(kept)
    }
    result = xarray.DataArray(
        _without(computed(built.graph, built.result.key, aligned, "auto"), built), coordinates, kept
    )
    labels.label_with(result, first, built.graph.steps(), built.result.pixels.missing.nodata, is_real=True)
    return result

"""The `output` argument: a type, or an array to write into."""

from typing import Any

import numpy as np

from tilepipe.arrays.eager import is_cupy, is_instance, is_lazy
from tilepipe.errors import RequestError


def _is_array(output: Any) -> bool:
    return hasattr(output, "shape") and not isinstance(output, type | np.dtype)


def output_type(output: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(output.dtype if _is_array(output) else output)
    except TypeError:
        raise RequestError(f"output {output!r} is neither an array nor a type") from None
    return dtype


def target_of(array: Any, output: Any) -> Any:
    """`output` if it is an array, once it is known to suit `array`."""
    if not _is_array(output):
        return None
    if is_lazy(array) or is_cupy(output) != is_cupy(array) or output.shape != array.shape:
        raise RequestError("output must be a type, or for NumPy and CuPy input an array of the same kind and shape")
    return output


def unlabelled_output(array: Any, output: Any) -> Any:
    """For an input `array` from xarray: the array inside `output` if that is a DataArray, or else `output` itself."""
    if not is_instance(array, "xarray", "DataArray"):
        raise RequestError(f"a {type(array).__name__} holds several arrays; pass one, as in dataset['height']")
    if not is_instance(output, "xarray", "DataArray"):
        return output
    if output.dims != array.dims or output.chunks is not None:
        raise RequestError("an output DataArray must be in memory, and have the input's dimensions in their order")
    return output.load().data


def given_back(result: Any, output: Any) -> Any:
    if output is None or result is output:
        return result
    if not _is_array(output):
        return result.astype(output_type(output), copy=False)
    output[...] = result
    return output

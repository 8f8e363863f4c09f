"""Computes a graph on arrays, one operation after another. Dask's stay lazy."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilepipe.arrays.eager import filter_any, is_cupy, is_lazy
from tilepipe.arrays.request import ArrayRequest
from tilepipe.backends.choice import load_backend
from tilepipe.backends.evaluation import Block, Evaluation
from tilepipe.errors import RunError
from tilepipe.geometry.regions import Region
from tilepipe.graph.fusion import fused
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Arithmetic, Blend, Constant, Filter, Op, Pick, Pixels, Read, Reduction
from tilepipe.ops.passes import has_kernel_to_check


def computed(graph: Graph, result: str, arrays: Mapping[str, Any], backend: str) -> Any:
    """The `arrays` are by the images' names, along all of the graph's axes. Only filters go to another back end."""
    checked = [key for key, op in graph.of_kind(Filter).items() if has_kernel_to_check(op.step)]
    graph, found = fused(graph, [result, *checked]), dict[str, Any]()
    for key, op in graph.ops.items():
        operands = [found[each] for each in op.operands]
        if isinstance(op, Read | Constant):
            found[key] = op.values if isinstance(op, Constant) else arrays[op.image].astype(op.pixels.dtype, copy=False)
        elif isinstance(op, Filter):
            request = ArrayRequest(
                op.step, op.missing, op.axes, operands[0].dtype, op.shape, has_kernel_to_check(op.step)
            )
            found[key] = filter_any(operands[0], request, backend, None)
        elif isinstance(op, Pick):
            found[key] = operands[0][(slice(None),) * op.axis + (slice(op.index, op.index + 1),)]
        else:
            operands += [op.chosen] if isinstance(op, Blend) else []
            of_blocks = partial(_of_blocks, op, [graph.ops[each].pixels for each in op.operands])
            found[key] = _lazily(op, of_blocks, operands) if any(map(is_lazy, operands)) else of_blocks(*operands)
        for done in (each for each in op.operands if graph.users[each][-1] == key):
            found.pop(done, None)
    return found[result]


def _lazily(op: Op, of_blocks: Any, operands: list[Any]) -> Any:
    import dask.array

    meta = next(each for each in operands if is_lazy(each))._meta.astype(op.pixels.dtype)
    if not isinstance(op, Reduction):
        return dask.array.map_blocks(of_blocks, *dask.array.broadcast_arrays(*operands), meta=meta, token="calc")
    lines = operands[0].rechunk([-1 if axis in op.along else "auto" for axis in range(len(op.shape))])
    chunks = [(1,) if axis in op.along else sizes for axis, sizes in enumerate(lines.chunks)]
    return lines.map_blocks(of_blocks, chunks=chunks, meta=meta, token=op.name)


def _of_blocks(op: Op, pixels: list[Pixels], *blocks: Any) -> Any:
    backend = load_backend("cuda" if any(map(is_cupy, blocks)) else "cpu")
    given = {str(number): each if is_cupy(each) else backend.from_host(each) for number, each in enumerate(blocks)}
    if isinstance(op, Blend):
        return np.where(given["2"], given["0"], given["1"])
    shape = np.broadcast_shapes(*(each.shape for each in blocks))
    shape = tuple(1 if axis in op.whole_axes else length for axis, length in enumerate(shape))
    reads = {
        key: Read(shape=each.shape, pixels=its, record={})
        for (key, each), its in zip(given.items(), pixels, strict=True)
    }
    graph = Graph({**reads, "": replace(op, operands=tuple(reads), shape=shape)})
    evaluation = Evaluation(backend, graph, lambda key, _: Block(given[key], Region.whole(given[key].shape)))
    try:
        return evaluation.results({"": Region.whole(shape)})[""]
    except RunError:
        if not isinstance(op, Arithmetic) or not op.program.results[1:]:
            raise
        # The usual advice names options that only files have.
        raise RunError(
            f"the result is missing or NaN at some pixels, which {op.pixels.dtype} cannot mark; "
            "make it a float, as in (a > 0) * 1, or name a value, as in where(missing(a), False, a > 0)"
        ) from None

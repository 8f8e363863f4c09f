"""Compares the kernel of a function, traced or compiled, with the function itself, on a few of the image's windows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilepipe.backends.choice import load_backend
from tilepipe.backends.evaluation import Evaluation
from tilepipe.backends.programs.lowering import stages_of
from tilepipe.errors import RequestError
from tilepipe.geometry.axes import WindowAxes
from tilepipe.geometry.edges import Reader, read_extended
from tilepipe.geometry.pixels import missing_among
from tilepipe.geometry.regions import Region
from tilepipe.graph.graph import Graph
from tilepipe.graph.ops import Filter, Read, fitted
from tilepipe.graph.reference import Reference
from tilepipe.ops.passes import Step, calls_of, has_kernel_to_check, unblanked
from tilepipe.ops.program import ProgramFilter
from tilepipe.runtime.tile_work import fetched

# Where the patches lie, as shares of the region along x and along every other axis.
PLACES = ((0.5, 0.5), (0.3, 0.7), (0.75, 0.35), (0.15, 0.2))
_PATCH = (1, 2, 3)
_MOST_PATCH_PIXELS = 2**20


class Sample(NamedTuple):
    """A window's box as its step was given it, and the kernel's result, which is None if missing."""

    key: str
    box: NDArray[Any]
    result: Any


def with_kernels_to_check(graph: Graph) -> dict[str, Filter]:
    return {key: op for key, op in graph.of_kind(Filter).items() if has_kernel_to_check(op.step)}


def check_length(step: Step, backend: str) -> None:
    if isinstance(step, ProgramFilter) and step.original is not None and calls_of(step) is None:
        try:
            stages_of(step.program, backend)
        except RequestError as error:
            raise step.unfit(str(error)) from error


def tried(graph: Graph, readers: Mapping[str, Reader], backend: str, wanted: Mapping[str, Region]) -> dict[str, Any]:
    """Small regions of results, on the host. The `readers` are by the images' names."""
    own, reads = load_backend(backend), graph.of_kind(Read)

    def fetch(key: str, region: Region) -> Any:
        op = reads[key]
        return fetched(own, readers[op.image], op.shape, op.pixels.dtype, region)

    with own.working():
        return {key: own.to_host(each) for key, each in Evaluation(own, graph, fetch).results(wanted).items()}


def take_samples(graph: Graph, readers: Mapping[str, Reader], region: Region, backend: str) -> list[Sample]:
    """In or near `region`. Runs where the kernels do."""
    graph = graph.for_trials().changed(lambda _, op: replace(op, is_for_holes=False) if isinstance(op, Filter) else op)
    samples: list[Sample] = []
    for key, op in with_kernels_to_check(graph).items():
        inside = fitted(region, op.shape)
        for across, along in PLACES:
            start = [
                int(length * (across if axis == op.axes.zyx[2] else along)) for axis, length in enumerate(inside.shape)
            ]
            patch = Region.at(start, op.axes.spread(_PATCH, 1)).shifted(inside.start).intersect(inside)
            held = op.need(0, patch, op)
            found = tried(graph, readers, backend, {key: patch, op.operands[0]: held})
            samples += _samples_of(key, op, found[op.operands[0]], held, found[key], patch)
    return samples


def _samples_of(
    key: str, op: Filter, source: NDArray[Any], held: Region, result: NDArray[Any], patch: Region
) -> Iterator[Sample]:
    step, axes, window = op.step, op.axes, op.step.window
    for place in list(np.ndindex(result.shape))[: max(1, _MOST_PATCH_PIXELS // math.prod(window.shape))]:
        pixel = Region.at(place, [1] * len(place)).shifted(patch.start)
        if not unblanked(step, axes.pick(op.shape, 1), axes.pick_region(pixel)).size:
            continue
        needed = pixel.grow(axes.spread(window.before, 0), axes.spread(window.after, 0)).relative_to(held.start)
        block = read_extended(
            lambda part: source[part.slices], source.shape, needed, op.modes, source.dtype.type(step.cval)
        )
        is_missing = missing_among(box := axes.to_planes(block)[0], op.missing.nodata)
        if not (op.missing.holes == "keep" and is_missing[window.before]) and not is_missing[window.footprint].all():
            yield Sample(key, box, None if missing_among(result[place], op.pixels.missing.nodata) else result[place])


def compare(samples: Sequence[Sample], graph: Graph) -> None:
    """Runs where the function is."""
    for key, op in with_kernels_to_check(graph).items():
        judged = [(each.result, *_judge(each, op, graph)) for each in samples if each.key == key]
        if differing := [(result, expected) for result, is_right, expected in judged if is_right is False]:
            found, expected = (math.nan if each is None else each for each in differing[0])
            assert isinstance(op.step, ProgramFilter)
            raise op.step.unfit(
                f"the kernel of {op.step.name} differs from the function on {len(differing)} of {len(judged)} sample "
                f"windows, for example {found:.9g} against {expected:.9g}",
            )


def _judge(sample: Sample, op: Filter, graph: Graph) -> tuple[bool | None, Any]:
    (operand,), box = op.operands, sample.box
    read = Read(shape=box.shape, pixels=graph.ops[operand].pixels, record={})
    alone = Graph({operand: read, sample.key: replace(op, shape=box.shape, axes=WindowAxes(3, (0, 1, 2)))})
    return Reference(alone, sample.key, {"": lambda part: box[part.slices]}).judge(op.step.window.before, sample.result)

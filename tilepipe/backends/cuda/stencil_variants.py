"""The shapes of a program's kernels that stage a tile, and the files that are generated for them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilepipe.backends.cuda.device import Device
from tilepipe.backends.cuda.source_code import SourceCode, c_type, index_text, literal, stored_type, table_definition
from tilepipe.backends.cuda.variant import USER_FILE, Variant
from tilepipe.backends.programs.chords import runs_covering
from tilepipe.backends.programs.emitter import Index, Staged, emit
from tilepipe.backends.programs.planes import COSTLY, COSTLY_OPERATIONS
from tilepipe.backends.programs.stages import Chords, Stencil
from tilepipe.expressions.graph import DType, Node, walk
from tilepipe.geometry.regions import Region, Shape
from tilepipe.ops.functions import CudaCall

_TILES = ((1, 64, 64), (1, 32, 64), (1, 16, 64))
_LIST_TILES = ((1, 8, 64),)
_MOST_OPERATIONS_ON_ROWS = 600


@lru_cache(maxsize=256)
def stencil_variant(stencil: Stencil, device: Device) -> Variant:
    nodes = walk(stencil.results)
    call = next((CudaCall(*node.detail) for node in nodes if node.op == "call"), None)
    rows = 1 if call is not None else _rows(nodes)
    # Lists come in small pieces, and a loop over one waits for each entry, so they need many thread blocks.
    tiles = _LIST_TILES if any(node.op == "listed" for node in nodes) else _TILES
    layout, code = _Layout.of(stencil, device, tiles), SourceCode()
    rows, span = min(rows, math.prod(layout.tile) // layout.threads), stencil.span(layout.tile)
    if call is not None:
        _write_call(code, call, stencil.planes[0].dtype)
    _write_staging(code, stencil)

    def pixel(number: int, index: Index) -> str:
        return code.named(stencil.planes[number].dtype, f"planes.p{number}[at + row * SPAN_X + {index_text(index)}]")

    def entry(number: int, row_in_list: str, rows_a_list: int) -> str:
        dtype = stencil.inputs[number]
        read = f"column{number + 1}.listed(row, {row_in_list}, {rows_a_list})"
        return code.named(dtype, f"row < rows ? {read} : 0")

    def column(array: int, dtype: DType) -> str:
        code.line(f"const auto column{array} = job.arrays[{array}].from<{stored_type(dtype)}>(place);")
        return f"column{array}"

    head = "void compute(const Job& job, Place place, int rows, const Planes& planes, int at)"
    with code.function(head), code.on_rows(rows):
        given = [
            code.named(dtype, f"row < rows ? {column(n, dtype)}.read(row) : 0")
            for n, dtype in enumerate(stencil.inputs, 1)
        ]
        values = emit(code, stencil.results, given.__getitem__, Staged(stencil, span, pixel, entry))
        for array, (result, value) in enumerate(zip(stencil.results, values, strict=True), 1 + len(stencil.inputs)):
            code.for_each_window(f"if (row < rows) {column(array, result.dtype)}[row] = {value};")
    files = code.files(ARRAYS=1 + len(stencil.inputs) + len(stencil.results), ROWS=rows, **layout.constants)
    if call is None:
        return layout.variant("stencil", files)
    return replace(layout.variant("stencil", {**files, USER_FILE: f"{call.text}\n"}), user_path=call.path)


@lru_cache(maxsize=256)
def chords_variant(chords: Chords, source_type: DType, device: Device) -> Variant:
    shape, code, dtype = chords.window.shape, SourceCode(), chords.dtype
    staged = Stencil(source_type, (chords.element,), shape, Region.whole(shape), (), ())
    layout, runs = _Layout.of(staged, device), runs_covering(chords.window, chords.may_overlap)
    levels = int(runs[-1, 0]) + 1
    _write_staging(code, staged)
    code.line(f"using Value = {c_type(dtype)};")
    code.line(
        table_definition("RUNS", np.ravel_multi_index(tuple(runs[:, 1:].T), staged.span(layout.tile)).astype(np.int32))
    )
    code.line(table_definition("LEVEL_STARTS", np.searchsorted(runs[:, 0], np.arange(levels + 1)).astype(np.int32)))
    for head, node in ("identity()", chords.identity), ("combined(Value first, Value second)", chords.combined):
        with code.function(f"Value {head}"):
            code.line(f"return {emit(code, [node], ('first', 'second').__getitem__)[0]};")
    return layout.variant("chords", code.files(ARRAYS=2, LEVELS=levels, **layout.constants))


class _Layout(NamedTuple):
    """Of what staging.cuh stages."""

    tile: Shape
    threads: int
    size: int
    constants: dict[str, int]

    @classmethod
    def of(cls, stencil: Stencil, device: Device, tiles: Sequence[Shape] = _TILES) -> "_Layout":
        # A higher tile has less halo, but several should fit in shared memory at once.
        fitting = (
            tile for share in (4, 1) for tile in tiles if share * stencil.staged_bytes(tile) < device.shared_bytes
        )
        tile = next(fitting, tiles[-1])
        size = stencil.staged_bytes(tile) + 8 * len(stencil.planes)  # with room to align each
        # Few blocks fit beside a large one, so it needs more threads to keep the multiprocessor busy.
        threads = 512 if 4 * size > device.shared_bytes else 256
        constants = dict(zip(("SPAN_Z", "SPAN_Y", "SPAN_X"), stencil.span(tile), strict=True), TY=tile[1], TX=tile[2])
        constants |= {"THREADS": threads, "IN_SCRATCH": size > device.shared_bytes, "HAS_PLANES": bool(stencil.planes)}
        return cls(tile, threads, size, constants)

    def variant(self, kernel: str, files: dict[str, str]) -> Variant:
        shared, scratch = (0, self.size) if self.constants["IN_SCRATCH"] else (self.size, 0)
        return Variant(kernel, files, self.tile, self.threads, shared, 2, scratch)


def _write_staging(code: SourceCode, stencil: Stencil) -> None:
    code.line(f"using Source = {stored_type(stencil.source_type)};")
    members = (f"{c_type(plane.dtype)} p{n}[SPAN_Z * SPAN_Y * SPAN_X];" for n, plane in enumerate(stencil.planes))
    code.line(f"struct Planes {{ {' '.join(members)} }};")
    with code.function("void stage(Planes& planes, int at, Source source)"):
        for number, value in enumerate(emit(code, stencil.planes, lambda _: code.named(stencil.source_type, "source"))):
            code.line(f"planes.p{number}[at] = {value};")


def _rows(nodes: Sequence[Node]) -> int:
    """The windows of one thread. More share more loads, but a long function runs out of registers."""
    costly = sum(
        node.op in COSTLY and not (node.op == "divide" and node.operands[1].op == "constant") for node in nodes
    )
    if len(nodes) + COSTLY_OPERATIONS * costly > _MOST_OPERATIONS_ON_ROWS:
        return 1
    return 4 if costly else 8


def _write_call(code: SourceCode, call: CudaCall, dtype: DType) -> None:
    """The user's names go into a namespace of their own."""
    window = call.window
    footprint = np.ones(1, bool) if window.is_box else window.footprint.ravel()
    code.line(f"using Pixel = {c_type(dtype)};")
    names = "DEPTH", "HEIGHT", "WIDTH", "SIZE", "OWN_Z", "OWN_Y", "OWN_X"
    for name, value in zip(names, (*window.shape, window.count, *window.before), strict=True):
        code.line(f"constexpr int WINDOW_{name} = {value};")
    code.line(f"constexpr bool IS_BOX = {str(window.is_box).lower()};")
    code.line(table_definition("FOOTPRINT", footprint))
    code.line(table_definition("SELECTED", np.flatnonzero(footprint).astype(np.int32)))
    code.line('#include "user_window.cuh"')
    with code.block("namespace user"):
        for name, number in call.arguments:
            if isinstance(number, int):
                code.line(f"constexpr auto {name} = {number};")
            elif np.isfinite(number):
                code.line(f"constexpr Pixel {name} = Pixel({number!r});")
            else:
                code.line(f"#define {name} Pixel({literal(np.array(number))})")
        code.line(f'#include "{USER_FILE}"')
        for name, _ in call.arguments:
            code.line(f"#undef {name}")
    with code.function("Pixel users_function(const Window& window)"):
        code.line(f"return user::{call.function}(window);")

"""The shapes of a program's kernels on a device, and the files that are generated for them."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilepipe.backends.cuda.device import Device
from tilepipe.backends.cuda.source_code import SourceCode, c_type, index_text, literal, stored_type, table_definition
from tilepipe.backends.cuda.variants import USER_FILE, Variant
from tilepipe.backends.programs.emitter import Index, Staged, emit
from tilepipe.backends.programs.stages import Scan, Stencil
from tilepipe.expressions.graph import DType, Node, walk
from tilepipe.filters.functions import CudaCall
from tilepipe.geometry.regions import round_up

_TILE = (1, 16, 64)
_ROWS = 16
# What a kernel may declare without asking the driver.
_STATIC_SHARED_BYTES = 48 * 1024


def variant_of(kernel: Stencil | Scan, device: Device) -> Variant:
    return _stencil_variant(kernel, device) if isinstance(kernel, Stencil) else _scan_variant(kernel)


@lru_cache(maxsize=256)
def _stencil_variant(stencil: Stencil, device: Device) -> Variant:
    span, code = stencil.span(_TILE), SourceCode()
    size = stencil.staged_bytes(_TILE) + 8 * len(stencil.planes)  # with room to align each
    in_scratch = size > device.shared_bytes
    # Few blocks fit beside a large one, so it needs more threads to keep the multiprocessor busy.
    threads = 512 if 4 * size > device.shared_bytes else 256
    constants = {
        **{"ARRAYS": 1 + len(stencil.inputs) + len(stencil.results), "THREADS": threads},
        **{"TY": _TILE[1], "TX": _TILE[2], "SPAN_Z": span[0], "SPAN_Y": span[1], "SPAN_X": span[2]},
        **{"IN_SCRATCH": in_scratch, "HAS_PLANES": bool(stencil.planes)},
    }
    call = next((CudaCall(*node.detail) for node in walk(stencil.results) if node.op == "call"), None)
    if call is not None:
        _write_call(code, call, stencil.planes[0].dtype)
    code.line(f"using Source = {stored_type(stencil.source_type)};")
    members = (f"{c_type(plane.dtype)} p{n}[SPAN_Z * SPAN_Y * SPAN_X];" for n, plane in enumerate(stencil.planes))
    code.line(f"struct Planes {{ {' '.join(members)} }};")
    with code.block("__device__ __forceinline__ void stage(Planes& planes, int at, Source source)"):
        for number, value in enumerate(emit(code, stencil.planes, lambda _: code.named(stencil.source_type, "source"))):
            code.line(f"planes.p{number}[at] = {value};")

    def pixel(number: int, index: Index) -> str:
        return code.named(stencil.planes[number].dtype, f"planes.p{number}[at + {index_text(index)}]")

    with code.block(
        "__device__ __forceinline__ void compute(const Job& job, Place place, const Planes& planes, int at)"
    ):
        values = emit(code, stencil.results, _loader(code, stencil.inputs, 1), Staged(stencil, span, pixel))
        _store(code, stencil.results, values, 1 + len(stencil.inputs))
    generated = {**_files(constants, code), **({} if call is None else {USER_FILE: f"{call.text}\n"})}
    shared, scratch = (0, size) if in_scratch else (size, 0)
    return Variant("stencil", generated, _TILE, threads, shared, 2, scratch, None if call is None else call.path)


@lru_cache(maxsize=256)
def _scan_variant(scan: Scan) -> Variant:
    code, dtypes = SourceCode(), [each.dtype for each in scan.identity]
    state_bytes = round_up(sum(dtype.itemsize for dtype in dtypes), max(dtype.itemsize for dtype in dtypes))
    # A chunk's suffixes are held in registers.
    chunk, odd, totals = scan.cuts(16 if state_bytes <= 16 else 8 if state_bytes <= 32 else 4)
    warps = min(4, _STATIC_SHARED_BYTES // (_ROWS * 34 * state_bytes))
    # A segment begins by reading one window's length for nothing.
    segment = round_up(max(128, 3 * scan.side), _ROWS)
    constants = {
        **{"ARRAYS": len(scan.sources) + len(scan.inputs) + len(scan.results), "THREADS": 32 * warps},
        **{"SIDE": scan.side, "CHUNK": chunk, "ODD": odd, "TOTALS": totals},
        **{"ROWS": _ROWS, "SEGMENT": segment, "TURNS": scan.turns},
    }
    # The widest first, for the least padding.
    order = sorted(range(len(dtypes)), key=lambda number: -dtypes[number].itemsize)
    code.line(f"struct State {{ {' '.join(f'{c_type(dtypes[n])} s{n};' for n in order)} }};")

    def parts(state: str) -> list[str]:
        return [f"{state}.s{number}" for number in range(len(dtypes))]

    def write_state(head: str, nodes: Sequence[Node], inputs: Callable[[int], str]) -> None:
        with code.block(f"__device__ __forceinline__ State {head}"):
            values = emit(code, nodes, inputs)
            code.line(f"return State{{{', '.join(values[number] for number in order)}}};")

    def source(number: int) -> str:
        dtype = scan.sources[number]
        return code.named(dtype, f"is_constant ? from_bits<{c_type(dtype)}>(job.cval) : {_pixel_of(number, dtype)}")

    write_state("identity()", scan.identity, source)
    write_state("element(const Job& job, Place place, bool is_constant)", scan.element, source)
    write_state("combined(State first, State second)", scan.combined, [*parts("first"), *parts("second")].__getitem__)
    with code.block("__device__ __forceinline__ void finish(const Job& job, Place place, State state)"):
        given = [*map(_loader(code, scan.inputs, len(scan.sources)), range(len(scan.inputs))), *parts("state")]
        _store(code, scan.results, emit(code, scan.results, given.__getitem__), len(scan.sources) + len(scan.inputs))
    return Variant("scan", _files(constants, code), (1, segment, 32), 32 * warps, 0, 1)


def _pixel_of(array: int, dtype: DType) -> str:
    return f"job.arrays[{array}].at<{stored_type(dtype)}>(place)"


def _loader(code: SourceCode, dtypes: Sequence[DType], first: int) -> Callable[[int], str]:
    return lambda number: code.named(dtypes[number], _pixel_of(first + number, dtypes[number]))


def _store(code: SourceCode, results: Sequence[Node], values: Sequence[str], first: int) -> None:
    for array, (result, value) in enumerate(zip(results, values, strict=True), first):
        code.line(f"{_pixel_of(array, result.dtype)} = {value};")


def _files(constants: Mapping[str, Any], code: SourceCode) -> dict[str, str]:
    lines = (f"constexpr auto {name} = {str(value).lower()};\n" for name, value in constants.items())
    return {"constants.cuh": "".join(lines), "body.cuh": str(code)}


def _write_call(code: SourceCode, call: CudaCall, dtype: DType) -> None:
    """The user's names go into a namespace of their own."""
    window = call.window
    footprint = np.ones(1, bool) if window.is_box else window.footprint.ravel()
    code.line(f"using Pixel = {c_type(dtype)};")
    for name, value in zip(("DEPTH", "HEIGHT", "WIDTH", "SIZE"), (*window.shape, window.count), strict=True):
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
    with code.block("__device__ __forceinline__ Pixel users_function(const Window& window)"):
        code.line(f"return user::{call.function}(window);")

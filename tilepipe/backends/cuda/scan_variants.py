"""The shapes of a program's scan kernels on a device, and the files that are generated for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from tilepipe.backends.cuda.device import Device
from tilepipe.backends.cuda.source_code import SourceCode, c_type, stored_type
from tilepipe.backends.cuda.variant import Variant
from tilepipe.backends.programs.emitter import emit
from tilepipe.backends.programs.stages import Scan
from tilepipe.expressions.graph import DType, Node, walk
from tilepipe.geometry.regions import round_up

# What a kernel may declare without asking the driver.
_STATIC_SHARED_BYTES = 48 * 1024
_SQUARE_PITCH = 34  # keeps both the rows and the half columns free of bank conflicts
_MOST_UNROLLED_OPERATIONS = 60
_LONG_SEGMENT = 512
# The widest window for which the narrower thread block wastes few enough columns on the halo.
_WIDEST_FOR_256 = 65
# Beyond this, the halo costs more than a second kernel.
_WIDEST_IN_ONE_KERNEL = 193


@lru_cache(maxsize=256)
def scan_variant(scan: Scan) -> Variant:
    rows = _rows(scan)
    warps = min(4, _STATIC_SHARED_BYTES // (rows * _SQUARE_PITCH * _state_bytes(scan)))
    # A segment begins by reading one window's length for nothing, but long ones leave too few threads.
    segment = round_up(max(128, min(3 * scan.side, _LONG_SEGMENT), scan.side), rows)
    constants = {"THREADS": 32 * warps, "SEGMENT": segment, "PITCH": _SQUARE_PITCH, "TURNS": scan.turns}
    return Variant(
        "scan",
        _files(scan, scan, rows * _SQUARE_PITCH, constants),
        (1, segment, 32),
        32 * warps,
        0,
        0,
        32 * warps * _totals_bytes(scan),
    )


@lru_cache(maxsize=256)
def box_scan_variant(down: Scan, across: Scan, device: Device) -> Variant | None:
    """One kernel for both scans, unless the window is too wide for a thread block or its states for shared memory."""
    rows = _rows(down)
    for threads in (256, 128) if across.side <= _WIDEST_FOR_256 else (512, 256):
        width, pitch = (threads - across.side + 1) // 16 * 16, threads + 1
        states = rows * pitch + threads
        size = round_up(states * _state_bytes(down), 8)
        if 3 * width >= threads and across.side <= _WIDEST_IN_ONE_KERNEL and size <= device.shared_bytes:
            break
    else:
        return None
    segment = round_up(max(64, 2 * down.side), rows)
    constants = {
        **{"THREADS": threads, "BLOCKS": 512 // threads, "SEGMENT": segment, "PITCH": pitch},
        **{"TX": width, "SIDE_X": across.side, "CHUNK_X": across.cuts(rows)[0]},
    }
    return Variant(
        "box_scan",
        _files(down, across, states, constants),
        (1, segment, width),
        threads,
        size,
        0,
        threads * _totals_bytes(down),
    )


@lru_cache(maxsize=256)
def row_scan_variants(down: Scan, across: Scan, device: Device) -> tuple[Variant, Variant] | None:
    """A scan down that does not turn, and one along the rows; unless too little of a row fits in shared memory."""
    rows = _rows(across)
    for threads in (256, 512) if across.side >= rows else ():
        width, states = (threads * rows - across.side) // rows * rows, threads * (rows + 1)
        size = round_up(states * _state_bytes(across), 8)
        if width >= across.side and size <= device.shared_bytes:
            files = _files(across, across, states, {"THREADS": threads, "TX": width})
            return scan_variant(replace(down, turns=False)), Variant("row_scan", files, (1, 1, width), threads, size, 0)
    return None


def _state_bytes(scan: Scan) -> int:
    return sum(each.dtype.itemsize for each in scan.identity)


def _totals_bytes(scan: Scan) -> int:
    """What `Totals` in scanning.cuh keeps in the scratch for each thread."""
    count, widest = scan.cuts(_rows(scan))[2], max(each.dtype.itemsize for each in scan.identity)
    return count * round_up(_state_bytes(scan), widest) if count > 8 else 0


def _rows(scan: Scan) -> int:
    """A thread holds this many states in registers."""
    size = _state_bytes(scan)
    return 16 if size <= 16 else 8 if size <= 32 else 4


def _files(first: Scan, last: Scan, states: int, constants: dict[str, int]) -> dict[str, str]:
    """The sources are those of `first`, and the inputs and results those of `last`."""
    code, dtypes, rows = SourceCode(), [each.dtype for each in first.identity], _rows(first)
    # The widest first, so that none needs padding.
    order = sorted(range(len(dtypes)), key=lambda number: -dtypes[number].itemsize)
    code.line(f"struct State {{ {' '.join(f'{c_type(dtypes[n])} s{n};' for n in order)} }};")
    code.line(f"struct States {{ {' '.join(f'{c_type(dtypes[n])} s{n}[{states}];' for n in order)} }};")
    with code.function("State get(const States& states, int at)"):
        code.line(f"return {{{', '.join(f'states.s{n}[at]' for n in order)}}};")
    with code.function("void put(States& states, int at, State state)"):
        code.line(" ".join(f"states.s{n}[at] = state.s{n};" for n in order))
    outs = [*last.inputs, *(result.dtype for result in last.results)]
    _write_columns(code, "Sources", first.sources, 0)
    _write_columns(code, "Results", outs, len(first.sources))

    def parts(state: str) -> list[str]:
        return [f"{state}.s{number}" for number in range(len(dtypes))]

    def write_state(head: str, nodes: Sequence[Node], inputs: Callable[[int], str]) -> None:
        with code.function(f"State {head}"):
            values = emit(code, nodes, inputs)
            code.line(f"return {{{', '.join(values[number] for number in order)}}};")

    def source(number: int) -> str:
        dtype = first.sources[number]
        return code.named(dtype, f"is_constant ? from_bits<{c_type(dtype)}>(job.cval) : sources.c{number}.read(row)")

    write_state("identity()", first.identity, source)
    write_state("element(const Job& job, const Sources& sources, int row, bool is_constant)", first.element, source)
    write_state("combined(State first, State second)", first.combined, [*parts("first"), *parts("second")].__getitem__)
    with code.function("void finish(const Results& results, int row, State state)"):
        given = [code.named(dtype, f"results.c{number}.read(row)") for number, dtype in enumerate(last.inputs)]
        for number, value in enumerate(emit(code, last.results, [*given, *parts("state")].__getitem__), len(given)):
            code.line(f"results.c{number}[row] = {value};")
    return code.files(
        ARRAYS=len(first.sources) + len(outs),
        SIDE=first.side,
        CHUNK=first.cuts(rows)[0],
        ROWS=rows,
        FINISH_UNROLL=rows if len(walk(last.results)) <= _MOST_UNROLLED_OPERATIONS else 1,
        **constants,
    )


def _write_columns(code: SourceCode, name: str, dtypes: Sequence[DType], first: int) -> None:
    types = [stored_type(dtype) for dtype in dtypes]
    code.line(f"struct {name} {{ {' '.join(f'Column<{each}> c{number};' for number, each in enumerate(types))} }};")
    with code.function(f"{name} {name.lower()}_from(const Job& job, const Place& top, int step = 1)"):
        columns = (f"job.arrays[{array}].from<{each}>(top, step)" for array, each in enumerate(types, first))
        code.line(f"return {{{', '.join(columns)}}};")

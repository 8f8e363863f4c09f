"""The CPU kernel for a `Scan`: it runs down a strip of columns, one to each lane."""

from collections.abc import Sequence
from typing import Any

from tilepipe.backends.cpu.compiler import Kernel
from tilepipe.backends.cpu.generated import Job, generated_kernel
from tilepipe.backends.cpu.launch import SCAN_LANES as LANES
from tilepipe.backends.cpu.vector_code import VectorCode
from tilepipe.backends.programs.emitter import emit
from tilepipe.backends.programs.stages import Scan
from tilepipe.expressions.operations import INT64

State = list[Any]


def kernel(scan: Scan) -> Kernel:
    return generated_kernel(lambda code, job: _Writer(scan, code, job).write(), LANES)


class _States:
    """An array of states on the stack."""

    def __init__(self, scan: Scan, code: VectorCode, count: int) -> None:
        self._code, self._parts = code, [(code.room(count, each.dtype), each.dtype) for each in scan.identity]

    def __getitem__(self, index: Any) -> State:
        return [self._code.load(*place) for place in self._places(index)]

    def __setitem__(self, index: Any, state: Sequence[Any]) -> None:
        for (address, dtype), value in zip(self._places(index), state, strict=True):
            self._code.store(address, value, dtype)

    def _places(self, index: Any) -> list[tuple[Any, Any]]:
        return [(self._code.address(start, (index, LANES * dtype.itemsize)), dtype) for start, dtype in self._parts]


class _Writer:
    def __init__(self, scan: Scan, code: VectorCode, job: Job) -> None:
        self._scan, self._code, self._shape = scan, code, job.shape
        self._sources, self._inputs = job.arrays(scan.sources), job.arrays(scan.inputs)
        self._outs = job.arrays([result.dtype for result in scan.results])
        self._chunk, self._odd, self._totals = scan.cuts(LANES)
        self._ring, self._square = _States(scan, code, self._totals + 1), _States(scan, code, LANES)
        self._running = _States(scan, code, 1)
        self._strip: tuple[Any, ...] = ()

    def write(self) -> None:
        code, chunk = self._code, self._chunk
        with (
            code.stepping(self._shape[0]) as (plane, _),
            code.stepping(self._shape[1]) as (layer, _),
            code.stepping(self._shape[3], LANES) as (column, columns),
        ):
            self._strip = plane, layer, column
            with code.counting(self._totals) as slot:
                self._restart()
                with code.counting(chunk) as step:
                    self._take(self._element(chunk + self._odd, (slot, chunk), step))
                self._ring[slot] = self._running[0]
            oldest = code.variable(INT64, code.total())
            with code.stepping(self._shape[2], LANES) as (row, rows):
                with code.stepping(rows, chunk) as (first, _):
                    self._write_chunk(row, first)
                    slot = code.builder.load(oldest)
                    self._ring[slot] = self._running[0]
                    code.builder.store(code.builder.urem(code.total(slot, 1), code.total(self._totals or 1)), oldest)
                self._write_results(row, rows, columns)

    def _write_chunk(self, row: Any, first: Any) -> None:
        """Fills the chunk's part of the square, and leaves the total of its prefix running."""
        code, chunk = self._code, self._chunk
        self._restart()
        with code.counting(self._totals) as slot:
            self._take(self._ring[slot])
        with code.counting(self._odd) as step:
            self._take(self._element(row, first, chunk, step))
        with code.counting(chunk) as step:
            place = code.total(first, chunk - 1, (step, -1))
            self._square[place] = self._take(self._element(row, place))
        self._restart()
        with code.counting(chunk) as step:
            place = code.total(first, step)
            self._square[place] = self._combined(self._square[place], self._running[0])
            self._take(self._element(row, place, self._scan.side))

    def _write_results(self, row: Any, rows: Any, columns: Any) -> None:
        code, (plane, layer, column) = self._code, self._strip
        if self._scan.turns:
            parts = zip(*(self._square[line] for line in range(LANES)), strict=True)
            for line, state in enumerate(zip(*map(code.transposed, parts), strict=True)):
                self._square[line] = state
            row, rows, column, columns = column, columns, row, rows
        with code.stepping(rows) as (line, _):
            place = plane, layer, code.total(row, line), column
            given = [*(each.load(place, columns) for each in self._inputs), *self._square[line]]
            for out, value in zip(self._outs, emit(code, self._scan.results, given.__getitem__), strict=True):
                out.store(place, value, columns)

    def _element(self, *row: Any) -> State:
        """Rows past the last window reach only results that are dropped."""
        code, (plane, layer, column) = self._code, self._strip
        place = plane, layer, code.least(code.total(*row), code.total(self._shape[2], self._scan.side - 2)), column
        return emit(code, self._scan.element, lambda number: self._sources[number].load(place))

    def _combined(self, first: State, second: State) -> State:
        return emit(self._code, self._scan.combined, [*first, *second].__getitem__)

    def _restart(self) -> None:
        self._running[0] = [self._code.constant(each.values) for each in self._scan.identity]

    def _take(self, state: State) -> State:
        self._running[0] = total = self._combined(self._running[0], state)
        return total

"""The benchmarks' tables, pages and chart."""

from pathlib import Path
from typing import NamedTuple

OURS = "tilepipe"
UNITS = {"cuda": ("Gpixel/s", 1e9), "cpu": ("Mpixel/s", 1e6)}


class Measurement(NamedTuple):
    tool: str
    dtype: str
    data: str
    window: int | str  # the side of a square box, or a description
    rate: float  # pixels a second


def write_report(folder: Path, backend: str, method: list[str], results: list[Measurement]) -> Path:
    unit, scale = UNITS[backend]
    boxes = [result for result in results if isinstance(result.window, int)]
    chart = folder / f"benchmark-{backend}.png"
    folder.mkdir(parents=True, exist_ok=True)
    _draw(chart, boxes, unit, scale)

    lines = [f"![{unit} by window size]({chart.name})"]
    for dtype in dict.fromkeys(result.dtype for result in boxes):
        cells = {(_label(r), str(r.window)): r.rate / scale for r in boxes if r.dtype == dtype}
        lines += ["", f"## {dtype}, square boxes, {unit}", "", *table("side", cells)]
    cells = {(f"{r.dtype}, {r.window}", _label(r)): r.rate / scale for r in results if r not in boxes}
    if cells:
        lines += ["", f"## Other windows, {unit}", "", *table("", cells)]
    return write_page(chart.with_suffix(".md"), "median", "Median speed", backend, method, lines)


def write_page(page: Path, benchmark: str, title: str, backend: str, method: list[str], body: list[str]) -> Path:
    lines = [
        f"# {title} on {'a GPU' if backend == 'cuda' else 'one CPU core'}",
        "",
        f"Written by `python -m benchmarks {benchmark}`; [Performance](performance.md) has the method.",
        "",
        *(f"- {fact}" for fact in method),
        "",
        *body,
    ]
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return page


def print_head(*titles: str, labels: int = 1) -> None:
    """Of a Markdown table, whose first columns are `labels` and the rest figures."""
    print_row(*titles)
    print_row(*["---"] * labels, *["---:"] * (len(titles) - labels))


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{each:.3g}" if isinstance(each, float) else str(each) for each in cells), "|", flush=True)


def _label(result: Measurement) -> str:
    return result.tool if result.data == "real" else f"{result.tool}, {result.data} data"


def table(corner: str, cells: dict[tuple[str, str], float]) -> list[str]:
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    body = [[row, *(_figure(cells.get((row, column))) for column in columns)] for row in rows]
    return [f"| {' | '.join(line)} |" for line in ([corner, *columns], ["---", *["---:"] * len(columns)], *body)]


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _draw(path: Path, boxes: list[Measurement], unit: str, scale: float) -> None:
    from matplotlib.figure import Figure

    real = [result for result in boxes if result.data == "real"]
    dtypes, tools = (list(dict.fromkeys(getattr(r, field) for r in real)) for field in ("dtype", "tool"))
    sides = sorted({int(result.window) for result in real})
    figure = Figure(figsize=(4 * len(dtypes), 3.8), layout="constrained")
    panels = figure.subplots(1, len(dtypes), sharex=True, sharey=True, squeeze=False)[0]
    for panel, dtype in zip(panels, dtypes, strict=True):
        for number, tool in enumerate(tools):
            points = [(r.window, r.rate / scale) for r in real if (r.dtype, r.tool) == (dtype, tool)]
            if points:
                style = {"color": f"C{number}", "marker": "os^D"[number % 4], "linewidth": 2.5 if tool == OURS else 1}
                panel.loglog(*zip(*points, strict=True), label=tool, markersize=4, **style)
        panel.set(title=dtype, xlabel="window side")
        panel.set_xticks(sides, map(str, sides), fontsize=8)
        panel.minorticks_off()
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(unit)
    panels[0].legend()
    figure.savefig(path, dpi=100)

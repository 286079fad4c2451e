"""Render a report as one web page."""

from collections.abc import Sequence
from itertools import cycle, product
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rlpipe.analysis.report.results import Cell
from rlpipe.analysis.report.tables import document, format_value
from rlpipe.analysis.web import embedded_figure, render

_LONGEST_LABEL = 60


def as_html(cells: Sequence[Cell]) -> str:
    # A column keeps its style in every chart.
    options = cycle({"linestyle": dash, "color": f"C{color}"} for dash, color in product(["-", "--", "-."], range(10)))
    styles = dict(zip(sorted({cell.column for cell in cells}), options, strict=False))
    charts = {
        row: _chart(own, styles)
        for row in dict.fromkeys(cell.row for cell in cells)
        if (own := [cell for cell in cells if cell.row == row and cell.measure])
    }
    return render("report.html.jinja", report=document(cells), charts=charts, cells=cells, format_value=format_value)


def band(cell: Cell) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Return steps, and the mean and standard deviation at each, over the runs that the cell's score counts.

    Where none has finished, it takes the others. Steps that only some of the runs evaluated at are left out.
    """
    runs = [run for run in cell.runs if run.summary is not None] or cell.runs
    curves = [curve for run in runs if (curve := run.curve(str(cell.measure)))]
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    if not steps:
        return [], np.empty(0), np.empty(0)
    scores = np.array([[curve[step] for step in steps] for curve in curves])
    return steps, scores.mean(0), scores.std(0, ddof=min(1, len(curves) - 1))


def _chart(cells: Sequence[Cell], styles: dict[str, dict[str, Any]]) -> str:
    figure = Figure(figsize=(6.4, 3.6 + 0.22 * len(cells) / 2), layout="constrained")
    axes, lines, labels = figure.add_subplot(), [], []
    for cell in cells:
        (steps, mean, std), style = band(cell), styles[cell.column]
        lines += axes.plot(steps, mean, marker="o" if len(steps) < 30 else None, markersize=3, **style)
        axes.fill_between(steps, mean - std, mean + std, color=style["color"], alpha=0.2, linewidth=0)
        if cell.published:
            axes.axhline(cell.published.mean, color=style["color"], linestyle=":", linewidth=1)
        name = cell.column if len(cell.column) <= _LONGEST_LABEL else f"{cell.column[:_LONGEST_LABEL]}…"
        labels.append(name if cell.summaries else f"{name} (unfinished)")
    axes.set(xlabel="updates", ylabel=cells[0].measure, xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    columns = max(1, 70 // (max(map(len, labels)) + 8))
    with rc_context({"text.parse_math": False}):
        figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
        return embedded_figure(figure)

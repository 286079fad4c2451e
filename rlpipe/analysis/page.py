"""A report as one web page, which needs no other file and runs no script."""

import base64
import io
from collections.abc import Sequence
from itertools import cycle, product
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rlpipe.analysis.results import Cell
from rlpipe.analysis.tables import document, spelled_value

_LONGEST_LABEL = 60


def as_html(cells: Sequence[Cell]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rlpipe.analysis", "."), autoescape=True, trim_blocks=True
    )
    templates.filters["spelled"] = spelled_value
    # A column keeps its look in every chart.
    looks = cycle({"linestyle": dash, "color": f"C{color}"} for dash, color in product(["-", "--", "-."], range(10)))
    styles = dict(zip(sorted({cell.column for cell in cells}), looks, strict=False))
    charts = {
        row: _chart(own, styles)
        for row in dict.fromkeys(cell.row for cell in cells)
        if (own := [cell for cell in cells if cell.row == row and cell.measure])
    }
    return templates.get_template("report.html.jinja").render(report=document(cells), charts=charts, cells=cells)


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
    """Return an SVG picture, in base64."""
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
    picture, columns = io.BytesIO(), max(1, 70 // (max(map(len, labels)) + 8))
    with rc_context({"text.parse_math": False, "svg.hashsalt": "rlpipe"}):
        figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return base64.b64encode(picture.getvalue()).decode()

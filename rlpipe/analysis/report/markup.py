"""Write a report as aligned text, Markdown, LaTeX or CSV. Names from users are escaped in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from rlpipe.analysis.report.results import NORMALIZED, Cell, aggregates
from rlpipe.analysis.report.tables import Table, as_overrides, document, updates

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # each would otherwise belong to the line break before it
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"\dag{}",
}


def as_text(cells: Sequence[Cell]) -> str:
    return _with_pipes(cells, one_line)


def as_markdown(cells: Sequence[Cell]) -> str:
    def escaped(text: str) -> str:
        # Inside a word, an underscore means nothing.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))

    return _with_pipes(cells, escaped)


def as_latex(cells: Sequence[Cell]) -> str:
    """Return floats to `\\input`. They need the packages booktabs and adjustbox."""

    def escaped(text: str) -> str:
        return one_line(text).translate(str.maketrans(_LATEX))

    def line(entries: Sequence[str]) -> str:
        return " & ".join(map(escaped, entries)) + r" \\"

    tables, notes = document(cells)
    lines = [r"% Needs \usepackage{booktabs,adjustbox}"]
    for table in tables:
        lines += [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{table.title}}}"]
        lines.append(r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.9\textheight}")
        lines += [rf"\begin{{tabular}}{{{'l' * len(table.header)}}}", r"\toprule", line(table.header), r"\midrule"]
        lines += [*map(line, table.rows), r"\bottomrule", r"\end{tabular}", r"\end{adjustbox}", r"\end{table}", ""]
    return "\n".join([*lines, r"\begin{itemize}", *(rf"\item {escaped(note)}" for note in notes), r"\end{itemize}", ""])


def as_csv(cells: Sequence[Cell]) -> str:
    """Return one row per cell, then one per column's IQM."""
    rows = [_record(cell) for cell in cells]
    for column, overall in aggregates(cells).items():
        low, high = overall.interval or (None, None)
        rows.append(
            {"task": "IQM", "algorithm": column, "measure": NORMALIZED, "mean": overall.iqm}
            | {"interval_low": low, "interval_high": high, "tasks": len(overall.cells)}
            | {"official": not any(cell.unofficial for cell in overall.cells)}
            | {"unfinished": sum(len(cell.incomplete) for cell in overall.cells)}
        )
    writer = csv.DictWriter(
        text := io.StringIO(), [*rows[0], "interval_low", "interval_high", "tasks"], lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({name: _without_formula(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _record(cell: Cell) -> dict[str, Any]:
    return {
        "task": cell.row,
        "algorithm": cell.column,
        "measure": cell.measure,
        "mean": cell.mean,
        "std": cell.std,
        "seeds": len(cell.summaries),
        "unfinished": len(cell.incomplete),
        "updates": max(updates(cell), default=None),
        "published_mean": cell.published and cell.published.mean,
        "published_std": cell.published and cell.published.std,
        "published_source": cell.published and cell.published.source,
        "official": not cell.unofficial if cell.summaries else None,
        "simulator": cell.simulator,
        "target_return": cell.target_return,
        "changed_settings": as_overrides(cell.changes),
    }


def _without_formula(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _with_pipes(cells: Sequence[Cell], escaped: Callable[[str], str]) -> str:
    tables, notes = document(cells)
    return "\n\n".join(
        [*(aligned(table, escaped) for table in tables), "".join(f"- {escaped(note)}\n" for note in notes)]
    )


def aligned(table: Table, escaped: Callable[[str], str]) -> str:
    header, *rows = ([escaped(entry) for entry in row] for row in (table.header, *table.rows))
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

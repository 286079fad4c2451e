"""Print a table of task by algorithm for the runs beneath some folders, beside the published scores."""

import argparse
from pathlib import Path

from rlpipe.cli.common import as_command
from rlpipe.files import stoppable, write_output


def main() -> None:
    parser = argparse.ArgumentParser("rlpipe report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a run, or any folder above runs")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the tables as Markdown")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write one row per task and algorithm")
    parser.add_argument("--latex", type=Path, metavar="FILE", help="write the tables for \\input")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one page, with curves and each run's settings")
    given = parser.parse_args()
    with as_command(), stoppable():
        from rlpipe.analysis.report.cells import find_cells
        from rlpipe.analysis.report.markup import as_csv, as_latex, as_markdown, as_text

        cells = find_cells([folder.expanduser() for folder in given.folders])
        print(as_text(cells), end="")
        for target, render in ((given.markdown, as_markdown), (given.csv, as_csv), (given.latex, as_latex)):
            if target:
                write_output(target, render(cells))
        if given.html:
            from rlpipe.analysis.report.page import as_html  # Matplotlib takes half a second

            write_output(given.html, as_html(cells))
